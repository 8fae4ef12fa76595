"""One machine and a queue of jobs. Each action starts a job, and a late job costs its weight for each unit of time.

rltrain algo=ppo env=dispatch:Dispatch total_steps=1e5 'eval.baselines=[dispatch:atc]'
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

FEWEST_JOBS = 6


class Dispatch(gym.Env):
    """A job's row is its duration, its weight, its slack, and its weight over its duration.

    The observation is a table with empty slots, or with `sequence` only the jobs that wait.
    """

    def __init__(self, slots=20, sequence=False):
        self.slots = slots
        self.sequence = sequence
        self.action_space = spaces.Discrete(slots)
        if sequence:
            self.observation_space = spaces.Sequence(spaces.Box(-np.inf, np.inf, (4,)), stack=True)
        else:
            self.observation_space = spaces.Dict(
                jobs=spaces.Box(-np.inf, np.inf, (slots, 4)),
                backlog=spaces.Box(0, np.inf, (2,)),  # how many jobs wait, and how long they will take
                action_mask=spaces.MultiBinary(slots),
            )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        random = self.np_random
        count = random.integers(FEWEST_JOBS, self.slots + 1)
        self.waiting = np.isin(np.arange(self.slots), random.permutation(self.slots)[:count])
        self.duration = random.integers(1, 21, self.slots)
        self.weight = random.integers(1, 11, self.slots)
        self.due = random.uniform(0.1, 0.8, self.slots) * self.duration[self.waiting].sum()
        self.now = 0
        return self.observe(), {}

    def observe(self):
        slack = self.due - self.now - self.duration
        jobs = np.column_stack([self.duration, self.weight, slack, self.weight / self.duration]).astype(np.float32)
        if self.sequence:
            return jobs[self.waiting]
        jobs[~self.waiting] = 0
        backlog = np.array([self.waiting.sum(), self.duration[self.waiting].sum()], np.float32)
        return {"jobs": jobs, "backlog": backlog, "action_mask": self.waiting.astype(np.int8)}

    def lateness(self):
        return np.maximum(0, self.now - self.due)

    def step(self, action):
        slot = self.waiting.nonzero()[0][action] if self.sequence else action
        before = self.lateness()
        self.now += self.duration[slot]
        cost = (self.weight * (self.lateness() - before))[self.waiting].sum()
        self.waiting[slot] = False
        return self.observe(), -float(cost), not self.waiting.any(), False, {}


def atc(observation):
    """The rule of apparent tardiness cost (Vepsalainen and Morton 1987), which looks two mean durations ahead."""
    jobs = observation["jobs"] if isinstance(observation, dict) else observation
    duration, _, slack, ratio = jobs.T
    lookahead = 2 * duration[duration > 0].mean()
    return int(np.argmax(ratio * np.exp(-slack.clip(min=0) / lookahead)))
