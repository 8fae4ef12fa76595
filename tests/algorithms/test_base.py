"""What holds for every algorithm."""

import numpy as np
import pytest
import torch
from by_hand import LINE, TWO, linear, settings_of, spaces_of
from gymnasium.spaces import Box, MultiDiscrete, Tuple
from harness import SMALL, Parts
from torch import nn
from torch.testing import assert_close

from rltrain.algorithms.base import training_mode
from rltrain.errors import InputError

OPTIONS = {
    "ppo": "entropy_coef=0.1 value_coef=2 clip_range=0.001 value_clip_range=0.001 target_kl=1e-9 "
    "critic_lr=1e-5 squash=true gae_lambda=0.1 gamma=0.5 lr_schedule=cosine "
    "gsde=true recompute_advantage=true bounds_coef=1 normalize_advantage=false lr_schedule=adaptive "
    "optimizer=rmsprop max_grad_norm=null share_torso=true initial_log_std=-1 optimizer_eps=0.1",
    "a2c": "normalize_advantage=true batch_size=4 entropy_coef=0.1 gsde=true",
    "sil": "imitation_updates=1 imitation_entropy_coef=1 imitation_value_coef=1 advantage_clip=null priority_alpha=0.1 "
    "priority_beta=1",
    "td3": "critic_lr=0.01 num_critics=3 actor_delay=1 target_noise=1 target_noise_clip=0.01 noise=ou "
    "noise_sigma=0.5 n_step=3 prioritized=true tau=0.5 max_grad_norm=0.01",
    "sac": "alpha=0.1 learn_alpha=false target_entropy=5 critic_lr=0.01 n_step=3 prioritized=true",
    "dqn": "loss=squared double=true target_every=1000 epsilon_span=5 tau=0.1 n_step=2",
}


@pytest.mark.parametrize("algo", OPTIONS)
def test_every_option_changes_what_is_learned(algo):
    line = "env=toy_envs:Strict preset=plain env.backend=sync total_steps=64 algo.lr=0.05"

    def weights(option=""):
        env = "env.kwargs.action=box" if algo != "dqn" else "algo.target_every=8"
        parts = Parts(f"{SMALL[algo]} {line} {env} {option}")
        if algo == "ppo":
            parts.algorithm.network.head.mean.bias.data.fill_(1.5)  # beyond the soft bound
        parts.iterate(64 // (parts.plan.algo.horizon * parts.plan.num_envs))
        return parts.weights()

    plain = weights()
    assert plain.equal(weights())
    assert [option for option in OPTIONS[algo].split() if plain.equal(weights(f"algo.{option}"))] == []


def test_two_optimisers_cannot_share_a_weight():
    algorithm = Parts(SMALL["a2c"]).algorithm
    with pytest.raises(ValueError, match="only one optimiser"):
        algorithm.optimize(algorithm.network.critic_parameters())


def test_batch_statistics_are_used_and_updated_only_in_training_mode():
    network = nn.Sequential(nn.BatchNorm1d(1, eps=1e-12, momentum=0.5), nn.Dropout(0)).eval()
    network[1].train()
    with training_mode(network[0]):
        assert network[0].training
    batch = torch.tensor([[2.0], [6]])
    with pytest.raises(ZeroDivisionError), training_mode(network):
        assert_close(network(batch), torch.tensor([[-1.0], [1]]))
        raise ZeroDivisionError
    assert [module.training for module in network.modules()] == [False, False, True]
    assert_close(network(batch), (batch - 2) / 4.5**0.5)  # halfway from 0 to the mean 4, and from 1 to the variance 8
    assert network[0].num_batches_tracked == 1


@pytest.mark.parametrize(
    ("keys", "torchs"),
    [
        ({"adam_betas": [0.5, 0.7]}, lambda weights: torch.optim.Adam(weights, 0.1, (0.5, 0.7), eps=0.01)),
        ({"optimizer": "rmsprop", "rmsprop_alpha": 0.7}, lambda weights: torch.optim.RMSprop(weights, 0.1, 0.7, 0.01)),
    ],
)
def test_the_optimisers_keys_mean_what_they_do_in_torch(keys, torchs):
    (ours,) = linear("dqn", lr=0.1, optimizer_eps=0.01, **keys).optimizers
    weights = ours.weights.clone().requires_grad_()
    theirs = torchs([weights])
    for gradient in torch.randn(5, *weights.shape):
        weights.grad = gradient
        ours.step(gradient)
        theirs.step()
    assert_close(ours.weights, weights)


def test_a_schedule_runs_over_its_share_of_the_budget():
    dqn = linear("dqn", lr=0.4, lr_schedule="linear", epsilon=1, epsilon_final=0.2, epsilon_span=0.5)
    dqn.advance(25, 100)
    assert [dqn.lr.item(), dqn.epsilon.item()] == pytest.approx([0.3, 0.6])


@pytest.mark.parametrize(
    ("algo", "keys", "updates"),
    [
        ("a2c", {"horizon": 5}, 1000 / 20),
        ("ppo", {"horizon": 5, "batch_size": 8, "epochs": 7}, 1000 / 20 * 3 * 7),
        ("sil", {"horizon": 5, "imitation_updates": 3}, 1000 / 20 * 4),
        ("dqn", {"warmup_steps": 200, "updates_per_step": 0.25}, 200),
        ("dqn", {"warmup_steps": 2000}, 0),
    ],
)
def test_the_count_of_updates_that_decides_whether_to_compile(algo, keys, updates):
    assert settings_of(algo, **keys).algorithm().expected_updates(1000, 4) == updates


@pytest.mark.parametrize(
    ("action", "agents", "fitting"),
    [
        (TWO, 1, "a2c sil dqn sac"),
        (LINE, 1, "a2c sil td3 sac"),
        (Box(0, torch.inf), 1, "a2c sil"),
        (Box(np.float32([0, 0]), np.float32([1, np.inf])), 1, "a2c sil"),
        (MultiDiscrete([2, 2]), 1, "a2c sil dqn"),
        (Tuple([LINE, LINE]), 1, "a2c sil"),
        (TWO, 2, "a2c seac"),
    ],
)
def test_which_algorithms_fit_which_spaces(action, agents, fitting):
    names = ["a2c", "sil", "seac", "dqn", "td3", "sac"]
    spaces = spaces_of(action, agents)
    assert [name for name in names if not settings_of(name).algorithm().incompatibility(spaces)] == fitting.split()


@pytest.mark.parametrize(
    ("algo", "allowed", "refused", "message"),
    [
        ("dqn", {"buffer_size": 24}, {"buffer_size": 23}, "two rollouts, 24 steps"),
        ("sil", {"buffer_size": 30}, {"buffer_size": 29}, "two rollouts, 30 steps"),
        ("dqn", {"tau": 1}, {"tau": 0}, "would never move"),
        ("c51", {"value_min": 9}, {"value_min": 10}, "must be below"),
        ("td3", {"noise_theta": 2, "noise_dt": 0.5}, {"noise_dt": 0.6}, "must be at most 1"),
        ("a2c", {"rmsprop_alpha": 0}, {"rmsprop_alpha": 1}, "algo.rmsprop_alpha=1 is not allowed"),
        ("a2c", {"lr_schedule": "exponential"}, {"lr_final": 0}, "above 0"),
        ("a2c", {"initial_log_std": {"gsde": -1}}, {"initial_log_std": {"gdse": -1}}, "gaussian and gsde"),
        ("a2c", {}, {"squash": True}, "for continuous actions"),
        ("a2c", {"critic": "state"}, {"share_weights": False}, "one network for all agents"),
        ("a2c", {"critic": "state"}, {"share_torso": True}, "reads other inputs"),
        ("a2c", {"team_value": True, "critic": "state"}, {"critic": "own"}, "needs a central critic"),
        ("a2c", {"critic": "transformer", "critic_heads": 1}, {"critic_heads": 2}, "must divide"),
        ("gail", {"demonstrations": "some"}, {"demonstrations": None}, "needs algo.demonstrations"),
        ("gail", {"demonstrations": "some"}, {"bounds_coef": 1}, "for continuous actions"),
        ("sil", {}, {"gsde": True}, "for continuous actions"),
    ],
)
def test_values_that_cannot_work_are_refused(algo, allowed, refused, message):
    def check(keys):
        run = settings_of(algo, **keys)
        run.algorithm().check(spaces_of(), run.network, 3)

    check(allowed)
    with pytest.raises(InputError, match=message):
        check(allowed | refused)
