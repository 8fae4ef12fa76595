"""Envs whose episodes differ, and scripted policies for them."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Market(gym.Env):
    """Its episodes differ in length and prices, and an action can end one early. It works in float64."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-3e5, 7e5, (1,), np.float32)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.draws = np.random.default_rng(options.pop("day")) if options else self.np_random
        self.seen = np.array([1000 + self.draws.normal(), self.draws.integers(3, 9)])
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = float(action[0]) * (self.seen[0] - 1000) / 1e5
        self.seen[:] = 1000 + self.draws.normal(), self.seen[1] - 1
        return self.seen, reward, bool(self.seen[1] == 0 or action[0] < -2.5e5), False, {"volume": abs(action[0])}

    def render(self):
        return np.full((16, 16, 3), 20 * self.seen[1], np.uint8)


def trader(observation):
    action = np.float32(123456.7 * (observation[0] - 1000) + 1e5)
    observation[:] = 0  # a careless policy
    return action


class Counts:
    """It needs one instance for each env, and a reset for each episode."""

    def reset(self):
        self.steps = 0

    def act(self, observation):
        self.steps += 1
        return [1e4 * self.steps]


class Lottery(gym.Env):
    """Pays a draw from NumPy's global generator."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        self.steps += 1
        mask = np.array([1, 1, 0], np.int8)
        return np.zeros(1, np.float32), np.random.rand(), self.steps == 3, False, {"action_mask": mask}


def gambler(observation, info):
    return np.random.choice(np.flatnonzero(info["action_mask"]) + 1)


def first(observation):
    return 1


ANSWER = None


def answers(observation):
    return ANSWER


def divides(observation):
    return 1 / 0


class Markets:
    """A simulator whose episodes last 2 to 5 steps. The reward is the action times the price."""

    single_observation_space = spaces.Dict(price=spaces.Box(-9, 9, (1,)), left=spaces.Discrete(6))
    single_action_space = spaces.Box(-2, 9, (1,))

    def __init__(self, num_envs=3, mode="SameStep"):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": mode}

    def reset(self, seed=None, options=None):
        if options and "reset_mask" in options:
            self.begin(torch.as_tensor(options["reset_mask"]))
            return self.seen(), {}
        self.draws = torch.Generator().manual_seed(options["day"] if options else seed)
        self.price, self.left = torch.zeros(self.num_envs), torch.zeros(self.num_envs, dtype=torch.long)
        self.begin(torch.ones(self.num_envs, dtype=torch.bool))
        return self.seen(), {}

    def begin(self, rows):
        self.price = torch.where(rows, torch.rand(self.num_envs, generator=self.draws), self.price)
        self.left = torch.where(rows, torch.randint(2, 6, (self.num_envs,), generator=self.draws), self.left)

    def seen(self):
        return {"price": self.price[:, None].clone(), "left": self.left.clone()}

    def step(self, action):
        mode = self.metadata["autoreset_mode"]
        is_idle = self.left == 0
        reward = action[:, 0] * self.price * ~is_idle
        self.left = (self.left - 1).clamp(min=0)
        done = ((self.left == 0) | (action[:, 0] < -1)) & ~is_idle
        self.left = self.left * ~done
        info = {"final_obs": self.seen()} if mode == "SameStep" else {}
        self.begin({"SameStep": done, "NextStep": is_idle, "Disabled": done & False}[mode])
        return self.seen(), reward, done, done & False, info


class CountsOne:
    def reset(self):
        self.steps = 0

    def act(self, observation):
        assert isinstance(observation["price"], np.ndarray) and observation["price"].shape == (1,)
        self.steps += 1
        return self.steps


class CountsAll(CountsOne):
    def reset(self, done=None):
        self.steps = 0 if done is None else self.steps * ~done

    def act_batch(self, observations):
        self.steps = self.steps + torch.ones(len(observations["price"]))
        return self.steps[:, None]


def quits(observation):
    return -2


def all_move(observations):
    return dict.fromkeys(observations, 1)


class SavedMarkets(Markets):
    def state_dict(self):
        return {"price": self.price, "left": self.left, "draws": self.draws.get_state()}

    def load_state_dict(self, state):
        self.price, self.left = state["price"], state["left"]
        self.draws.set_state(state["draws"])
