"""What an env with no preset gets."""

import pytest
import torch
from harness import SMALL, Parts, settings, train

from rltrain.config.compose import compose
from rltrain.maths.normalizers import Moments

NORMALIZERS = ["normalize_observation", "normalize_reward"]


@pytest.mark.parametrize(
    ("line", "preset", "wrappers"),
    [
        ("algo=ppo env=toy_envs:Counter", "ppo/default", NORMALIZERS),
        ("algo=dqn env=CartPole preset=none", "none", NORMALIZERS),
        ("algo=sac env=toy_envs:Counter wrappers=none", "sac/default", []),
        ("algo=ppo env=toy_envs:Counter preset=plain", "plain", []),
        ("algo=dqn env=CartPole", "dqn/CartPole", []),
        ("algo=td3 env=toy_envs:Counter", "none", []),
    ],
)
def test_which_runs_take_them(line, preset, wrappers):
    found = settings(line)
    assert (found.preset, list(found.wrappers)) == (preset, wrappers)


def test_a_stored_config_repeats_its_run_without_them():
    train(f"{SMALL['ppo']} env=toy_envs:Counter preset=plain total_steps=16 run_dir=r")
    assert compose(["+experiment=r/config.yaml"]).settings.wrappers == {}


def test_a_wrapper_of_the_users_own_may_have_a_normalisers_name():
    own = "wrappers.normalize_reward._target_=gymnasium.wrappers:NormalizeReward"
    assert Parts(f"{SMALL['ppo']} env=toy_envs:Counter {own}").algorithm.normalize_reward.moments is None


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_scale_free_statistics_standardise_any_unit_and_leave_a_constant_at_zero(scale):
    values = scale * torch.tensor([[1.0, 0.1, 0], [3.0, 0.1, 0]]).repeat(50, 1)
    moments = Moments(3, scale_free=True)
    moments.update(values, None, lambda total: total)
    assert ((values[1] - moments.mean) * moments.inverse_std()).tolist() == pytest.approx([1, 0, 0], abs=0.05)
