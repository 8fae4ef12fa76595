"""A user's function gives the eager result when compiled, whatever Python values it reads."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import SMALL, Parts, slow
from torch import nn
from torch.testing import assert_close

from rltrain.compile.compiler import Compiler
from rltrain.optim.gradient_step import GradientStep
from rltrain.optim.rules import Adam
from rltrain.runtime.ranks import Ranks

# How a loss reads a number, and how the program sets it to `value` between two steps.
SOURCES = {
    "attribute": ("self.weight", "self.weight = value"),
    "getattr": ("getattr(self, 'wei' + 'ght')", "self.weight = value"),
    "object in a list": ("self.terms[0].weight", "self.terms[0].weight = value"),
    "object in a dict": ("self.named['a'].inner.weight", "self.named['a'].inner.weight = value"),
    "long list": ("self.long[700]", "self.long[700] = value"),
    "length": ("len(self.seen)", "self.seen.append(value)"),
    "large array": ("torch.as_tensor(self.array[9000]).float()", "self.array[9000] = value"),
    "number from an array": ("float(self.array[9000])", "self.array[9000] = value"),
    "NumPy number": ("float(np.log(2)) * self.numpy_number", "self.numpy_number = np.float32(value)"),
    "global": ("LEVEL", "globals()['LEVEL'] = value"),
    "class": ("type(self).shared", "type(self).shared = value"),
    "class by name": ("Config.weight", "Config.weight = value"),
    "base class": ("Child.weight + Child.scaled()", "Config.weight = value"),
    "class through an object": ("self.child.weight", "Config.weight = value"),
    "class shadowed later": ("self.child.weight", "self.child.weight = value"),
    "module": ("self.module.weight", "self.module.weight = value"),
    "slot": ("self.slotted.weight", "self.slotted.weight = value"),
    "layer's attribute": ("getattr(self.layer, 'gain', 1.0)", "self.layer.gain = value"),
    "set": ("(2.0 if 'on' in self.flags else 1.0)", "self.flags ^= {'on'}"),
    "missing key": ("self.named.get('b', 1.0)", "self.named['b'] = value"),
    "property": ("self.doubled", "self.weight = value"),
    "function": ("self.function()", "self.function = (lambda fixed: lambda: fixed)(value)"),
    "branch": ("(1.0 if self.weight > 1 else 2.0)", "self.weight = value"),
    "tensor in place": ("self.beta", "self.beta.fill_(value)"),
    "tensor replaced": ("self.beta", "self.beta = torch.tensor(value)"),
    "vector replaced": ("self.vector.sum()", "self.vector = torch.full((3,), value)"),
    "tensor's item": ("(self.beta * 2).item()", "self.beta.fill_(value)"),
    "tensor's list": ("self.vector.tolist()[1]", "self.vector.fill_(value)"),
    "filled": ("torch.full_like(self.vector, self.beta * 2).mean()", "self.beta.fill_(value)"),
    "own count": ("self.count()", "pass"),
    "Python's generator": ("random.random()", "pass"),
    "NumPy's generator": ("np.random.rand()", "pass"),
    "own generator": ("self.generator.random()", "pass"),
    "own Random": ("self.chance.random()", "pass"),
    "shuffle": ("random.sample([1.0, 2.0, 3.0, 4.0], 2)[0] + self.chance.choice([1.0, 5.0])", "pass"),
    "cached noise": ("noise(3).sum()", "pass"),
    "gradient hook": ("1.0", "self.weight = value; self.layer.bias.register_hook(lambda g: g * self.weight)"),
    "data assigned": ("self.assign()", "pass"),
    "data written": ("self.beta.data.add_(1)", "pass"),
    "torch's generator": ("torch.rand(())", "pass"),
    "hook": ("1.0", "self.layer.register_forward_hook(lambda _, __, out: out * 1.5)"),
    "mode": ("(1.0 if self.layer.training else 3.0)", "self.layer.train(not self.layer.training)"),
    "optimiser": ("1.0", "self.optimizer.eps = value"),
    "written argument": ("batch['y'].mul_(2).mean()", "pass"),
}
# The guards of an older torch miss these, as docs/how-to/algorithm.md says.
if torch.__version__ >= "2.16":
    SOURCES |= {
        "method replaced": ("self.child.one()", "Config.one = lambda _: value"),
        "default argument": ("with_default()", "with_default.__defaults__ = (value,)"),
        "variable": ("float(os.environ.get('GUARDED_LEVEL', 1))", "os.environ['GUARDED_LEVEL'] = str(value)"),
    }
STAY_COMPILED = [
    "tensor in place",
    "tensor replaced",
    "vector replaced",
    "large array",
    "torch's generator",
    "written argument",
]
PROGRAM = """
LEVEL = 1.0
import functools, os, types
@functools.cache
def noise(size):
    return torch.randn(size)
def with_default(weight=1.0):
    return weight
class Config:
    weight = 1.0
    @classmethod
    def scaled(cls):
        return 2 * cls.weight
    def one(self):
        return 1.0
class Child(Config):
    pass
class Slotted:
    __slots__ = ("weight",)
class Learner:
    shared = 1.0
    def __init__(self):
        self.layer, self.weight, self.calls, self.seen = nn.Linear(3, 1), 1.0, 0, []
        self.terms = [SimpleNamespace(weight=1.0)]
        self.named = dict(a=SimpleNamespace(inner=SimpleNamespace(weight=1.0)))
        self.long, self.array, self.numpy_number = [1.0] * 1000, np.ones(10_000), np.float32(1)
        self.function, self.generator = lambda: 1.0, np.random.default_rng(0)
        self.child, self.slotted, self.module, self.flags = Child(), Slotted(), types.ModuleType("mine"), set()
        self.slotted.weight = self.module.weight = 1.0
        os.environ.pop("GUARDED_LEVEL", None)
        self.chance = random.Random(3)
        self.beta, self.vector = torch.tensor(1.0), torch.ones(3)
    @property
    def doubled(self):
        return 2 * self.weight
    def assign(self):
        self.vector.data = self.vector.data * 0.5 + 1
        return self.vector.sum()
    def count(self):
        self.calls += 1
        return self.calls
    def loss(self, batch, pair):
        target = batch["y"] + (0 if pair[0] is None else pair[0]) - (0 if pair[1] is None else 2 * pair[1])
        error = (self.layer(batch["x"].float()).tanh()[:, 0] - target) ** 2
        factor = {read}
        return error.mean() * factor, dict(first=next(iter(batch.values())) * 2, scaled=error * factor)
    def change(self, value):
        {change}
"""


def arguments(chance):
    """Equal shapes, in some order, dtype, layout and place of None."""
    dtype = chance.choice([torch.float32, torch.float32, torch.float64, torch.int32])
    x, y = (3 * torch.randn(3, 4)).to(dtype).t(), torch.randn(8)
    entries = [("x", chance.choice([x, x.contiguous()])), ("y", chance.choice([y[:4], y[::2]]))]
    extra = chance.choice([entries[1][1], y[2:6], torch.randn(4)])
    return dict(chance.sample(entries, 2)), chance.choice([(None, extra), (extra, None)])


def outcome(names, seed, compiled, forms):
    """Take steps on arguments of so many `forms`, and change the values now and then."""
    reads, changes = zip(*(SOURCES[name] for name in names))
    scope = {"torch": torch, "nn": nn, "np": np, "random": random, "SimpleNamespace": SimpleNamespace}
    exec(compile(PROGRAM.format(read=" + ".join(reads), change="; ".join(changes)), "mine.py", "exec"), scope)
    chance, compiler = random.Random(seed), Compiler(compiled)
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    learner = scope["Learner"]()
    learner.optimizer = Adam(learner.layer.parameters(), torch.tensor(0.01), eps=1e-3)
    learner.optimizer.allocate()
    compiler.guard()
    step = GradientStep(learner.loss, learner.optimizer, "norm", compiler, Ranks())
    results = []
    for turn in range(7):
        batch, pair = arguments(random.Random(seed * 10 + turn % forms))
        with torch.no_grad():
            results.append([dict(step(batch, pair)), batch, pair, learner.optimizer.weights.clone(), learner.calls])
            if turn in (2, 4):
                learner.change(chance.uniform(2, 3))
            if chance.random() < 0.5:
                compiler.check_guards()
    return [results, random.random(), np.random.rand(), torch.rand(())], compiler


def assert_equals_eager(names, seed, forms):
    found, compiler = outcome(names, seed, True, forms)
    assert_close(found, outcome(names, seed, False, forms)[0], rtol=1e-4, atol=1e-5)
    return compiler


@pytest.mark.parametrize("name", SOURCES)
def test_each_way_to_read_a_changing_value(name, only_tracing):
    compiler = assert_equals_eager([name], seed=1, forms=1)
    if name in STAY_COMPILED:
        assert compiler.failure is None and compiler.builder.count == 1 + (name == "vector replaced")


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 60))])
def test_generated_losses(seed, only_tracing):
    names = random.Random(seed).sample(list(SOURCES) if seed % 2 else STAY_COMPILED, 2)
    assert_equals_eager(names, seed, forms=3)


@pytest.mark.parametrize("seed", [100, *map(slow, range(101, 108))])
def test_generated_losses_as_machine_code(seed):
    names = random.Random(seed).sample(STAY_COMPILED, 2) + random.Random(seed).sample(list(SOURCES), seed % 2)
    assert_equals_eager(names, seed, forms=2)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("object in a list", "because self.terms[0].weight changes."),
        ("global", "because LEVEL changes."),
        ("optimiser", "because self.optimizer.eps changes."),
        ("tensor's item", "because it turns a tensor into a Python number at mine.py:"),
        ("own generator", "because torch.compile cannot follow it at mine.py:"),
    ],
)
def test_the_warning_names_the_cause(name, reason, only_tracing):
    assert reason in outcome([name], 1, True, forms=1)[1].failure


class Encoder(nn.Module):
    """The layers that users commonly reach for."""

    def __init__(self, shapes, kind):
        super().__init__()
        self.kind = kind
        self.layer = {
            "gru": lambda: nn.GRU(2, 4, batch_first=True),
            "lstm": lambda: nn.LSTM(2, 4, batch_first=True),
            "convolution": lambda: nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.Dropout()),
            "attention": lambda: nn.Sequential(nn.Linear(2, 8), nn.TransformerEncoderLayer(8, 2, 4, batch_first=True)),
            "distribution": lambda: nn.Linear(2, 2),
        }[kind]()

    def forward(self, inputs):
        rows = inputs["vector"][:, :4].unflatten(1, (2, 2))
        output = self.layer(rows)
        if self.kind == "distribution":
            output = torch.distributions.Normal(output, 2.0).log_prob(rows) * np.sqrt(2)
        return (output[0] if isinstance(output, tuple) else output).flatten(1)


@pytest.mark.parametrize("kind", ["convolution", *map(slow, ["gru", "lstm", "attention", "distribution"])])
@pytest.mark.parametrize(
    "line", [f"{SMALL['ppo']} env=CartPole", slow(f"{SMALL['dqn']} env=CartPole")], ids=["ppo", "dqn"]
)
def test_a_users_encoder_stays_compiled(line, kind, only_tracing):
    line += f" network={__name__}:Encoder network.kwargs.kind={kind} algo.optimizer_eps=1e-3"
    eager, compiled = (Parts(f"{line} compile={each}") for each in (False, True))
    for parts in (eager, compiled):
        parts.iterate(10)
        parts.algorithm.context.compiler.check_guards()
    assert compiled.algorithm.context.compiler.failure is None
    assert_close(compiled.weights(), eager.weights(), atol=1e-4, rtol=1e-3)


def test_a_graph_that_fails_halfway_leaves_gradients_off():
    def function(x):
        with torch.enable_grad():
            # Dynamo takes NumPy's number for a tensor of doubles, so only its graph fails.
            return torch.distributions.Normal(x, np.sqrt(2)).log_prob(x[None]) @ x

    compiler = Compiler(True)
    compiler.guard()
    with torch.no_grad():
        assert_close(compiler(function)(torch.ones(2)), function(torch.ones(2)))
        assert not torch.is_grad_enabled()
