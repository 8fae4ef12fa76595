"""`network.actor_hidden` and `network.critic_hidden`."""

import pytest
from by_hand import CPU, LINE, TWO, settings_of, spaces_of
from harness import SMALL, Parts, settings, train
from recipes import ALGORITHMS

from rltrain.config.stored import read_settings
from rltrain.errors import InputError
from rltrain.learner.build import build_algorithm
from rltrain.runs.folder import RunFolder
from rltrain.runtime.ranks import Ranks


def layers_of_width(name, width, **network):
    """Return the names of the trained layers that have this many outputs."""
    run = settings_of(name).changed({f"network.{key}": value for key, value in ({"hidden": [9]} | network).items()})
    options = (spaces_of(TWO), spaces_of(LINE), spaces_of(TWO, agents=2))
    spaces = next(each for each in options if not ALGORITHMS[name].incompatibility(each))
    algorithm = build_algorithm(run, spaces, CPU, Ranks(), False)
    trained = [(key, weight) for key, weight in algorithm.named_parameters() if weight.requires_grad]
    return [key for key, weight in trained if key.endswith("bias") and weight.shape[-1] == width]


@pytest.mark.parametrize("name", ["ppo", "mappo", "sac", "td3", "td7", "tqc", "crossq", "iql"])
def test_each_key_reaches_only_its_own_network(name):
    widths = {"actor_hidden": [11], "critic_hidden": [14]}
    actor, critic = (layers_of_width(name, width, **widths) for width in (11, 14))
    assert actor and all("actor" in layer for layer in actor)
    assert critic and all("critic" in layer or layer.startswith(("value", "network.attention")) for layer in critic)
    assert all(layer.startswith("embeddings") for layer in layers_of_width(name, 9, **widths))


@pytest.mark.parametrize("name", ["dqn", "pqn", "qmix"])
def test_a_q_network_takes_either_key(name):
    assert layers_of_width(name, 11, actor_hidden=[11]) == layers_of_width(name, 11, critic_hidden=[11]) != []
    with pytest.raises(InputError, match="one Q-network is both"):
        layers_of_width(name, 11, actor_hidden=[11], critic_hidden=[14])


def test_the_algorithms_own_key_is_the_same_setting():
    assert settings("algo=crossq env=Pendulum network.critic_hidden=[7]").algo["critic_hidden"] is None
    with pytest.raises(InputError, match="the same setting"):
        settings("algo=tqc env=Pendulum network.critic_hidden=[7] algo.critic_hidden=[7]")


def test_different_widths_cannot_be_shared():
    with pytest.raises(InputError, match="different widths"):
        Parts("algo=ppo env=CartPole algo.share_torso=true network.critic_hidden=[7]")


def test_init_from_inherits_the_widths():
    train(f"{SMALL['ppo']} env=CartPole total_steps=16 network.critic_hidden=[7] network.actor_hidden=[] run_dir=a")
    train(f"{SMALL['ppo']} env=CartPole total_steps=16 init_from=a run_dir=b")
    network = read_settings(RunFolder("b")).network
    assert (network.actor_hidden, network.critic_hidden) == ([], [7])
