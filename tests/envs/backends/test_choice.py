"""When `auto` takes workers."""

import sys
import threading
from pathlib import Path

import gymnasium as gym
import pytest
import torch
import toy_envs
from harness import QUICK, SMALL, make, rows

import rltrain
from rltrain.envs.backends import choice
from rltrain.envs.backends.choice import Usage, choose_source, seconds_saved
from rltrain.envs.factory import EnvFactory
from rltrain.envs.given import GivenEnv

ARGUMENTS = f"{QUICK} {SMALL['a2c']} threads=2 eval.episodes=0 total_steps=32 run_dir=r".split()
SCRIPT = """
from toy_envs import Counter
LENGTH = 4
ENDS = []

class Plain(Counter):
    def __init__(self):
        super().__init__(LENGTH)

class Logs(Counter):
    def step(self, action):
        if self.count == 30:
            ENDS.append(self.count)
        return super().step(action)
"""


@pytest.fixture
def worth_workers(monkeypatch):
    monkeypatch.setattr(choice, "_seconds_per_step", lambda *_: 1e-4)
    monkeypatch.setattr(choice, "START_SECONDS", 0)


@pytest.fixture
def script(monkeypatch):
    """Return a new `__main__` module that has run SCRIPT."""
    monkeypatch.setitem(sys.modules, "__main__", module := type(sys)("__main__"))
    exec(SCRIPT, vars(module))
    return module


def chosen(env):
    given = GivenEnv(env)
    source = choose_source("auto", EnvFactory(given.id, given=given), 4, 2, 60, Usage(10**6, []))
    return source.backend, source.note


@pytest.mark.parametrize(
    ("seconds", "num_envs", "threads", "steps", "backend"),
    [
        (40e-6, 16, 2, 10**6, "parallel"),
        (40e-6, 16, 2, 10**4, "sync"),
        (40e-6, 16, 1, 10**6, "sync"),
        (40e-6, 1, 2, 10**6, "sync"),
        (2e-6, 16, 2, 10**9, "sync"),
        (5e-3, 16, 2, 10**4, "async"),
    ],
)
def test_workers_are_taken_where_they_repay_their_start(monkeypatch, seconds, num_envs, threads, steps, backend):
    monkeypatch.setattr(choice, "_seconds_per_step", lambda *_: seconds)
    monkeypatch.setattr(choice, "why_not_in_workers", lambda *_: None)
    assert choose_source("auto", EnvFactory("toy_envs:Counter"), num_envs, threads, 60, Usage(steps)).backend == backend


def test_the_saving_is_what_the_largest_share_is_spared():
    # Of 5 envs, 3 stay in the largest share. That saves 2 ms less 25 µs in each of 1,000 steps, and costs 1.5 s.
    assert seconds_saved(1e-3, 5, 2, 5000) == pytest.approx(0.475)


def test_a_class_from_the_script_trains_in_workers(worth_workers, script):
    rltrain.train(*ARGUMENTS, env=script.Plain)
    assert "backend: parallel" in Path("r/config.yaml").read_text()
    assert {row["episode/return"] for row in rows("r")} == {4}


def test_a_name_from_the_script_reaches_workers(script):
    with make(EnvFactory("__main__:Plain"), "parallel", 2) as envs:
        assert envs.reset(0)["observation"].tolist() == [[[0]], [[0]]]


def test_an_env_that_writes_to_the_script_stays_with_it(worth_workers, script, capsys):
    rltrain.train(*ARGUMENTS, env=script.Logs)
    assert "in one process, since it changes __main__.ENDS" in capsys.readouterr().out


def test_a_change_that_was_overruled_or_unforeseen_gets_a_warning(script, capsys):
    def lengthen(row):
        script.LENGTH = 9

    rltrain.train(*ARGUMENTS, "env.backend=parallel", "log.every=16", env=script.Plain, callback=lengthen)
    assert "__main__.LENGTH has changed, but each env worker has its own copy" in "".join(capsys.readouterr())


def test_copies_that_count_together_stay_together_in_a_command(worth_workers):
    Path("my_counted.py").write_text(
        "from toy_envs import Counter\n\nclass Counted(Counter):\n    resets = 0\n\n"
        "    def reset(self, **options):\n        type(self).resets += 1\n        return super().reset(**options)\n"
    )
    source = choose_source("auto", EnvFactory("my_counted:Counted"), 4, 2, 60, Usage(10**6))
    assert source.backend == "sync" and "changes Counted.resets" in source.note


@pytest.mark.parametrize(
    ("value", "reason"), [("open('episodes.csv', 'w')", "uses the object"), ("[os.getpid()]", "would find another")]
)
def test_a_command_keeps_an_env_whose_module_would_differ_in_a_worker(worth_workers, value, reason):
    module = f"my_{len(reason)}"
    Path(f"{module}.py").write_text(
        f"import os\nfrom toy_envs import Counter\nVALUE = {value}\n\n"
        "class Reads(Counter):\n    def rare(self):\n        return VALUE\n"
    )
    source = choose_source("auto", EnvFactory(f"{module}:Reads"), 4, 2, 60, Usage(10**6))
    assert source.backend == "sync" and reason in source.note


def test_a_resume_with_a_new_callback_looks_again_at_what_ties_the_env(worth_workers):
    Path("my_graded.py").write_text(
        "import rltrain\nfrom toy_envs import Counter\nLEVEL = 0\n\n"
        "class Graded(Counter):\n    def level(self):\n        return LEVEL\n\n"
        "class Harder(rltrain.Callback):\n    def on_log(self, run, row):\n        global LEVEL\n        LEVEL = 1\n"
    )
    arguments = [*(each for each in ARGUMENTS if "backend" not in each), "env=my_graded:Graded"]
    rltrain.train(*arguments, "stop_at_step=16")
    assert "backend: parallel" in Path("r/config.yaml").read_text()
    rltrain.train(*arguments, "callbacks.harder._target_=my_graded:Harder", allow_changes=True)
    assert "backend: sync" in Path("r/config.yaml").read_text()


def test_an_env_that_uses_torch_has_gradients_off_in_a_worker_as_in_the_trainer():
    Path("my_net.py").write_text(
        "import torch\nfrom toy_envs import Counter\n\nclass WithNet(Counter):\n    def reset(self, **options):\n"
        "        torch.nn.Linear(1, 1)(torch.ones(1)).numpy()\n        return super().reset(**options)\n"
    )
    with torch.no_grad(), make(EnvFactory("my_net:WithNet"), "parallel", 2) as envs:
        assert len(envs.reset(0)["observation"]) == 2


def test_an_env_that_cannot_be_pickled_stays(worth_workers):
    class Locked(toy_envs.Counter):
        locks = (threading.Lock(),)

    assert chosen(Locked)[0] == "sync"


@pytest.mark.slow
@pytest.mark.parametrize("patched", ["the user's module", "a library"])
def test_an_env_that_the_script_has_patched_stays(worth_workers, monkeypatch, patched):
    if patched == "a library":
        monkeypatch.setattr(gym.Wrapper, "step", lambda self, action: (self.env.step(action)[0], 5.0, True, False, {}))
    else:
        monkeypatch.setattr(toy_envs.Counter, "see", lambda self: self.array)
    backend, note = chosen(lambda: gym.Wrapper(toy_envs.Counter()))
    assert backend == "sync" and ("other steps" if patched == "a library" else "would find another") in note


@pytest.mark.slow
def test_an_object_reaches_workers_with_the_changes_made_to_it(worth_workers):
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -1
    assert chosen(env) == ("parallel", "")  # its steps in a worker have been compared with those here
