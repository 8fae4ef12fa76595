"""What every release stored still acts and learns as that release recorded.

scripts/tools/store_runs.py makes the records.
"""

import copy
import csv
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from harness import STORED, InProcess, read_checkpoint, rows, settings, slow, summary

import rltrain
from rltrain.analysis.runs import find_runs
from rltrain.config.composer import sources
from rltrain.envs.backends.native import MujocoSource
from rltrain.envs.restore.history import ActionLog
from rltrain.evaluation.scorer import Scorer
from rltrain.export.raw_policy import RawPolicy
from rltrain.runs.folder import RunFolder
from rltrain.runs.migrations.upgrade import Stored, upgrade
from rltrain.seeding import derive_env_seed, derive_seed
from rltrain.spaces.agents import find_entry
from rltrain.spaces.nested import pick
from rltrain.state.encoding import digest

RECORDS = sorted(STORED.glob("format_*/*.json"))
RUNS = [path for path in RECORDS if (path.with_suffix("") / "config.yaml").exists()]
FORMATS = sorted(STORED.glob("format_*"))
# Another processor rounds differently, and a few gradient steps make that larger.
CLOSE = {"rel": 2e-3, "abs": 2e-5}


def label(path):
    return f"{path.parent.name}/{path.stem}"


def unpack(path):
    """Copy the stored folder to `r`, with the datasets that it may name. Returns its record."""
    shutil.copytree(path.with_suffix(""), "r")
    shutil.copytree(path.parent / "datasets", "datasets")
    return json.loads(path.read_text())


def skip_without_its_backend():
    env = RunFolder("r").read_config()["env"]
    if env["backend"] == "native" and env["id"] in MujocoSource.ids:
        pytest.importorskip("mujoco.batch")


def numbers(value):
    if isinstance(value, dict):
        return [number for key in sorted(value) for number in numbers(value[key])]
    if isinstance(value, list):
        return [number for part in value for number in numbers(part)]
    return np.ravel(value).tolist()


def assert_acts_as_recorded(inputs, actions):
    for mode, expected in actions.items():
        policy = rltrain.load("r", trust=True)
        found = [policy.act(*each, deterministic=mode == "deterministic") for each in inputs]
        assert numbers(found) == pytest.approx(numbers(expected), **CLOSE), mode


def assert_what_is_exported_acts_as_recorded(arguments, action):
    """The module that ONNX is made of. Writing the file takes seconds, and does not depend on the format."""
    policy = RawPolicy(rltrain.load("r", trust=True)._algorithm)
    observation, info = arguments
    inputs = policy.examples(1)
    for prefix, parts, seen in zip(policy.prefixes, policy.parts, policy.spaces.split(observation)):
        for part in parts:
            inputs[prefix + part.name][0] = torch.tensor(pick(seen, part.path))
    if "action_mask" in inputs:
        inputs["action_mask"][0] = torch.tensor(find_entry("action_mask", observation, info))
    outputs = policy(*inputs.values())[: sum(len(codec.parts) for codec in policy.spaces.actions)]
    assert numbers([each.numpy() for each in outputs]) == pytest.approx(numbers(policy.spaces.split(action)), **CLOSE)


def weights():
    """Without the normalisers' floors, which the earliest records do not count."""
    tensors = rltrain.load("r", trust=True)._algorithm.state_dict()
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(".floor")}


def play_the_earlier_episode(monkeypatch):
    """In formats 1 and 2, the run's seed and the step picked an evaluation's episode. The records hold its scores."""
    play, seed_of = Scorer._play, ActionLog.seed.fget

    def play_by_step(scorer, _, progress):
        return play(scorer, derive_seed(scorer.settings.seed, "evaluation", progress.steps), progress)

    def seed_by_env(log):
        return derive_env_seed(*log.stream, log.reseeds) if log.factory.evaluating else seed_of(log)

    monkeypatch.setattr(Scorer, "_play", play_by_step)
    monkeypatch.setattr(ActionLog, "seed", property(seed_by_env))
    monkeypatch.setattr("rltrain.evaluation.episodes._env_seed", lambda seed: derive_seed(seed, "envs", 0))


@pytest.mark.parametrize("path", RUNS, ids=label)
def test_a_stored_run_acts_and_continues_as_recorded(path, cli, monkeypatch):
    record = unpack(path)
    before = weights()
    stored = read_checkpoint(max(Path("r/checkpoints").glob("step_*")))["weights"]
    assert digest(stored) == summary("r")["weights_sha256"]
    # A migration adds the floor of an earlier format to a normaliser's variance.
    assert all(torch.equal(tensor, stored[name]) for name, tensor in before.items() if not name.endswith(".variance"))
    assert_acts_as_recorded(record["inputs"], record["actions"])
    assert cli("eval r at=best trust=true").code == 0
    assert_what_is_exported_acts_as_recorded(record["inputs"][0], record["actions"]["deterministic"][0])

    skip_without_its_backend()
    if path.parent.name in ("format_1", "format_2"):
        play_the_earlier_episode(monkeypatch)
    expected = record["continued"]
    continuing = f"Continuing from step {summary('r')['steps']}"
    result = cli(f"resume r {expected['change']}")
    assert result.code == 0 and continuing in result.out and "new episodes" not in result.out
    assert summary("r")["changes"] == []
    if label(path) == "format_1/sil":  # that release filled a batch with repeats while few steps were stored
        return
    for found, recorded in zip([row for row in rows("r") if row["step"] > 32], expected["rows"], strict=True):
        assert {tag: found[tag] for tag in recorded} == pytest.approx(recorded, **CLOSE)
    change = torch.cat([(after - before[name]).flatten() for name, after in weights().items() if after.dim()])
    counts = [(after - before[name]).item() for name, after in weights().items() if not after.dim()]
    assert np.linalg.norm([change.norm(), *counts]) == pytest.approx(expected["distance"], **CLOSE)
    assert_acts_as_recorded(record["inputs"], expected["actions"])


@pytest.mark.parametrize(
    "path", [path if label(path) == "format_1/sac_masks" else slow(path) for path in RUNS], ids=label
)
def test_a_stored_run_exports(path, cli):
    unpack(path)
    assert "it matches the checkpoint" in cli("export r trust=true").out


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_stored_runs_are_reported_and_a_new_one_joins_its_group(folder, cli, monkeypatch):
    monkeypatch.setattr("rltrain.cli.report._save_curves", lambda *_: {})  # which takes seconds for each env
    shutil.copytree(folder, "runs")
    command = json.loads((folder / "td3.json").read_text())["command"]
    rltrain.train(*command.split(), "seed=1", "run_dir=runs/new")
    assert cli("report runs").code == 0
    lines = Path("report/runs.csv").read_text(encoding="utf-8-sig").splitlines()
    reported = {row["run"]: row for row in csv.DictReader(lines)}
    assert {reported[f"runs/{path.stem}"]["left_out_because"] for path in RUNS if path.parent == folder} == {""}
    assert all(len(run.history) for run in find_runs(["runs"]) if not run.note)
    assert reported["runs/new"]["settings"] == reported["runs/td3"]["settings"]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_folder_that_is_only_read_stays_as_it_was_and_serves_as_a_start(cli, monkeypatch):
    play_the_earlier_episode(monkeypatch)
    unpack(STORED / "format_1" / "sac.json")
    before = files("r")
    assert cli("+experiment=r/config.yaml run_dir=again").code == 0
    assert rows("again")[-1]["eval/return"] == pytest.approx(rows("r")[-1]["eval/return"], **CLOSE)
    assert cli("+experiment=r/config.yaml init_from=r seed=1 total_steps=1 run_dir=next").code == 0
    seen = np.ones(3, np.float32)
    assert rltrain.load("next").act(seen) == rltrain.load("r").act(seen)
    assert files("r") == before


@pytest.mark.parametrize(("change", "best_step"), [("", 32), ("eval.seed=1", 48)])
def test_an_earlier_best_competes_with_new_scores_unless_the_episodes_are_changed(change, best_step, cli, monkeypatch):
    unpack(STORED / "format_2" / "sac.json")
    metrics = Scorer._metrics
    monkeypatch.setattr(Scorer, "_metrics", lambda *given, **named: metrics(*given, **named) | {"eval/return": -1e6})
    assert cli(f"resume r total_steps=48 {change}").code == 0
    assert read_checkpoint(Path("r/checkpoints/best.safetensors"))["steps"] == best_step
    assert cli("eval r at=32").code == 0


def test_a_kill_at_any_write_of_the_first_resume_loses_nothing(cli, monkeypatch):
    """Its replay is converted, and the old chunks go with the last old checkpoint."""
    unpack(STORED / "format_1" / "dqn_frames.json")
    change = "total_steps=48 checkpoint.keep=1"
    shutil.copytree("r", "whole")
    states = []

    def copy_first(original):
        def changing(*arguments, **options):
            states.append(shutil.copytree("whole", f"killed{len(states)}"))
            return original(*arguments, **options)

        return changing

    with monkeypatch.context() as patches:
        for name in ("replace", "unlink"):
            patches.setattr(os, name, copy_first(getattr(os, name)))
        cli(f"resume whole {change} trust=true")
    assert len(states) > 8
    for folder in states:
        assert cli(f"resume {folder} {change}").code == 0
        assert summary(folder)["weights_sha256"] == summary("whole")["weights_sha256"], folder


@pytest.fixture
def new_defaults(monkeypatch):
    """As a later release may ship them."""
    read_yaml = sources.read_yaml

    def changed(path):
        values, text = read_yaml(path)
        if path.name == "_on_policy.yaml":
            values |= {"value_coef": 0.123, "normalize_advantage": False}
        elif "preset" in path.parts and "algo" in values:
            values["algo"]["gamma"] = 0.5
        elif path.name == "mujoco.yaml" and "wrappers" in path.parts:
            values = {"clip_reward": {}}
        return values, text

    monkeypatch.setattr(sources, "read_yaml", changed)
    monkeypatch.setattr(sources.Repository, "installed", {})


def test_the_same_command_continues_a_stored_run_with_its_own_values(cli, new_defaults):
    record = unpack(STORED / "format_1" / "ppo.json")
    skip_without_its_backend()
    assert settings(record["command"]).algo["value_coef"] == 0.123
    assert cli(f"{record['command']} {record['continued']['change']} run_dir=r").code == 0
    assert_acts_as_recorded(record["inputs"], record["continued"]["actions"])


@pytest.mark.parametrize("sweep", ["grid", "search"])
def test_a_stored_sweep_keeps_the_defaults_that_it_began_with(sweep, cli, in_process, new_defaults):
    command = unpack(STORED / "format_1" / f"{sweep}.json")["command"]
    assert cli(f"{shlex.join(command.split())} run_dir=r").code == 0
    configs = [RunFolder(path.parent).read_config()["algo"] for path in Path("r").glob("*/config.yaml")]
    assert len(configs) == {"grid": 2, "search": 3}[sweep]
    assert len({(algo["value_coef"], algo["gamma"], algo["normalize_advantage"]) for algo in configs}) == 1


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_stored_grid_continues(folder, cli, in_process):
    command = unpack(folder / "grid.json")["command"]
    shutil.copytree("r/seed-1", "alone")
    result = cli(f"{command} run_dir=r")
    assert result.code == 0 and "0 skipped, 2 resumed, 0 started" in result.out
    assert "Continuing from step 16" in cli("resume alone").out
    assert summary("r/seed-1")["weights_sha256"] == summary("alone")["weights_sha256"]


@pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)
def test_a_stored_search_continues(folder, cli, in_process):
    command = unpack(folder / "search.json")["command"]
    result = cli(f"{shlex.join(command.split())} run_dir=r")
    assert result.code == 0 and InProcess.ran == ["trial-002_seed-0"] and "3 trials finished" in result.out


@pytest.mark.parametrize("path", RUNS, ids=label)
def test_a_stored_run_of_a_users_subclass_gains_its_bases_new_keys(path):
    config = yaml.safe_load((path.with_suffix("") / "config.yaml").read_text())
    own = copy.deepcopy(config)
    own["algo"] |= {"kind": "mine:Mine", "name": "mine"}
    for each in (config, own):
        upgrade(Stored(each), config["format_version"])
    assert own["algo"].keys() == config["algo"].keys()


def test_a_users_subclass_of_ppo_opens_without_a_key_that_ppo_has_gained(cli):
    unpack(STORED / "format_2" / "ppo_subclass.json")
    config = Path("r/config.yaml")
    config.write_text(without := config.read_text().replace("  critic_max_grad_norm: null\n", ""))
    assert "critic_max_grad_norm" not in without and cli("resume r total_steps=48 trust=true").code == 0
    assert "as it was saved" not in str(summary("r")["inexact_resumes"])


def test_a_users_class_that_only_resembles_a_shipped_one_does_not_gain_its_keys(cli):
    line = "algo=ppo algo.kind=changed_code:Resembles env=CartPole preset=plain algo.horizon=2 eval.episodes=0"
    assert cli(f"{line} total_steps=32 threads=1 compile=false run_dir=r").code == 0
    assert cli("resume r total_steps=64").code == 0 and summary("r")["changes"] == []
