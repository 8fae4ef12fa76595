"""A puck that slides to a target. A camera shows where both are, and only a sensor gives the puck's velocity.

rltrain algo=sac env=camera:Slide algo.augment=shift wrappers.resize.size=36 total_steps=1e4
"""

import gymnasium as gym
import numpy as np

SIDE, RADIUS, TIME_LIMIT = 96, 0.15, 30
PIXELS = np.linspace(-1, 1, SIDE)


class Slide(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8), velocity=gym.spaces.Box(-1, 1, (2,))
    )
    action_space = gym.spaces.Box(-1, 1, (2,))  # the acceleration

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.target = self.np_random.uniform(-0.7, 0.7, (2, 2))
        self.velocity = np.zeros(2)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.velocity = np.clip(self.velocity + 0.3 * action, -1, 1)
        self.position = np.clip(self.position + 0.15 * self.velocity, -1, 1)
        self.steps += 1
        distance = float(np.linalg.norm(self.position - self.target))
        return self.observe(), -distance, False, self.steps == TIME_LIMIT, {"is_success": distance < RADIUS}

    def observe(self):
        return {"camera": self.render(), "velocity": self.velocity.astype(np.float32)}

    def render(self):
        picture = np.full((SIDE, SIDE, 3), 40, np.uint8)
        for (row, column), colour in ((self.target, (0, 130, 60)), (self.position, (255, 240, 200))):
            picture[(PIXELS[:, None] - row) ** 2 + (PIXELS - column) ** 2 < RADIUS**2] = colour
        return picture
