"""What a user's code reaches outside its env."""

import logging
import textwrap

import pytest

from rltrain.envs.outside_state import OutsideState

SCRIPT = """
import dataclasses, enum, functools, logging, os, random, typing
from random import choice
import numpy as np
from numpy import zeros

LEVEL = 1
MOVES = [(0, 1), (1, 0)]
STATS = {{"ends": 0}}
VISITS = np.zeros(3)
LOG = []
logger = logging.getLogger()

class Settings(dict):
    __getattr__ = dict.__getitem__

class Kind(enum.Enum):
    WALL = 1

class Point(typing.NamedTuple):
    x: int

@dataclasses.dataclass
class Config:
    sizes: list = dataclasses.field(default_factory=list)

SETTINGS, CONFIG = Settings(size=3), Config()

@functools.cache
def table(size, options={{}}):
    return np.sin(size)

def count():
    STATS["ends"] += 1

def harder(row):
    global LEVEL
    LEVEL += 1

class Holds:
    def __init__(self):
        self.moves = MOVES

def closure():
    made = [None]
    return lambda: made.append(Env())

class Env:
    total = 0

    def step(self, action):
{}
"""


def define(body):
    names = {"__name__": "__main__"}
    exec(SCRIPT.format(textwrap.indent(body, 8 * " ")), names)
    return names


@pytest.mark.parametrize(
    ("body", "tie"),
    [
        ("self.place = zeros(2) + MOVES[action] * LEVEL + VISITS[0] + len(STATS)", None),
        ("self.seen[LEVEL] = 1; self.path.append(MOVES[0])", None),
        ("return Kind.WALL, Point(SETTINGS.size), CONFIG.sizes, table(3)", None),
        ("global LEVEL\nLEVEL = 2", "changes __main__.LEVEL"),
        ("VISITS[action] += 1", "changes __main__.VISITS"),
        ("MOVES.append(action)", "changes __main__.MOVES"),
        ("[count() for _ in range(2)]", "changes __main__.STATS"),
        ("Env.total += 1", "changes Env.total"),
        ("logging.info('a step')", "logs to this process's handlers"),
        ("self.log = LOG", "may fill __main__.LOG"),
        ("logger.info('a step')", "uses the object __main__.logger"),
    ],
)
def test_an_env_is_tied_to_its_script_by_what_it_writes_or_may_write(body, tie, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.NullHandler()])
    assert OutsideState([define(body)["Env"]()]).tie([]) == tie


def test_a_function_that_keeps_its_envs_is_tied():
    assert OutsideState([define("pass")["closure"]()]).tie([]) == "changes made"


@pytest.mark.parametrize(("body", "tie"), [("self.stats['ends'] += 1", "changes stats"), ("self.stats['ends']", None)])
def test_an_env_is_tied_by_a_container_that_it_was_given_and_changes(body, tie):
    names = define(body)
    exec("def maker(stats):\n def make():\n  env = Env()\n  env.stats = stats\n  return env\n return make", names)
    make = names["maker"]({"ends": 0})
    assert OutsideState([make(), make]).tie([]) == tie


def test_environment_variables_tie_an_env_only_beside_a_callback():
    names = define("return os.environ['LEVEL']")
    assert OutsideState([names["Env"]]).tie([]) is None
    assert "environment variables" in OutsideState([names["Env"]]).tie([names["harder"]])


def test_a_callback_ties_only_an_env_that_reads_what_it_can_change():
    names = define("return LEVEL")
    assert OutsideState([names["Env"]]).tie([names["harder"]]) == "shares __main__.LEVEL with a callback"
    assert OutsideState([names["Env"]]).tie([names["Holds"]()]) is None
    names = define("return MOVES")
    assert OutsideState([names["Env"]]).tie([names["harder"]]) is None
    assert OutsideState([names["Env"]]).tie([names["Holds"]()]) == "shares __main__.MOVES with a callback"


@pytest.mark.parametrize(
    ("body", "generators"),
    [
        ("self.np_random.random(); np.random.default_rng(); random.Random(0)", set()),
        ("np.random.normal()", {"numpy"}),
        ("self.rng = np.random", {"numpy"}),
        ("random.gauss(0, 1)", {"python"}),
        ("choice(MOVES)", {"python"}),
    ],
)
def test_global_generators_are_found_by_name(body, generators):
    assert OutsideState([define(body)["Env"]]).generators == generators
