"""Relabelled transitions, against values worked out by hand."""

import pytest
import torch
from by_hand import CPU, rollout_of
from harness import ROOT, SMALL, Parts, assert_resumes_exactly, slow, train

from rltrain.data.hindsight.goal_steps import ACHIEVED, DESIRED
from rltrain.data.hindsight.sampler import HindsightSampler
from rltrain.data.replay.storage import Storage, StorageLayout
from rltrain.errors import InputError
from rltrain.maths.trees import take
from rltrain.runtime.randomness import Random

TRAIL = f"{SMALL['td3']} preset=plain algo.her=true algo.gamma=0.5 algo.warmup_steps=1e6 env.backend=sync"


def drawn(line, steps=12, count=4000):
    """Of each transition: its step in its episode, from 0, its goal counted as its place is, reward and discount."""
    parts = Parts(f"{TRAIL} env=research_envs:Trail {line}")
    parts.iterate(steps // parts.plan.algo.horizon)
    algorithm = parts.algorithm
    batch = algorithm.gather(*algorithm.replay.sample(count, algorithm.random))
    place = batch.observation["observation.achieved_goal"][:, 0]
    goal = batch.observation["observation.desired_goal"][:, 0]
    assert goal.equal(batch.next_observation["observation.desired_goal"][:, 0])
    return place % 10, goal - (place - place % 10), batch.reward, batch.discount


def cases(*columns):
    return set(zip(*(column.tolist() for column in columns)))


@pytest.mark.parametrize(
    "line",
    ["", "env.num_envs=3 algo.horizon=3 algo.buffer_size=21", "env.backend=async", "env=research_envs:TrailOneAtATime"],
)
def test_four_in_five_transitions_get_a_goal_from_later_in_their_episode(line):
    step, goal, reward, discount = drawn(line)
    is_new = goal != -1
    assert is_new.float().mean() == pytest.approx(0.8, abs=0.03)
    assert cases(step[is_new], goal[is_new]) == {(t, k + 1) for t in range(4) for k in range(t, 4)}
    assert reward.equal(torch.where(goal == step + 1, 0.0, -1)) and (discount == 0.5).all()
    assert (reward[is_new & (step == 0)] == 0).float().mean() == pytest.approx(1 / 4, abs=0.06)


def test_goals_come_from_the_stored_part_of_an_unfinished_episode():
    step, goal, *_ = drawn("algo.her_goals=1", steps=2)
    assert cases(step, goal) == {(0, -1), (0, 1), (0, 2), (1, -1), (1, 2)}
    assert (goal == -1).float().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        # From step 0, over three steps at γ = ½: the goal, the summed reward and the discount.
        ("", {(-1, -1.75, 1 / 8), (1, -0.75, 1 / 8), (2, -1.25, 1 / 8), (3, -1.5, 1 / 8), (4, -1.75, 1 / 8)}),
        (
            "env=research_envs:TrailThatSays",
            {(-1, -1.75, 1 / 8), (1, 0, 0), (2, -1, 0), (3, -1.5, 0), (4, -1.75, 1 / 8)},
        ),
    ],
)
def test_n_step_rewards_are_those_of_the_new_goal(line, expected):
    step, *columns = drawn(f"algo.n_step=3 {line}")
    assert cases(*(column[step == 0] for column in columns)) == expected
    assert cases(*(column[step == 3] for column in columns)) == {(-1, -1, 0.5), (4, 0, 0 if line else 0.5)}


@pytest.mark.parametrize(
    ("kwargs", "ending"),
    [
        ("goal:3,ends_at_goal:true", {(0, 1), (1, 2), (2, 3)}),
        ("goal:3", set()),
        ("falls:true", {(3, -1), (3, 4)}),
    ],
)
def test_a_new_goal_ends_an_episode_if_real_ones_do_and_a_fall_ends_it_whatever_the_goal(kwargs, ending):
    step, goal, _, discount = drawn(f"env.kwargs={{{kwargs}}}")
    assert cases(step[discount == 0], goal[discount == 0]) == ending


def test_an_idle_step_is_never_a_goal():
    line = "env=simulators:vector env.backend=auto env.kwargs={env:research_envs:Trail,mode:NextStep} env.num_envs=2"
    step, goal, *_ = drawn(line, steps=15)
    assert cases(step, goal) == {(t, k) for t in range(4) for k in (-1, *range(t + 1, 5))}


@pytest.fixture
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def test_dqn_flips_bits_only_with_hindsight(examples):
    line = "algo=dqn env=bits:Bits env.kwargs.size=8 preset=goals network.hidden=[64] algo.lr=3e-3 env.num_envs=8"
    line += " algo.horizon=1 algo.updates_per_step=0.2 algo.target_every=100 total_steps=4000 eval.episodes=20"
    line += " eval.metric=success_rate"
    assert train(line)["score"] >= 0.9
    assert train(f"{line} algo.her=false")["score"] <= 0.3


@pytest.mark.parametrize("algo", ["td3", slow("sac"), "rainbow"])
def test_it_resumes_exactly(algo, capsys, examples):
    env = "env=research_envs:Trail env.kwargs={goal:3,ends_at_goal:true} wrappers=mujoco"
    if algo == "rainbow":
        env = "env=bits:Bits env.kwargs.size=3 algo.atoms=5"
    assert_resumes_exactly(f"{SMALL[algo]} {env} algo.her=true", capsys)


def test_an_env_without_goals_is_refused():
    with pytest.raises(InputError, match=r"needs a Dict observation .* but this env has Box\(3\)"):
        train(f"{TRAIL} env=Pendulum")


class Exact:
    """Pays 0 at the goal and −1 elsewhere. It says that the goal ends an episode, or says nothing."""

    def __init__(self, says):
        self.says = says

    def to_env_values(self, stored):
        return stored

    def reward(self, achieved, desired, info):
        return (achieved == desired).all(-1) - 1.0

    def terminated(self, achieved, desired, info, may_loop):
        return (achieved == desired).all(-1) if self.says else None


def filled(achieved, terminated, says=False, success=None):
    """A sampler over steps [steps, envs] toward the goal 9, added one at a time."""
    achieved = torch.tensor(achieved).float()[..., None, None]
    spaces = Parts(f"{TRAIL} env=research_envs:Trail").plan.spaces
    storage = Storage(StorageLayout(spaces, achieved.numel(), achieved.shape[1]), CPU)
    sampler = HindsightSampler(storage, Exact(says), 10**6, 0.5, 1, lambda reward: reward, Random(0, CPU))
    observation = dict.fromkeys(storage.fields, achieved) | {DESIRED: torch.full_like(achieved, 9)}
    reward = (achieved[..., 0] == 9).float() - 1
    rollout = rollout_of(observation, achieved, reward, terminated=torch.tensor(terminated).bool()[..., None])
    info = {"is_success": torch.tensor(success)[..., None] if success else torch.full_like(reward, torch.nan)}
    for step in range(len(reward)):
        one = take(rollout._replace(info=info, bootstrap_indices=()), slice(step, step + 1))
        storage.add(one)
        sampler.add(one)
    return sampler


def test_envs_whose_episodes_are_out_of_step_keep_their_goals_apart():
    sampler = filled([[1, 5, 20], [2, 6, 21], [3, 7, 22], [4, 8, 23]], [[1, 0, 0], [1, 0, 1], [0, 1, 0], [0, 0, 0]])
    batch = sampler(torch.arange(12).repeat(100), torch.ones(1200))
    episodes = [[1], [2], [3, 4], [5, 6, 7], [8], [20, 21], [22, 23]]
    expected = {(place, goal) for places in episodes for place in places for goal in places if goal >= place}
    assert cases(batch.observation[ACHIEVED][:, 0], batch.observation[DESIRED][:, 0]) == expected


@pytest.mark.parametrize(
    ("achieved", "terminated", "options", "failed", "goal_ends"),
    [
        ([9, 1, 2], [1, 1, 0], {"says": True}, [0, 1, 0], True),
        ([9, 1, 2], [1, 1, 0], {}, [0, 1, 0], True),
        ([9, 9, 2], [1, 0, 0], {}, [1, 0, 0], False),
        ([3, 1, 2], [0, 1, 0], {}, [0, 1, 0], False),
        ([9, 1, 2], [1, 1, 0], {"success": [[1.0], [0], [0]]}, [0, 1, 0], True),
    ],
)
def test_what_counts_as_a_failure_and_whether_a_new_goal_ends_an_episode(
    achieved, terminated, options, failed, goal_ends
):
    sampler = filled([[each] for each in achieved], [[each] for each in terminated], **options)
    assert (sampler.state["ending_gap"] > sampler.state["farthest_ending"]).tolist() == failed
    assert sampler(torch.tensor([2]), torch.ones(1)).discount.item() == (0 if goal_ends else 0.5)
