"""Episode boundaries, spaces and backends."""

from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from harness import SMALL, Parts, rows, summary, train
from toy_envs import SPACES, Strict

import rltrain
from rltrain.envs.backends.choice import build_envs
from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError, RunError
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces
from rltrain.training.collector import Collector
from rltrain.training.evaluation import run_episodes


def make(factory, backend="sync", count=1):
    return closing(build_envs(backend, factory, factory.describe(factory.build()), count, 2, 60))


def encode(space, observation):
    described = Spaces("single", ("agent_0",), (space,), (spaces.Discrete(2),))
    out = described.blank(1)
    described.write([observation], [{}], out, 0)
    return {name: field[0, 0] for name, field in out.items()}


@pytest.mark.parametrize("backend", ["sync", "async"])
@pytest.mark.parametrize("in_place", [False, True])
def test_no_transition_is_made_up_at_a_reset(backend, in_place):
    parts = Parts(f"env=toy_envs:Counter env.kwargs.in_place={in_place} env.backend={backend} env.num_envs=1")
    rollout = parts.collect(6)
    pairs = list(
        zip(rollout.observation["vector"].flatten().tolist(), rollout.next_observation["vector"].flatten().tolist())
    )
    assert pairs == [(0, 1), (1, 2), (2, 3)] * 2
    assert [episode.length for episode in parts.collector.episodes] == [3, 3]
    parts.envs.close()


@pytest.mark.parametrize("wrapper", ["normalize_reward={}", "mine={_target_:toy_envs:Doubled,factor:5}"])
def test_logged_returns_are_raw(wrapper):
    train(f"env=toy_envs:Counter wrappers.{wrapper} env.num_envs=1 algo.horizon=3 total_steps=9 log.every=3 run_dir=r")
    assert [row["episode/return"] for row in rows("r")] == [3, 3, 3]


def test_a_users_wrapper_reaches_the_learner():
    parts = Parts("env=toy_envs:Counter wrappers.mine._target_=toy_envs:Doubled wrappers.mine.factor=5")
    assert (parts.collect(2).reward == 5).all()


def test_evaluation_does_not_favour_short_episodes():
    parts = Parts("env=toy_envs:Counter env.num_envs=2 env.backend=sync")
    for copy, length in zip(parts.envs.copies, (1, 10)):
        copy.adapter.env.unwrapped.length = length
    assert np.mean([episode.returns for episode in run_episodes(parts.algorithm, parts.envs, 0, 4, True)]) == 5.5


def test_no_two_envs_share_a_random_stream(monkeypatch):
    firsts, restart = [], Collector.restart

    def watched(collector):
        restart(collector)
        firsts.extend(row.tobytes() for row in collector.observation["vector"])

    monkeypatch.setattr(Collector, "restart", watched)
    for seed in range(5):
        train(f"{SMALL['a2c']} env=CartPole env.num_envs=4 eval.episodes=4 total_steps=1 seed={seed}")
    assert len(firsts) == len(set(firsts)) == 40


@pytest.mark.parametrize("algo", ["a2c", "ppo", "sil", "dqn", "rainbow", "sac"])
def test_an_offset_discrete_space_is_used_exactly(algo):
    Strict.seen.clear()
    result = train(f"{SMALL[algo]} env=toy_envs:Strict env.backend=sync total_steps=64")
    assert Strict.seen == {(-1,), (0,), (1,)}
    assert {rltrain.load(result["run_dir"]).act(seen) for seen in (-1, 0, 1)} <= {-1, 0, 1}
    assert encode(SPACES["offset"](), -1)["vector"].tolist() == [1, 0, 0]


def test_actions_are_scaled_to_their_bounds():
    action = ContinuousPart(SPACES["box"]()).decode(np.zeros(2, np.float32))
    assert action.tolist() == [0.5, 20] and action.dtype == np.float64
    assert ContinuousPart(SPACES["unbounded"]()).decode(np.array([7.0, 7.0])).tolist() == [1, 7]


@pytest.mark.parametrize(
    ("algo", "observation", "action", "network"),
    [
        ("ppo", "nested", "multi", "auto"),
        ("ppo", "hwc", "box", "impala_cnn"),
        ("a2c", "chw", "binary", "auto"),
        ("a2c", "matrix", "matrix", "mlp"),
        ("ppo", "hwc", "unbounded", "lstm"),
        ("sil", "nested", "box", "auto"),
        ("rainbow", "nested", "offset", "auto"),
        ("sac", "hwc", "box", "nature_cnn"),
        ("td3", "nested", "box", "auto"),
        ("ddpg", "multi", "box", "auto"),
    ],
)
def test_every_space_trains_and_gets_only_its_own_actions(algo, observation, action, network):
    kwargs = f"env.kwargs.observation={observation} env.kwargs.action={action}"
    result = train(f"{SMALL[algo]} network={network} env=toy_envs:Strict {kwargs} env.backend=sync total_steps=32")
    assert SPACES[action]().contains(rltrain.load(result["run_dir"]).act(SPACES[observation]().sample()))


def test_blackjack_is_45_one_hot_inputs():
    vector = encode(gym.make("Blackjack-v1").observation_space, (20, 10, 1))["vector"]
    assert len(vector) == 45 and np.flatnonzero(vector).tolist() == [20, 42, 44]


def test_key_order_and_channel_order_do_not_matter():
    box, picture = spaces.Box(0, 9, (1,)), np.random.default_rng(0).integers(256, size=(20, 18, 3), dtype=np.uint8)
    for order in ("ab", "ba"):
        space = spaces.Dict([("outer", spaces.Dict([(key, box) for key in order]))])
        assert encode(space, {"outer": {key: [ord(key) - 96] for key in order}})["vector"].tolist() == [1, 2]
    for image in (picture, picture.transpose(2, 0, 1)):
        found = encode(spaces.Box(0, 255, image.shape, np.uint8), image)["image0"]
        assert np.array_equal(found, picture.transpose(2, 0, 1))


@pytest.mark.parametrize("seed", range(20))
def test_nested_spaces_go_there_and_back(seed):
    generator = np.random.default_rng(seed)

    def draw(depth):
        kind, count = generator.integers(3) if depth else 0, generator.integers(1, 4)
        if kind == 0:
            return SPACES[generator.choice(["offset", "multi", "binary", "box", "matrix"])]()
        parts = [draw(depth - 1) for _ in range(count)]
        return spaces.Tuple(parts) if kind == 1 else spaces.Dict(dict(zip("xyz", parts)))

    space = draw(3)
    space.seed(seed)
    described, sample = Spaces("single", ("agent_0",), (space,), (SPACES["multi"](),)), space.sample()
    assert Spaces.from_json(described.to_json()) == described
    assert np.allclose(encode(space, sample)["vector"], spaces.flatten(space, sample))


def test_an_unpackaged_env_and_its_argument_reach_everything(cli):
    Path("my_loose_arm.py").write_text(
        "from toy_envs import Counter\n\nclass Arm(Counter):\n"
        "    def __init__(self, links):\n        super().__init__(links)\n"
    )
    train(f"{SMALL['ppo']} env=my_loose_arm:Arm +env.kwargs.links=5 env.backend=async total_steps=32 run_dir=r")
    assert "Continuing from step 32." in cli("resume r total_steps=64").out
    assert {row[tag] for row in rows("r") for tag in ("episode/return", "eval/return")} == {5}
    assert sorted(path.name for path in Path().iterdir()) == ["my_loose_arm.py", "r"]


def test_an_env_registered_by_the_calling_script_reaches_workers():
    gym.register("Scripted-v3", "toy_envs:Counter", max_episode_steps=2)
    assert train(f"{SMALL['a2c']} env=Scripted env.backend=async total_steps=16")["eval_return"] == 2


def test_evaluation_of_an_endless_env_stops_and_says_so(capsys):
    assert train(f"{SMALL['a2c']} env=toy_envs:Counter env.kwargs.length=0 total_steps=16")["eval_return"] == 10_000
    assert "cap of 10,000 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", r"env 2 gave nan in observation\[0\]"), ("inf", "env 2 gave inf as its reward")]
)
def test_a_value_that_is_not_finite_names_env_step_and_field(fault, message):
    parts = Parts("env=toy_envs:Faulty env.num_envs=4 env.backend=sync")
    parts.envs.copies[2].adapter.env.unwrapped.fault = fault
    with pytest.raises(RunError, match=f"{message} at its step 37"):
        parts.collect(40)


@pytest.mark.parametrize("algo", ["ppo", "a2c", "sac", "td3"])
def test_a_loss_that_overflows_is_named_and_never_saved(algo):
    line = "env=toy_envs:Faulty env.kwargs={fault:huge,continuous:true} env.backend=sync checkpoint.every=16"
    with pytest.raises(RunError, match="loss/critic became"):
        train(f"{SMALL[algo]} {line} total_steps=400 run_dir=r")
    assert summary("r")["status"] == "failed"
    assert np.isfinite(rltrain.load("r").act(np.ones(1))).all()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)worker 0.*env 0 raised.*Traceback.*the arm fell off"),
        ("exit", "exit code 7"),
        ("hang", "no answer"),
    ],
)
def test_a_failed_worker_is_reported_and_the_run_resumes(fault, message):
    before = set(psutil.Process().children())
    line = f"{SMALL['a2c']} env=toy_envs:Faulty env.kwargs.fault={fault} env.backend=async env.timeout_seconds=3"
    line += " total_steps=96 checkpoint.every=32 run_dir=r"
    with pytest.raises(RunError, match=message):
        train(line)
    assert set(psutil.Process().children()) == before
    Path("mended").touch()
    assert train(line)["steps"] == 96


def test_an_old_gym_env_is_explained():
    with pytest.raises(InputError, match=r"old Gym API.*terminated, truncated"):
        train("env=toy_envs:OldGym")
    assert not Path("runs").exists()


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


def test_sync_equals_gymnasium():
    env, factory = gym.make("Hopper-v5"), EnvFactory("Hopper-v5")
    with make(factory) as envs:
        envs.reset(0)
        env.reset(seed=envs.copies[0].history.seed)
        action = np.full((1, 1, 3), 0.3, np.float32)
        step, (observation, reward, *_) = envs.step(action), env.step(action[0, 0])
    assert np.array_equal(step.next_observation["vector"][0, 0], observation.astype("f")) and step.reward == np.float32(
        reward
    )


@pytest.mark.parametrize(
    ("line", "backend"),
    [
        ("env=HalfCheetah env.kwargs.ctrl_cost_weight=0.2", "native"),
        ("env=HalfCheetah env.kwargs.xml_file=half_cheetah.xml", "sync"),
        ("env=HalfCheetah wrappers.frame_stack.frames=2", "sync"),
        ("env=Ant", "sync"),
        ("env=Pong wrappers.life_loss=null", "native"),
        ("env=Pong wrappers.mine._target_=toy_envs:Doubled", "sync"),
    ],
)
def test_auto_takes_native_only_where_it_is_right(line, backend):
    assert Parts(f"{line} env.num_envs=1 network.hidden=[4]").plan.settings.env.backend == backend


def test_lost_lives_end_episodes_for_the_learner_alone():
    parts = Parts("env=toy_envs:Lives wrappers.life_loss={} wrappers.clip_reward={} env.num_envs=1")
    rollout = parts.collect(6)
    assert rollout.terminated.flatten().tolist() == [False, True] * 3
    assert rollout.reward.flatten().tolist() == [1, 0] * 3
    assert [(episode.returns, episode.length) for episode in parts.collector.episodes] == [([30], 6)]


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
    assert steps[0].observation["image0"].shape == (1, 1, 4, 84, 84)
    assert np.array_equal(steps[-1].next_observation["image0"][0, 0, :3], steps[-2].observation["image0"][0, 0, 1:])
    assert gym.vector.VectorEnv.metadata == shared


@pytest.mark.parametrize(
    ("line", "sticky"), [("Pong", 0), ("ALE/Pong-v5", 0.25), ("Alien wrappers.sticky_actions.probability=0.5", 0.5)]
)
def test_sticky_actions_follow_the_name(line, sticky):
    envs = Parts(f"env={line} env.num_envs=1 env.backend=sync network.hidden=[4]").envs
    assert isinstance(envs, SyncEnvs)
    assert envs.copies[0].adapter.env.unwrapped.ale.getFloat("repeat_action_probability") == sticky


def test_a_frame_stack_of_an_env_that_reuses_its_array():
    rollout = Parts("env=toy_envs:Counter env.kwargs.in_place=true wrappers.frame_stack.frames=2").collect(3)
    assert rollout.next_observation["vector"][:, 0, 0].tolist() == [[0, 1], [1, 2], [2, 3]]


def test_workers_stay_in_step_after_an_error():
    envs = Parts("env=toy_envs:Faulty env.kwargs.fault=raise env.kwargs.at=1 env.backend=async env.num_envs=2").envs
    with pytest.raises(RunError, match="the arm fell off"):
        envs.step(np.zeros((2, 1, 1), np.int64))
    assert envs.reset(0)["vector"].tolist() == [[[0]], [[0]]]
    envs.close()
