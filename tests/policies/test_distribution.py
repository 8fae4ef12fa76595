"""`policy.distribution` describes what `act` samples, and the exported file gives the same."""

import numpy as np
import onnxruntime
import pytest
from harness import SMALL, slow, train

import rltrain
from rltrain.algorithms import PPO

STRICT = "env=toy_envs:Strict env.backend=sync env.kwargs.observation=box env.kwargs.action="
DRAWS = 4000


class Contrary(PPO):
    def act(self, observation, state, noise):
        action, state = super().act(observation, state, noise)
        return 1 - action, state


def trained(line):
    train(f"{line} total_steps=48 algo.lr=0.03 run_dir=r")
    policy = rltrain.load("r")
    space = policy._spaces.observation_spaces[0]
    space.seed(0)
    return policy, space.sample()


def samples(policy, observation, info=None):
    return np.array(policy.act_batch([observation] * DRAWS, [info] * DRAWS, deterministic=False))


@pytest.mark.parametrize(
    "line", [SMALL["ppo"], SMALL["sac"], f"{SMALL['dqn']} algo.epsilon_final=0.3 algo.epsilon=0.3"]
)
def test_probabilities_are_the_frequencies_of_sampled_actions_and_respect_the_mask(line):
    policy, observation = trained(f"{line} env=policy_envs:Lottery")
    info = {"action_mask": np.array([1, 0, 1], np.int8)}
    probabilities = policy.distribution(observation, info)
    frequencies = np.bincount(samples(policy, observation, info) - 1, minlength=3) / DRAWS
    assert probabilities == pytest.approx(frequencies, abs=0.03) and probabilities[1] == 0
    assert 0 < probabilities[0] < 1 and probabilities.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("line", "is_squashed"),
    [(SMALL["ppo"], False), (SMALL["td3"], False), (SMALL["sac"], True), (f"{SMALL['a2c']} algo.squash=true", True)],
)
def test_a_gaussian_is_in_the_envs_units(line, is_squashed):
    policy, observation = trained(f"{line} env=policy_envs:Market")
    mean, std = policy.distribution(observation)
    draws = np.random.default_rng(0).normal(mean, std, (DRAWS, 1))
    centre, radius = 2e5, 5e5
    by_hand = centre + radius * np.tanh((draws - centre) / radius) if is_squashed else draws.clip(-3e5, 7e5)
    levels = [0.1, 0.3, 0.5, 0.7, 0.9]
    expected = np.quantile(by_hand, levels)
    assert np.quantile(samples(policy, observation), levels) == pytest.approx(expected, abs=0.12 * std.item())


@pytest.mark.parametrize(
    "line", [f"{SMALL['ppo']} network=gru {STRICT}multi", slow(f"{SMALL['sac']} {STRICT}box")], ids=["gru", "sac"]
)
def test_the_exported_file_gives_the_same_distribution(line, cli):
    policy, observation = trained(line)
    assert "To sample an action" in cli("export r").out
    session = onnxruntime.InferenceSession("r/policy.onnx")
    state = {each.name: np.zeros((1, *each.shape[1:]), "f") for each in session.get_inputs() if "state" in each.name}
    names = [each.name for each in session.get_outputs()]
    for _ in range(2):
        found = dict(zip(names, session.run(None, {"observation": observation[None]} | state)))
        state = {name: found[f"next_{name}"] for name in state}
        expected = policy.distribution(observation)
        for name, values in (expected._asdict() if "mean" in found else {"probabilities": expected}).items():
            np.testing.assert_allclose(found[name][0], values, atol=1e-5)
        policy.act(observation, deterministic=True)


@pytest.mark.parametrize("algo", ["mappo", "seac"])
def test_a_team_has_a_distribution_for_each_agent_that_is_present(algo):
    policy, observation = trained(f"{SMALL[algo]} network=gru env=toy_envs:Leavers")
    by_agent = policy.distribution({"a": observation})
    assert list(by_agent) == ["a"] and by_agent["a"].argmax() == policy.act({"a": observation}, deterministic=True)["a"]


def test_a_subclass_that_acts_in_its_own_way_does_not_inherit_a_distribution():
    train(f"{SMALL['ppo']} algo.kind=test_distribution:Contrary total_steps=16 run_dir=r")
    with pytest.raises(ValueError, match="no closed-form"):
        rltrain.load("r", trust=True).distribution(np.zeros(4))
