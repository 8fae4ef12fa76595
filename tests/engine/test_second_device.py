"""Every family of algorithms on the simulated device: the CPU's results, and how often the host waits."""

from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import simulated_device
import torch
from harness import SMALL, record, train
from recipes import FAMILIES
from simulated_device import counting, simulate
from torch.testing import assert_close

import rltrain
from rltrain.engine.gradient_step import GradientStep
from rltrain.envs.vector import Step
from rltrain.maths.trees import collect_leaves, tree_map
from rltrain.policy import open_trained
from rltrain.training.collector import Collector
from rltrain.training.learner import Learner
from rltrain.training.rollout_buffer import RolloutBuffer

# Four rollouts of four steps in two envs. Replay gives one gradient step for each but the first.
SHORT = "env.backend=sync env.num_envs=2 algo.horizon=4 total_steps=32 eval.episodes=1 eval.max_steps=2"
# (uploads, downloads, reads) in an acting step, in the rest of a rollout, and in an update. See docs/devices.md.
WAITS = {
    "a2c": ((3, 1, 0), (13, 0, 0), (1, 0, 0)),
    "ppo": ((1, 1, 0), (8, 0, 0), (2, 0, 0)),
    "sil": ((2, 1, 0), (10, 0, 0), (2, 1, 8)),
    "gail": ((3, 1, 0), (13, 0, 0), (3, 0, 0)),
    "dqn": ((4, 1, 0), (14, 0, 0), (12, 10, 0)),
    "rainbow": ((2, 1, 0), (10, 0, 0), (2, 0, 0)),
    "td3": ((1, 1, 0), (8, 0, 0), (2, 0, 0)),
    "sac": ((1, 1, 0), (8, 0, 0), (2, 0, 0)),
    "seac": ((3, 1, 0), (12, 0, 0), (1, 0, 0)),
    "mappo": ((3, 1, 0), (12, 0, 0), (1, 0, 1)),
}


def in_order(waits):
    return tuple(waits.get(kind, 0) for kind in ("uploads", "downloads", "reads"))


def counted(method, calls):
    """Each call adds what it waited for to `calls`."""

    def call(*arguments):
        with counting() as waits:
            result = method(*arguments)
        calls.append(waits)
        return result

    return call


def train_in_two_legs(line):
    """The waits of every call of each method."""
    methods = {"step": Collector, "collect": Collector, "learn": Learner, "__call__": GradientStep}
    calls = {name: [] for name in methods}
    with ExitStack() as stack:
        for name, owner in methods.items():
            stack.enter_context(patch.object(owner, name, counted(getattr(owner, name), calls[name])))
        train(f"{line} stop_at_step=16")
        train(line)
    return calls


def load_and_act(run, observation):
    policy = rltrain.load(run)
    with counting() as waits:
        return [policy.act(observation), policy.act(observation, deterministic=False)], waits


def opened(run):
    return open_trained(run, "latest", "cpu", trust=True).algorithm


def some_observation(spaces):
    for space in spaces.observation_spaces:
        space.seed(0)
    return spaces.join([space.sample() for space in spaces.observation_spaces])


@pytest.mark.parametrize("algo", FAMILIES)
def test_it_trains_resumes_and_loads_with_the_cpus_result_and_a_known_number_of_waits(algo, cli):
    line = f"{SMALL[algo]} {SHORT} {FAMILIES[algo]}"
    if algo == "gail":
        record(cli, f"{SMALL['a2c']} env=device_envs:Gearbox total_steps=16", episodes=2)
    train(f"{line} run_dir=cpu")
    calls = simulate(train_in_two_legs, f"{line} run_dir=device")
    assert "Continuing from step 16." in Path("device/train.log").read_text()
    # Only a CPU folds a convolution's stride into its channels, which adds in another order.
    tolerance = 1e-5 if algo == "dqn" else 0
    expected = opened("cpu")
    assert_close(opened("device").state_dict(), expected.state_dict(), atol=tolerance, rtol=0)

    observation = some_observation(expected.spaces)
    actions, waits = simulate(load_and_act, "device", observation)
    np.testing.assert_equal(actions, load_and_act("cpu", observation)[0])
    assert waits["downloads"] == 2

    steps = sum(map(Counter, calls["step"][:4]), Counter())
    found = calls["step"][0], Counter(calls["collect"][0]) - steps, calls["learn"][-1]
    assert calls["__call__"] and not any(calls["__call__"])
    assert tuple(map(in_order, found)) == WAITS[algo]


def fill_a_rollout():
    """Three steps in two envs, of which the first env's second is truncated."""
    device = simulated_device.device()
    steps = []
    for number in range(3):
        values = torch.full((2, 1), float(number), device=device)
        truncated = torch.tensor([[number == 1], [False]], device=device)
        seen = {"vector": values[..., None] + 1}
        step = Step(seen, seen, values * 10, values < 0, truncated, {"cost": -values}, [])
        steps.append(({"vector": values[..., None]}, values[..., None] * 2, step))
    buffer = RolloutBuffer(3, {})
    with counting() as waits:
        for step in steps:
            buffer.add(*step)
        rollout = buffer.finish(device)
    devices = {tensor.device for tensor in collect_leaves(rollout, [])}
    return tree_map(torch.Tensor.cpu, rollout), devices == {device}, waits


def test_a_rollout_of_steps_from_the_device_is_never_copied_to_or_from_the_host():
    rollout, is_on_device, waits = simulate(fill_a_rollout)
    # The one read is the number of steps that need a bootstrap.
    assert is_on_device and waits == {"reads": 1}
    assert rollout.reward[:, 0, 0].tolist() == [0, 10, 20]
    assert [indices.tolist() for indices in rollout.bootstrap_indices] == [[1, 2, 2], [0, 0, 1]]


def break_and_keep_the_rules():
    tensor, host = torch.ones(2).to(simulated_device.device()), torch.ones(2)
    for mistake in (lambda: tensor + host, lambda: host.add_(tensor[0]), lambda: torch.cat([host, tensor])):
        with pytest.raises(RuntimeError, match="same device"):
            mistake()
    with pytest.raises(TypeError, match="numpy"):
        tensor.numpy()
    found = []
    for allowed in (
        lambda: tensor * host[0],
        lambda: torch.tensor([1.0], device=tensor.device),
        lambda: tensor[torch.tensor([0])],
        lambda: host.copy_(tensor),
        lambda: bool(tensor[0]),
        lambda: tensor[tensor > 0],
    ):
        with counting() as waits:
            allowed()
        found.append(in_order(waits))
    return found


def test_the_simulated_device_refuses_and_counts_as_it_says():
    assert simulate(break_and_keep_the_rules) == [(0, 0, 0), (1, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 1)]
