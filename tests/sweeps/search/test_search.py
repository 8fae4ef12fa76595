"""Searches."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from harness import QUICK, ROOT, SMALL, STORED, InProcess, summary

from rltrain.config.compose import compose
from rltrain.config.keys import flatten
from rltrain.runs.folder import RunFolder
from rltrain.sweeps.search.search import Search
from rltrain.sweeps.search.study import open_study

TINY = f"{QUICK} {SMALL['a2c']} env.backend=sync"


SEARCH = f"-m {TINY} env=toy_envs:Counter eval.every=32 total_steps=64 search.seeds=2 'run_dir=s ?%'"


SPACE = "algo.lr='tag(log,interval(1e-5,1e-2))' env.kwargs.length='int(interval(1,50))' network=mlp,gru"


def test_a_search_prunes_continues_and_names_its_winner(cli, in_process, monkeypatch):
    with monkeypatch.context() as killed:
        run = InProcess.run
        killed.setattr(InProcess, "run", lambda self, jobs: 143 if "002" in jobs[0].name else run(self, jobs))
        assert cli(f"{SEARCH} {SPACE} search.trials=6").code == 143
    result = cli(f"{SEARCH} {SPACE} search.trials=6")
    assert result.code == 0 and InProcess.ran[0] == "trial-002_seed-0"

    Path("s ?%").rename("s")
    with open_study(Path("s")) as study:
        trials = study.trials
    assert len(trials) == len({trial.params["algo.lr"] for trial in trials}) == 6
    assert {trial.state.name for trial in trials} == {"COMPLETE", "PRUNED"}
    for trial in trials:
        steps = {summary(f"s/trial-{trial.number:03d}_seed-{seed}")["steps"] for seed in (0, 1)}
        assert (
            steps == {64 if trial.state.name == "COMPLETE" else 32} and trial.value == trial.params["env.kwargs.length"]
        )
    Path("s").rename("s ?%")
    printed = compose(shlex.split(re.search("Best: rltrain (.*)", result.out)[1])).settings
    assert printed.env.kwargs["length"] == max(trial.value for trial in trials)

    assert cli(f"{SEARCH} {SPACE} search.trials=6").code == 0 and InProcess.ran == []
    assert "another algo.gamma" in cli(f"{SEARCH} {SPACE} algo.gamma=0.5").err


@pytest.mark.slow
def test_a_search_whose_every_trial_fails_gives_up_and_can_be_run_again(cli, in_process):
    line = f"{SEARCH} env=toy_envs:Faulty env.kwargs.fault=raise env.kwargs.at=25 algo.lr='interval(1e-4,1e-3)'"
    line += " search.trials=4 search.seeds=1"
    result = cli(line)
    assert result.code == 1 and "Mend the cause" in result.out and len(InProcess.ran) == 3
    Path("mended").touch()
    assert "4 trials finished" in cli(line).out


@pytest.mark.parametrize(("algo", "env"), [("ppo", "CartPole"), ("sac", "Pendulum"), ("dqn", "CartPole")])
def test_shipped_search_spaces(algo, env, cli, in_process):
    line = f"-m {QUICK} {SMALL[algo]} env={env} search={algo} search.trials=1 search.seeds=1 run_dir=s"
    assert cli(f"{line} total_steps=24 eval.max_steps=5").code == 0
    best = yaml.safe_load(Path("s/best.yaml").read_text())["algo"]
    assert best["batch_size"] == 8 and "gamma" in best  # a fixed key is not searched


@pytest.fixture
def edit_conf(monkeypatch):
    """Stands for a later release, whose conf/ has other defaults."""
    conf = shutil.copytree(ROOT / "conf", Path("later_conf").resolve())
    for module in ("sources", "loader"):
        monkeypatch.setattr(f"rltrain.config.composer.{module}.CONF", conf)

    def edit(name, changes):
        header = "# @package _global_\n" * (conf / name).read_text().startswith("# @package _global_")
        values = yaml.safe_load((conf / name).read_text())
        for key, value in changes.items():
            section, _, rest = key.partition("/")
            (values.setdefault(section, {}) if rest else values)[rest or section] = value
        monkeypatch.setattr("rltrain.config.composer.sources.Repository.installed", {})
        (conf / name).write_text(header + yaml.safe_dump(values, sort_keys=False))

    return edit


def differing_keys(first, second):
    old, new = (flatten(RunFolder(folder).read_config()) for folder in (first, second))
    return {key for key in old | new if old.get(key) != new.get(key)} - {"cuda_graphs"}  # which changes no learning


def test_the_stored_search_keeps_its_defaults_when_they_change(cli, in_process, edit_conf):
    shutil.copytree(STORED / "format_1" / "search", "s")
    command = json.loads((STORED / "format_1" / "search.json").read_text())["command"]
    edit_conf("train.yaml", {"eval/deterministic": False, "network/layer_norm": True, "env/reseed_every": 7})
    edit_conf("algo/a2c.yaml", {"optimizer": "adam", "critic_lr": 0.1})
    wrappers = {"normalize_observation": {"clip": 5.0}, "frame_stack": {"frames": 2}}
    edit_conf("preset/a2c/classic_control.yaml", {"algo/gae_lambda": 0.5, "wrappers": wrappers})
    assert compose(["algo=a2c"]).settings.algo["gae_lambda"] == 0.5

    result = cli(f"{shlex.join(command.split())} run_dir=s")
    assert result.code == 0 and InProcess.ran == ["trial-002_seed-0"], result.err
    assert differing_keys("s/trial-000_seed-0", "s/trial-002_seed-0") == {"algo.lr"}
    winner = compose(["+experiment=s/best.yaml"]).settings
    assert not Path("s/best_2.yaml").exists() and winner.algo["gae_lambda"] == 0.95
    assert winner.model_dump()["wrappers"] == RunFolder("s/trial-000_seed-0").read_config()["wrappers"]


def test_a_released_trial_whose_start_was_cut_short_counts_as_failed(cli, in_process):
    shutil.copytree(STORED / "format_1" / "search", "s")
    with open_study(Path("s")) as study:
        study.ask()
    command = json.loads((STORED / "format_1" / "search.json").read_text())["command"]
    result = cli(f"{shlex.join(command.split())} run_dir=s")
    assert result.code == 0 and "1 failed" in result.out


def test_a_search_keeps_the_budget_seeds_and_shipped_space_that_it_took_from_defaults(cli, in_process, edit_conf):
    line = f"-m {SMALL['ppo']} env=toy_envs:Counter env.backend=sync threads=1 device=cpu search=ppo run_dir=s"
    edit_conf("train.yaml", {"total_steps": 64, "search/seeds": 1})
    edit_conf("search/ppo.yaml", {"space": {"algo.lr": "interval(1e-4,2e-4)", "algo.gamma": "choice(0.9,0.95)"}})
    assert cli(f"{line} search.trials=1").code == 0

    edit_conf("train.yaml", {"total_steps": 128, "search/seeds": 2, "eval/episodes": 3})
    edit_conf("search/ppo.yaml", {"space": {"algo.lr": "interval(0.1,0.2)", "algo.clip_range": "choice(0.3,0.4)"}})
    assert cli(f"{line} search.trials=2").code == 0 and InProcess.ran == ["trial-001_seed-0"]
    differing = differing_keys("s/trial-000_seed-0", "s/trial-001_seed-0")
    assert differing - {"algo.gamma", "search.seeds"} == {"algo.lr"}
    new = RunFolder("s/trial-001_seed-0").read_config()
    assert 1e-4 <= new["algo"]["lr"] <= 2e-4 and new["algo"]["gamma"] in (0.9, 0.95)
    assert (new["total_steps"], new["eval"]["every"], new["eval"]["episodes"]) == (64, 16, 10)
    assert "another algo.gamma" in cli(f"{line} search.trials=3 algo.gamma=0.5").err


def test_auto_is_settled_anew_for_each_trial_of_a_continued_search(cli, in_process):
    """A rollout of 32 steps is 32 for one env and 4 for eight."""
    line = f"-m {QUICK} algo=a2c env=toy_envs:Counter env.num_envs=1,8 total_steps=32 search.seeds=1 run_dir=s"
    assert cli(f"{line} search.trials=1").code == 0 and cli(f"{line} search.trials=2").code == 0
    assert {RunFolder(path).read_config()["algo"]["horizon"] for path in Path("s").glob("trial-*")} == {4, 32}


def test_a_search_keeps_its_defaults_when_its_trials_folders_are_gone(cli, in_process, edit_conf):
    line = f"-m {TINY} env=toy_envs:Counter algo.lr='interval(1e-4,1e-3)' total_steps=16 search.seeds=1 run_dir=s"
    assert cli(f"{line} search.trials=1").code == 0
    shutil.move("s/trial-000_seed-0", "first")
    edit_conf("train.yaml", {"env/reseed_every": 7})
    assert cli(f"{line} search.trials=2").code == 0
    assert differing_keys("first", "s/trial-001_seed-0") == {"algo.lr"}


LENGTHS = f"-m {TINY} env=toy_envs:Counter total_steps=32 eval.every=16 search.seeds=1 jobs=2"


def test_a_search_trains_no_setting_twice_and_ends_with_its_space(cli, in_process):
    result = cli(f"{LENGTHS} env.kwargs.length=3,1,4,2 search.trials=9 run_dir=s")
    lengths = [RunFolder(path).read_config()["env"]["kwargs"]["length"] for path in Path("s").glob("trial-*")]
    assert result.code == 0 and sorted(lengths) == [1, 2, 3, 4]
    assert "every setting" in result.out and "length: 4" in Path("s/best.yaml").read_text()


@pytest.mark.slow
def test_a_search_that_is_killed_after_every_verdict_makes_the_trials_of_an_unbroken_one(cli, in_process, monkeypatch):
    def trials(root):
        with open_study(Path(root)) as study:
            return [(trial.params, trial.state, trial.intermediate_values) for trial in study.trials]

    def tell_and_die(*arguments):
        tell(*arguments)
        raise KeyboardInterrupt

    line = f"{LENGTHS} env.kwargs.length='int(interval(1,40))' search.trials=6"
    assert cli(f"{line} run_dir=whole").code == 0
    tell = Search._tell
    monkeypatch.setattr(Search, "_tell", tell_and_die)
    assert [cli(f"{line} run_dir=killed").code for _ in range(7)] == [130] * 6 + [0]
    assert trials("killed") == trials("whole")
