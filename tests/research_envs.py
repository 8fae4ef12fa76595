"""Envs with a measure of their own, a curriculum, privileged keys or goals."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Reports(gym.Env):
    """Three steps. Its info has the step's number, a cost at step 2 alone, and success only when there is one."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, offset=0, succeeds=None):
        self.offset, self.succeeds = offset, succeeds
        self.fraction = None

    def set_progress(self, step, total_steps):
        self.fraction = step / total_steps

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        self.is_lucky = self.np_random.random() < 0.5 if self.succeeds is None else self.succeeds
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        info = {"age": self.age + self.offset, "arm": {"speed": 2.0}, "name": "text"}
        if self.fraction is not None:
            info |= {"fraction": self.fraction, "error": abs(self.fraction - 0.5)}
        info |= {"cost": 7} if self.age == 2 else {}
        info |= {"success": True} if self.age == 3 and self.is_lucky else {}
        return (
            np.array([self.fraction or 0], np.float32),
            self.is_lucky + action * (self.fraction or 0),
            self.age == 3,
            False,
            info,
        )


class Drifts(Reports):
    """Its error follows the training envs, whose rollouts have 12 steps, so that each evaluation scores differently."""

    trained = 0.0

    def set_progress(self, step, total_steps):
        if step < total_steps:
            Drifts.trained = (step + 12) / total_steps
        self.fraction = Drifts.trained


class AddsToInfo(gym.Wrapper):
    def __init__(self, env, key):
        super().__init__(env)
        self.key = key

    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, info | {self.key: 1}


class Coin(gym.Env):
    """One step, which pays a coin that only the critic sees, and a little for answering the actor's cue."""

    def __init__(self, continuous=False, actor="policy", picture=False):
        self.actor, self.picture = actor, picture
        hidden = spaces.Box(0, 255, (16, 16), np.uint8) if picture else spaces.Box(-1, 1, (1,))
        self.observation_space = spaces.Dict({actor: spaces.Box(-1, 1, (1,)), "critic": hidden})
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def see(self, cue, coin):
        hidden = np.full((16, 16), 128 + 127 * coin, np.uint8) if self.picture else np.array([coin], np.float32)
        return {self.actor: np.array([cue], np.float32), "critic": hidden}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.coin = self.np_random.choice([-1, 1], 2).tolist()
        return self.see(self.cue, self.coin), {}

    def step(self, action):
        answer = 2 * action - 1 if isinstance(action, int) else action[0]
        return self.see(self.cue, self.coin), float(self.coin + 0.1 * self.cue * answer), True, False, {}


class Trail(gym.Env):
    """Four steps, to 1, 2, 3 and 4 past a random multiple of 10. A step pays 0 if it is at the goal, else −1."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, goal=-1, ends_at_goal=False, falls=False, scale=1):
        self.goal, self.ends_at_goal, self.falls, self.scale = goal, ends_at_goal, falls, scale
        place = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = spaces.Dict({"achieved_goal": place, "desired_goal": place})

    def see(self):
        return {
            "achieved_goal": np.array([self.start + self.age], float),
            "desired_goal": np.array([self.start + self.goal], float),
        }

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.start = 10 * int(self.np_random.integers(10**5))
        self.age = 0
        return self.see(), {}

    def compute_reward(self, achieved, desired, info):
        assert achieved.dtype == np.float64
        return (achieved == desired).all(-1) - 1.0

    def step(self, action):
        self.age += 1
        seen = self.see()
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], {})
        terminated = (self.ends_at_goal and reward == 0) or (self.falls and self.age == 4)
        return seen, self.scale * reward, terminated, self.age == 4, {}


class TrailThatSays(Trail):
    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(-1)


class TrailOneAtATime(Trail):
    def compute_reward(self, achieved, desired, info):
        return float((achieved == desired).all()) - 1
