"""The native backends, against the libraries' own envs."""

import gymnasium as gym
import numpy as np
import pytest
from harness import SMALL, Parts, make, needs_mujoco_batch, train

from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.factory import EnvFactory


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("HalfCheetah-v5", {}),
        ("Hopper-v5", {}),
        ("Walker2d-v5", {}),
        (
            "HalfCheetah-v5",
            {"ctrl_cost_weight": 0.7, "frame_skip": 2, "exclude_current_positions_from_observation": False},
        ),
        ("Hopper-v5", {"terminate_when_unhealthy": False, "healthy_reward": 3.0, "healthy_angle_range": [-0.1, 0.1]}),
        ("mpe2.simple_spread_v4:parallel_env", {}),
        ("mpe2.simple_spread_v4:parallel_env", {"N": 5, "local_ratio": 0.2, "max_cycles": 12}),
    ],
)
def test_native_envs_equal_the_librarys_step_by_step(name, kwargs):
    if name.endswith("-v5"):
        pytest.importorskip("mujoco.batch")
    factory = EnvFactory(name, kwargs, max_episode_steps=60, reseed_every=70, needs_state="N" in kwargs)
    generator, endings = np.random.default_rng(0), 0
    with make(factory, "native", 3) as native, make(factory, "sync", 3) as plain:
        np.testing.assert_equal(native.reset(5), plain.reset(5))
        shape = (3, native.spaces.num_agents, native.spaces.action_size)
        for _ in range(200):
            action = generator.normal(size=shape).astype("f") if "v5" in name else generator.integers(5, size=shape)
            ours, theirs = native.step(action), plain.step(action)
            for first, second in zip(ours[:2], theirs[:2]):
                assert first.keys() == second.keys()
                for field in first:
                    np.testing.assert_allclose(first[field], second[field], atol=0 if "v5" in name else 1e-6)
            np.testing.assert_allclose(ours.reward, theirs.reward, rtol=1e-6)
            np.testing.assert_equal(ours[3:5], theirs[3:5])
            for first, second in zip(ours.episodes, theirs.episodes, strict=True):
                assert (first.env, first.length) == (second.env, second.length)
                assert first.returns == pytest.approx(second.returns)
                endings += 1
    assert endings >= 9


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [("CartPole-v1", {}), ("Pendulum-v1", {"g": 7}), ("MountainCar-v0", {"goal_velocity": 0.01}), ("Acrobot-v1", {})],
)
def test_classic_control_equals_gymnasiums_bit_for_bit_and_is_restored(name, kwargs, count):
    """Pushing with the motion reaches the walls, the goals and the limits of speed."""
    factory = EnvFactory(name, kwargs, reseed_every=70)
    generator, endings = np.random.default_rng(0), []
    with make(factory, "native", count) as native, make(factory, "sync", count) as plain:
        observation = native.reset(5)
        np.testing.assert_equal(observation, plain.reset(5))
        for _ in range(450):
            push = np.sign(observation["observation"][..., -1:] + 0.003 * generator.normal(size=(count, 1, 1)))
            action = 1.2 * push.astype("f") if "Pend" in name else (push > 0) * (1 if "Cart" in name else 2)
            ours, theirs = native.step(action), plain.step(action)
            np.testing.assert_equal(ours[:6], theirs[:6])
            assert [tuple(each) for each in ours.episodes] == [tuple(each) for each in theirs.episodes]
            observation = ours.observation
            if ours.episodes:
                endings.append(ours.terminated.any())
                saved = native.save()
                native.reset(6)
                np.testing.assert_equal(native.restore(saved).observation, observation)
    assert endings and any(endings) == ("Pend" not in name)


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        pytest.param("env=HalfCheetah env.kwargs.ctrl_cost_weight=0.2", "native", marks=needs_mujoco_batch),
        ("env=HalfCheetah env.kwargs.xml_file=half_cheetah.xml", "sync"),
        ("env=HalfCheetah wrappers.frame_stack.frames=2", "sync"),
        ("env=Ant", "sync"),
        ("env=CartPole", "native"),
        ("env=CartPole env.kwargs.sutton_barto_reward=true", "sync"),
        ("env=Pong wrappers.life_loss=null", "native"),
        ("env=Pong wrappers.mine._target_=toy_envs:Doubled", "sync"),
    ],
)
def test_auto_takes_native_only_where_it_is_right(line, backend):
    assert Parts(f"{line} env.num_envs=1 network.hidden=[4]").plan.settings.env.backend == backend


def test_a_mujoco_without_its_batch_module_gets_python_envs_even_for_a_native_run(monkeypatch, cli):
    train(f"{SMALL['a2c']} env=Hopper total_steps=32 eval.max_steps=3 stop_at_step=16 run_dir=r")
    monkeypatch.setattr("rltrain.envs.backends.native.find_spec", lambda name: None)
    assert cli("eval r").code == cli("resume r").code == 0
    assert Parts("env=Hopper env.num_envs=1 network.hidden=[4]").plan.settings.env.backend == "sync"


@pytest.mark.parametrize("backend", ["sync", "native"])
def test_atari_scores_are_whole_games_unclipped(backend):
    shared = dict(gym.vector.VectorEnv.metadata)
    parts = Parts(f"env=SpaceInvaders env.num_envs=1 env.backend={backend} network.hidden=[4]")
    generator, steps = np.random.default_rng(0), []
    while not (steps and steps[-1].episodes):
        steps.append(parts.envs.step(generator.integers(6, size=(1, 1, 1))))
    hits = sum(step.reward.item() for step in steps)
    assert max(step.reward.item() for step in steps) == 1 and sum(step.terminated.item() for step in steps) == 3
    assert steps[-1].episodes[0].returns[0] >= 5 * hits > 0
    assert steps[0].observation["observation"].shape == (1, 1, 4, 84, 84)
    assert np.array_equal(
        steps[-1].next_observation["observation"][0, 0, :3], steps[-2].observation["observation"][0, 0, 1:]
    )
    assert gym.vector.VectorEnv.metadata == shared


@pytest.mark.parametrize(
    ("line", "sticky"), [("Pong", 0), ("ALE/Pong-v5", 0.25), ("Alien wrappers.sticky_actions.probability=0.5", 0.5)]
)
def test_sticky_actions_follow_the_name(line, sticky):
    envs = Parts(f"env={line} env.num_envs=1 env.backend=sync network.hidden=[4]").envs
    assert isinstance(envs, SyncEnvs)
    assert envs.copies[0].adapter.env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


@needs_mujoco_batch
@pytest.mark.parametrize("name", ["Hopper-v5", "HalfCheetah-v5"])
def test_native_info_equals_the_librarys_even_after_a_restore(name):
    env = gym.make(name)
    env.reset()
    keys = env.step(env.action_space.sample())[4]
    factory = EnvFactory(name, max_episode_steps=30, episode_info=dict.fromkeys(keys, "sum"))
    generator, ours, theirs = np.random.default_rng(0), [], []
    with make(factory, "native", 2) as native, make(factory, "sync", 2) as plain:
        native.reset(5)
        plain.reset(5)
        for _ in range(60):
            action = generator.normal(size=(2, 1, native.spaces.action_size)).astype("f")
            ours += native.step(action).episodes
            theirs += plain.step(action).episodes
            saved = native.save()
            native.reset(6)
            native.restore(saved)
    assert len(ours) >= 4 and len(ours[0].measures) == len(keys)
    for first, second in zip(ours, theirs, strict=True):
        assert first.measures == pytest.approx(second.measures, rel=1e-5)


def test_native_atari_reports_the_last_steps_info():
    parts = Parts("env=Breakout env.num_envs=1 network.hidden=[4] log.info=[lives,episode_frame_number]")
    episodes = []
    while len(episodes) < 2:
        episodes += parts.envs.step(np.zeros((1, 1, 1), np.int64)).episodes
    for episode in episodes:
        # A step is 4 frames, and the last may be shorter. Up to 30 no-ops and a FIRE come first.
        assert -4 < episode.measures["info/episode_frame_number"] - 4 * episode.length <= 35
        assert episode.measures["info/lives"] == 0


@pytest.mark.parametrize(("name", "key"), [("Breakout", "lives"), ("Hopper", "x_velocity")])
def test_logging_info_changes_no_weights_even_from_a_resume_on(name, key):
    line = f"{SMALL['a2c']} env={name} total_steps=32 eval.episodes=0"
    plain = train(line)["weights_sha256"]
    train(f"{line} log.info={{{key}:sum}} run_dir=r stop_at_step=16")
    assert train(f"{line} log.info={{{key}:mean}} run_dir=r")["weights_sha256"] == plain
