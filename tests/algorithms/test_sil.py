"""SIL."""

import pytest
import torch
from by_hand import value_is
from harness import Parts
from torch.testing import assert_close

SIL = "algo=sil env=toy_envs:Counter network.hidden=[] algo.gamma=0.5 env.num_envs=1 algo.horizon=2"


@pytest.mark.parametrize(("truncate", "returns"), [(False, [1.75, 1.5, 1]), (True, [2.75, 3.5, 5])])
def test_sil_stores_the_returns_of_finished_episodes(truncate, returns):
    parts = Parts(f"{SIL} env.kwargs={{terminate:{not truncate},truncate:{truncate}}}")
    value_is(parts, 0, 8)
    with torch.no_grad():
        for _ in range(4):
            parts.algorithm.store_episodes(parts.collect())
    replay = parts.algorithm.replay
    assert replay.labels["return"][:6].tolist() == returns * 2
    assert (replay.priorities.tree[torch.arange(8)] > 0).tolist() == [True] * 6 + [False] * 2


def test_sil_draws_old_returns_at_the_present_scale_of_rewards():
    parts, drawn = Parts(f"{SIL} wrappers.normalize_reward={{}}"), []
    sil, variance = parts.algorithm, parts.algorithm.normalize_reward.moments.variance
    sil.imitate = lambda observation, action, returns, weight: drawn.append(returns) or {"advantage": returns}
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
    loss, outputs = parts.algorithm.imitation_loss({"observation": torch.zeros(3, 1, 1)}, action, returns, weight)
    assert outputs["advantage"].tolist() == [0.5, 1, 0] and outputs["train/valid_samples"] == 2
    assert loss.item() == pytest.approx((0.5 * 20 + 0.005 * 0.125 + 0.5 * (20 + 0.005 * 2.5)) / 64)
    assert_close(torch.autograd.grad(loss, logits.bias)[0], torch.tensor([[-1 / 64, 1 / 64]]))
