"""Demonstrations in replay, from a dataset and from a run's first steps."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from dataset_envs import LINE, save_episodes
from harness import OFF_POLICY, Parts, assert_resumes_exactly, settings, train
from pytest import approx

from rltrain.algorithms import SAC, SACSettings
from rltrain.algorithms.extensions.demonstrations import DemonstrationKeys, replay_first_steps
from rltrain.errors import InputError

ENV = f"env={__name__}:Unpaid env.backend=sync preset=plain"
SHOWN = f"algo=sac {ENV} {OFF_POLICY} algo.demonstrations=shown"
FIRST_STEPS = f"algo=sac algo.kind={__name__}:KeepsFirstSteps {ENV} {OFF_POLICY}"
MEMORY = "network=gru network.memory={size:4,sequence_length:2,burn_in:1}"


class Unpaid(gym.Env):
    """Shows minus the step's number, for five steps. It pays 1 for its first `paid` steps, and then nothing."""

    observation_space = LINE
    action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, paid=0):
        self.paid = paid

    def reset(self, seed=None, options=None):
        self.age = 0
        return np.float32([-1]), {}

    def step(self, action):
        self.age += 1
        self.paid -= 1
        return np.float32([-1 - self.age]), float(self.paid >= 0), False, self.age == 5, {"cost": 0.0}

    def state_dict(self):
        return {"paid": self.paid}

    def load_state_dict(self, state):
        self.paid = state["paid"]


class FirstStepsSettings(DemonstrationKeys, SACSettings):
    pass


class KeepsFirstSteps(SAC):
    settings: FirstStepsSettings

    def __init__(self, settings, context):
        super().__init__(settings, context)
        if context.training:
            replay_first_steps(self, 10)


def write_shown(reward=1.0, **infos):
    """Write three episodes that show 1, 2, 3 and 4, and end at a time limit."""
    episode = {
        "observations": np.float32([[1], [2], [3], [4]]),
        "actions": np.ones((3, 1), "f"),
        "rewards": [reward] * 3,
        "terminations": [False] * 3,
        "truncations": [False, False, True],
        "infos": infos,
    }
    save_episodes("shown-v0", Unpaid(), [episode] * 3)


def batches(parts, iterations):
    """Return the batches that the algorithm learns from."""
    seen = []
    parts.algorithm.extensions.batch_transforms.append(lambda batch: seen.append(batch) or batch)
    parts.iterate(iterations)
    assert seen
    return seen


@pytest.mark.parametrize(
    ("keys", "share"), [("", 0.5), ("algo.demonstration_share=0.25 algo.prioritized=true", 0.25), (MEMORY, 0.5)]
)
def test_every_batch_has_its_share_of_the_dataset_also_after_the_ring_wraps(keys, share):
    write_shown()
    for batch in batches(Parts(f"{SHOWN} algo.buffer_size=30 {keys}"), 70):
        is_shown = batch.observation["observation"][:, 0] > 0
        assert batch.reward.mean() == share and torch.equal(batch.reward > 0, is_shown)
        assert batch.weight[is_shown].sum() == approx(share * batch.weight.sum())
        assert (batch.action[is_shown] == 0.5).all()
        assert (batch.discount == 0.99).all()  # a time limit is not terminal


def test_joined_sequences_keep_each_step_with_its_own_history():
    write_shown()
    for batch in batches(Parts(f"{SHOWN} {MEMORY} algo.n_step=2"), 30):
        history = batch.observation["history"]
        assert torch.equal(history.observation["observation"][1:3].flatten(0, 1), batch.observation["observation"])
        assert not history.state["actor"][2:].any()


def test_n_step_returns_stop_at_the_end_of_a_demonstration():
    write_shown()
    batch = batches(Parts(f"{SHOWN} algo.n_step=2 algo.gamma=0.5 algo.batch_size=64"), 22)[0]
    found = set(zip(batch.observation["observation"][32:, 0].tolist(), batch.reward[32:].tolist()))
    assert found == {(1, 1.5), (2, 1.5), (3, 1.0)}


def test_the_dataset_and_the_env_have_one_reward_scale_and_the_normalisers_have_seen_both():
    write_shown(reward=5000.0)
    wrappers = "+wrappers.normalize_reward={} +wrappers.normalize_observation={} +wrappers.clip_reward={}"
    parts = Parts(f"{SHOWN} env.kwargs.paid=99 env.num_envs=2 {wrappers}")
    batch = batches(parts, 12)[-1]
    assert len(batch.reward.unique()) == 1 and batch.reward[0] != 1
    assert parts.algorithm.normalize_observation.by_name["vector"].count == 9 + 24
    assert parts.algorithm.normalize_reward.moments.count == 9 + 24


def test_the_demonstrations_pay_for_their_own_costs_under_a_limit():
    write_shown(cost=np.array([9.0, 1, 2, 3]))  # the first is the reset's
    parts = Parts(f"{SHOWN} constraints.cost=1")
    parts.algorithm.counters["constraint/cost/price"].fill_(0.25)
    batch = batches(parts, 30)[-1]
    assert torch.equal(batch.reward[4:], 1 - 0.25 * batch.observation["observation"][4:, 0])


def test_fitted_atoms_cover_the_returns_of_the_demonstrations():
    from toy_envs import Counter

    episode = {"observations": np.zeros((2, 1), "f"), "actions": [0], "rewards": [800.0], "infos": {}}
    save_episodes("shown-v0", Counter(), [episode | {"terminations": [True], "truncations": [False]}])
    atoms = "algo.value_min=null algo.value_max=null"
    parts = Parts(f"algo=c51 env=toy_envs:Counter preset=plain {OFF_POLICY} {atoms} algo.demonstrations=shown")
    parts.iterate(2)
    assert parts.algorithm.atoms.max() == approx(1.25 * 800)


def test_the_first_steps_stay_as_demonstrations_after_replay_has_overwritten_them():
    parts = Parts(f"{FIRST_STEPS} env.kwargs.paid=10 algo.buffer_size=30")
    wanted = []
    for _ in range(45):
        wanted.append(parts.algorithm.replay.wants_demonstrations)
        parts.iterate()
    assert wanted == [True] * 10 + [False] * 35
    assert {batch.reward.mean().item() for batch in batches(parts, 20)} == {0.5}


@pytest.mark.parametrize("line", [f"{SHOWN} algo.prioritized=true", f"{FIRST_STEPS} {MEMORY}"], ids=["dataset", "own"])
def test_it_resumes_exactly(line, capsys):
    write_shown()
    assert_resumes_exactly(f"{line} env.kwargs.paid=10 algo.buffer_size=40 checkpoint.keep=1", capsys)


@pytest.mark.usefixtures("only_tracing")
def test_a_traced_update_learns_what_an_eager_one_does():
    write_shown()
    eager, traced = Parts(SHOWN), Parts(f"{SHOWN} compile=true")
    for parts in (eager, traced):
        parts.iterate(30)
    assert traced.algorithm.whole_updates and not traced.algorithm.context.compiler.failures
    torch.testing.assert_close(traced.weights(), eager.weights())


def test_layer_norm_is_the_default_and_gails_dataset_is_not_replayed():
    write_shown()
    assert Parts(SHOWN).plan.settings.network.layer_norm
    gail = Parts(f"{SHOWN} algo.gail=true")
    assert gail.algorithm.replay.demonstrations is None and not gail.plan.settings.network.layer_norm


def test_what_cannot_work_is_refused():
    write_shown()
    with pytest.raises(InputError, match=r"algo.demonstrations needs replay.* init_from"):
        settings("algo=ppo algo.demonstrations=shown")
    with pytest.raises(InputError, match=r"Raise algo.batch_size to 4"):
        train(f"{SHOWN} {MEMORY} algo.batch_size=3")
    with pytest.raises(InputError, match="have 9 steps, but one replayed sequence has 22"):
        train(f"{SHOWN} {MEMORY} network.memory.burn_in=20")
