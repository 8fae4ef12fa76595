"""What an env with no preset gets."""

from pathlib import Path

import pytest
from harness import SMALL, Parts, settings, summary, train

import rltrain
from rltrain.config.compose import compose
from rltrain.config.composer.sources import shipped_names

NORMALIZERS = ["normalize_observation", "normalize_reward"]


@pytest.mark.parametrize(
    ("line", "preset", "wrappers"),
    [
        ("algo=ppo env=toy_envs:Counter", "ppo/default", NORMALIZERS),
        ("algo=dqn env=CartPole preset=none", "none", NORMALIZERS),
        ("algo=sac env=toy_envs:Counter wrappers=none", "sac/default", []),
        ("algo=ppo env=toy_envs:Counter preset=plain", "plain", []),
        ("algo=dqn env=CartPole", "dqn/CartPole", []),
        ("algo=sac env=mine:Pendulum", "sac/default", NORMALIZERS),
        ("algo=ppo env=mine:batched", "ppo/default", NORMALIZERS),
        ("algo=sac env=mine:Pendulum env.name=Pendulum", "sac/Pendulum", []),
        ("algo=sac env=gymnasium_robotics:FetchReach-v4", "sac/FetchReach", NORMALIZERS),
        ("algo=td3 env=toy_envs:Counter", "td3/default", NORMALIZERS),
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


@pytest.mark.parametrize("algo", shipped_names("algo"))
def test_every_algorithm_has_general_defaults_and_a_plain_form(algo):
    assert "normalize_observation" in settings(f"algo={algo} env=toy_envs:Counter").wrappers
    assert settings(f"algo={algo} env=toy_envs:Counter preset=plain").wrappers == {}


@pytest.mark.parametrize("env", ["toy_envs:Counter", "Pendulum", "HalfCheetah", "Hopper"])
def test_tqc_differs_from_sac_only_by_its_own_keys(env):
    sac, tqc = (settings(f"algo={algo} env={env}") for algo in ("sac", "tqc"))
    assert {key for key in sac.algo if sac.algo[key] != tqc.algo[key]} == {"name", "kind"}
    assert (sac.wrappers, sac.network, sac.total_steps) == (tqc.wrappers, tqc.network, tqc.total_steps)


@pytest.mark.parametrize(
    ("line", "preset", "key", "value"),
    [
        ("algo=gail env=HalfCheetah", "gail/mujoco", "gradient_penalty_coef", 5),
        ("algo=gail env=Pendulum", "gail/Pendulum", "gamma", 0.9),
        ("algo=qmix env=simple_spread", "qmix/mpe", "updates_per_step", 0.02),
        ("algo=ddpg env=toy_envs:Counter preset=memory", "ddpg/memory", "noise_sigma", 0.3),
        ("algo=tqc env=toy_envs:Counter preset=tqc/goals", "tqc/goals", "her", True),
    ],
)
def test_presets_are_found_along_the_ancestry(line, preset, key, value):
    found = settings(line)
    assert (found.preset, found.algo[key]) == (preset, value)


def test_a_users_algorithm_inherits_the_defaults_and_keeps_its_own_values():
    Path("algo").mkdir()
    Path("algo/mine.yaml").write_text("defaults: [sac, _self_]\nname: mine\nlr: 0.5")
    found = settings("algo=mine env=toy_envs:Counter")
    assert (found.algo["lr"], found.algo["alpha"], list(found.wrappers)) == (0.5, 0.02, NORMALIZERS)


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        ("", 5000),
        ("total_steps=2000", 500),
        ("total_steps=2000 algo.warmup_steps=1900", 1900),
        ("total_steps=2000 preset=plain", 1000),
    ],
)
def test_a_presets_warm_up_gives_way_to_a_short_budget(line, steps):
    assert settings(f"algo=sac env=Hopper {line}").algo["warmup_steps"] == steps


@pytest.mark.parametrize(
    ("line", "horizon", "batch_size"),
    [
        ("total_steps=2048", 16, 128),
        ("total_steps=6e4", 32, 128),
        ("total_steps=6e4 env.num_envs=1", 512, 128),
        ("total_steps=1e7", 256, 256),
        ("total_steps=1e7 env.num_envs=4096", 16, 4096),
        ("total_steps=1e7 algo.horizon=1024", 1024, 1024),
    ],
)
def test_rollouts_follow_the_budget_and_the_envs(line, horizon, batch_size):
    algo = settings(f"algo=ppo env=toy_envs:Counter {line}").algorithm()
    assert (algo.horizon, algo.batch_size) == (horizon, batch_size)


def test_a_new_budget_leaves_the_rollouts_as_they_began(cli):
    line = "algo=ppo env=toy_envs:Counter algo.horizon=auto algo.epochs=1 eval.episodes=0 compile=false run_dir=r"
    assert cli(f"{line} total_steps=256").code == 0
    assert cli(f"{line} total_steps=1e6 stop_at_step=257").code == 75
    assert summary("r")["steps"] == 256 + 16 * 16


@pytest.mark.parametrize("algo", ["sac", "td3", "dqn"])
def test_the_preset_for_a_task_that_needs_memory_works_in_any_units(algo):
    wrappers = settings(f"algo={algo} env=toy_envs:Counter preset=memory").wrappers
    assert {"normalize_observation", "normalize_reward"} <= wrappers.keys()


def test_crossq_costs_no_more_than_sac_on_an_env_with_no_preset():
    def work_per_step(algo):
        algorithm = Parts(f"algo={algo} env=Pendulum preset=none").algorithm
        weights = sum(optimizer.weights.numel() for optimizer in algorithm.optimizers)
        return weights * algorithm.settings.batch_size * algorithm.settings.updates_per_step

    assert work_per_step("crossq") <= work_per_step("sac")


@pytest.mark.slow
def test_ppos_general_defaults_balance_a_double_pendulum_to_the_end_of_a_longer_run():
    line = "algo=ppo env=InvertedDoublePendulum preset=none total_steps=2e5 compile=true seed=11 eval.every=1e9"
    assert rltrain.train(*line.split(), "threads=1")["eval_return"] > 8000
