"""Every kind of simulator gives the transitions that single copies give."""

import numpy as np
import pytest
import simulated_device
import torch
from harness import SMALL, Parts, make, rows, slow, train
from simulated_device import counting, simulate
from torch.testing import assert_close

import rltrain
from rltrain.envs.batched.episodes import LogTally
from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError

MODES = ("NextStep", "SameStep", "Disabled")
# For each env, its actions in turn. They end by termination, by time, and by both at once.
ACTIONS = [[1, 1, 1, 0, 0, 0, 1, 1, 0], [0, 0, 0, 0, 1, 0, 1, 1, 1], [1, 0, 1, 1, 1, 1, 0, 0, 1]]
INFO = {"height": "mean"}


def in_mode(env, mode):
    return f"env=simulators:vector env.kwargs={{env:{env},mode:{mode}}}"


def played(name, **kwargs):
    """For each env, its transitions and its episodes."""
    transitions, episodes = [[], [], []], [[], [], []]
    with make(EnvFactory(f"simulators:{name}", kwargs, info_keys=("height",), episode_info=INFO), "auto", 3) as envs:
        field = envs.spaces.observations[0][0].field
        observation = envs.reset(0)
        while min(map(len, transitions)) < 9:
            actions = np.array([[[own[len(done) % 9]]] for own, done in zip(ACTIONS, transitions)])
            step = envs.step(actions.astype(envs.spaces.action_field.dtype))
            columns = observation[field], step.reward, step.next_observation[field], step.info["height"]
            for env in np.flatnonzero(np.ones(3) if step.valid is None else step.valid):
                ending = "terminated" if step.terminated[env] else "truncated" if step.truncated[env] else None
                transitions[env].append((*(column[env].item() for column in columns), ending))
            for episode in [*step.episodes, *envs.take_episodes()]:
                episodes[episode.env].append(episode)
            observation = step.observation
    return [own[:9] for own in transitions], [own[:3] for own in episodes]


def test_single_copies_give_what_is_worked_out_by_hand():
    transitions, episodes = played("Ladder")
    assert transitions[0][:4] == [
        (0, 2, 2, 2, None),
        (2, 4, 4, 4, None),
        (4, 6, 6, 6, "terminated"),
        (0, 1, 1, 1, None),
    ]
    assert transitions[1][2] == (2, 3, 3, 3, "truncated")
    assert episodes[0][0] == (0, [12], 12, 3, {"info/height": 4, "success_rate": 1, "success_once": 1})
    assert episodes[1][0] == (1, [6], 6, 3, {"info/height": 2, "success_rate": 0, "success_once": 0})


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *(("vector", {"env": "simulators:Ladder", "mode": mode}) for mode in MODES),
        ("Ladders", {"final": "final_obs"}),
        ("AskedToReset", {}),
        ("MovesItsInfo", {}),
        *(("FourValues", {"key": key}) for key in ("time_outs", "truncation", "TimeLimit.truncated", "truncated")),
    ],
)
def test_a_simulator_gives_the_same(name, kwargs):
    assert played(name, **kwargs) == played("Ladder")


@pytest.mark.parametrize("name", ["Ladders", "NeverResets"])
def test_where_the_final_observation_is_lost_the_one_before_stands_in(name):
    transitions, episodes = played("Ladder")
    stood_in = [[(a, r, a if end else b, h, end) for a, r, b, h, end in own] for own in transitions]
    assert played(name) == (stood_in, episodes)


def test_a_finite_horizon_does_not_bootstrap():
    assert played("Ladders", finite_horizon=True)[0][1][2][-1] == "terminated"


def capped_episodes(name, lengths, steps):
    """For each env, return the lengths and returns that its episodes had under a cap of 4 steps, and their number."""
    factory = EnvFactory(f"simulators:{name}", {"lengths": lengths}, step_cap=4, evaluating=True)
    with make(factory, "auto", len(lengths)) as envs:
        envs.reset(0)
        for _ in range(steps):
            step = envs.step(np.zeros((len(lengths), 1, 1), np.int64))
            observation = step.observation["observation"][..., 0]
            # A recurrent policy must forget exactly when an episode begins.
            assert ((observation == 0) == (step.terminated | step.truncated)).all()
        episodes = envs.take_episodes()
    by_env = [[(each.length, each.team_return) for each in episodes if each.env == env] for env in range(len(lengths))]
    return list(map(set, by_env)), list(map(len, by_env))


@pytest.mark.parametrize("name", ["Stopwatches", "ResettableStopwatches"])
def test_the_tail_of_a_capped_episode_is_no_episode(name):
    kinds, counts = capped_episodes(name, [3, 4, 6, 9], 30)
    assert kinds == [{(3, 6)}, {(4, 10)}, {(4, 10)}, {(4, 10)}] and min(counts) >= 3


def test_episodes_that_never_end_are_capped_again_and_again(monkeypatch):
    kinds, counts = capped_episodes("ResettableStopwatches", [3, 999], 30)
    assert kinds == [{(3, 6)}, {(4, 10)}] and counts == [10, 5]
    # With no reset, it is given some steps to end, and then counts from where it is: 11 + 12 + 13 + 14.
    monkeypatch.setattr("rltrain.envs.batched.episodes.LONGEST_TAIL", 6)
    assert capped_episodes("Stopwatches", [999], 14)[0] == [{(4, 10), (4, 50)}]


LEARNERS = {
    "ppo": "algo=ppo algo.horizon=16 algo.epochs=4 algo.lr=1e-2 total_steps=2500",
    "dqn": "algo=dqn algo.warmup_steps=200 algo.target_every=50 algo.lr=3e-3 algo.updates_per_step=0.125"
    " total_steps=1500",
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("algo", LEARNERS)
def test_a_task_that_only_right_bootstrapping_solves(algo, mode):
    line = f"{LEARNERS[algo]} {in_mode('simulators:Tomorrow', mode)} preset=plain"
    train(f"{line} env.num_envs=16 network.hidden=[16] run_dir=r")
    assert rltrain.load("r").act(0) == 0


@pytest.mark.parametrize("algo", ["dqn", "rainbow", "sil"])
def test_an_idle_step_is_never_replayed(algo):
    parts = Parts(f"{SMALL[algo]} {in_mode('simulators:Ladder', 'NextStep')} algo.horizon=8 env.num_envs=2")
    parts.iterate(4)
    replay = parts.algorithm.replay
    indices, _ = replay.sample(500, parts.algorithm.random)
    assert len(indices.unique()) > 16 and replay.storage.read("reward", indices).min() >= 1


def test_an_idle_step_counts_toward_no_statistic_and_no_budget():
    line = f"{in_mode('toy_envs:Counter', 'NextStep')} wrappers=mujoco env.num_envs=1 algo.horizon=1 log.every=1"
    assert train(f"{SMALL['dqn']} {line} algo.gamma=0.5 total_steps=30 run_dir=r")["steps"] == 30
    assert [row["step"] for row in rows("r")] == list(range(1, 31))
    assert sum(row.get("episode/count", 0) for row in rows("r")) == 10
    weights = rltrain.load("r")._algorithm.state_dict()
    # Each episode shows 0, 1 and 2, and its running return goes 1, 1.5, 1.75.
    assert weights["normalize_observation.moments.vector.mean"] == pytest.approx(1, abs=1e-6)
    assert weights["normalize_reward.moments.mean"] == pytest.approx(4.25 / 3)


def test_an_idle_step_moves_no_weight():
    def weights(change):
        parts = Parts(f"{SMALL['ppo']} {in_mode('simulators:Ladder', 'NextStep')} network=gru")
        rollout = parts.collect()
        is_idle = ~rollout.valid
        assert is_idle.sum() == 4
        rollout.observation["observation"][is_idle] += change
        with torch.no_grad():
            parts.learner.learn(rollout._replace(reward=rollout.reward + change * is_idle))
        return parts.weights()

    assert weights(0).equal(weights(100))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "line",
    [
        "env:toy_envs:Masked,where:info",
        "env:toy_envs:Strict,observation:nested,action:multi",
        slow("env:toy_envs:Strict,observation:multi,action:box"),
        slow("env:toy_envs:Masked"),
        slow("env:cue_envs:MaskMethod"),
        "env:cue_envs:Mixed",
    ],
)
def test_every_space_and_mask_is_kept_to(line, mode):
    """The envs raise on any action that is not allowed."""
    result = train(f"{SMALL['a2c']} env=simulators:vector env.kwargs={{{line},mode:{mode}}} total_steps=48")
    assert result["status"] == "finished"


def test_an_image_and_its_final_frame_reach_replay():
    parts = Parts(f"{SMALL['dqn']} {in_mode('toy_envs:Film', 'SameStep')} network=mlp env.observation_kind=image")
    parts.iterate(1)
    storage = parts.algorithm.replay.storage
    seen = [
        read(torch.arange(4))["observation"][:, 0, 0, 0, 0]
        for read in (storage.observations, storage.next_observations)
    ]
    assert [each.tolist() for each in seen] == [[10, 11, 20, 21], [11, 12, 21, 22]]


def train_on_the_device(line):
    train(f"{line} stop_at_step=32")
    summary = train(line)
    parts = Parts(line.replace("run_dir=device", ""), simulated_device.device())
    parts.collect()
    noise = parts.collector.draw_noise(1)[0]
    with counting() as waits, torch.no_grad():
        parts.collector.step(noise)
    return summary["inexact_resumes"], dict(waits)


@pytest.mark.parametrize(
    "algo", [f"{SMALL['ppo']} network=gru network.memory.size=4", SMALL["dqn"]], ids=["ppo", "dqn"]
)
def test_tensors_stay_on_a_simulators_device(algo):
    line = f"{algo} env=simulators:Saved env.num_envs=2 log.info=[height] total_steps=48"
    train(f"{line} run_dir=cpu")
    inexact_resumes, waits = simulate(train_on_the_device, f"{line} run_dir=device")
    # The one copy is of the noise that the simulator itself draws on the host.
    assert inexact_resumes == [] and waits == {"uploads": 1, "reads": 1}
    assert_close(*(rltrain.load(run)._algorithm.state_dict() for run in ("cpu", "device")))
    assert rows("device")[-1]["episode/info/height"] == pytest.approx(rows("cpu")[-1]["episode/info/height"])


def test_a_log_of_numbers_tensors_and_masked_arrays_is_summed_by_name():
    tally, buffer = LogTally(), torch.tensor(1.0)
    for number in (2, float("nan")):
        masked = {"masked": np.array([5.0, 7.0, 90.0]), "_masked": np.array([True, True, False])}
        tally.add({"log": {"/number": number, "reused": buffer, "text": "no", **masked}})
        buffer += 10
    tally.add({"log": {"rare": torch.tensor([1, 2]), "number": torch.tensor(0.5)}})
    assert tally.take() == {"number": (2.5, 2), "reused": (12, 2), "masked": (12, 2), "rare": (1.5, 1)}
    assert tally.take() == {}


def fail_on_the_device():
    train(f"{SMALL['a2c']} env=simulators:Ladders env.kwargs.fault='nan'")


def test_a_value_that_is_not_finite_is_found_on_a_device_too():
    with pytest.raises(RuntimeError, match="env 0 gave nan as its reward at its step 1"):
        simulate(fail_on_the_device)


def spoil_on_the_device():
    """Return the waits of the spoiled steps, and the errors that came after them."""
    found = []
    for place in range(4):
        kwargs = {"place": place, "value": "nan"}
        factory = EnvFactory("simulators:Spoiled", kwargs, device=str(simulated_device.device()), evaluating=True)
        with make(factory, "auto", 2) as envs:
            envs.reset(0)
            action = torch.zeros(2, 1, 1, dtype=torch.int64).to(simulated_device.device())
            envs.step(action)
            with counting() as waits:
                envs.step(action)
                envs.step(action)
            with pytest.raises(InputError) as error:
                envs.take_episodes()
        found.append((dict(waits), str(error.value).split()[2]))
    return found


def test_a_meaningless_value_on_a_device_is_found_later_with_no_wait():
    names = "observation.policy", "reward", "terminated", "truncated"
    assert simulate(spoil_on_the_device) == [({}, name) for name in names]
