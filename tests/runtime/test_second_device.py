"""Every family of algorithms on the simulated device: the CPU's results, and how often the host waits."""

import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import simulated_device
import torch
from harness import SMALL, Parts, record, rows, train
from recipes import FAMILIES
from simulated_device import counting, simulate
from torch.testing import assert_close

import rltrain
from rltrain.algorithms.on_policy.base import OnPolicy
from rltrain.cli.main import dispatch
from rltrain.collection.collector import Collector
from rltrain.envs.batched.values import to_tensor
from rltrain.learner.learner import Learner
from rltrain.optim.gradient_step import GradientStep
from rltrain.policies.trained import load_trained
from rltrain.runtime import transfers
from rltrain.runtime.randomness import Random
from rltrain.runtime.transfers import all_to_device, host_copy
from rltrain.system.cudnn import cudnn_switches
from rltrain.training import algorithm_checks

# Four rollouts of four steps in two envs. Replay gives one gradient step for each but the first.
SHORT = "env.backend=sync env.num_envs=2 algo.horizon=4 total_steps=32 eval.episodes=1 eval.max_steps=2"
# Collecting four steps takes one copy each way for each. These are the (uploads, downloads, reads) of an update, where
# it has any. See docs/how-to/gpu.md.
UPDATES = {
    "sil": (0, 0, 7),  # two episodes end, and their returns are worked out
    "dqn": (1, 0, 0),  # an image's new frames
    "gail": (1, 0, 0),  # the indices of its terminations
    "mappo": (0, 0, 1),  # it has a target_kl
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
    methods = {"collect": Collector, "learn": Learner, "__call__": GradientStep}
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
    return load_trained(run, "latest", "cpu", trust=True).algorithm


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

    assert {in_order(waits) for waits in calls["collect"]} == {(4, 4, 0)}
    assert calls["__call__"] and not any(calls["__call__"])
    assert in_order(calls["learn"][-1]) == UPDATES.get(algo, (0, 0, 0))


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_limit_gets_the_cpus_price(algo):
    line = f"{SMALL[algo]} {SHORT} env=limit_envs:Throttle constraints.cost=1 total_steps=96"
    train(f"{line} run_dir=cpu")
    simulate(train_in_two_legs, f"{line} run_dir=device")
    assert opened("cpu").limit_cost.price > 0
    assert_close(opened("device").state_dict(), opened("cpu").state_dict())


def collect_from_a_simulator(line):
    parts = Parts(line, simulated_device.device())
    parts.collect()
    found = []
    for horizon in (4, 12):
        with counting() as waits:
            parts.collect(horizon)
        found.append(in_order(waits))
    return found


def test_with_a_simulator_on_the_device_no_step_copies_or_waits():
    short, long = simulate(collect_from_a_simulator, f"{SMALL['ppo']} env=device_envs:Drift")
    assert short == long and short[0] == 0


def collect_images():
    parts = Parts(
        f"{SMALL['a2c']} env=toy_envs:Film env.num_envs=1 env.observation_kind=image", simulated_device.device()
    )
    with patch.object(transfers, "_upload", wraps=transfers._upload) as upload:
        rollout = parts.collect(8)
    pixels = sum(each.numel() for call in upload.call_args_list for each in call.args[0] if each.dtype == torch.uint8)
    sides = [side["observation"] for side in (rollout.observation, rollout.next_observation)]
    assert all(host_copy(side).is_cpu and host_copy(side).equal(side.cpu()) for side in sides)
    return pixels / 16**2, [side[:, 0, 0, 0, 0, 0].tolist() for side in sides]


def test_each_image_is_uploaded_once():
    images, (before, after) = simulate(collect_images)
    assert (before, after) == ([1, 2, 10, 11, 20, 21, 30, 31], [2, 3, 11, 12, 21, 22, 31, 32])
    assert images == 8 + 4  # one to act on after each step, and each episode's final one


def flags_while_acting(run):
    cudnn, found = torch.backends.cudnn, set()
    act = OnPolicy.act

    def watched(*arguments):
        found.add((cudnn.deterministic, cudnn.benchmark))
        return act(*arguments)

    with patch.object(OnPolicy, "act", watched), cudnn_switches(benchmark=True):
        rltrain.load(run).act(np.zeros(4, np.float32))
        dispatch(["eval", run, "episodes=1"])
        return found, (cudnn.deterministic, cudnn.benchmark)


def test_eval_and_load_act_under_trainings_cudnn_flags_and_restore_the_callers():
    train(f"{SMALL['a2c']} env=CartPole total_steps=16 run_dir=r")
    assert simulate(flags_while_acting, "r") == ({(True, False)}, (False, True))


def train_with_a_slow_device():
    """The clock stands still, except that waiting for the device takes 100 seconds."""
    clock = [time.monotonic()]

    def synchronize():
        clock[0] += 100

    with (
        patch("rltrain.training.runner.time", SimpleNamespace(monotonic=lambda: clock[0])),
        patch.object(torch.get_device_module(simulated_device.NAME), "synchronize", synchronize),
    ):
        train(f"{SMALL['a2c']} total_steps=32 eval.episodes=0 run_dir=r")


def test_the_wait_for_an_updates_end_counts_as_updating():
    simulate(train_with_a_slow_device)
    (row,) = rows("r")
    assert row["time/update_seconds"] == pytest.approx(200)
    assert row["time/env_seconds"] + row["time/act_seconds"] == pytest.approx(0)


def read_doubles():
    algorithm = Parts(SMALL["a2c"], simulated_device.device()).algorithm
    weights = algorithm_checks._weights(SimpleNamespace(algorithm=algorithm))
    return {each.dtype.name for each in weights.values()}, to_tensor(0.5, simulated_device.device()).item()


def test_check_and_a_simulators_python_numbers_need_no_float64_on_the_device():
    assert simulate(read_doubles) == ({"float64"}, 0.5)


def upload_and_read_back():
    device = simulated_device.device()
    flags, pixels = np.array([True, False, True]), np.arange(6, dtype=np.uint8).reshape(2, 3)
    groups = [
        {"flags": flags, "pixels": pixels.T},
        {"again": flags, "none": np.zeros((0, 2), "f"), "one": torch.tensor(7)},
    ]
    with counting() as waits:
        first, second = all_to_device(groups, device)
        assert host_copy(first["pixels"]).tolist() == [[0, 3], [1, 4], [2, 5]]
    values = {name: each.tolist() for name, each in (first | second).items()}
    first["pixels"].add_(1)
    return waits, values, host_copy(first["pixels"]).tolist()


def test_arrays_of_any_type_go_up_in_one_copy_and_the_hosts_is_used_only_while_it_is_current():
    waits, values, changed = simulate(upload_and_read_back)
    assert waits == {"uploads": 1}
    flags = [True, False, True]
    assert values == {"flags": flags, "pixels": [[0, 3], [1, 4], [2, 5]], "again": flags, "none": [], "one": 7}
    assert changed == [[1, 4], [2, 5], [3, 6]]


def move_a_stream():
    host, device = Random(0, torch.device("cpu")), Random(1, simulated_device.device())
    host.normal(3)
    device.load(host.save())
    return host.normal(2).tolist(), device.normal(2).tolist()


def test_a_random_stream_that_began_on_the_cpu_goes_on_unchanged_on_a_device():
    on_host, on_device = simulate(move_a_stream)
    assert on_host == on_device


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
        lambda: host.to(tensor.device, non_blocking=True),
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
    assert simulate(break_and_keep_the_rules) == [
        (0, 0, 0),
        (1, 0, 0),
        (1, 0, 1),
        (1, 0, 1),
        (0, 1, 0),
        (0, 0, 1),
        (0, 0, 1),
    ]
