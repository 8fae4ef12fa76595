"""Learning under `constraints`."""

import math

import numpy as np
import pytest
import torch
from harness import OFF_POLICY, ON_POLICY, QUICK, SMALL, Parts, assert_resumes_exactly, rows, slow, start_ranks, train

import rltrain
from rltrain.algorithms.extensions.constraints import Multiplier
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.data.costs import CostSums, CostTally
from rltrain.maths.distributions import Gaussian

THROTTLE = "env=limit_envs:Throttle env.backend=sync"
LIMITED = f"{THROTTLE} constraints.cost=1"


def sums(greedy, sampled=(), step_cost=1.0, step_reward=1.0):
    episodes = [[len(costs), sum(costs), sum(cost**2 for cost in costs)] for costs in (sampled, greedy)]
    return CostSums(np.array(episodes, float), 10 * np.array([1, step_cost**2, step_reward**2]))


def test_an_episode_costs_its_undiscounted_sum_across_rollouts():
    tally = CostTally(["cost"], 2)
    is_greedy = np.array([[True, False]] * 2)
    tally.add(np.array([[[1.0, 10], [2, 20]]]), np.ones((2, 2)), np.array([[0, 0], [0, 1]], bool), is_greedy)
    tally.add(np.array([[[3.0, 30], [4, 40]]]), np.ones((2, 2)), np.array([[1, 0], [1, 0]], bool), is_greedy)
    (measured,) = tally.by_name(tally.totals).values()
    assert measured.episodes.tolist() == [[1, 30, 900], [2, 6 + 4, 36 + 16]]
    assert measured.steps.tolist() == [8, 3030, 8] and tally.running.tolist() == [[0, 70]]


def test_the_first_update_of_a_multiplier_has_the_values_worked_by_hand():
    multiplier = Multiplier(20, limits_sampling=False)
    multiplier.update(sums([26, 34], sampled=[1000], step_cost=2, step_reward=6), progress=0, ticks=1)
    # The standard deviation is 4, so the target is 20 − 0.8 − 1.2. Their mean squared error is (8² + 16²) / 2.
    error = 12 / math.sqrt(160 + 20**2)
    expected = 0.05 * math.expm1(2 * 0.4 * error + 0.001 + 0.15 * error)
    assert multiplier.target(1) == pytest.approx(18)
    assert [multiplier.value, multiplier.price] == pytest.approx([expected, 3 * expected], rel=1e-5)


@pytest.mark.parametrize(("delay", "proportional", "integral"), [(4, 2, 0.15), (12, 2 / 3, 0.15 / 2)])
def test_a_cost_that_is_known_late_lowers_the_gains(delay, proportional, integral):
    multiplier = Multiplier(25, limits_sampling=False)
    multiplier.update(sums([84]), progress=0, ticks=2, delay=delay)
    error = 60 / 65  # the target is 24, and the unit is √(60² + 25²)
    output = proportional * (1 - 0.6**2) * error + 0.001 + 2 * integral * error
    assert multiplier.value == pytest.approx(0.05 * math.expm1(output), rel=1e-5)


def test_the_delay_is_the_number_of_ticks_that_an_episode_takes(monkeypatch):
    calls = []
    monkeypatch.setattr(Multiplier, "update", lambda self, sums, progress, *timing: calls.append(timing))
    built = Parts(f"{SMALL['a2c']} {LIMITED} env.num_envs=8 algo.horizon=5 total_steps=800")
    built.iterate(4)
    assert calls == [(20, 20)] * 2  # an episode in every env is a tenth of the run


@pytest.mark.parametrize(
    ("limit", "costs", "target"), [(20, [9, 9], 19.2), (20, [0, 900], 10), (-20, [0], -20.8), (0, [0, 1], 0)]
)
def test_the_margin_has_a_floor_and_is_at_most_half_of_the_limit(limit, costs, target):
    multiplier = Multiplier(limit, limits_sampling=False)
    multiplier.update(sums(costs), 0, 1)
    assert multiplier.target(1) == pytest.approx(target)


def test_a_policy_that_may_be_sampled_must_keep_the_limit_that_way_too():
    prices = []
    for limits_sampling in (False, True):
        multiplier = Multiplier(5, limits_sampling)
        multiplier.update(sums([0], sampled=[9]), 0, 1)
        prices.append(float(multiplier.price))
    assert prices[0] == 0 < prices[1]


@pytest.mark.parametrize("extra", ["", "env=metamorphic_envs:Drift env.kwargs.goals=true algo.her=true"])
def test_replay_charges_old_steps_the_present_price(extra):
    built = Parts(
        f"{SMALL['dqn']} {LIMITED} env.kwargs.choices=3 wrappers=none algo.n_step=1".replace(
            "env.kwargs.choices=3", extra or "env.kwargs.choices=3"
        )
    )
    algorithm = built.algorithm
    built.iterate(20 // algorithm.settings.horizon)
    indices = torch.arange(16)
    rewards = []
    for price, value in ((0, 0), (3, 1)):
        algorithm.limit_cost.price.fill_(price), algorithm.limit_cost.value.fill_(value)
        state = algorithm.random.save()
        rewards.append(algorithm.gather(indices, torch.ones(16)).reward)
        algorithm.random.load(state)
    cost = algorithm.replay.storage.info(indices)["cost"][:, 0]
    assert cost.any() and torch.allclose(rewards[1], (rewards[0] - 3 * cost) / 2)


def test_one_episode_in_eight_is_greedy_and_gives_no_policy_gradient():
    built = Parts(f"{SMALL['ppo']} {LIMITED} env.num_envs=3")
    rollout = built.collect(160)
    with torch.no_grad():
        greedy_action, _ = built.algorithm.act(
            {key: part.flatten(0, 1) for key, part in rollout.observation.items()}, {}, None
        )
    is_greedy = torch.isclose(rollout.action, greedy_action.view_as(rollout.action), atol=1e-7)[..., 0]
    assert torch.equal(is_greedy, rollout.greedy)
    by_episode = is_greedy.view(16, 10, 3).sum(1)
    assert by_episode.unique().tolist() == [0, 10] and by_episode.sum(0).tolist() == [20] * 3
    assert by_episode.sum(1).max() == 10  # the envs take turns
    assert torch.equal(built.compute_advantages(rollout).weight == 0, is_greedy)


@pytest.mark.parametrize(("multiplier", "own", "extra"), [(0, 0, 0), (0.05, 0.001, 0.0015), (9, 0, 0.005), (9, 0.1, 0)])
def test_a_binding_limit_tops_up_the_entropy_bonus(multiplier, own, extra):
    algorithm = Parts(f"{SMALL['ppo']} {LIMITED} algo.entropy_coef={own}").algorithm
    algorithm.limit_cost.value.fill_(multiplier)
    unit_gaussian = Gaussian(torch.zeros(4, 1), torch.zeros(4, 1))
    loss, _ = algorithm.extensions.add_loss_terms(torch.zeros(()), {}, ActorOutput({}, unit_gaussian, torch.mean))
    assert loss == pytest.approx(-extra * 0.5 * math.log(2 * math.pi * math.e))


def test_a_warm_up_stays_random():
    rollout = Parts(f"{SMALL['sac']} {LIMITED} algo.warmup_steps=60").collect(60)
    assert rollout.action.view(6, 10).std(1).min() > 0.2


def test_a_greedy_episode_does_not_stop_the_others_held_noise_from_changing():
    built = Parts(f"algo=flashsac {OFF_POLICY} {LIMITED} env.num_envs=3 algo.warmup_steps=0 algo.longest_hold=2")
    built.collector.state["steps_to_hold"].fill_(2)  # as a warm-up may leave it
    noises = []
    for _ in range(8):
        built.collect(1)
        noises.append(built.collector.state["held_noise"][0].item())
    assert len(set(noises)) >= 4


LEARNERS = [
    "algo=ppo total_steps=16000 algo.epochs=4 algo.lr=0.003",
    slow("algo=ppo total_steps=40000 env.kwargs.unit=1e6"),
    slow("algo=ppo total_steps=40000 env=limit_envs:throttles env.backend=batched env.num_envs=64"),
    slow("algo=ppo total_steps=40000 network=gru network.memory.size=16"),
    slow("algo=a2c total_steps=40000"),
    slow("algo=sac total_steps=6000 network.hidden=[32,32] algo.batch_size=64"),
    slow("algo=td3 total_steps=6000 network.hidden=[32,32] algo.batch_size=64"),
    slow("algo=dqn total_steps=12000 network.hidden=[32,32] env.kwargs.choices=11"),
]


@pytest.mark.parametrize("line", LEARNERS)
def test_the_policy_that_is_loaded_keeps_the_limit_and_uses_most_of_it(line):
    limit = 1.6e6 if "unit" in line else 1.6
    train(f"{THROTTLE} {line} constraints.cost={limit} eval.every=null run_dir=run")
    policy = rltrain.load("run")
    throttles = np.ravel([policy.act(np.array([time / 10], np.float32)) for time in range(10)])
    throttles = throttles / 10 if "choices" in line else throttles
    assert (throttles**2).sum() <= 1.6 and throttles.sum() > 0.8 * 4


def test_of_several_limits_only_the_one_that_binds_gets_a_price():
    summary = train(f"{THROTTLE} {LEARNERS[0]} constraints.cost=8 constraints.fuel.used=3 run_dir=run")
    last = rows("run")[-1]
    assert last["constraint/cost/price"] == 0 < last["constraint/fuel.used/price"]
    assert 2.4 < summary["costs"]["fuel.used"] == last["eval/info/fuel.used"] <= 3 and summary["broken_limits"] == []


RESUMED = [
    f"{SMALL['ppo']} algo.teacher=random",
    slow(f"{SMALL['a2c']} env=limit_envs:SavedThrottles env.backend=batched"),
    slow(f"{SMALL['td3']} algo.noise=ou algo.horizon=1"),
]


@pytest.mark.parametrize("line", RESUMED)
def test_a_killed_run_continues_with_its_controller_and_its_running_costs(line, capsys):
    assert_resumes_exactly(f"{LIMITED} {line}", capsys, total=320, saved=112, killed=176)
    assert rows("whole")[-1]["constraint/cost/multiplier"] > 0


def test_evaluation_changes_no_weights():
    line = f"{SMALL['a2c']} {LIMITED} total_steps=320"
    others = ("", "eval.every=32", "eval.episodes=0 log.every=16")
    assert len({train(f"{line} {other}")["weights_sha256"] for other in others}) == 1


@pytest.mark.parametrize("name", ["ppo", slow("sac")])
def test_compiled_code_follows_the_turns_and_the_price(name, only_tracing):
    runs = [train(f"{SMALL[name]} {LIMITED} total_steps=320 compile={compiles}") for compiles in ("false", "true")]
    prices = [rows(run["run_dir"])[-1]["constraint/cost/price"] for run in runs]
    assert prices[0] > 0 and prices[1] == pytest.approx(prices[0], rel=1e-3)
    assert runs[1]["score"] == pytest.approx(runs[0]["score"], rel=1e-3)


@pytest.mark.slow
def test_ranks_share_one_multiplier():
    line = f"{QUICK} {SMALL['ppo']} {LIMITED} total_steps=640 run_dir=run callbacks.note._target_=limit_envs:NotePrice"
    assert [rank.wait()[0] for rank in start_ranks(line)] == [0, 0]
    first, second = (torch.load(f"price_{rank}.pt") for rank in "01")
    assert first == second > 0


def test_recorded_demonstrations_bring_their_costs(cli):
    assert cli("eval random env=limit_envs:Throttle episodes=2 record=throttle/random").code == 0
    dataset = Parts(f"{SMALL['sac']} {LIMITED} algo.demonstrations=throttle/random").algorithm.dataset
    steps = dataset.gather(torch.arange(20)[None])
    assert torch.allclose(steps.info["cost"], steps.reward**2)


def test_a_teacher_s_episodes_do_not_count_as_the_policy_s():
    built = Parts(f"{SMALL['sac']} {LIMITED} algo.teacher=random algo.teacher_steps=60 total_steps=200")
    built.iterate(60 // built.plan.algo.horizon)
    assert built.collector.take_log() == {}
    built.iterate(40 // built.plan.algo.horizon)
    assert built.collector.take_log()["constraint/cost/greedy_cost"] > 0


def test_a_resume_may_move_a_limit_but_not_add_or_drop_one(cli):
    train(f"{SMALL['a2c']} {LIMITED} total_steps=320 stop_at_step=160 run_dir=run")
    assert "only a limit's value can change" in cli("resume run constraints.fuel.used=1").err
    assert "only a limit's value can change" in cli("resume run constraints.cost=null").err
    assert "constraints.cost changes from 1.0 to 9.0" in cli("resume run constraints.cost=9").out
    assert rows("run")[-1]["constraint/cost/target"] > 4


def test_a_new_run_from_a_constrained_one_starts_with_its_price_or_without_it():
    line = f"{SMALL['a2c']} {THROTTLE}"
    train(f"{line} constraints.cost=1 total_steps=320 run_dir=first")
    train(f"{line} constraints.cost=1 total_steps=16 init_from=first run_dir=second")
    assert rows("second")[-1]["constraint/cost/price"] == rows("first")[-1]["constraint/cost/price"] > 0
    train(f"{SMALL['sac']} {LIMITED} total_steps=4 init_from=first run_dir=sac")
    assert rows("sac")[-1]["constraint/cost/price"] == rows("first")[-1]["constraint/cost/price"]
    assert train(f"{line} total_steps=16 init_from=first")["costs"] == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"algo=a2c {ON_POLICY} constraints.wear=1", "The env's info has: cost, fuel.used."),
        (f"algo=sac {OFF_POLICY} constraints.wear=1", "needs a finite number in info['wear'] at every step"),
        (f"algo=a2c {ON_POLICY} env=limit_envs:throttles env.backend=batched constraints.wear=1", "has: cost, fuel"),
        (f"algo=a2c {ON_POLICY} env.kwargs.fault=12", "left it out, or gave NaN"),
        ("algo=bc algo.demonstrations=none", "never plays"),
        ("algo=distill algo.teacher=random", "only imitates"),
        ("algo=sil", "self-imitation repeats high returns"),
        ("algo=td7 algo.policy_checkpoints=true", "need algo.policy_checkpoints=false"),
        ("wrappers.life_loss={}", "wrappers.life_loss cuts up"),
        ("log.info.cost=max", "leave out log.info.cost"),
        ("constraints=3", "as in constraints.cost=25"),
        ("constraints.cost=nan", "constraints.cost"),
    ],
)
def test_what_cannot_work_is_refused_within_the_first_rollouts(cli, line, message):
    result = cli(f"{QUICK} {LIMITED} {line}")
    assert result.code and message in " ".join(result.err.split()) and "Traceback" not in result.err


@pytest.mark.parametrize(
    "line",
    [
        "env=limit_envs:SixValues",
        "env=limit_envs:SixValues wrappers.frame_skip.frames=3",
        "env=limit_envs:SixValuesBatch env.kwargs.resets=SameStep",
        "env=limit_envs:SixValuesBatch env.kwargs.resets=NextStep",
    ],
)
def test_the_third_of_six_values_is_the_cost_of_every_frame(line):
    train(f"{SMALL['a2c']} {line} constraints.cost=30 total_steps=96 run_dir=run")
    last = rows("run")[-1]
    assert last["constraint/cost/greedy_cost"] == last["episode/info/cost"] == last["eval/info/cost"] == 20
