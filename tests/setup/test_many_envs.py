"""A replay algorithm's general defaults follow the number of envs."""

import numpy as np
import pytest
import torch
from harness import Parts, settings, train

from rltrain.runs.folder import RunFolder
from rltrain.setup.many_envs import values_for_many_envs

KEYS = ("updates_per_step", "batch_size", "warmup_steps", "target_every")


def fitted(line, num_envs, explicit=()):
    run = settings(f"{line} total_steps=1e6")
    run = run.changed(values_for_many_envs(run, num_envs, explicit))
    assert run.changed(values_for_many_envs(run, num_envs, explicit)) == run
    return [run.algo.get(key) for key in KEYS]


def test_a_thousand_envs_get_fewer_and_larger_updates():
    assert fitted("algo=sac env=Pendulum preset=none", 16) == [1, 256, 500, None]
    assert fitted("algo=sac env=Pendulum preset=none", 1024) == [1 / 64, 512, 8192, None]
    assert fitted("algo=dqn env=CartPole preset=none", 4096) == [1 / 256, 2048, 32_768, 16_000]


def test_the_users_keys_and_a_tuned_preset_stay():
    assert fitted("algo=sac env=Pendulum preset=none", 1024, {"algo.batch_size"})[:2] == [1 / 64, 256]
    for preset in ("auto", "plain"):
        assert fitted(f"algo=sac env=Pendulum preset={preset}", 1024)[0] == 1


def test_a_run_on_a_simulator_stores_them_and_resumes_exactly():
    line = "algo=flashsac env=policy_envs:SavedMarkets env.num_envs=64 network.hidden=[4]"
    line += " algo.batch_size=8 total_steps=512"
    whole = train(line)
    train(f"{line} run_dir=r stop_at_step=256")
    assert train(f"{line} run_dir=r")["weights_sha256"] == whole["weights_sha256"]
    assert RunFolder("r").read_config()["algo"]["updates_per_step"] == 0.25


def test_the_anchor_loosens_only_as_far_as_the_fewer_updates_allow():
    run = settings("algo=sac env=Pendulum preset=none init_from=clone algo.anchor=true total_steps=320_000")
    radius = values_for_many_envs(run, 1024, ())["algo.anchor_radius_final"]  # after 5,000 updates
    assert radius == pytest.approx(0.02 * np.sqrt(10), abs=1e-4)


@pytest.mark.parametrize("algo", ["sac", "flashsac"])
def test_a_privileged_critic_a_teacher_and_a_limit_work_together_on_a_simulator(algo):
    parts = Parts(
        f"algo={algo} env=limit_envs:Sails env.num_envs=64 network.actor_keys=[time] network.hidden=[8]"
        " algo.teacher=limit_envs:with_the_wind algo.teacher_steps=640 constraints.cost=0.1"
        " algo.n_step=1 algo.batch_size=32 algo.updates_per_step=0.02 algo.warmup_steps=64 total_steps=12800"
    )
    algorithm = parts.algorithm
    assert parts.iterate(10)["constraint/cost/price"] == 0  # the teacher's costs are not the policy's
    price = parts.iterate(10)["constraint/cost/price"]
    assert price > 0

    batch = algorithm.gather(*algorithm.replay.sample(32, algorithm.random))
    throttle, wind = (batch.action[:, 0] + 1) / 2, batch.observation["observation.wind"][:, 0]
    torch.testing.assert_close(throttle[16:], wind[16:])
    assert not torch.allclose(throttle[:16], wind[:16])
    charged = algorithm.normalize_reward(throttle * (1 + wind) - price * throttle**2)
    torch.testing.assert_close(batch.reward, charged / (1 + algorithm.limit_cost.value))

    winds = {"observation.time": torch.zeros(2, 1, 1), "observation.wind": torch.tensor([0.0, 1]).view(2, 1, 1)}
    action, _ = algorithm.act(winds, algorithm.initial_state(2), None)
    value = algorithm.state_value(winds, {})
    assert action[0] == action[1] and value[0] != value[1]
    assert parts.plan.settings.network.layer_norm == (algo == "sac")
