"""Envs that keep something across resets, or that stop a run in some way."""

import fcntl
import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

TALLY = {"count": 0}


def draw(generator):
    if generator == "torch":
        import torch

        return torch.rand(()).item()
    return random.random() if generator == "python" else np.random.random()


class Walk(gym.Env):
    """Five steps from a random start. It keeps nothing."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.start()
        self.age = 0
        return np.array([self.position], np.float32), {}

    def start(self):
        return self.np_random.random()

    def step(self, action):
        self.position += 0.1 * action
        self.age += 1
        return np.array([self.position], np.float32), self.position, self.age == 5, False, {}


class Global(Walk):
    """Draws from a global generator: in its constructor, at each reset, at each step, or at rare steps."""

    def __init__(self, generator="numpy", when="reset"):
        self.generator, self.when = generator, when
        self.bias = draw(generator) if when == "built" else 0

    def start(self):
        return draw(self.generator) if self.when == "reset" else super().start() + self.bias

    def step(self, action):
        if self.when == "step" or (self.when == "rarely" and self.np_random.random() < 0.02):
            self.position += draw(self.generator)
        return super().step(action)


class Tightens(Walk):
    """Pays half after `after` episodes."""

    def __init__(self, after=60):
        self.after, self.episodes = after, 0

    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        self.episodes += terminated
        return observation, reward / (1 + (self.episodes > self.after)), terminated, *rest


class Saves(Tightens):
    def state_dict(self):
        return {"episodes": self.episodes, "by_level": {0: (np.arange(2), None)}}

    def load_state_dict(self, state):
        assert state["by_level"][0][0].tolist() == [0, 1]
        self.episodes = state["episodes"]


class SavesAnObject(Saves):
    def state_dict(self):
        return {"levels": [object()]}


class Counts(gym.Wrapper):
    """Pays a thousandth for each step that it has ever taken."""

    steps = 0

    def step(self, action):
        self.steps += 1
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.steps / 1000, *rest


class Paid(Walk):
    """Pays by a number that it reads from a file, where no look at its attributes finds it."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * float(Path("pay").read_text()), *rest


class Box:
    __slots__ = ("count",)


def counter(holder, owner):
    """A function that counts its calls, kept in one of the places where people keep such things."""
    if holder == "closure":
        count = 0

        def tick():
            nonlocal count
            count += 1
            return count

        return tick
    owner.plain, owner.array, owner.nested, owner.history = 0, np.zeros((2, 3)), {"a": [{"b": 0}]}, []
    owner.iterator, owner.box, owner.generator = itertools.count(1), Box(), np.random.default_rng(0)
    owner.box.count = 0
    return lambda: owner.tick(holder)


class Hider:
    shared = 0

    def tick(self, holder):
        if holder == "attribute":
            self.plain += 1
            return self.plain
        if holder == "array":
            self.array[1, 2] += 1
            return self.array[1, 2]
        if holder == "nested":
            self.nested["a"][0]["b"] += 1
            return self.nested["a"][0]["b"]
        if holder == "list":
            self.history.append(None)
            return len(self.history)
        if holder == "slots":
            self.box.count += 1
            return self.box.count
        if holder == "class":
            Hider.shared += 1
            return Hider.shared
        if holder == "module":
            TALLY["count"] += 1
            return TALLY["count"]
        if holder == "own_generator":
            return 99 * self.generator.random()
        return next(self.iterator) if holder == "iterator" else 99 * draw(holder)

    def hide(self, holder, ticks_at, shows_in, after):
        self.count, self.ticks_at, self.shows_in, self.after = counter(holder, self), ticks_at, shows_in, after
        self.level = 0

    def show(self, observation, reward, terminated, truncated, info):
        if self.ticks_at == "step":
            self.level = self.count()
        effect = (self.level % 3 + 1) * (self.level > self.after)
        if self.shows_in == "observation":
            observation = observation + np.float32(effect)
        elif self.shows_in == "reward":
            reward += effect
        else:
            truncated = 0 < effect <= self.unwrapped.age
        return observation, reward, terminated, truncated, info

    def begin(self):
        self.level = self.count() if self.ticks_at == "reset" else 0


class Hides(Hider, Walk):
    def __init__(self, **options):
        self.hide(**options)

    def reset(self, seed=None, options=None):
        self.begin()
        return super().reset(seed=seed)

    def step(self, action):
        return self.show(*super().step(action))


class HidingWrapper(Hider, gym.Wrapper):
    def __init__(self, env, **options):
        super().__init__(env)
        self.hide(**options)

    def reset(self, **options):
        self.begin()
        return self.env.reset(**options)

    def step(self, action):
        return self.show(*self.env.step(action))


class Troubled(Walk):
    """Makes trouble at each step while a file named `trouble` is in the working folder."""

    def __init__(self, trouble=None):
        self.trouble = trouble

    def step(self, action):
        if self.trouble == "print":
            print("x" * 1000, flush=True)
        elif os.path.exists("trouble"):
            if self.trouble == "raise":
                raise ValueError("the arm fell off")
            if self.trouble == "exit":
                sys.exit()
            if self.trouble == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.trouble == "signal":
                os.kill(os.getpid(), signal.SIGTERM)
            if self.trouble in ("signal", "hang"):
                Path("hanging").write_text(str(os.getpid()))
                time.sleep(600)
        return super().step(action)


class Locks(Walk):
    """Only one can exist at a time."""

    def __init__(self):
        self.file = open("robot.lock", "w")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self):
        self.file.close()


class Tilted(gym.Env):
    """Pays `tilt` for action 1. Nothing but a callback changes that, and no state_dict keeps it."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, tilt=0.0):
        self.tilt = tilt
        self.is_closed = False

    def add_tilt(self, amount, times=1):
        self.tilt += amount * times
        return self.tilt

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        self.age += 1
        return np.zeros(1, np.float32), self.tilt * action, self.age == 5, False, {}

    def close(self):
        self.is_closed = True
