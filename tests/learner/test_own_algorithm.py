import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from harness import QUICK, ROOT, SMALL, Parts, assert_resumes_exactly, rows, slow, start_ranks, summary, train

import rltrain

PPO = f"{SMALL['ppo']} env=toy_envs:Match"


def test_a_loss_term_is_all_that_differs_from_ppo(cli):
    line = f"{PPO} total_steps=48 algo.max_grad_norm=null"
    weights = {}
    for name, options in [("ppo", ""), ("off", "algo.aux_coef=0"), ("on", "+algo.aux_coef=1")]:
        train(f"{line} {'algo.kind=own_code:Aux' * bool(options)} {options} run_dir={name}")
        weights[name] = torch.cat([*map(torch.ravel, rltrain.load(name, trust=True)._algorithm.network.parameters())])
    assert torch.allclose(weights["ppo"], weights["off"], atol=1e-7)
    assert not torch.allclose(weights["ppo"], weights["on"], atol=1e-5) and rows("on")[-1]["loss/aux"] > 0
    assert cli("eval on").code == 0


@pytest.mark.slow
def test_it_exports(cli):
    train(f"{PPO} algo.kind=own_code:Aux total_steps=16 run_dir=r")
    assert cli("export r trust=true").code == 0


def test_a_users_algorithm_has_its_attributes_saved_with_no_extra_code(capsys):
    assert_resumes_exactly(f"{PPO} algo.kind=own_code:Hoarder", capsys, total=112, saved=64, killed=80)
    assert rltrain.load("killed", trust=True)._algorithm.updates == 7


def test_an_off_policy_algorithm_needs_only_its_base_and_its_yaml():
    Path("algo").mkdir()
    Path("algo/plain.yaml").write_text("defaults: [_off_policy, _self_]\nname: plain\nkind: own_code:PlainQ\nlr: 0.02")
    line = "algo=plain env=toy_envs:Recall env.kwargs.length=1 algo.warmup_steps=50 algo.batch_size=16 total_steps=250"
    assert train(f"{line} eval.episodes=20")["eval_return"] == 1
    with pytest.raises(ValueError, match="PlainQ is not recurrent"):
        train(f"{line} network=gru")


def test_opening_a_run_imports_its_algorithm_only_with_consent(cli):
    Path("method.py").write_text("from rltrain.algorithms import PPO\nclass Mine(PPO):\n    pass\n")
    train(f"{PPO} algo.kind=method:Mine total_steps=16 run_dir=r")
    del sys.modules["method"]
    Path("method.py").write_text("open('imported', 'w')\n" + Path("method.py").read_text())
    with pytest.raises(ValueError, match=r"algorithm is method:Mine.*trust=true"):
        rltrain.load("r")
    assert [cli(f"{command} r").code for command in ("export", "status", "report")] == [2, 0, 0]
    assert not Path("imported").exists()
    assert "the code of method has changed" in cli("resume r total_steps=32").out and Path("imported").exists()
    del sys.modules["method"]


def test_a_python_counter_in_a_loss_turns_training_eager_and_is_named(only_tracing):
    results = [Parts(f"{PPO} algo.kind=own_code:Warms compile={compiled}") for compiled in ("true", "false")]
    for parts in results:
        parts.iterate(3)
    assert (
        "Warms.loss runs eagerly, which is slower, because self.updates changes"
        in results[0].algorithm.context.compiler.failure
    )
    assert torch.allclose(results[0].weights(), results[1].weights(), atol=1e-6)


@pytest.mark.parametrize("kind", ["Aux", "Hoarder"])
def test_an_algorithm_that_follows_the_rules_stays_compiled(kind, only_tracing):
    parts = Parts(f"{PPO} algo.kind=own_code:{kind} compile=true")
    parts.iterate(3)
    assert parts.algorithm.context.compiler.failure is None and parts.algorithm.context.compiler.builder.count == 3


@pytest.mark.parametrize("stop", [16, slow(32), slow(48)])
@pytest.mark.parametrize("kind", ["Warms", slow("Switches"), slow("Anchored")])
def test_a_resume_is_eager_wherever_the_unbroken_run_is(kind, stop):
    line = f"{PPO} algo.kind=own_code:{kind} compile=true total_steps=64 eval.episodes=0"
    train(f"{line} stop_at_step={stop} run_dir=r")
    resumed = train(f"{line} run_dir=r")
    assert resumed["weights_sha256"] == train(line)["weights_sha256"] and not resumed["inexact_resumes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo=own_code:Aux", "algo=ppo algo.kind=own_code:Aux"),
        ("algo.kind=own_code:Tilts", "is not an algorithm"),
        ("algo=sac env=Pendulum algo.kind=own_code:Aux", "builds on PPO"),
        ("algo.kind=own_code:Warms algo.aux_coef=1", "in a settings class"),
        ("algo.kind=own_code:Aux algo.aux_cof=1", "Did you mean aux_coef?"),
        ("algo.kind=own_code:Aux algo.aux_coef=much", "algo.aux_coef='much' is not allowed"),
        ("algo.kind=own_code:Loose", "as an nn.Parameter"),
        ("algo.kind=__main__:Mine", "defined in the script or notebook"),
    ],
)
def test_mistakes_in_a_users_algorithm_get_a_clear_error(line, message, cli):
    result = cli(f"{QUICK} {line}")
    assert result.code == 2 and message in result.err


def test_an_error_shows_the_users_frames_and_an_idle_network_is_named(cli):
    result = cli(f"{QUICK} {PPO} algo.kind=own_code:Breaks")
    assert result.code == 1 and re.findall(r'File ".*/(.*)", line', result.err) == ["own_code.py"]
    assert "no optimiser trains idle" in cli(f"{QUICK} {PPO} algo.kind=own_code:Forgets total_steps=16").out
    output = cli(f"{QUICK} {PPO} algo.kind=own_code:Misplaced total_steps=16").out
    assert "Misplaced.critic_loss is never called" in output


def test_two_ranks_keep_a_state_each_and_resume_exactly():
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    line = f"{QUICK} {SMALL['ppo']} algo.kind=rrd:RRD env=stateful_envs:Tilted callbacks.t._target_=own_code:Tilts"
    for options in ("run_dir=whole", "run_dir=parts stop_at_step=64", "run_dir=parts"):
        outputs = [rank.wait()[1] for rank in start_ranks(f"{line} total_steps=128 {options}")]
        assert "warning" not in outputs[0] and outputs[1] == "", outputs
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"] is not None
