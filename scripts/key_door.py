"""A sparse-reward maze after Oh et al. 2018: fetch the key, open the door, reach the treasure."""

import gymnasium as gym
import numpy as np

MAZE = [
    "############",
    "#K.....#...#",
    "#......#..T#",
    "#......#...#",
    "#......#...#",
    "#......#...#",
    "#....S.D...#",
    "############",
]
START = (6, 5)
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
REWARDS = {"K": 1.0, "D": 1.0, "T": 5.0}
TIME_LIMIT = 70


class KeyDoor(gym.Env):
    """Each of the three pays once, and only in that order, for a return of 7. The shortest way takes 27 steps."""

    observation_space = gym.spaces.MultiDiscrete([len(MAZE), len(MAZE[0]), len(REWARDS) + 1])
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.row, self.column), self.stage, self.steps = START, 0, 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.row, self.column, self.stage])

    def step(self, action):
        row, column = self.row + MOVES[action][0], self.column + MOVES[action][1]
        cell = MAZE[row][column]
        if cell != "#" and (cell != "D" or self.stage > 0):
            self.row, self.column = row, column
        is_next = cell == list(REWARDS)[self.stage]
        self.stage += is_next
        self.steps += 1
        reward = REWARDS[cell] if is_next else 0.0
        return self.observe(), reward, self.stage == len(REWARDS), self.steps == TIME_LIMIT, {}
