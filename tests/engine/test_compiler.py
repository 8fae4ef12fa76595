"""The compiled step equals the eager one."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import SMALL, Parts, slow, train
from torch import nn
from torch.testing import assert_close

import rltrain
from rltrain.engine import cpu_kernels, inductor
from rltrain.engine.compiler import Compiler
from rltrain.engine.tracing import trace, written_inputs

SCHEDULED = "algo.lr=3e-3 algo.optimizer_eps=1e-4 algo.lr_schedule=linear total_steps=100"
# The tests share these, since each further graph takes seconds to compile.
PPO = f"{SMALL['ppo']} {SCHEDULED} env=Hopper env.backend=native algo.clip_range_schedule=cosine"
SAC = f"{SMALL['sac']} {SCHEDULED} env=Pendulum network.hidden=[256,256] algo.batch_size=64 algo.lr=1e-4 algo.n_step=3"
SEAC = f"{SMALL['seac']} {SCHEDULED} env=toy_envs:Leavers network=gru algo.horizon=2 algo.entropy_coef_schedule=linear"
RAINBOW = f"{SMALL['rainbow']} {SCHEDULED} env=toy_envs:Strict env.kwargs.observation=hwc algo.atoms=5"
CASES = {"ppo": (PPO, 2), "sac": (SAC, 4), "seac": (SEAC, 2), "rainbow": (f"{RAINBOW} algo.target_every=8", 2)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "seac", "rainbow"])
def test_the_traced_graph_equals_eager_and_is_traced_once(name, only_tracing):
    assert_equals_eager(*CASES[name])


@pytest.mark.parametrize("name", ["ppo", slow("sac"), slow("seac"), slow("rainbow")])
def test_compiled_equals_eager_and_never_recompiles(name):
    assert_equals_eager(*CASES[name])


def assert_equals_eager(line, graphs):
    results = []
    for compiled in (False, True):
        parts = Parts(f"{line} compile={compiled}")
        start = parts.weights()
        metrics = parts.iterate(max(3, 32 // (parts.plan.algo.horizon * parts.plan.num_envs)))
        results.append((parts.weights() - start, metrics))
    compiler = parts.algorithm.context.compiler
    assert compiler.enabled and compiler.graphs == graphs
    assert (results[0][0] - results[1][0]).norm() < 1e-3 * results[0][0].norm()
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("line", [PPO, slow(SAC)], ids=["ppo", "sac"])
def test_a_compiled_run_that_is_stopped_and_continued_equals_an_uninterrupted_one(line):
    line += " compile=true total_steps=48 eval.max_steps=5"
    train(f"{line} stop_at_step=32 run_dir=r")
    assert train(f"{line} run_dir=r")["weights_sha256"] == train(line)["weights_sha256"]
    assert "compile: true" in Path("r/config.yaml").read_text()
    assert Path("r/train.log").read_text().count("Compiling.") <= 1  # the second leg finds the first one's programs


def test_tracing_leaves_held_tensors_as_they_were():
    count, compiler = torch.zeros(()), Compiler(True)
    step = compiler(lambda x: x * count.mul_(2).add_(1))
    assert [step(torch.ones(1)).item() for _ in range(3)] == [1, 3, 7]
    assert compiler.enabled


def test_outputs_that_repeat_an_input_and_held_tensors_that_overlap_come_out_right():
    whole, compiler = torch.zeros(4), Compiler(True)
    front = whole[:2]
    echo = compiler(lambda x: (x, x[1:], *[x + 1] * 2))
    overlap = compiler(lambda x: front.add_(x).sum() + whole.mul_(2).sum())
    assert [each.tolist() for each in echo(torch.tensor([1.0, 2]))] == [[1, 2], [2], [2, 3], [2, 3]]
    assert [overlap(torch.ones(2)).item() for _ in range(2)] == [6, 18] and whole.tolist() == [6, 6, 0, 0]


@pytest.mark.parametrize("enabled", [False, True])
def test_a_python_number_is_no_argument_for_a_step(enabled):
    with pytest.raises(TypeError, match=r"takes tensors.*got 0\.5"):
        Compiler(enabled)(torch.mul)(torch.ones(1), 0.5)


def test_substituted_kernels_equal_torchs():
    left, right, bias = torch.randn(2, 128, 200), torch.randn(2, 160, 200).mT, torch.randn(160)
    aten = torch.ops.aten
    for operation, arguments in (
        (aten.addmm.default, (bias, left[0, :1], right[0])),
        (aten.mm.default, (left[0], right[0])),
        (aten.mm.default, (left[0], right[0, :, :2])),
        (aten.mm.default, (left[0, :, :2], right[0, :2].contiguous())),
        (aten.baddbmm.default, (bias, left, right)),
        (aten.tanh.default, (torch.linspace(-20, 20, 10_001),)),
    ):
        result = cpu_kernels.SUBSTITUTES[operation](*arguments)
        if result is not NotImplemented:
            assert_close(result, operation(*arguments), atol=1e-4 if len(arguments) > 1 else 4e-7, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("first", [False, True])
def test_a_run_moves_between_compiled_and_eager(first, cli):
    line = f"{PPO} total_steps=32"
    train(f"{line} compile={first} stop_at_step=16 run_dir=r")
    assert f"compile was {first}" in cli(f"resume r compile={not first}").out
    train(f"{line} run_dir=eager")
    assert rltrain.load("r").act(np.ones(11)) == pytest.approx(rltrain.load("eager").act(np.ones(11)), abs=1e-5)


@pytest.mark.parametrize("fault", ["no compiler", "failure"])
def test_without_a_working_compiler_one_line_says_so_and_training_is_eager(
    fault, monkeypatch, generate_code, capsys, cli
):
    line = f"{SMALL['ppo']} env=Hopper total_steps=48"
    with monkeypatch.context() as broken:
        if fault == "no compiler":
            broken.setenv("CXX", "no-such-compiler")
        else:
            generate_code(lambda *_, **__: 1 / 0)
        train(f"{line} compile=true stop_at_step=16 run_dir=r")
    assert sum("eagerly" in text or "is eager" in text for text in capsys.readouterr().out.splitlines()) == 1
    assert "Continuing from step 16." in cli("resume r").out
    assert train(f"{line} run_dir=r")["weights_sha256"] == train(line)["weights_sha256"]


def test_a_graph_that_fails_halfway_through_its_first_call_is_undone_and_the_step_is_taken_eagerly(generate_code):
    def fails_after_writing(graph, examples):
        return lambda tensors: (graph(*tensors), 1 / 0)

    generate_code(fails_after_writing)
    counts, norm, compiler = torch.zeros(3), nn.BatchNorm1d(1, momentum=0.5), Compiler(True)
    step = compiler(lambda x: (counts.split(2)[0].add_(x[:, 0]), norm(x), x.mul_(2)))
    batch = torch.tensor([[1.0], [3.0]])
    with torch.no_grad():
        assert step(batch)[0].tolist() == [1, 3]
    assert counts.tolist() == [1, 3, 0] and batch.tolist() == [[2], [6]]
    assert norm.running_mean == 1 and norm.num_batches_tracked == 1
    assert not compiler.enabled and compiler.graphs == 0


def test_a_tensor_that_is_only_read_such_as_a_replay_buffer_is_not_copied_for_the_first_call():
    replay, total = torch.ones(4, 2), torch.zeros(1)
    graph, held = trace(lambda rows: [total.add_(replay[rows, 0].sum())], [torch.tensor([1, 2])], [])
    assert dict(zip([(2,), *(each.shape for each in held)], written_inputs(graph))) == {
        (2,): False,
        (4, 2): False,
        (1,): True,
    }


@pytest.mark.parametrize(("device", "deterministic"), [("cpu", False), ("meta", True)])
def test_code_for_any_device_but_the_cpu_is_generated_in_deterministic_mode(device, deterministic, monkeypatch):
    def modes():
        return torch._inductor.config.deterministic, torch.are_deterministic_algorithms_enabled()

    seen = []
    monkeypatch.setattr(inductor, "compile_fx", lambda *_, **__: seen.append(modes()))
    inductor.generate_code(torch.fx.symbolic_trace(lambda x: (x,)), [torch.ones(1, device=device)])
    assert seen == [(deterministic, deterministic)] and modes() == (False, False)


@pytest.mark.parametrize(("line", "compiled"), [("total_steps=1e6", True), ("total_steps=2e4", False)])
def test_auto_compiles_only_a_long_run(line, compiled):
    assert Parts(f"env=HalfCheetah compile=auto {line}").plan.settings.compile is compiled


def test_the_cache_is_where_a_reboot_leaves_it_unless_it_was_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "chosen")
    Compiler(True)
    assert os.environ.pop("TORCHINDUCTOR_CACHE_DIR") == "chosen"
    Path("rltrain").touch()  # so no folder can be made there
    Compiler(True)
    assert "TORCHINDUCTOR_CACHE_DIR" not in os.environ
    Path("rltrain").unlink()
    Compiler(True)
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "rltrain" / "inductor")
