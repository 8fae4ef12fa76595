"""Settings that cannot fit in memory."""

from pathlib import Path

import gymnasium as gym
import pytest
import torch
from harness import SMALL, train

from rltrain.algorithms import PPO
from rltrain.errors import InputError


class Huge(gym.Env):
    def __init__(self, states=2, actions=2):
        self.observation_space = gym.spaces.Discrete(int(states))
        self.action_space = gym.spaces.Discrete(int(actions))

    def reset(self, *, seed=None, options=None):
        return 0, {}


class Wide(torch.nn.Module):
    def __init__(self, shapes, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(int(size)))

    def forward(self, inputs):
        return inputs["vector"]


class Greedy(PPO):
    def update(self, rollout):
        return {"train/size": torch.empty(2**55).numel()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("network.hidden=[9000,9000]", r"training network.hidden=\[9000, 9000\] needs 2.3 GB"),
        ("algo=dqn algo.n_step=1e7", "Lower algo.n_step"),
        (f"env={__name__}:Huge env.kwargs.states=1e7", "10,000,000 inputs"),
        (f"env={__name__}:Huge env.kwargs.actions=1e6", "1,000,000 outputs"),
        ("algo=sil algo.imitation_batch_size=1e9", "Lower algo.imitation_batch_size"),
        ("algo=qrdqn algo.quantiles=1024 algo.batch_size=1024", "Lower algo.quantiles"),
        (f"network={__name__}:Wide +network.kwargs.size=5e7", r"training [\d,]+ weights needs"),
    ],
)
def test_it_is_refused_in_one_line_and_leaves_nothing(line, message, monkeypatch):
    monkeypatch.setattr("rltrain.runtime.memory.allowed_memory", lambda: 10**9)
    with pytest.raises(InputError, match=message) as caught:
        train(f"env=CartPole preset=plain {line}")
    assert "\n" not in str(caught.value) and not list(Path().iterdir())


def test_an_allocation_that_fails_all_the_same_is_one_line():
    with pytest.raises(InputError, match=r"^this run needs more memory[^\n]*$"):
        train(f"{SMALL['ppo']} env=toy_envs:Match algo.kind={__name__}:Greedy total_steps=16")
