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
TIME_LIMIT = 250


class KeyDoor(gym.Env):
    """Only the treasure pays. The shortest way takes 27 steps."""

    observation_space = gym.spaces.MultiDiscrete([len(MAZE), len(MAZE[0]), 2])
    action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.row, self.column), self.has_key, self.steps = START, False, 0
        return self.observe(), {}

    def observe(self):
        return np.array([self.row, self.column, self.has_key])

    def step(self, action):
        row, column = self.row + MOVES[action][0], self.column + MOVES[action][1]
        cell = MAZE[row][column]
        if cell != "#" and (cell != "D" or self.has_key):
            self.row, self.column = row, column
        self.has_key |= cell == "K"
        self.steps += 1
        return self.observe(), float(cell == "T"), cell == "T", self.steps == TIME_LIMIT, {}
