"""A policy is refused wherever it would mean something else."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from harness import SMALL, train

from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces

UNIT = Box(-1, 1, (2,))


def single(observation=UNIT, action=UNIT, kind="vector"):
    return Spaces("single", ("agent_0",), (observation,), (action,), kinds=({"observation": kind},))


def team(*agents, last_action=UNIT):
    return Spaces("named", agents, (UNIT,) * len(agents), (*[UNIT] * (len(agents) - 1), last_action))


def picture(top):
    return single(Box(0, top, (16, 16), np.uint8), kind="image")


@pytest.mark.parametrize(
    ("trained", "here", "reason"),
    [
        (
            single(),
            single(action=Box(-1, np.float32([1, 3]))),
            "range of action[1] was [-1, 1] in training, and is [-1, 3]",
        ),
        (single(), single(action=Box(-1, 1, (2,), np.int64)), "action was not rounded in training, and is rounded"),
        (single(), single(action=MultiDiscrete([2, 2])), "action was Box(2) in training, and is MultiDiscrete"),
        (single(action=Discrete(3)), single(action=Discrete(3, start=-1)), "was 0 to 2 in training, and is -1 to 1"),
        (single(action=MultiDiscrete([2, 3])), single(action=MultiDiscrete([3, 2])), "action[0] was 0 to 1"),
        (
            single(action=Dict(a=UNIT)),
            single(action=Dict(b=UNIT)),
            "action was made of a in training, and is made of b",
        ),
        (single(Discrete(3)), single(Discrete(3, start=1)), "observation was Discrete(3) in training"),
        (single(MultiDiscrete([2, 3])), single(MultiDiscrete([3, 2])), "observation was MultiDiscrete([2 3])"),
        (single(MultiDiscrete([2, 3])), single(), "observation was MultiDiscrete([2 3])"),
        (single(Box(0, 1, (2, 3))), single(Box(0, 1, (3, 2))), "observation was Box(2x3) in training, and is Box(3x2)"),
        (single(Dict(a=UNIT)), single(Dict(a=UNIT, b=UNIT)), "was made of a in training, and is made of a, b"),
        (picture(255), picture(100), "observation was divided by 255 in training, and is divided by 100"),
        (single(Box(0, 255, (2,), np.uint8)), single(Box(0, 255, (2,))), "was divided by 255 in training"),
        (single(), replace(single(), masked=True), "the action mask was absent in training, and is given"),
        (team("a", "b"), team("b", "a"), "the order of the agents was a, b in training, and is b, a here"),
        (team("a", "b"), team("a", "b", "c"), "the number of agents was 2"),
        (team("a", "b"), team("a", "b", last_action=Box(-1, 1, (1,))), "action of b was Box(2)"),
    ],
)
def test_a_change_of_meaning_is_named(trained, here, reason):
    assert reason in here.misfit(trained)
    assert trained.misfit(here) and here.misfit(here) is None


@pytest.mark.parametrize(
    ("trained", "here"),
    [
        (single(), single(Box(-9, 9, (2, 1), np.float64))),
        (single(action=Box(0, 0.1, (1,))), single(action=Box(0, 0.1, (1,), np.float64))),
        (single(action=Box(-np.inf, np.inf, (1,))), single(action=Box(-3e38, 3e38, (1,)))),
        (single(Dict([("a", UNIT), ("b", Discrete(2))])), single(Dict([("b", Discrete(2)), ("a", UNIT)]))),
        (team("a", "b"), team("left", "right")),
    ],
)
def test_what_changes_no_meaning_fits(trained, here):
    assert here.misfit(trained) is None


class Valve(gym.Env):
    observation_space = UNIT
    widest = 2

    def __init__(self, widest=None):
        self.action_space = Box(0, widest or self.widest, (1,))

    def reset(self, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), float(action[0]), True, False, {}


def test_evaluations_warm_starts_and_resumes_refuse_other_bounds(cli, monkeypatch):
    line = f"{SMALL['a2c']} env={__name__}:Valve env.backend=sync total_steps=32"
    reason = "the range of action was [0, 2] in training, and is [0, 6] here"
    train(f"{line} stop_at_step=1 run_dir=r")
    assert reason in cli("eval r env.kwargs.widest=6").err
    with pytest.raises(InputError, match="the range of action"):
        train(f"{line} eval.kwargs.widest=6")
    with pytest.raises(InputError, match="the range of action"):
        train(f"{line} init_from=r env.kwargs.widest=6")
    monkeypatch.setattr(Valve, "widest", 6)
    assert reason in cli("resume r").err
