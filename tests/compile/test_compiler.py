"""The compiled step equals the eager one."""

from pathlib import Path

import numpy as np
import pytest
import torch
from harness import SMALL, Parts, slow, train
from torch import nn
from torch.testing import assert_close

import rltrain
from rltrain.compile import cpu_substitutes, inductor
from rltrain.compile.compiler import Compiler
from rltrain.compile.tracing import trace, written_inputs

SCHEDULED = "algo.lr=3e-3 algo.optimizer_eps=1e-4 algo.lr_schedule=linear total_steps=100"
# The tests share these, since each further graph takes seconds to compile.
PPO = f"{SMALL['ppo']} {SCHEDULED} env=Hopper algo.clip_range_schedule=cosine"
SAC = f"{SMALL['sac']} {SCHEDULED} env=Pendulum network.hidden=[256,256] algo.batch_size=64 algo.lr=1e-4 algo.n_step=3"
SEAC = f"{SMALL['seac']} {SCHEDULED} env=toy_envs:Leavers network=gru algo.horizon=2 algo.entropy_coef_schedule=linear"
RAINBOW = f"{SMALL['rainbow']} {SCHEDULED} env=toy_envs:Strict env.kwargs.observation=hwc algo.atoms=5"
CASES = {"ppo": (PPO, 3), "sac": (SAC, 2), "seac": (SEAC, 2), "rainbow": (f"{RAINBOW} algo.target_every=8", 2)}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["seac", "rainbow"])
def test_the_traced_graph_equals_eager_and_is_traced_once(name, only_tracing):
    assert_equals_eager(*CASES[name])


@pytest.mark.parametrize("name", ["ppo", "sac", slow("seac"), slow("rainbow")])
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
    assert compiler.failure is None and compiler.builder.count == graphs
    assert (results[0][0] - results[1][0]).norm() < 1e-3 * results[0][0].norm()
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("line", [PPO, SAC], ids=["ppo", "sac"])
def test_a_compiled_run_that_is_stopped_and_continued_equals_an_uninterrupted_one(line):
    line += " compile=true total_steps=48 eval.max_steps=5"
    train(f"{line} stop_at_step=32 run_dir=r")
    assert train(f"{line} run_dir=r")["weights_sha256"] == train(line)["weights_sha256"]
    assert "compile: true" in Path("r/config.yaml").read_text()
    assert Path("r/train.log").read_text().count("Compiling.") <= 1  # the second leg finds the first one's programs


def test_tracing_leaves_the_closure_unchanged():
    count, compiler = torch.zeros(()), Compiler(True)
    step = compiler(lambda x: x * count.mul_(2).add_(1))
    assert [step(torch.ones(1)).item() for _ in range(3)] == [1, 3, 7]
    assert compiler.failure is None


def test_outputs_that_repeat_an_input_and_closure_tensors_that_overlap_are_correct():
    whole, compiler = torch.zeros(4), Compiler(True)
    front = whole[:2]
    echo = compiler(lambda x: (x, x[1:], *[x + 1] * 2))
    overlap = compiler(lambda x: front.add_(x).sum() + whole.mul_(2).sum())
    assert [each.tolist() for each in echo(torch.tensor([1.0, 2]))] == [[1, 2], [2], [2, 3], [2, 3]]
    assert [overlap(torch.ones(2)).item() for _ in range(2)] == [6, 18] and whole.tolist() == [6, 6, 0, 0]


@pytest.mark.parametrize("enabled", [False, True])
def test_a_python_number_is_refused_as_an_argument(enabled):
    with pytest.raises(TypeError, match=r"takes tensors.*got 0\.5"):
        Compiler(enabled)(torch.mul)(torch.ones(1), 0.5)


def test_substituted_operations_equal_torchs():
    left, right, bias = torch.randn(2, 128, 200), torch.randn(2, 160, 200).mT, torch.randn(160)
    aten = torch.ops.aten
    for operation, arguments in (
        (aten.addmm.default, (bias, left[0, :1], right[0])),
        (aten.mm.default, (left[0], right[0, :, :2])),
        (aten.mm.default, (left[0, :, :2], right[0, :2].contiguous())),
        (aten.baddbmm.default, (bias, left, right)),
        (aten.tanh.default, (torch.linspace(-20, 20, 10_001),)),
    ):
        result = cpu_substitutes.SUBSTITUTES[operation](*arguments)
        assert_close(result, operation(*arguments), atol=1e-4 if len(arguments) > 1 else 4e-7, rtol=0)
    assert cpu_substitutes.SUBSTITUTES[aten.mm.default](left[0], right[0]) is NotImplemented  # too large for a loop


def test_the_substituted_sort_equals_a_stable_one_with_ties_and_infinities():
    rows = torch.randn(50, 37).round(decimals=1)
    rows[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.inf])
    values, indices = cpu_substitutes.SUBSTITUTES[torch.ops.aten.sort.default](rows)
    assert values.tolist() == list(map(sorted, rows.tolist()))
    assert indices.tolist() == np.argsort(rows.numpy(), kind="stable").tolist()


def test_samples_that_are_reused_are_examined_once_and_forgotten_afterwards(only_tracing):
    compiler = Compiler(True)
    pick = compiler(lambda samples, indices: samples["x"][indices])
    samples = {"x": torch.tensor([10.0, 20, 30])}
    with compiler.reusing(samples):
        assert [pick(samples, torch.tensor([index])).item() for index in (2, 0)] == [30, 10]
        assert pick({"x": torch.tensor([1.0, 2, 3])}, torch.tensor([1])) == 2
        assert pick(samples, torch.tensor([1])) == 20 and len(compiler.repeats) == 1
    samples["x"] = torch.tensor([7.0, 8, 9])
    assert pick(samples, torch.tensor([1])) == 8


@pytest.mark.parametrize(("name", "graphs"), [("sac", 2), ("td3", 3)])
def test_an_update_from_replay_is_one_graph_for_each_of_its_forms_and_counts_its_steps(name, graphs, only_tracing):
    parts = Parts(f"{SMALL[name]} env=Pendulum env.num_envs=1 compile=true algo.horizon=8 algo.updates_per_step=1")
    algorithm = parts.algorithm
    parts.iterate(6)
    assert algorithm.context.compiler.builder.count == graphs  # one of them acts
    with torch.no_grad():
        parts.learner.learn(parts.collect())
    assert (algorithm.critic_step.calls, algorithm.actor_step.calls) == (8, 8 if name == "sac" else 4)


@pytest.mark.slow
@pytest.mark.parametrize("first", [False, True])
def test_a_run_moves_between_compiled_and_eager(first, cli):
    line = f"{PPO} total_steps=32"
    train(f"{line} compile={first} stop_at_step=16 run_dir=r")
    assert f"compile was {first}" in cli(f"resume r compile={not first}").out
    train(f"{line} run_dir=eager")
    assert rltrain.load("r").act(np.ones(11)) == pytest.approx(rltrain.load("eager").act(np.ones(11)), abs=1e-5)


@pytest.mark.parametrize("fault", ["no compiler", "failure"])
def test_without_a_working_compiler_a_line_says_so_and_training_is_eager(
    fault, monkeypatch, generate_code, capsys, cli
):
    line = f"{SMALL['ppo']} env=Hopper total_steps=48"
    with monkeypatch.context() as broken:
        if fault == "no compiler":
            broken.setenv("CXX", "no-such-compiler")
        else:
            generate_code(lambda *_, **__: 1 / 0)
        train(f"{line} compile=true stop_at_step=16 run_dir=r")
    assert capsys.readouterr().out.count("eagerly") == (1 if fault == "no compiler" else 3)  # one for each function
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
    assert compiler.failure and compiler.builder.count == 0


def test_a_tensor_that_is_only_read_such_as_a_replay_buffer_is_not_copied_for_the_first_call():
    replay, total = torch.ones(4, 2), torch.zeros(1)
    graph, closure = trace(lambda rows: [total.add_(replay[rows, 0].sum())], [torch.tensor([1, 2])], [])
    assert [tensor.shape for tensor in closure] == [(4, 2), (1,)] and written_inputs(graph) == [2]


def test_only_the_operands_that_an_operation_writes_count_as_written():
    def function(read, through_view, through_data, mean, variance, out):
        torch._foreach_add_([through_view.split(1)[0]], [read[0:1]])
        through_data.data.add_(read)
        return [nn.functional.batch_norm(read, mean, variance, training=True), torch.neg(read, out=out)]

    shapes = (2, 2), (2, 2), (2, 2), (2,), (2,), (2, 2)
    graph, _ = trace(function, [torch.ones(shape) for shape in shapes], [])
    assert written_inputs(graph) == [1, 2, 3, 4, 5]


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


def test_a_call_with_equal_shapes_but_another_structure_gets_its_own_graph(only_tracing):
    step = Compiler(True)(lambda named, pair: named["a"] * 2 + (0 if pair[0] is None else pair[0]) - named["b"])
    one, three = torch.ones(2), torch.full((2,), 3.0)
    assert step({"a": one, "b": three}, (None, one)).tolist() == [-1, -1]
    assert step({"b": one, "a": three}, (None, one)).tolist() == [5, 5]
    assert step({"a": one, "b": three}, (one, None)).tolist() == [0, 0]
    assert step({"a": one.long(), "b": three.long()}, (None, one)).dtype == torch.int64


@pytest.mark.parametrize("read", [float, lambda value: torch.full_like(torch.ones(()), value)])
def test_a_scalar_in_the_closure_never_becomes_a_constant(read, only_tracing):
    beta, compiler = torch.tensor(1.0), Compiler(True)
    step, other = compiler(lambda x: x * read(beta * 2)), compiler(lambda x: x * beta)
    results = []
    for value in (1, 5):
        beta.fill_(value)
        results += [step(torch.ones(1)).item(), other(torch.ones(1)).item()]
    assert results == [2, 1, 10, 5] and "turns a tensor into a Python number" in compiler.failure
    assert compiler.builder.count == 1  # the other function stays compiled


def test_dropout_draws_what_it_would_in_eager_code():
    step = Compiler(True)(lambda x: nn.functional.dropout(x) + 1)
    torch.manual_seed(1)
    found = [step(torch.ones(40)) for _ in range(2)]
    torch.manual_seed(1)
    assert_close(found, [nn.functional.dropout(torch.ones(40)) + 1 for _ in range(2)])


def test_an_index_out_of_range_is_an_error_and_no_crash():
    step = Compiler(True)(lambda x, index: x[index] + 1)
    assert step(torch.ones(3), torch.tensor([2])).item() == 2
    with pytest.raises(RuntimeError, match="index out of bounds"):
        step(torch.ones(3), torch.tensor([3]))
