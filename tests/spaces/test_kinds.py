"""An array is a picture or a map of codes, by what it shows."""

import gymnasium as gym
import numpy as np
import pytest
from harness import make, train

from rltrain.envs.building.description import probe_spaces
from rltrain.envs.factory import EnvFactory
from rltrain.networks.factory import choose_encoder


class Board(gym.Env):
    """It is blank for `blank` steps. Then its last cell holds one of `values`, and the action must say which."""

    action_space = gym.spaces.Discrete(2)
    steps_taken = 0

    def __init__(self, shape=(20, 20), values=(3, 4), blank=0, first_cell=0, top=255, dtype="uint8"):
        self.observation_space = gym.spaces.Box(0, top, tuple(shape), dtype)
        self.values, self.blank, self.first_cell = values, blank, first_cell

    def show(self):
        self.answer = int(self.np_random.integers(2))
        board = np.zeros_like(self.observation_space.low)
        if self.age >= self.blank:
            board.flat[[0, -1]] = self.first_cell, self.values[self.answer]
        return board

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.show(), {}

    def step(self, action):
        Board.steps_taken += 1
        reward = float(action == self.answer and self.age >= self.blank)
        self.age += 1
        return self.show(), reward, False, self.age == self.blank + 8, {}


def boards(num_envs, **kwargs):
    return gym.vector.SyncVectorEnv([lambda: Board(**kwargs)] * num_envs)


@pytest.mark.parametrize("name", ["Board", "boards"])
@pytest.mark.parametrize(
    ("kwargs", "kind"),
    [
        ({}, "grid"),
        ({"top": 9}, "grid"),
        ({"first_cell": 255}, "grid"),
        ({"shape": (48, 48, 3), "blank": 5}, "grid"),
        ({"shape": (3, 20, 20), "dtype": "int64"}, "grid"),
        ({"blank": 999}, "grid"),
        ({"values": (90, 200)}, "image"),
        ({"values": (255, 255), "blank": 1}, "image"),
        ({"values": (90, 200), "blank": 30}, "image"),
        ({"shape": (20, 20, 3), "blank": 999}, "image"),
    ],
)
def test_an_arrays_values_decide_whether_it_is_an_image_or_a_grid(name, kwargs, kind):
    with make(EnvFactory(f"{__name__}:{name}", kwargs), "sync" if name == "Board" else "batched") as envs:
        assert envs.spaces.images[0].kind == kind


@pytest.mark.parametrize(
    ("kwargs", "options"),
    [({"values": (90, 200)}, {}), ({"shape": (7, 7, 3)}, {}), ({"blank": 5}, {"is_hardware": True})],
)
def test_no_step_is_taken_without_need_or_on_real_hardware(kwargs, options, monkeypatch):
    monkeypatch.setattr(Board, "steps_taken", 0)
    probe_spaces(EnvFactory(f"{__name__}:Board", kwargs, **options))
    assert Board.steps_taken == 0


@pytest.mark.parametrize(
    ("kwargs", "encoder"),
    [
        ({"shape": (40, 40)}, "impala_cnn"),
        ({"shape": (44, 44)}, "nature_cnn"),
        ({"shape": (40, 40), "values": (90, 200)}, "nature_cnn"),
    ],
)
def test_a_grid_gets_a_network_that_sees_its_last_cell(kwargs, encoder):
    assert choose_encoder("auto", probe_spaces(EnvFactory(f"{__name__}:Board", kwargs))) == encoder


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["[20,20]", "[3,30]"])
def test_small_codes_are_learned_by_default(shape):
    line = f"env={__name__}:Board env.kwargs={{shape:{shape},blank:2}} total_steps=16384 eval.episodes=8"
    assert train(line)["eval_return"] == 8
