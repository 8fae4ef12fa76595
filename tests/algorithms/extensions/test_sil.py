"""SIL."""

import math

import pytest
import torch
from by_hand import entropy_of, gradient, linear, log, numbers, rollout_of, set_layer, value_is
from harness import Parts
from pytest import approx
from torch.testing import assert_close

from rltrain.maths.trees import take

SIL = "algo=sil preset=plain env=toy_envs:Counter network.hidden=[] algo.gamma=0.5 env.num_envs=1 algo.horizon=2"


def imitation(algorithm):
    return algorithm.extensions.extra_updates[0]


@pytest.mark.parametrize(("truncate", "returns"), [(False, [1.75, 1.5, 1]), (True, [2.75, 3.5, 5])])
def test_sil_stores_the_returns_of_finished_episodes(truncate, returns):
    parts = Parts(f"{SIL} env.kwargs={{terminate:{not truncate},truncate:{truncate}}}")
    value_is(parts, 0, 8)
    with torch.no_grad():
        for _ in range(4):
            imitation(parts.algorithm).before_update(parts.collect())
    replay = parts.algorithm.replay
    assert replay.columns["return"][:6].tolist() == returns * 2
    assert (replay.priorities.tree[torch.arange(8)] > 0).tolist() == [True] * 6 + [False] * 2


def test_sil_draws_old_returns_at_the_present_scale_of_rewards():
    parts, drawn = Parts(f"{SIL} wrappers.normalize_reward={{}}"), []
    sil, variance = parts.algorithm, parts.algorithm.normalize_reward.moments.variance
    imitation(sil).imitate = lambda observation, action, returns, weight: (
        drawn.append(returns) or {"advantage": returns}
    )
    with torch.no_grad():
        variance.fill_(4)
        for _ in range(2):
            sil.update(parts.collect())
        variance.fill_(100)
        sil.update(parts.collect())
    assert drawn[-1].round(decimals=4).unique().tolist() == pytest.approx([0.1, 0.15, 0.175])


@pytest.mark.parametrize(("only_rewarded", "episodes"), [(False, 2), (True, 0)])
def test_sil_keeps_episodes_without_reward_unless_asked(only_rewarded, episodes):
    line = f"{SIL} wrappers.mine={{_target_:toy_envs:Doubled,factor:-1}} algo.only_rewarded={only_rewarded}"
    assert Parts(line).iterate(3)["train/episodes_stored"] == episodes


def test_the_sil_loss_has_its_papers_value_and_no_cap_on_rare_actions():
    parts = Parts(SIL)
    value_is(parts, 0, 1)
    logits = parts.algorithm.network.head.logits
    logits.bias.data[0] = torch.tensor([0.0, 20.0])
    returns, weight = torch.tensor([1.5, 4.0, 0.0]), torch.tensor([1.0, 0.5, 1.0])
    action = torch.zeros(3, 1, 1, dtype=torch.int64)
    loss, outputs = imitation(parts.algorithm).imitation_loss(
        {"observation": torch.zeros(3, 1, 1)}, action, returns, weight
    )
    assert outputs["advantage"].tolist() == [0.5, 1, 0] and outputs["train/valid_samples"] == 2
    assert loss.item() == pytest.approx((0.5 * 20 + 0.005 * 0.125 + 0.5 * (20 + 0.005 * 2.5)) / 64)
    assert_close(torch.autograd.grad(loss, logits.bias)[0], torch.tensor([[-1 / 64, 1 / 64]]))


@pytest.mark.parametrize(("clip", "advantage", "huber"), [(2, 2, 2 * (3 - 1)), (None, 3, 3**2 / 2)])
@pytest.mark.parametrize(("repeats", "share"), [(1, 1 / 64), (40, 40 / 80)])
def test_the_imitation_loss_with_every_term(clip, advantage, huber, repeats, share):
    sil = linear("sil", imitation_entropy_coef=0.3, imitation_value_coef=0.7, advantage_clip=clip)
    set_layer(sil.network.head.logits, bias=log(0.8, 0.2))
    set_layer(sil.network.value_head, bias=1)
    returns = torch.tensor([1.5, 4, -5] * repeats)  # R − V = 0.5, 3 and below 0
    weight = torch.tensor([0.8, 0.5, 0.9] * repeats)
    action = torch.tensor([0, 1, 0] * repeats).view(-1, 1, 1)
    loss, outputs = imitation(sil).imitation_loss({"observation": action * 0.0}, action, returns, weight)

    actor = share * (0.8 * 0.5 * -math.log(0.8) + 0.5 * advantage * -math.log(0.2))
    entropy = share * (0.8 + 0.5) * entropy_of(0.8, 0.2)
    critic = share * (0.8 * 0.5**2 / 2 + 0.5 * huber)
    expected = {"loss/imitation_actor": actor, "loss/imitation_critic": critic, "train/valid_samples": 2 * repeats}
    assert numbers(outputs) == approx(expected, rel=1e-5)
    assert loss.item() == approx(actor - 0.3 * entropy + 0.7 * critic, rel=1e-5)
    # Only the value loss moves V: the advantage that weights the policy's is held fixed.
    slope = -0.7 * share * (0.8 * 0.5 + 0.5 * advantage)
    assert gradient(loss, sil.network.value_head.bias) == approx([slope], rel=1e-5)


def episodes(reward, ends, truncated=False):
    """Both are [steps, envs]."""
    reward = torch.tensor(reward)[..., None].float()
    ending = {"truncated" if truncated else "terminated": torch.tensor(ends)[..., None].bool()}
    zeros = torch.zeros(*reward.shape, 1)
    return rollout_of({"observation": zeros}, zeros.long(), reward, **ending)


@pytest.mark.parametrize(("truncated", "last_return"), [(False, 1), (True, 1 + 0.5 * 8 / 40)])
def test_an_early_success_is_stored_in_the_envs_units_whatever_the_clip(truncated, last_return):
    parts = Parts(f"{SIL} wrappers.normalize_reward.clip=10")
    value_is(parts, 0, 8)
    parts.algorithm.normalize_reward.moments.variance.fill_(1 / 40**2)  # after many steps without reward
    with torch.no_grad():
        imitation(parts.algorithm).before_update(episodes([[0], [1]], [[0], [1]], truncated))
    assert parts.algorithm.replay.columns["return"][:2].tolist() == approx([0.5 * last_return, last_return])


def test_each_envs_episodes_are_stored_apart_and_the_best_return_is_kept():
    sil = Parts(f"{SIL} env.num_envs=2 algo.only_rewarded=true").algorithm
    rollout = episodes([[1, 0], [4, -1], [2, 0.5], [8, 2]], [[0, 0], [0, 1], [1, 0], [0, 1]])
    for steps in (slice(1), slice(1, 4)):
        imitation(sil).before_update(take(rollout._replace(bootstrap_indices=()), steps))
    assert sil.replay.columns["return"][:8].view(4, 2).T.tolist() == [[3.5, 5, 2, 0], [0, 0, 1.5, 2]]
    assert (imitation(sil).priorities.tree[torch.arange(8)].view(4, 2).T > 0).tolist() == [[1, 1, 1, 0], [0, 0, 1, 1]]
    assert numbers(sil.counters) == {"train/episodes_stored": 2, "train/best_return": 7}


@pytest.mark.parametrize(("keys", "valid"), [("", 3), ("algo.imitation_batch_size=2", 2)])
def test_a_batch_has_no_more_samples_than_there_are_stored_steps(keys, valid):
    parts = Parts(f"{SIL} algo.lr=1e-9 {keys}")
    value_is(parts, 0, 0)
    metrics = parts.iterate(2)
    assert (metrics["train/steps_stored"], metrics["train/valid_samples"]) == (3, valid)


def test_a_few_stored_steps_take_a_small_step_and_get_their_advantages_as_priorities():
    parts = Parts(f"{SIL} algo.lr=1e-9 algo.imitation_updates=1 algo.advantage_clip=null algo.priority_alpha=1")
    value_is(parts, 0, 0)
    assert parts.iterate(2)["loss/imitation_critic"] == approx((1.75**2 + 1.5**2 + 1) / 2 / 64, rel=1e-4)
    assert imitation(parts.algorithm).priorities.tree[torch.arange(4)].tolist() == approx([1.75, 1.5, 1, 0], rel=1e-4)


@pytest.mark.parametrize(("reward", "stored"), [([0, 0], 0), ([-2, 0.5], 1), ([0, -1], 0)])
def test_one_positive_reward_makes_an_episode_a_rewarded_one(reward, stored):
    sil = Parts(f"{SIL} algo.only_rewarded=true").algorithm
    imitation(sil).before_update(episodes([[each] for each in reward], [[0], [1]]))
    assert sil.counters["train/episodes_stored"] == stored


def test_a_short_batch_is_padded_to_its_size_with_weights_of_zero():
    sil = Parts(f"{SIL} algo.imitation_batch_size=5").algorithm
    imitation(sil).before_update(episodes([[0], [1]], [[0], [1]]))
    indices, weight = imitation(sil).sample(2)
    assert (indices.tolist(), weight.tolist()) == ([0, 1, 0, 0, 0], [1, 1, 0, 0, 0])
