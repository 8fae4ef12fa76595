"""PPO."""

import math

import pytest
import torch
from by_hand import HALF_LOG_2PI, NORMAL_ENTROPY, PLANE, linear, log, numbers, rollout_of, samples_of, set_layer
from harness import Parts
from pytest import approx

from rltrain.algorithms.extensions.action_bounds import ActionBounds
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.maths.distributions import Categorical, Gaussian


def bounds_loss(policy):
    return ActionBounds(1, 1.1)(ActorOutput({}, policy, lambda values: values))[0]


def test_an_odd_rollout_and_equal_advantages_stay_finite():
    parts = Parts("env=toy_envs:Counter env.kwargs.length=1 env.num_envs=1 algo.horizon=65 algo.batch_size=64")
    batches = parts.algorithm.minibatches(parts.algorithm.sequences(parts.compute_advantages(parts.collect())))
    assert [len(batch) for batch in batches] == [64, 64] and len(torch.cat(batches).unique()) == 65
    parts.iterate()
    assert parts.weights().isfinite().all()


def test_the_clipped_surrogate_has_its_papers_value():
    parts = Parts("env=toy_envs:Counter env.num_envs=4 algo.horizon=1 algo.normalize_advantage=false")
    samples = parts.compute_advantages(parts.collect())
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([1.0, 1, -1, -1])
    samples = samples._replace(log_prob=samples.log_prob - ratio.log().view(1, 4, 1), advantage=advantage.view(1, 4, 1))
    _, metrics = parts.algorithm.loss(samples, torch.arange(4))
    assert metrics["loss/actor"].item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4, abs=1e-6)
    assert metrics["train/clip_fraction"].item() == 1


def test_the_proximal_penalty_pulls_the_policy_back():
    """With equal standard deviations of 1, KL = ½ d² for a shift d of the mean, and its gradient is d."""
    ppo = linear("ppo", PLANE, proximal_coef=3, value_coef=0, normalize_advantage=False)
    set_layer(ppo.network.head.mean, bias=[0.5, 0])
    ppo.network.head.log_std.data[:] = 0
    old = Gaussian(torch.zeros(1, 1, 1, 2), torch.zeros(1, 1, 1, 2))
    loss, _ = ppo.loss(samples_of([0], [[0.0, 0.0]], old, log_prob=[0], advantage=[0]), torch.arange(1))
    assert loss.item() == approx(3 * 0.125)
    assert torch.autograd.grad(loss, ppo.network.head.mean.bias)[0].flatten().tolist() == approx([1.5, 0])


def test_the_adaptive_rate_moves_once_an_epoch_however_many_agents():
    line = "algo=ippo env=toy_envs:Neighbours env.kwargs.agents=3 algo.share_weights=false algo.horizon=4 algo.epochs=2"
    metrics = Parts(f"{line} algo.lr=1e-5 algo.lr_schedule=adaptive").iterate()
    assert metrics["train/lr"] == pytest.approx(1e-5 * 1.5**2)


def test_the_adaptive_rate_sees_the_step_of_a_single_full_batch():
    line = "env=toy_envs:Match algo.horizon=32 algo.batch_size=null algo.epochs=1 algo.lr=1e-2 algo.adaptive_kl=1e-5"
    assert Parts(f"{line} algo.lr_schedule=adaptive").iterate()["train/lr"] == pytest.approx(1e-2 / 1.5)


def test_the_loss_with_every_term():
    ppo = linear("ppo", PLANE, value_coef=0.3, entropy_coef=0.2, bounds_coef=0.7, clip_range=0.25, value_clip_range=0.5)
    set_layer(ppo.network.head.mean, bias=[1.6, -1.3])
    ppo.network.head.log_std.data[:] = torch.tensor(log(2, 1))
    set_layer(ppo.network.value_head, bias=3)
    log_prob = -2 * HALF_LOG_2PI - math.log(2) - 0.5  # one deviation from the mean in the first dimension
    old = Gaussian(torch.tensor([0.6, -1.3]).expand(1, 4, 1, 2), torch.tensor(log(2, 1)).expand(1, 4, 1, 2))
    samples = samples_of(
        [0] * 4,
        [[3.6, -1.3]] * 4,
        old,
        log_prob=[log_prob - each for each in log(1.5, 1.1, 1.5, 0.5)],
        advantage=[8, 8, 2, 2],  # normalised: 1, 1, −1, −1
        value=[1, 1, 5, 3.2],  # so V, clipped: 1.5, 1.5, 4.5, 3
        target=[4, 0, 1, 1],
    )
    loss, outputs = ppo.loss(samples, torch.arange(4))

    expected = {
        "loss/actor": -(1.25 + 1.1 - 1.5 - 0.75) / 4,
        "loss/critic": (2.5**2 + 3**2 + 3.5**2 + 2**2) / 4,
        "loss/bounds": 0.5**2 + 0.2**2,
        "train/entropy": 2 * NORMAL_ENTROPY + math.log(2),
        "train/kl": 0.5 * (1 / 2) ** 2,
        "train/clip_fraction": 0.75,
    }
    assert numbers(outputs) == approx(expected, abs=1e-5)
    actor, critic, bounds, entropy, *_ = expected.values()
    assert loss.item() == approx(actor + 0.3 * critic - 0.2 * entropy + 0.7 * bounds, abs=1e-5)


def four_steps():
    observation = {"observation": torch.zeros(4, 1, 1, 1)}
    return rollout_of(observation, torch.zeros(4, 1, 1, 1).long(), torch.ones(4, 1, 1))


@pytest.mark.parametrize(("target_kl", "steps"), [(0.025, 3), (0.005, 1), (0.1, 6), (None, 6)])
def test_an_update_ends_at_the_first_minibatch_beyond_the_target_kl(target_kl, steps):
    ppo = linear("ppo", target_kl=target_kl, epochs=3, batch_size=2)
    kls = [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    ppo.step = lambda *_: {"train/kl": torch.tensor(kls.pop(0))}
    ppo.update(four_steps())
    assert 6 - len(kls) == steps


@pytest.mark.parametrize(("recompute", "targets"), [(True, [1, 6, 11]), (False, [1, 1, 1])])
def test_advantages_are_recomputed_before_each_later_epoch(recompute, targets):
    ppo = linear("ppo", recompute_advantage=recompute, epochs=3, gamma=0.5, gae_lambda=0)
    found = []

    def step(sequences, indices):
        found.append((sequences.target.mean().item(), sequences.value.mean().item()))
        ppo.network.value_head.bias.data += 10
        return {"train/kl": 0}

    ppo.step = step
    ppo.update(four_steps())
    assert found == [(target, 0) for target in targets]  # the values to clip against stay those of collecting


@pytest.mark.parametrize(("adaptive_kl", "factor"), [(0.09, 1 / 1.5), (0.1, 1), (0.38, 1), (0.39, 1.5)])
def test_the_adaptive_rate_follows_the_kl_from_the_old_policy_to_the_new(adaptive_kl, factor):
    """KL(old ‖ new) = 0.8 log 1.6 + 0.2 log 0.4 = 0.193. The reverse is 0.223."""
    ppo = linear("ppo", lr=1e-3, lr_schedule="adaptive", adaptive_kl=adaptive_kl)
    ppo.adapt_rates(samples_of([0], [0], Categorical(torch.tensor(log(0.8, 0.2)).view(1, 1, 1, 1, 2))))
    assert ppo.lr.item() == approx(1e-3 * factor)


def test_a_mean_within_the_soft_bound_costs_nothing():
    policy = Gaussian(torch.tensor([[0.3, -1.0], [0.0, 1.6]]), torch.zeros(2, 2))
    assert bounds_loss(policy).tolist() == approx([0, 0.25])
