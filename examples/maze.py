"""A winding corridor that pays only at its far end, which a random policy all but never finds.

rltrain check env=maze:Maze
"""

import gymnasium as gym
import numpy as np

MAZE = [
    "S..........",
    "##########.",
    "...........",
    ".##########",
    "...........",
    "##########.",
    "G..........",
]
MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
TIME_LIMIT = 100
CELL_PIXELS = 24


def neighbours(cell):
    """Where each move leads. One into a wall stays put."""
    for down, right in MOVES:
        row, column = cell[0] + down, cell[1] + right
        is_open = 0 <= row < len(MAZE) and 0 <= column < len(MAZE[0]) and MAZE[row][column] != "#"
        yield (row, column) if is_open else cell


def path_from_goal():
    path = [(len(MAZE) - 1, 0)]
    while onward := [cell for cell in neighbours(path[-1]) if cell not in path]:
        path += onward
    return path


PATH = path_from_goal()


class Maze(gym.Env):
    """The observation is a map with a 1 where the agent stands. It starts `distance` steps from the goal."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 1, (len(MAZE) * len(MAZE[0]),))
    action_space = gym.spaces.Discrete(len(MOVES))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.distance = len(PATH) - 1

    def set_distance(self, distance):
        """Returns the distance that it has taken."""
        self.distance = min(distance, len(PATH) - 1)
        return self.distance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = PATH[self.distance]
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.cell = list(neighbours(self.cell))[action]
        self.steps += 1
        success = self.cell == PATH[0]
        return self.observe(), float(success), success, self.steps == TIME_LIMIT, {"is_success": success}

    def observe(self):
        where = np.zeros((len(MAZE), len(MAZE[0])), np.float32)
        where[self.cell] = 1
        return where.ravel()

    def render(self):
        picture = np.array([[(60, 60, 60) if each == "#" else (240, 240, 240) for each in row] for row in MAZE])
        picture[PATH[0]] = 0, 158, 115
        picture[self.cell] = 213, 94, 0
        return picture.astype(np.uint8).repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
