"""`precision` rounds the operands of large products in training, and nothing else."""

import numpy as np
import pytest
import torch
from harness import SMALL, Parts, assert_resumes_exactly, summary, train
from torch.testing import assert_close

import rltrain
from rltrain.config.stored import read_settings
from rltrain.networks.layers import Conv, Linear
from rltrain.runs.folder import RunFolder
from rltrain.system.cudnn import exact_kernels

WIDE = f"{SMALL['sac']} env=Pendulum network.hidden=[128,128] algo.batch_size=32"
# bfloat16 has 8 bits, so it rounds this to 1.
JUST_OVER_ONE = 1 + 2**-10


@pytest.mark.parametrize("copies", [1, 2])
def test_a_linear_layer_rounds_its_operands_but_not_its_bias_or_a_small_batch(copies):
    layer = Linear(128, 128, copies)
    layer.in_bfloat16 = True
    layer.weight.data.fill_(JUST_OVER_ONE)
    layer.bias.data[:] = torch.arange(1.0, copies + 1)[:, None] / 1024
    outputs = layer(torch.ones(32, copies, 128))
    assert_close(outputs, (128 + layer.bias).expand(32, -1, -1), atol=0, rtol=0)
    assert_close(layer(torch.ones(31, copies, 128))[0], 128 * JUST_OVER_ONE + layer.bias, atol=0, rtol=0)
    assert torch.autograd.grad(outputs.sum(), layer.weight)[0].dtype == torch.float32


def test_a_convolution_rounds_its_operands_and_returns_float32():
    layer = Conv(1, 1, 2, 1, 1, None)
    layer.in_bfloat16 = True
    layer.weight.data.fill_(JUST_OVER_ONE)
    outputs = layer(torch.ones(32, 1, 2, 2, dtype=torch.uint8))
    assert outputs.dtype == torch.float32 and outputs.unique().tolist() == [4]


def test_only_wide_layers_take_it_in_target_networks_too():
    algorithm = Parts(f"{WIDE} precision=bfloat16").algorithm
    rounded = [name for name, module in algorithm.named_modules() if getattr(module, "in_bfloat16", False)]
    assert rounded == ["critics.mlp.layers.1", "target_critics.mlp.layers.1", "actor.layers.1"]


@pytest.mark.parametrize("network", ["mlp", "toy_networks:Small"])
def test_it_changes_training_resumes_exactly_and_leaves_a_float32_policy(network, capsys):
    line = f"{WIDE} network={network}"
    assert_resumes_exactly(f"{line} precision=bfloat16", capsys)
    assert train(f"{line} total_steps=160 run_dir=plain")["weights_sha256"] != summary("whole")["weights_sha256"]
    assert read_settings(RunFolder("plain")).precision == "float32"
    policy = rltrain.load("whole", trust=True)
    observations = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    np.testing.assert_allclose(policy.act_batch(observations)[0], policy.act(observations[0]), atol=1e-6)


def test_a_resume_with_another_precision_records_the_change(cli):
    train(f"{WIDE} total_steps=64 stop_at_step=32 run_dir=r")
    assert cli("resume r precision=bfloat16").code == 0
    assert [(change["step"], change["key"]) for change in summary("r")["changes"]] == [(32, "precision")]
    assert summary("r")["weights_sha256"] != train(f"{WIDE} total_steps=64")["weights_sha256"]


@pytest.mark.parametrize(("precision", "reason"), [("bfloat16", "128 units wide"), ("tf32", "CUDA")])
def test_a_precision_that_has_no_effect_is_named(precision, reason, capsys):
    train(f"{SMALL['a2c']} total_steps=16 precision={precision}")
    assert reason in "".join(capsys.readouterr())


def test_tf32_is_switched_on_for_products_and_convolutions_and_back_off():
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with exact_kernels(in_tf32=True):
        assert [backend.fp32_precision for backend in backends] == ["tf32", "tf32"]
        with exact_kernels(in_tf32=False):
            assert "tf32" not in [backend.fp32_precision for backend in backends]
        assert torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
