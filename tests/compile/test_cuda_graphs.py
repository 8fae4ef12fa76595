"""CUDA graphs, with a stand-in that keeps their rules: fixed addresses, and no Python at a replay."""

from pathlib import Path

import pytest
import torch
from harness import SMALL, train

from rltrain.compile import cuda_graphs
from rltrain.compile.compiler import Compiler
from rltrain.maths.trees import copy_into


def record(function, device):
    """The function closes over its static inputs. Its results go to the same tensors every time."""
    outputs = [output.clone() for output in function()]
    return lambda: copy_into(outputs, function()), outputs


@pytest.fixture
def capturing(monkeypatch, only_tracing):
    monkeypatch.setattr(cuda_graphs, "record", record)
    monkeypatch.setattr("rltrain.learner.build.Compiler", lambda enabled, captures: Compiler(enabled, True))


def test_each_replay_takes_one_step_on_its_own_arguments_and_its_result_lasts(capturing):
    total, compiler = torch.zeros(1), Compiler(True, captures=True)
    step = compiler(lambda x: total.add_(x.mul_(2)) + 0)
    arguments = [torch.tensor([1.0]), torch.tensor([10.0]), torch.tensor([100.0])]
    results = [step(each) for each in arguments]
    assert torch.cat(results).tolist() == [2, 22, 222] and torch.cat(arguments).tolist() == [2, 20, 200]
    assert compiler.captures


def test_a_replay_copies_all_arguments_of_one_dtype_at_once_and_so_its_results(capturing):
    arguments = [*torch.arange(9.0).split(1), *torch.arange(3).split(1)]
    graph = cuda_graphs.CapturedGraph(lambda inputs: [each + 1 for each in inputs], arguments, [], written=[])
    graph.replay = lambda: None
    with torch.profiler.profile() as profile:
        results = graph(arguments)
    launches = [event.name for event in profile.events() if "copy" in event.name and not event.cpu_parent]
    assert launches == ["aten::_foreach_copy_"] * 4
    assert torch.cat(results).tolist() == [*range(1, 10), 1, 2, 3]


def test_reused_samples_are_copied_into_a_graph_once_even_if_other_samples_come_between(capturing):
    compiler = Compiler(True, captures=True)
    pick = compiler(lambda samples, indices: samples[indices])
    samples = torch.tensor([10.0, 20, 30])
    with compiler.reusing(samples):
        assert [pick(samples, torch.tensor([index])).item() for index in (2, 0)] == [30, 10]
        assert pick(-samples, torch.tensor([0])) == -10 and pick(samples, torch.tensor([1])) == 20
        samples.zero_()  # this breaks the promise, and so shows that no copy is made
        assert pick(samples, torch.tensor([2])) == 30


@pytest.mark.parametrize("algo", ["ppo", "td3"])
def test_a_run_with_graphs_resumes_to_the_weights_of_one_without(algo, capturing, monkeypatch):
    line = f"{SMALL[algo]} env=Pendulum compile=true total_steps=64 eval.episodes=0"
    train(f"{line} stop_at_step=48 run_dir=r")
    weights = train(f"{line} run_dir=r")["weights_sha256"]
    assert "CUDA graphs" in Path("r/train.log").read_text() and "failed" not in Path("r/train.log").read_text()
    monkeypatch.setattr("rltrain.learner.build.Compiler", Compiler)
    assert weights == train(line)["weights_sha256"]


def test_a_failed_capture_is_undone_and_reported_once(only_tracing, monkeypatch):
    warnings = []
    monkeypatch.setattr(cuda_graphs, "record", lambda function, _: (function(), 1 / 0))
    monkeypatch.setattr("rltrain.compile.compiler.log.warning", lambda text, *values: warnings.append(text % values))
    total, compiler = torch.zeros(1), Compiler(True, captures=True)
    steps = [compiler(total.add_), compiler(total.mul_)]
    assert [step(torch.tensor([3.0])).item() for step in steps] == [3, 9]
    assert len(warnings) == 1 and "CUDA graph" in warnings[0] and "ZeroDivisionError" in warnings[0]
    assert compiler.failure is None


def test_on_a_cpu_the_key_says_that_it_has_no_effect(capsys):
    train(f"{SMALL['a2c']} total_steps=16 cuda_graphs=true")
    assert "cuda_graphs has no effect while the device is cpu." in capsys.readouterr().out


def test_a_write_through_data_reaches_the_users_number(capturing):
    average, compiler = torch.zeros(()), Compiler(True, captures=True)
    compiler.guard()
    step = compiler(lambda x: average.data.add_(x.sum()) + 0)
    assert [step(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3] and average == 3
    assert compiler.failure is None
