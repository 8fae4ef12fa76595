"""algo.bonus=rnd."""

import gymnasium as gym
import pytest
import torch
from by_hand import rollout_of
from harness import QUICK, ROOT, SMALL, Parts, assert_resumes_exactly, slow, start_ranks, summary, train
from pytest import approx
from recipes import SMALL as SMALL_KEYS, first_fit, keys

import rltrain

BONUS = "algo.bonus=rnd"


def steps_to(values):
    """One step in each of many envs, from the same observation."""
    reached = torch.tensor(values).float().view(1, -1, 1, 1)
    zeros = torch.zeros(reached.shape[:3])
    return rollout_of({"observation": 0 * reached}, zeros[..., None].long(), zeros, {"observation": reached}).as_steps()


def bonus_of(line=""):
    algorithm = Parts(f"algo=ppo preset=plain env=toy_envs:Counter {BONUS} {line}").algorithm
    return algorithm, algorithm.extensions.reward_transforms[0]


@torch.no_grad()
def test_the_bonus_is_the_standardised_prediction_error_of_the_next_observation():
    algorithm, bonus = bonus_of("algo.bonus_coef=2")
    target = [weight.clone() for weight in algorithm.novelty.target.parameters()]
    values = torch.randn(200) * 30 + 100
    bonus.learn(steps := steps_to(values.tolist()))
    whitened = ((values - values.mean()) / values.std(correction=0))[:, None]
    error = (algorithm.novelty.predictor(whitened) - algorithm.novelty.target(whitened)).square().mean(1)
    expected = 7 + 2 * (error - error.mean()) / error.std(correction=0)
    assert bonus(steps, steps.reward + 7).flatten().tolist() == approx(expected.tolist(), abs=1e-3)
    assert all(map(torch.equal, target, algorithm.novelty.target.parameters()))


@torch.no_grad()
def test_a_rare_observation_earns_more_until_it_is_common():
    _, bonus = bonus_of()
    probe = steps_to([-1, 1])
    for values, rare in (([-1] * 50 + [0] * 50, 1), ([1] * 50 + [2] * 50, 0)):
        for _ in range(5):
            bonus.learn(steps_to(values))
        assert bonus(probe, probe.reward).argmax() == rare


@torch.no_grad()
def test_idle_steps_teach_nothing_and_earn_nothing():
    found = []
    for idle in (5, 500):
        _, bonus = bonus_of()
        steps = steps_to([0, 1, 2, idle])._replace(valid=torch.tensor([True, True, True, False]).view(1, 4, 1))
        bonus.learn(steps)
        found.append(bonus(steps, steps.reward).flatten().tolist())
    assert found[0] == approx(found[1], abs=1e-6) and found[0][3] == 0 and any(found[0])


def test_the_bonus_fades_over_the_run():
    algorithm, bonus = bonus_of("algo.bonus_coef=2")
    algorithm.advance(750, 1000)
    assert bonus.coefficient == approx(0.5)


@pytest.mark.parametrize("name", ["ppo", "sac", *map(slow, ["a2c", "seac", "pqn", "c51", "td3", "td7", "qmix"])])
def test_any_algorithm_learns_from_it_in_a_graph_too(name, only_tracing):
    def learned(options):
        env = first_fit(name, "env=CartPole", "env=Pendulum", "env=toy_envs:Leavers")
        line = f"{keys(name, SMALL_KEYS)} {env} env.max_episode_steps=7 network.hidden=[8] algo.optimizer_eps=1e-4"
        parts = Parts(f"{line} {BONUS} algo.bonus_updates=2 {options}")
        parts.iterate(6)
        assert parts.algorithm.context.compiler.failure is None
        return parts.weights()

    eager = learned("algo.bonus_coef=1")
    assert not torch.allclose(eager, learned("algo.bonus_coef=0"), atol=1e-5)
    torch.testing.assert_close(learned("algo.bonus_coef=1 compile=true"), eager, atol=5e-5, rtol=1e-3)


@pytest.mark.slow
def test_ppo_finds_the_end_of_the_maze_with_it_and_not_without(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    line = "algo=ppo env=maze:Maze total_steps=2e5 env.backend=sync"
    assert (train(f"{line} {BONUS}")["eval_return"], train(line)["eval_return"]) == (1, 0)


@pytest.mark.parametrize("name", ["dqn", slow("ppo")])
def test_it_resumes_exactly_and_loads(name, capsys):
    assert_resumes_exactly(f"{SMALL[name]} env=CartPole {BONUS} algo.bonus_updates=2", capsys)
    assert rltrain.load("whole").act(gym.make("CartPole-v1").reset(seed=0)[0]) in (0, 1)


@pytest.mark.slow
def test_two_ranks_resume_exactly_with_a_bonus_and_shifted_images():
    line = f"{QUICK} {SMALL['ppo']} env=augment_envs:Camera {BONUS} algo.augment=shift total_steps=128"
    for options in ("run_dir=whole", "run_dir=parts stop_at_step=64", "run_dir=parts"):
        outputs = [rank.wait()[1] for rank in start_ranks(f"{line} {options}")]
        assert "warning" not in outputs[0] and outputs[1] == "", outputs
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"] is not None


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"algo=bc env=CartPole {BONUS}", "needs an algorithm that steps an env"),
        (f"algo=distill env=CartPole {BONUS}", "learns from no reward"),
        (f"algo=sil env=CartPole {BONUS}", "a bonus changes"),
        (f"algo=dqn env=metamorphic_envs:Drift algo.her=true {BONUS}", "would drop algo.bonus"),
        ("algo=ppo env=CartPole algo.bonus=icm", "should be 'rnd'"),
    ],
)
def test_what_cannot_take_a_bonus_is_refused(line, message, cli):
    result = cli(f"{QUICK} {line}")
    assert result.code == 2 and message in result.err
