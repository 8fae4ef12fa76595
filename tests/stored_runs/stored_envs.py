"""The envs that the stored runs name. What they compute is as frozen as the runs."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

OBSERVATIONS = {
    "screen": spaces.Box(0, 255, (16, 16, 3), np.uint8),
    "body": spaces.Dict(
        {
            "joints": spaces.Box(-2, 2, (2, 2), np.float64),
            "mode": spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3], start=[0, -1])]),
            "ram": spaces.Box(0, 255, (3,), np.uint8),
            "touch": spaces.MultiBinary(2),
        }
    ),
    "robot": spaces.Dict(
        {
            "camera": spaces.Box(0, 255, (36, 36, 1), np.uint8),
            "gear": spaces.Discrete(3),
            "joints": spaces.Box(-2, 2, (3,)),
        }
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([3, 2], start=[1, -1]),
    "box": spaces.Box(np.array([0.0, 10.0]), np.array([1.0, 30.0]), dtype=np.float64),
}


def draw(space, generator):
    """Gymnasium's own `sample` may change between its releases, and NumPy's RandomState may not."""
    if isinstance(space, spaces.Dict):
        return {key: draw(space[key], generator) for key in sorted(space)}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(part, generator) for part in space)
    if isinstance(space, spaces.Discrete):
        return int(space.start + generator.randint(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return space.start + generator.randint(space.nvec)
    if isinstance(space, spaces.MultiBinary):
        return generator.randint(2, size=space.shape).astype(np.int8)
    return generator.uniform(np.maximum(space.low, -3.0), np.minimum(space.high, 255.0)).astype(space.dtype)


class Noise(gym.Env):
    """Random observations for seven steps. `mask` says where the action mask is, if there is one."""

    def __init__(self, observation="body", action="discrete", mask=None):
        self.sensors = OBSERVATIONS[observation]
        self.observation_space = self.sensors
        self.action_space = ACTIONS[action]
        self.mask = mask
        self.options = spaces.flatdim(self.action_space)
        if mask == "observation":
            self.observation_space = spaces.Dict({**self.sensors, "action_mask": spaces.MultiBinary(self.options)})

    def see(self):
        observation = draw(self.sensors, self.generator)
        info = {"view": self.generator.uniform(size=2)}
        if self.mask:
            holder = observation if self.mask == "observation" else info
            holder["action_mask"] = (np.arange(self.options) != self.generator.randint(self.options)).astype(np.int8)
        return observation, info

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.RandomState(seed)
        self.count = 0
        return self.see()

    def step(self, action):
        self.count += 1
        observation, info = self.see()
        return observation, float(np.sum(action)) / 10 + self.count / 7, False, self.count == 7, info


class Unlike(ParallelEnv):
    """Two agents whose spaces differ in structure. The scout terminates at step 3, and the base is cut at 5."""

    metadata = {"name": "unlike"}
    possible_agents = ["scout", "base"]
    sensors = {"scout": OBSERVATIONS["body"], "base": spaces.Box(-1, 1, (3,))}
    motors = {"scout": ACTIONS["box"], "base": spaces.Box(-2, 2, (3,))}

    def observation_space(self, agent):
        return self.sensors[agent]

    def action_space(self, agent):
        return self.motors[agent]

    def see(self):
        return {agent: draw(self.sensors[agent], self.generator) for agent in self.agents}

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.generator = np.random.RandomState(seed)
        self.agents = list(self.possible_agents)
        self.count = 0
        return self.see(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.count += 1
        rewards = {agent: float(np.sum(action)) / 10 for agent, action in actions.items()}
        terminated = {agent: agent == "scout" and self.count == 3 for agent in self.agents}
        truncated = dict.fromkeys(self.agents, self.count == 5)
        result = self.see(), rewards, terminated, truncated, {agent: {} for agent in self.agents}
        self.agents = [agent for agent in self.agents if not terminated[agent] and not truncated[agent]]
        return result

    def state(self):
        return np.array([self.count, 1 / (1 + self.count)], np.float32)


class Batched:
    """A simulator that resets on the next step, with a grid for its actor, and an action of two parts."""

    metadata = {"autoreset_mode": "NextStep"}
    single_observation_space = spaces.Dict(
        {"policy": spaces.Box(0, 255, (5, 5, 1), np.uint8), "critic": spaces.Box(0, 9, (1,))}
    )
    single_action_space = spaces.Dict({"gear": spaces.Discrete(2), "pedal": spaces.Box(0, 1, (1,))})

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.age = np.zeros(num_envs, np.int64)

    def see(self):
        grid = (np.arange(25).reshape(5, 5, 1) + self.age[:, None, None, None]) % 7
        return {"policy": grid.astype(np.uint8), "critic": self.age[:, None].astype(np.float32)}

    def reset(self, seed=None):
        self.age = np.zeros_like(self.age)
        return self.see(), {}

    def step(self, action):
        was_over = self.age == 3
        self.age = np.where(was_over, 0, self.age + 1)
        reward = ~was_over * (action["gear"] + action["pedal"][:, 0])
        return self.see(), reward, np.zeros(self.num_envs, bool), self.age == 3, {"size": self.age}

    def state_dict(self):
        return {"age": self.age}

    def load_state_dict(self, state):
        self.age = state["age"]


class Goals(gym.Env):
    observation_space = spaces.Dict({"achieved_goal": spaces.Box(-9, 9, (1,)), "desired_goal": spaces.Box(-9, 9, (1,))})
    action_space = spaces.Box(-1, 1, (1,))

    def see(self):
        return {"achieved_goal": self.place, "desired_goal": np.ones(1, np.float32)}

    def reset(self, seed=None, options=None):
        self.place, self.age = np.zeros(1, np.float32), 0
        return self.see(), {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def step(self, action):
        self.place, self.age = self.place + action, self.age + 1
        return self.see(), float(self.compute_reward(self.place, 1, {})), False, self.age == 5, {}
