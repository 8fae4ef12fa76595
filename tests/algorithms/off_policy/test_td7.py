"""TD7."""

import math

import pytest
import torch
from by_hand import LINE, batch_of, gradient, linear, rollout_of, seen, set_layer
from harness import Parts
from pytest import approx

from rltrain.networks.sale import avg_l1_norm


def td7(**keys):
    return linear("td7", LINE, embedding_size=2, **keys)


def test_an_embedding_has_a_mean_size_of_one():
    assert avg_l1_norm(torch.tensor([1.0, -3])).tolist() == [0.5, -1.5]


def test_the_embeddings_predict_the_next_ones_which_are_held_fixed():
    algorithm = td7()
    set_layer(algorithm.embeddings.f.output, [[1.0], [0]], [0.0, -3])  # zˢ = (0.5, −1.5) at 1, and (1, −1) at 3
    set_layer(algorithm.embeddings.g.output, [[0.0, 0, 4], [0, 0, 0]])
    loss, _ = algorithm.embedding_loss(seen(1), torch.tensor([[0.5]]), seen(3))
    assert loss.item() == approx(((2 - 1) ** 2 + (0 + 1) ** 2) / 2)
    assert gradient(loss, algorithm.embeddings.f.output.bias) == [0, 0]


@pytest.mark.parametrize(("clip_range", "next_q"), [((0, 0), 0), ((-9, 9), 3 + 2 * 0.8), ((-9, 4), 4)])
def test_the_critics_loss_reads_each_generation_of_embeddings(clip_range, next_q):
    algorithm = td7(target_noise=0.2, target_noise_clip=0.3)
    algorithm.clip_range.copy_(torch.tensor(clip_range))
    # A critic reads its own two features, then zˢᵃ, then zˢ.
    set_layer(algorithm.target_actor.mlp.output, bias=math.atanh(0.5))
    set_layer(algorithm.target_embeddings.g.output, [[0.0, 0, 2], [0, 0, 0]])
    set_layer(algorithm.target_critics.mlp.output, [0.0, 0, 1, 0, 0, 0], [[3.0], [5]])
    set_layer(algorithm.fixed_embeddings.f.output, bias=[1.0, -3])
    set_layer(algorithm.critics.mlp.output, [0.0, 0, 0, 0, 1, 0], [[0.0], [0.25]])  # Q = 0.5 and 0.75
    batch = batch_of([0.0, 0], [1.0, 32.5], [0.5, 0], weight=[1.0, 0.5])
    loss, outputs = algorithm.critic_loss(batch, torch.full((2, 1), 5.0))

    target = 1 + 0.5 * next_q
    huber = [error**2 / 2 if error < 1 else error - 0.5 for error in (target - 0.5, target - 0.75)]
    assert loss.item() == approx((sum(huber) + 0.5 * (31.5 + 31.25)) / 2)
    assert outputs["priority"].tolist() == approx([max(1, target - 0.5), 32])
    assert algorithm.target_range.tolist() == approx([target, 32.5])
    algorithm.replay.update_priorities(torch.tensor([0]), outputs["priority"][1:])
    assert algorithm.replay.priorities.tree[torch.tensor([0])].item() == approx(4)


def test_the_actor_follows_the_mean_of_both_critics_through_the_state_action_embedding():
    algorithm = td7()
    set_layer(algorithm.fixed_embeddings.g.output, [[0.0, 0, 2], [0, 0, 0]])
    set_layer(algorithm.critics.mlp.output, [[[0.0, 0, 1, 0, 0, 0]], [[0, 0, 5, 0, 0, 0]]], [[1.0], [2]])
    loss, _ = algorithm.actor_loss(seen(0))
    assert loss.item() == -1.5 and gradient(loss, algorithm.actor.mlp.output.bias) == [-2 * 3]


def test_every_period_the_embeddings_age_by_a_generation_and_the_clip_range_catches_up():
    algorithm = td7(target_every=6, updates_per_step=0.5)
    algorithm.embedding_step = lambda *_: algorithm.embeddings.f.output.bias.data.add_(1)
    generations = algorithm.embeddings, algorithm.fixed_embeddings, algorithm.target_embeddings
    found = []
    with torch.no_grad():
        for number in range(7):
            algorithm.learn(batch_of([0.0], [float(number)], [0.0]), number)
            found.append([each.f.output.bias[0, 0].item() for each in generations] + algorithm.clip_range.tolist())
    assert found[1:3] == [[2, 0, 0, 0, 0], [3, 3, 0, 0, 2]] and found[6] == [7, 6, 3, 0, 5]
    assert algorithm.actor_step.calls == 3
    assert not algorithm.target_critics.mlp.output.bias.equal(algorithm.critics.mlp.output.bias)


def assessed(returns, line="", ends=True):
    """After each episode of two steps: how many updates there have been, and the checkpoint's count of them."""
    line = f"algo=td7 preset=plain env=toy_envs:Counter env.kwargs.continuous=true {line}"
    line = f"algo.warmup_steps=0 algo.buffer_size=99 {line}"
    algorithm = Parts(f"{line} network.hidden=[] algo.embedding_size=2").algorithm
    bias = algorithm.actor.mlp.output.bias.data.zero_()
    algorithm.checkpoint_actor.mlp.output.bias.zero_()
    algorithm.learn = lambda batch, number: bias.fill_(number + 1).new_ones(len(batch.reward))
    zeros, found = torch.zeros(1, 1, 1, 1), []
    for step in range(2 * len(returns)):
        algorithm.advance(step, 100)
        reward = torch.full((1, 1, 1), returns[step // 2] / 2)
        algorithm.update(
            rollout_of({"observation": zeros}, zeros, reward, terminated=(reward * 0 + step % 2) * ends > 0)
        )
        found.append((bias.item(), algorithm.checkpoint_actor.mlp.output.bias.item()))
    assert [updates for updates, _ in found[::2]] == [0] + [updates for updates, _ in found[1:-1:2]]
    return algorithm, found[1::2]


def test_updates_wait_for_an_episodes_end_and_the_best_policy_is_the_one_that_is_evaluated():
    algorithm, found = assessed([5, 7, 6, 7])
    assert found == [(2, 0), (4, 2), (6, 2), (8, 6)]
    algorithm.checkpoint_actor.mlp.output.weight.zero_(), algorithm.checkpoint_actor.mlp.output.bias.fill_(-0.5)
    assert algorithm.act(seen(0), {}, None)[0].item() == approx(math.tanh(-0.5))
    assert algorithm.act(seen(0), {}, torch.zeros(1, 1))[0].item() > 0.99


@pytest.mark.parametrize("returns", [[10, 9.5, 12, 9.2, 9.4, 12], [-10, -10.5, 0, -10.8, -10.6, 0]])
def test_later_a_policy_must_pass_several_episodes_against_a_record_that_is_eased_once(returns):
    _, found = assessed(returns, "algo.assessment_after=3 algo.assessment_episodes=2")
    assert found == [(2, 0), (2, 0), (6, 2), (8, 2), (10, 2), (10, 2)]


def test_an_endless_episode_does_not_postpone_learning_for_ever(monkeypatch):
    monkeypatch.setattr("rltrain.algorithms.off_policy.td7.LONGEST_EPISODE", 4)
    assert assessed([1, 1, 1, 1], ends=False)[1] == [(0, 0), (4, 0), (4, 0), (8, 4)]


def test_exploration_and_target_noise_are_scaled_and_clipped():
    algorithm = td7(noise_sigma=0.25, target_noise=0.2, target_noise_clip=0.3)
    for actor in (algorithm.actor, algorithm.target_actor):
        set_layer(actor.mlp.output, bias=math.atanh(0.8))
    noise = torch.tensor([[-2.0], [0.5], [9]])
    assert algorithm.act(seen(0, 0, 0), {}, noise)[0].flatten().tolist() == approx([0.3, 0.925, 1])

    algorithm.clip_range.copy_(torch.tensor([-99, 99]))
    set_layer(algorithm.target_embeddings.g.output, [[0.0, 0, 10], [0, 0, 0]])
    set_layer(algorithm.target_critics.mlp.output, [0.0, 0, 1, 0, 0, 0])
    _, outputs = algorithm.critic_loss(batch_of([0.0] * 3, [0.0] * 3, [1.0] * 3), noise)
    assert outputs["priority"].tolist() == approx([5, 9, 10])


def test_a_checkpoint_takes_the_fixed_embeddings_and_an_eased_record_still_bars_a_poor_policy():
    algorithm, found = assessed([10, 8.9], "algo.assessment_after=3 algo.assessment_episodes=1")
    assert found == [(2, 0), (4, 0)] and algorithm.record == 9
    algorithm.fixed_embeddings.f.output.bias.fill_(7), algorithm.worst.fill_(20), algorithm.assessed.fill_(1)
    zeros = torch.zeros(1, 1, 1, 1)
    assert algorithm.assess(rollout_of({"observation": zeros}, zeros, zeros[..., 0]))
    assert (algorithm.checkpoint_embeddings.f.output.bias == 7).all()
