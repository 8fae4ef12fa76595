"""Choosing a device, on machines whose GPUs are made up."""

import logging
import warnings

import pytest
import torch

from rltrain.errors import InputError
from rltrain.runtime.devices import choose_device
from rltrain.system.cudnn import cudnn_switches, exact_kernels

CPU = torch.device("cpu")


@pytest.fixture
def gpus(monkeypatch):
    def install(count, capability=(9, 0), built="sm_75 sm_90"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)

    return install


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_each_rank_gets_its_own_gpu_and_every_rank_says_when_there_are_too_few(name, gpus):
    gpus(2)
    for rank in ((0, 3), (2, 3), (2,)):
        with pytest.raises(InputError, match=r"its 2\..*--nproc-per-node=2"):
            choose_device(name, *rank)
    assert [choose_device(name, rank, 2).index for rank in range(2)] == [0, 1]
    assert choose_device("cpu", 2, 3) == CPU


def test_with_no_gpu_auto_is_the_cpu_and_cuda_is_missing(gpus):
    gpus(0)
    assert choose_device("auto", 2, 3) == CPU
    with pytest.raises(InputError, match="device=cuda is missing"):
        choose_device("cuda", 2, 3)


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((8, 9), "sm_80 sm_90", True),
        ((8, 0), "sm_86 sm_90", False),
        ((6, 1), "sm_75 sm_90 compute_90", False),
        ((12, 0), "sm_75 sm_90", False),
        ((12, 0), "sm_75 sm_90 compute_90", True),
        ((12, 1), "sm_90a sm_120", True),
        ((9, 4), "gfx90a gfx942", True),
    ],
)
def test_auto_takes_a_gpu_only_if_torch_has_kernels_for_it(capability, built, runs, gpus):
    gpus(1, capability, built)
    assert choose_device("auto").type == ("cuda" if runs else "cpu")


def test_a_gpu_without_kernels_is_named_and_only_auto_in_one_process_goes_on_without_it(gpus, monkeypatch):
    gpus(2, (6, 1))
    warnings = []
    monkeypatch.setattr(logging.getLogger("rltrain"), "warning", lambda text, *facts: warnings.append(text % facts))
    cause = f"torch {torch.__version__} has no kernels for Some GPU (sm_61)"
    assert choose_device("auto") == CPU and warnings == [f"Using the CPU: {cause}."]
    with pytest.raises(InputError, match=r"no kernels for Some GPU \(sm_61\).*device=cpu"):
        choose_device("cuda:1")
    for name, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="no kernels"):
        choose_device("auto")


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    said = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn("The driver is too old.", stacklevel=1))
    monkeypatch.setattr(logging.getLogger("rltrain"), "warning", lambda text, *facts: said.append(text % facts))
    assert choose_device("auto") == CPU
    assert len(said) == 1 and "The driver is too old." in said[0]
    with pytest.raises(InputError, match=r"The driver is too old.*device=cpu"):
        choose_device("cuda")


def test_cudnn_is_made_exact_and_put_back_after_a_simulator_has_used_the_newer_switches(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", "ieee")
    monkeypatch.setattr(cudnn, "benchmark", True)
    with exact_kernels(in_tf32=False):
        with cudnn_switches():
            cudnn.deterministic = False
        assert cudnn.deterministic and not cudnn.benchmark and cudnn.conv.fp32_precision != "tf32"
    assert cudnn.benchmark and (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("tf32", "ieee")
