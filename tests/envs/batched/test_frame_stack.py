"""A simulator's stacked frames are those of single copies under the same wrapper."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from harness import SMALL, assert_resumes_exactly, make, train

import rltrain
from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError

MODES = ("NextStep", "SameStep", "Disabled")


def played(name, **kwargs):
    """Return, for each env, the fields before and after each of its first steps."""
    transitions = [[], [], []]
    with make(EnvFactory(name, kwargs, {"frame_stack": {"frames": 3}}), "auto", 3) as envs:
        observation = envs.reset(0)
        while min(map(len, transitions)) < 9:
            actions = np.array([[[(len(done) + env) % 3 > 0]] for env, done in enumerate(transitions)])
            step = envs.step(actions.astype(np.int64))
            for env in np.flatnonzero(np.ones(3) if step.valid is None else step.valid):
                sides = observation, step.next_observation
                transitions[env].append([[side[key][env, 0].tolist() for key in sorted(side)] for side in sides])
            observation = step.observation
    return [own[:9] for own in transitions]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *(("vector", {"env": "simulators:Ladder", "mode": mode}) for mode in MODES),
        ("Ladders", {"final": "final_obs"}),
        ("AskedToReset", {}),
    ],
)
def test_a_simulator_gives_the_stacks_of_single_copies(name, kwargs):
    stacks = played(f"simulators:{name}", **kwargs)
    assert stacks == played("simulators:Ladder")
    assert [after[0] for _, after in stacks[0][:4]] == [[0, 0, 1], [0, 1, 3], [1, 3, 5], [0, 0, 1]]


@pytest.mark.parametrize("mode", MODES)
def test_parts_are_stacked_each_with_its_own_padding_and_the_mask_is_the_latest(mode):
    assert played("simulators:vector", env=f"{__name__}:Parts", mode=mode) == played(f"{__name__}:Parts")


def test_it_resumes_exactly_and_its_policy_takes_a_stack(capsys):
    assert_resumes_exactly(f"{SMALL['a2c']} env=simulators:Saved wrappers.frame_stack.frames=40", capsys)
    assert rltrain.load("whole").act({"policy": np.zeros((40, 1), "f")}) in (0, 1)


def test_a_wrapper_after_the_stack_is_refused():
    later = "+wrappers.frame_stack={} wrappers.later._target_=gymnasium.wrappers.vector:ClipReward"
    with pytest.raises(InputError, match="stacked last"):
        train(f"{SMALL['a2c']} env=simulators:Saved {later}")


class Parts(gym.Env):
    """Has a Box that does not hold 0, a Discrete that does not start there, and a mask."""

    observation_space = Dict(age=Box(5, 9, (2,)), turn=Discrete(4, start=2), action_mask=MultiBinary(3))
    action_space = Discrete(3)

    def see(self):
        mask = np.int8([1, 1, self.age % 2])
        return {"age": np.full(2, 6 + self.age, "f"), "turn": 2 + self.age, "action_mask": mask}

    def reset(self, seed=None, options=None):
        self.age = 0
        return self.see(), {}

    def step(self, action):
        self.age += 1
        return self.see(), 0.0, False, self.age == 3, {}
