"""A user's encoder, written with only the CPU in mind, on a second device."""

import numpy as np
import pytest
import torch
from harness import SMALL, Parts, train
from simulated_device import simulate
from torch import nn


class HostTensors(nn.Module):
    """Makes its tensors in the ways that ignore the default device, and draws its weights itself."""

    def __init__(self, shapes):
        super().__init__()
        (inputs,) = shapes["vector"]
        self.weight = nn.Parameter(torch.Tensor(inputs, 3).normal_())
        self.register_buffer("offset", torch.from_numpy(np.arange(3, dtype=np.float32)))
        self.scale = torch.from_numpy(np.full(3, 0.5, np.float32)) * torch.ones(3)
        self.shifts = {"last": [torch.ones(3)]}
        self.layer = nn.Linear(3, 3)

    def forward(self, inputs):
        return self.layer(inputs["vector"] @ self.weight + self.offset) * self.scale + self.shifts["last"][0]


class Recurrent(nn.Module):
    """Reads the vector as a sequence."""

    def __init__(self, shapes):
        super().__init__()
        self.lstm = nn.LSTM(1, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, inputs):
        self.lstm.flatten_parameters()
        features = self.lstm(inputs["vector"][..., None])[0][:, -1]
        assert torch.backends.cudnn.enabled, "the other layers must keep cuDNN"
        return features


@pytest.mark.parametrize(
    ("encoder", "algo"),
    [
        ("HostTensors", f"{SMALL['iac']} env=toy_envs:Neighbours"),  # a copy for each agent
        ("Recurrent", f"{SMALL['dqn']} env=CartPole algo.warmup_steps=8 algo.horizon=4"),  # and a target's copy
    ],
    ids=["host tensors", "lstm"],
)
def test_it_trains_on_a_device_to_the_cpus_weights(encoder, algo):
    line = f"{algo} network={__name__}:{encoder} env.backend=sync total_steps=16 eval.episodes=1 eval.max_steps=2"
    assert simulate(train, line)["weights_sha256"] == train(line)["weights_sha256"]


class Normed(torch.nn.Module):
    def __init__(self, shapes, frozen=False):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(shapes["vector"][0], momentum=1).requires_grad_(not frozen)

    def forward(self, inputs):
        return self.norm(inputs["vector"])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_batch_statistics_are_updated_between_rollouts_unless_frozen(algo, frozen):
    own = f"network={__name__}:Normed network.kwargs.frozen={frozen}"
    parts = Parts(f"{SMALL[algo]} env=CartPole preset=plain {own}")
    rollout = parts.collect()
    with torch.no_grad():
        parts.learner.learn(rollout)
    layer = next(each for each in parts.algorithm.modules() if isinstance(each, torch.nn.BatchNorm1d))
    mean = rollout.observation["observation"].mean((0, 1, 2))
    torch.testing.assert_close(layer.running_mean, mean * (not frozen))
    assert not layer.training
