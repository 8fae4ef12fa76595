"""Envs, wrappers, callbacks and algorithms whose arguments a resume changes."""

from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rltrain import Callback
from rltrain.algorithms import PPO, PPOSettings


class Pick(gym.Env):
    """Four steps, each of which pays for one action and charges for the other."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, cost=0.0, edge=False):
        self.cost = cost
        self.edge = edge

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def look(self):
        self.seen = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.seen

    def reward(self, action):
        return 1.0 if action == (self.seen[0] > 0) else -1.0

    def step(self, action):
        self.time += 1
        reward = self.reward(action) - self.cost
        return self.look(), reward, self.time == 4, False, {"x": self.time, "y": 7}


class Slide(Pick):
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reward(self, action):
        return float(action[0]) if self.edge else 0.5 - abs(float(action[0] - self.seen[0]))


class Tires(Slide):
    """Whatever the action, each step pays `fatigue` less than the one before."""

    def __init__(self, fatigue=0.0):
        super().__init__()
        self.fatigue = fatigue
        self.pay = 1.0

    def reward(self, action):
        self.pay -= self.fatigue
        return self.pay


class Switch(gym.Env):
    """The goal is the action to take."""

    observation_space = spaces.Dict({f"{name}_goal": spaces.Box(0, 1, (1,)) for name in ("achieved", "desired")})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.time = np.float32([self.np_random.integers(2)]), 0
        return {"achieved_goal": 1 - self.goal, "desired_goal": self.goal}, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal)[..., 0]

    def step(self, action):
        self.time += 1
        seen = {"achieved_goal": np.float32([action]), "desired_goal": self.goal}
        return seen, float(self.compute_reward(*seen.values(), {})), False, self.time == 4, {}


class Wage(Pick):
    """It pays `wage` for each step, and keeps that in its state, beside a count of its episodes."""

    def __init__(self, wage=1.0):
        super().__init__()
        self.wage = wage
        self.episodes = 0

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        self.episodes += terminated
        return observation, self.wage, terminated, truncated, {"episodes": self.episodes}

    def state_dict(self):
        return {"wage": self.wage, "episodes": self.episodes}

    def load_state_dict(self, state):
        self.wage, self.episodes = state["wage"], state["episodes"]


class Tip(gym.RewardWrapper):
    def __init__(self, env, amount):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount


class Sums(Callback):
    def __init__(self, amount):
        self.amount = np.array([amount, amount])
        self.total = 0

    def on_rollout(self, run, rollout):
        self.total += self.amount[0]

    def on_log(self, run, row):
        run.log("mine/total", self.total)


class SumsInState(Sums):
    def state_dict(self):
        return {"amount": self.amount, "total": self.total}

    def load_state_dict(self, state):
        vars(self).update(state)


class SumsFromStart(Sums):
    def on_start(self, run):
        self.amount = self.amount * 2


class DerivedSettings(PPOSettings):
    scale: float = 1.0
    own_lr: float = 0.5
    window: int = 2
    width: int = 2
    spread: float = 1.0


class Derived(PPO):
    """It keeps what it derives from its keys in each of the places that a checkpoint holds."""

    settings: DerivedSettings

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.number = 2 * settings.scale
        self.table = {"vector": torch.full((2,), 3 * settings.scale), "updates": 0}
        self.register_buffer("buffer", torch.full((2,), 4 * settings.scale))
        self.decaying = 8 * settings.scale
        self.recent = deque(maxlen=settings.window)
        self.drawn = np.random.default_rng().random(2)  # another at every construction
        self.position = nn.Parameter(torch.full((settings.width,), settings.spread))
        self.descent = torch.optim.SGD([self.position], lr=settings.own_lr, momentum=1e-30)

    def update(self, rollout):
        self.table["updates"] += 1
        self.decaying /= 2
        self.recent.append(self.steps)
        self.descent.zero_grad()
        with torch.enable_grad():
            self.position.sum().backward()
        self.descent.step()
        own = {"number": self.number, "vector": self.table["vector"][0], "updates": self.table["updates"]}
        own |= {"buffer": self.buffer[0], "decaying": self.decaying, "recent": len(self.recent)}
        own |= {"position": self.position[0], "drawn": self.drawn[0]}
        return super().update(rollout) | {f"mine/{name}": value for name, value in own.items()}


class ResemblesSettings(PPOSettings):
    task_reward_share: float = 0.5  # as GAIL has
    use_actions: bool = True


class Resembles(PPO):
    settings: ResemblesSettings


class Stage:
    def __init__(self, action):
        self.action = action


class Staged(PPO):
    """Its actions follow an object that it builds only in training, which no checkpoint can rebuild."""

    def update(self, rollout):
        self.stage = Stage(1)
        return super().update(rollout)

    def env_action(self, action):
        return torch.full_like(action, self.stage.action) if hasattr(self, "stage") else action


class Tallies(PPO):
    """It has an object that only training needs, and a constant that is another when it only acts."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.trains = context.training
        if context.training:
            self.tally = Stage(0)

    def update(self, rollout):
        self.tally.action += 1
        return super().update(rollout)


class Grows(PPO):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.register_buffer("history", torch.zeros(1))

    def update(self, rollout):
        if self.steps >= 32:
            self.grow()
        return super().update(rollout)

    def grow(self):
        self.history = torch.zeros(2)


class GrowsALayer(Grows):
    def grow(self):
        self.head = nn.Linear(1, 1)


class Ranked(Wage):
    """Only its odd copies are paid the wage, times their number and a draw. Each holds a lock while it lives."""

    def __init__(self, wage=1.0, env_index=0):
        super().__init__(wage * env_index * (env_index % 2))
        self.bonus = wage * np.random.random()
        self.lock = Path(f"lock{env_index}")
        self.lock.touch(exist_ok=False)

    def close(self):
        self.lock.unlink()

    def state_dict(self):
        return super().state_dict() | {"bonus": self.bonus}

    def load_state_dict(self, state):
        vars(self).update(state)


class Signed(gym.Wrapper):
    """It writes down the header that it makes from its token at its first reset."""

    def __init__(self, env, token):
        super().__init__(env)
        self.state = {"token": token, "header": None}

    def reset(self, **options):
        self.state["header"] = self.state["header"] or f"Bearer {self.state['token']}"
        Path("signed").write_text(str(self.state))
        return super().reset(**options)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Signs(Callback):
    def __init__(self, token):
        self.header = f"Bearer {token}"

    def on_log(self, run, row):
        Path("signs").write_text(self.header)


class SlowsOnce(Callback):
    def on_rollout(self, run, rollout):
        if run.steps == 16:
            run.algorithm.lr.fill_(0.125)
