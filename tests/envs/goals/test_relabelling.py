"""A relabelled step against the same step of the wrapped env, played with that goal."""

from functools import cache

import goal_envs
import numpy as np
import pytest
import torch
from harness import SMALL, Parts, assert_resumes_exactly, train
from simulated_device import simulate

from rltrain.data.hindsight.goal_evidence import RewardFit, TerminationRule
from rltrain.data.hindsight.goal_steps import ACHIEVED, DESIRED
from rltrain.envs.wrappers.built_in import FrameSkip, clip_reward
from rltrain.errors import InputError

LINE = f"{SMALL['td3']} preset=plain algo.her=true algo.gamma=0.5 algo.warmup_steps=1e6 algo.buffer_size=400"
LINE += " env=goal_envs:Belt"
WRAPPERS = {
    "Charged": goal_envs.Charged,
    "Weighted": goal_envs.Weighted,
    "Millimetres": goal_envs.Millimetres,
    "squashed": goal_envs.squashed,
    "frame_skip": lambda env: FrameSkip(env, 2, False),
    "clip_reward": lambda env: clip_reward(env, 2.5),
    "double": goal_envs.double,
}
BUILT_IN = {"frame_skip": "frames=2", "clip_reward": "limit=2.5"}


def command(kwargs, names):
    options = [f"wrappers.{name}.{BUILT_IN.get(name, f'_target_=goal_envs:{name}')}" for name in names]
    return " ".join([LINE, *(f"env.kwargs.{key}={value}" for key, value in kwargs.items()), *options])


def assert_as_played(line, kwargs, names=(), steps=160):
    @cache
    def played(goal):
        """The reward and the termination of each step, by the place that it began at."""
        env = goal_envs.Belt(**kwargs | {"goal": goal})
        for name in names:
            env = WRAPPERS[name](env)
        env.reset()
        found = {}
        while (place := env.unwrapped.place) < goal_envs.LENGTH:
            found[place] = env.step(0)[1:3]
        return found

    parts = Parts(line)
    while parts.steps < steps:
        parts.iterate()
    algorithm = parts.algorithm
    batch = algorithm.gather(*algorithm.replay.sample(1000, algorithm.random))
    parts.envs.close()
    unit = 1000 if "Millimetres" in names else 1
    place, goal = ((batch.observation[key][:, 0] / unit).tolist() for key in (ACHIEVED, DESIRED))
    pairs = [
        pair for pair in zip(place, goal, batch.reward.tolist(), batch.discount.tolist()) if pair[0] in played(pair[1])
    ]
    assert len(pairs) > 900 and sum(pair[1] < 5 for pair in pairs) > 100  # no real goal is under 5
    for place, goal, reward, discount in set(pairs):
        expected, terminated = played(goal)[place]
        assert (reward, discount == 0) == (pytest.approx(expected, rel=1e-4), terminated), (place, goal)
    return parts


@pytest.mark.parametrize(
    ("kwargs", "names"),
    [
        ({"reads": "key"}, []),
        ({"reads": "dicts"}, []),
        ({"reads": "get"}, []),
        ({"scale": 100, "goal": 20}, []),
        ({"dense": True, "ends": True, "radius": 1.5}, []),
        ({"dense": True, "ends": True, "radius": 2.5, "tells": False}, ["Weighted"]),
        ({"ends": True}, ["Charged", "clip_reward"]),
        ({"goal": 20}, ["Charged", "Weighted"]),
        ({"dense": True}, ["Charged", "squashed", "Weighted"]),
        ({"reads": "key", "dense": True}, ["Millimetres"]),
        ({"reads": "dicts"}, ["Charged", "frame_skip", "clip_reward"]),
        ({"dense": True, "ends": True, "radius": 1.5}, ["Weighted", "Millimetres", "frame_skip", "double"]),
    ],
)
def test_a_step_gets_what_the_wrapped_env_gives_for_its_new_goal(kwargs, names):
    assert_as_played(f"{command(kwargs, names)} env.backend=sync", kwargs, names)


@pytest.mark.slow
def test_relabelled_rewards_are_right_in_worker_processes():
    kwargs, names = {"reads": "dicts", "ends": True}, ["Charged", "clip_reward"]
    assert_as_played(f"{command(kwargs, names)} env.backend=async env.num_envs=3 threads=2", kwargs, names)


@pytest.mark.parametrize(
    ("line", "reads", "names"),
    [
        ("env=goal_envs:TorchBelts", "key", []),
        ("env=simulators:vector env.kwargs={env:goal_envs:Belt,mode:NextStep,reads:dicts}", "dicts", []),
        ("env=goal_envs:wrapped_belts env.kwargs.reads=key", "key", ["double", "squashed"]),
    ],
)
def test_relabelled_rewards_are_right_on_a_batched_simulator(line, reads, names):
    assert_as_played(f"{LINE} {line} env.backend=auto env.num_envs=2", {"reads": reads}, names)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["env=goal_envs:TorchBelts", "env.backend=sync wrappers.frame_skip.frames=2"])
def test_another_device_gives_the_same_weights(env):
    line = f"{LINE} {env} env.num_envs=2 algo.warmup_steps=8 total_steps=32 eval.episodes=0"
    assert simulate(train, line)["weights_sha256"] == train(line)["weights_sha256"]


def test_trying_a_wrapper_with_other_rewards_leaves_it_as_it_was():
    parts = Parts(f"{command({}, ['Weighted'])} env.backend=sync env.num_envs=1")
    paid = parts.collect(5).reward.flatten().tolist()
    assert parts.envs.copies[0].adapter.env.paid == pytest.approx(paid)


@pytest.mark.slow
def test_her_resumes_exactly_when_an_info_entry_first_appears_late(capsys):
    line = command({"reads": "dicts", "dense": True, "ends": True}, ["Charged", "frame_skip", "clip_reward"])
    assert_resumes_exactly(f"{line} algo.warmup_steps=16 algo.buffer_size=40", capsys)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (f"wrappers.w={{_target_:goal_envs:Shaped,by:{by}}}", "Shaped .* depends on the goal")
            for by in ("observation", "attribute", "success")
        ),
        ("wrappers.w={_target_:goal_envs:Shaped,by:square}", "no gym.RewardWrapper"),
        ("wrappers.w={_target_:goal_envs:Millimetres,keys:[desired_goal]}", "changes the two of them differently"),
        ("wrappers.frame_stack.frames=2", "resizes the goals"),
        ("env.kwargs.reads=success", r"reads info\['is_success'\]"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        Parts(f"{LINE} env.backend=sync {line}").iterate(4)


def test_the_envs_own_step_may_scale_or_add_a_term_but_not_both():
    computed, term = np.random.default_rng(0).normal(size=(2, 600))

    def scale(paid):
        fit = RewardFit()
        fit.add(computed, paid)
        return fit.scale()

    assert [scale(5 * computed - 2), scale(computed + term)] == pytest.approx([5, 1])
    with pytest.raises(InputError, match="Make compute_reward return the whole reward"):
        scale(5 * computed + term)


class Silent:
    """Steps of one frame, of an env that has no compute_terminated."""

    desired = None

    def __init__(self, count):
        self.is_played = np.ones((count, 1), bool)
        self.last_frame = np.zeros(count, int)

    def compute_terminated(self, goal, may_loop):
        return ~self.is_played

    def at_last_frame(self, values):
        return values[:, 0]


def endings_after(gaps, terminated):
    endings = TerminationRule(100)
    for index, (gap, ends) in enumerate(zip(gaps, np.array(terminated, bool)[:, None])):
        endings.add(np.array([index]), Silent(1), np.float32([[gap]]), ends, ends, np.array([np.nan]))
    return endings


def test_termination_is_not_guessed_at_distances_where_no_step_was_seen():
    endings = endings_after([9, 6, 2, 4], [0, 1, 1, 0])  # the 6 looks like an arrival until the 4 goes on
    ends, is_open = endings.for_goal(np.array([0, 0, 0, 1]), Silent(4), None, np.float32([[1], [3], [5], [8]]))
    assert (ends[:, 0].tolist(), is_open[:, 0].tolist()) == ([1, 0, 0, 1], [0, 1, 0, 0])
    assert torch.equal(endings.state["farthest_ending"], torch.tensor([2.0]).double())


def test_episodes_that_end_only_sometimes_at_their_goal_need_compute_terminated():
    with pytest.raises(InputError, match="Give the env a compute_terminated"):
        endings_after([0, 0] * 20, [0, 1] * 20)
