"""Runs of different code are told apart, and runs of the same code are not."""

import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
from harness import QUICK, SMALL, train
from toy_envs import Counter

import rltrain
from rltrain.analysis.groups import group_runs
from rltrain.analysis.runs import find_runs
from rltrain.state.identity import identity_of

TINY = f"{SMALL['a2c']} total_steps=16 env.backend=sync"
SOURCE = """
from toy_envs import Counter
class Paid(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest
"""


def groups():
    return [(group.label, group.row["runs"], group.row["mean"]) for group in group_runs(find_runs(["runs"]))]


def test_an_edited_reward_splits_a_group_and_a_comment_does_not(cli, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    versions = [SOURCE, SOURCE.replace("1.0,", "(\n1.0  # the pay\n),"), SOURCE.replace("1.0", "2.0")]
    for seed, source in enumerate(versions):
        Path("paid.py").write_text(source)
        sys.modules.pop("paid", None)
        train(f"{TINY} env=paid:Paid seed={seed} run_dir=runs/{seed}")
    (new, *after), (old, *before) = groups()
    assert (after, before) == ([1, 6], [2, 3]) and old.startswith("a2c paid@") and new.startswith("a2c paid@")
    assert "The code of paid has changed since training" in cli("eval runs/0").out
    assert "changed" not in cli("eval runs/2").out
    del sys.modules["paid"]


def test_a_closure_names_its_group_unless_it_holds_the_seed():
    def run(seed, length):
        line = f"{QUICK} {TINY} seed={seed} run_dir=runs/{seed}"
        rltrain.train(*line.split(), env=lambda: Counter(length + 0 * seed))

    for seed, length in enumerate([2, 2, 5]):
        run(seed, length)
    assert groups() == [("a2c env.length=5", 1, 5), ("a2c env.length=2", 2, 2)]


def in_a_notebook(source):
    names = {"__name__": "__main__", "Counter": Counter}
    exec(source, names)
    return identity_of(names["make"], "env")


def test_every_way_of_giving_an_env_is_told_apart():
    def pole(gravity=9.8, seed=None, **options):
        env = gym.make("CartPole-v1", **options)
        env.unwrapped.gravity = gravity
        if seed:
            env.reset(seed=seed)
            env.step(0)
        return env

    sources = [lambda: Counter(1), lambda: Counter(2), lambda n=1: Counter(n), lambda n=2: Counter(n)]
    sources += [partial(Counter, 1), partial(Counter, 2), partial(Counter, length=1), Counter(1), Counter(2)]
    sources += [partial(Counter, Path("a.csv")), partial(Counter, Path("b.csv"))]
    sources += [pole(), pole(gravity=20), pole(max_episode_steps=9), gym.wrappers.ClipReward(pole(), 0, 1)]
    assert len({repr(identity_of(source, "env")) for source in sources}) == len(sources)
    assert identity_of(pole(seed=1), "env") == identity_of(pole(), "env")

    cell = "FEE = 1\ndef pay(): return 2 - FEE\nclass make(Counter):\n def step(self, a): return pay() if a else 0"
    edits = [cell, cell.replace("FEE = 1", "FEE = 3"), cell.replace("2 -", "2 +"), cell.replace("if a", "if not a")]
    assert len({repr(in_a_notebook(each)) for each in edits}) == 4
    laid_out = cell.replace("return 2 - FEE", "\n 'The pay.'\n return (2 -  # less the fee\n FEE)")
    assert in_a_notebook("\n\n" + laid_out) == in_a_notebook(cell)
