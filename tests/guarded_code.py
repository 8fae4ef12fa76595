"""A user's code that takes secrets, and is careless with them."""

import os
from pathlib import Path

import gymnasium as gym
import torch
from gymnasium.envs.classic_control import CartPoleEnv

import rltrain


def note(who, value):
    """Into a file outside the working folder, so that a test can tell what each part was given."""
    with Path(os.environ["RECEIVED"]).open("a") as file:
        file.write(f"{who} {value!r}\n")


class Service(CartPoleEnv):
    def __init__(self, token=None, fails=None, force=10.0, render_mode=None):
        super().__init__(render_mode=render_mode)
        note("env", token)
        print("connecting with", token)
        self.token = token
        self.fails = fails
        self.force_mag = force
        if fails == "start":
            raise PermissionError(13, "refused", token)

    def step(self, action):
        if self.fails == "step":
            raise ConnectionError(f"{token_in_url(self.token)} has refused {self.token!r}")
        return super().step(action)

    def state_dict(self):
        return {"header": f"Bearer {self.token}"}

    def load_state_dict(self, state):
        note("state", state["header"])


def token_in_url(token):
    from urllib.parse import quote

    return f"https://host/?key={quote(token, safe='')}"


class Signed(gym.Wrapper):
    def __init__(self, env, url):
        super().__init__(env)
        note("wrapper", url)
        self.url = url


class Notifier(rltrain.Callback):
    def __init__(self, login):
        self.login = login
        self.key = str(login["key"]).encode()
        self.sent = {login["key"]: 0}

    def on_rollout(self, run, rollout):
        self.sent[self.login["key"]] += 1

    def on_end(self, run):
        note("callback", (self.login, self.key, self.sent))


class Licensed(torch.nn.Module):
    def __init__(self, shapes, licence):
        super().__init__()
        note("network", licence)
        self.licence = licence
        self.layer = torch.nn.Linear(shapes["vector"][0], 4)

    def forward(self, inputs):
        return self.layer(inputs["vector"])


class Paying(CartPoleEnv):
    def __init__(self, pay):
        super().__init__()
        self.pay = float(pay)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


class KeepsPay(Paying):
    def state_dict(self):
        return {"pay": self.pay}

    def load_state_dict(self, state):
        self.pay = state["pay"]


class Level(rltrain.Callback):
    def __init__(self, level, as_tensor=False):
        self.level = torch.tensor(float(level)) if as_tensor else float(level)

    def on_end(self, run):
        note("level", float(self.level))
