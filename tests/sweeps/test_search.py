"""Searches."""

import re
import shlex
from pathlib import Path

import optuna
import pytest
import yaml
from harness import QUICK, SMALL, InProcess, summary

from rltrain.config.compose import compose

TINY = f"{QUICK} {SMALL['a2c']} env.backend=sync"


SEARCH = f"-m {TINY} env=toy_envs:Counter eval.every=32 total_steps=64 search.seeds=2 'run_dir=s ?%'"


SPACE = "algo.lr='tag(log,interval(1e-5,1e-2))' env.kwargs.length='int(interval(1,50))' network=mlp,gru"


def test_a_search_prunes_continues_and_names_its_winner(cli, in_process, monkeypatch):
    with monkeypatch.context() as killed:
        run = InProcess.run
        killed.setattr(InProcess, "run", lambda self, jobs: 143 if "002" in jobs[0].name else run(self, jobs))
        assert cli(f"{SEARCH} {SPACE} search.trials=8").code == 143
    result = cli(f"{SEARCH} {SPACE} search.trials=8")
    assert result.code == 0 and InProcess.ran[0] == "trial-002_seed-0"

    Path("s ?%").rename("s")
    trials = optuna.load_study(study_name="rltrain", storage="sqlite:///s/study.db").trials
    assert len(trials) == len({trial.params["algo.lr"] for trial in trials}) == 8
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        steps = {summary(f"s/trial-{trial.number:03d}_seed-{seed}")["steps"] for seed in (0, 1)}
        assert (
            steps == {64 if trial.state.name == "COMPLETE" else 32} and trial.value == trial.params["env.kwargs.length"]
        )
    printed = compose(shlex.split(re.search("Best: rltrain (.*)", result.out)[1])).settings
    assert printed == compose(["+experiment=s/best.yaml"]).settings
    assert printed.env.kwargs["length"] == max(trial.value for trial in trials)

    Path("s").rename("s ?%")
    assert cli(f"{SEARCH} {SPACE} search.trials=8").code == 0 and InProcess.ran == []
    assert "another algo.gamma" in cli(f"{SEARCH} {SPACE} algo.gamma=0.5").err


def test_a_search_whose_every_trial_fails_gives_up_and_can_be_run_again(cli, in_process):
    line = f"{SEARCH} env=toy_envs:Faulty env.kwargs.fault=raise env.kwargs.at=25 algo.lr='interval(1e-4,1e-3)'"
    line += " search.trials=4 search.seeds=1"
    result = cli(line)
    assert result.code == 1 and "Mend the cause" in result.out and len(InProcess.ran) == 3
    Path("mended").touch()
    assert "4 trials finished" in cli(line).out


@pytest.mark.parametrize(("algo", "env"), [("ppo", "CartPole"), ("sac", "Pendulum"), ("dqn", "CartPole")])
def test_shipped_search_spaces(algo, env, cli, in_process):
    line = f"-m {QUICK} {SMALL[algo]} env={env} search={algo} search.trials=1 search.seeds=1 total_steps=24 run_dir=s"
    assert cli(line).code == 0
    best = yaml.safe_load(Path("s/best.yaml").read_text())["algo"]
    assert best["batch_size"] == 8 and "gamma" in best  # a fixed key is not searched
