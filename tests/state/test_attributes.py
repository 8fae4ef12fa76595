"""Whatever a user's object holds comes back from a checkpoint, or is named."""

import copy
from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import Enum

import gymnasium as gym
import pytest
import torch
from harness import Parts
from recipes import ALGORITHMS, SMALL, demonstrate, first_fit, keys
from torch import nn

from rltrain.networks.layers import Linear
from rltrain.optim.rules import Adam
from rltrain.state.attributes import Attributes
from rltrain.state.encoding import decode, encode

Phase = Enum("Phase", "WARM MAIN")


@dataclass
class Stage:
    length: int


class Mine(nn.Module):
    def __init__(self, strength=1):
        super().__init__()
        self.strength = strength
        self.phase = Phase.WARM
        self.fast = self.slow = torch.zeros(())
        self.left = 0
        self.projection = torch.rand(2)
        self.register_buffer("scratch", torch.zeros(()), persistent=False)
        self.activation = nn.LeakyReLU()
        self.layer = Linear(1, 1)
        self.optimizer = Adam(self.layer.parameters(), torch.ones(()))
        self.past = [copy.deepcopy(self.layer)]
        self.stages = [Stage(1), Stage(2)]
        self.shape = self.first

    def first(self):
        return 1

    def second(self):
        return 2


def save_and_load(change, prepare=lambda new: None, **arguments):
    old, new = Mine(), Mine(**arguments)
    saving, loading = (Attributes(each, torch.device("cpu")) for each in (old, new))
    with torch.no_grad():
        change(old)
    prepare(new)
    return old, new, loading.load(decode(*encode(saving.save())))


def test_each_kind_of_value_comes_back():
    def change(old):
        old.phase = Phase.MAIN
        old.fast, old.slow = torch.tensor(1.0), torch.tensor(2.0)
        old.twin = old.fast
        old.scratch += 3
        old.activation.negative_slope = 4
        old.optimizer.max_grad_norm = 5
        old.past[0].bias.fill_(6)
        old.stages[1].length = 7
        old.counts, old.lists = Counter(a=8), defaultdict(list, a=[9])

    old, new, lost = save_and_load(change, prepare=lambda new: setattr(new, "left", 2))
    assert lost is None and new.phase is Phase.MAIN and Phase.WARM.name == "WARM" and new.left == 0
    assert [new.fast, new.slow, new.scratch, new.activation.negative_slope, new.optimizer.max_grad_norm] == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert [new.past[0].bias.item(), new.stages[1].length, new.counts["a"], new.lists["a"]] == [6, 7, 8, [9]]
    assert (new.counts["b"], new.lists["b"]) == (0, []) and new.twin is new.fast
    assert torch.equal(new.projection, old.projection)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda old: old.stages.pop(), "Mine.stages"),
        (lambda old: setattr(old, "shape", old.second), "Mine.shape"),
        (lambda old: setattr(old, "late", Stage(3)), "Mine.late.length"),
        (lambda old: old.past.append(Linear(1, 1)), "Mine.past[1]"),
    ],
)
def test_what_cannot_be_restored_is_named(change, name):
    assert save_and_load(change)[2] == name


def test_another_argument_stays_and_is_named():
    _, new, lost = save_and_load(lambda old: None, strength=2)
    assert (new.strength, lost) == (2, "Mine.strength")


@pytest.mark.parametrize("name", ALGORITHMS)
def test_init_from_takes_a_users_array_and_none_of_a_shipped_class(name):
    """A failure names a plain tensor that the shipped class must declare, with an annotation in its body."""
    env = first_fit(name, "env=CartPole", "env=Pendulum", "env=toy_envs:Leavers")
    shown = gym.make("Pendulum-v1" if env == "env=Pendulum" else "CartPole-v1", max_episode_steps=5)
    demonstrate(name, shown, lambda *_: shown.action_space.sample(), episodes=2)
    options = keys(name, SMALL | {"learn_alpha": "false", "policy_checkpoints": "true", "value_min": 0, "value_max": 9})
    algorithm = Parts(f"{options} {env} network.hidden=[8]").algorithm
    algorithm.mine = torch.zeros(2)
    attributes = Attributes(algorithm, torch.device("cpu"))
    saved = attributes.save()
    marker = torch.full((7, 3), 5.0)
    for entry in saved["values"].values():
        entry |= {"state": ("plain", marker), "is_constant": False}
    attributes.load_own_arrays(saved, [value for value, _ in algorithm.schedules.values()])
    assert [key for key, value in vars(algorithm).items() if value is marker] == ["mine"]
