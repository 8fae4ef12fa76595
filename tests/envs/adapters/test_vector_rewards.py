"""Logged returns are the env's own, and no normaliser is left behind in the env."""

import gymnasium as gym
import pytest
import unusual_envs
from harness import SMALL, Parts, rows, train

import rltrain
from rltrain.errors import InputError

TINY = f"{SMALL['a2c']} preset=plain total_steps=32 run_dir=r"
WEIGHTED = "env=unusual_envs:Objectives wrappers.weighted._target_=unusual_envs:Weighted"
HALVED = "wrappers.halved._target_=unusual_envs:Halved"


@pytest.mark.parametrize(
    "line", [WEIGHTED, f"{WEIGHTED} {HALVED} wrappers.clip_reward.limit=1", f"{WEIGHTED} {HALVED} env.kwargs.agents=2"]
)
def test_the_return_of_a_vector_reward_is_that_of_the_wrapper_which_combines_it(line):
    train(f"{TINY} {line}")
    assert rows("r")[-1]["episode/return"] == rows("r")[-1]["eval/return"] == 4 * (3 + 20 + 100)


@pytest.mark.parametrize("agents", [1, 2])
def test_a_vector_reward_with_no_wrapper_is_named(agents):
    with pytest.raises(InputError, match="the reward is a vector") as refusal:
        train(f"{TINY} env=unusual_envs:Objectives env.kwargs.agents={agents}")
    assert "num_agents" not in str(refusal.value)


@pytest.mark.parametrize("where", ["single", "batch", "copies"])
@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
def test_a_running_normaliser_in_a_factory_is_refused_and_a_frozen_one_is_not(name, where):
    line = f"{TINY} env=unusual_envs:normalized env.kwargs={{name:{name},where:{where}}}"
    with pytest.raises(InputError, match=rf"{name}.*Remove that wrapper.*wrappers.normalize_{name[9:].lower()}"):
        Parts(line)
    assert Parts(f"{line} env.kwargs.frozen=true").collect(4).reward.min() > 0


def test_a_normaliser_is_found_however_it_is_given():
    spec = gym.envs.registration.WrapperSpec("NormalizeObservation", "gymnasium.wrappers:NormalizeObservation", {})
    gym.register("NormalizedTank-v0", "unusual_envs:Tank", additional_wrappers=(spec,))
    for line in ("env=NormalizedTank", "env=CartPole wrappers.mine._target_=gymnasium.wrappers:NormalizeObservation"):
        with pytest.raises(InputError, match="NormalizeObservation keeps"):
            train(f"{TINY} {line}")
    with pytest.raises(InputError, match="NormalizeReward hides"):
        rltrain.train(*TINY.split(), env=gym.wrappers.NormalizeReward(unusual_envs.Tank()))


def test_a_reward_normaliser_among_the_configs_wrappers_leaves_the_returns_alone():
    line = f"{TINY} env=unusual_envs:Tank wrappers.mine._target_=gymnasium.wrappers:NormalizeReward"
    assert train(line)["eval_return"] == 20


def test_a_stored_run_with_a_normaliser_continues_exactly_with_a_warning(monkeypatch, cli):
    line = f"{TINY} env=unusual_envs:normalized env.kwargs.name=NormalizeObservation"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("rltrain.envs.building.description.normalizer_faults", lambda env: "")
        whole = train(f"{line} run_dir=whole")
        train(f"{line} stop_at_step=16")
    assert train(line)["weights_sha256"] == whole["weights_sha256"]
    result = cli("eval r")
    assert result.code == 0 and "warning: Gymnasium's NormalizeObservation" in result.out
