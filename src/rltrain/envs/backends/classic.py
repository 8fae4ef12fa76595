"""The `native` backend for Gymnasium's classic-control tasks: every copy moves in a few array operations.

The constants are those of Gymnasium's own env, and the arithmetic keeps its order, so that the last bits agree.
"""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from rltrain.envs.backends.physics import PhysicsEnvs
from rltrain.envs.factory import EnvFactory
from rltrain.spaces.agents import Spaces

# One number for each env: an array, or a scalar if there is a single env, because NumPy is much faster on scalars.
Column = Any


class ClassicEnvs(PhysicsEnvs):
    size: ClassVar[int]  # the number of state variables

    def __init__(self, factory: EnvFactory, spaces: Spaces, num_envs: int) -> None:
        super().__init__(factory, spaces, num_envs)
        self.physics = np.zeros((self.size, num_envs)).T
        self.state = self.physics[0] if num_envs == 1 else self.physics.T
        self.action_part: Any = spaces.actions[0].parts[0]

    @abstractmethod
    def move(self, action: Column) -> tuple[Column, Column]:
        """Update `state`, and return the reward and whether the episode has terminated."""

    def copy_template(self, index: int) -> None:
        self.physics[index] = self.template.state

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.spaces.continuous:
            actions = self.action_part.decode_flat(actions)
        reward = np.empty(self.num_envs)
        terminated = np.empty(self.num_envs, bool)
        reward[:], terminated[:] = self.move(actions[0, 0] if self.num_envs == 1 else actions[:, 0])
        return reward, terminated

    def observe(self) -> np.ndarray:
        return self.physics.astype(np.float32, order="C")

    def as_rows(self, *columns: Column) -> np.ndarray:
        return np.array(columns, np.float32).reshape(len(columns), -1).T.copy()


class CartPoles(ClassicEnvs):
    """The cart-pole of Barto et al. 1983, integrated by Euler's method."""

    size = 4

    def move(self, action: Column) -> tuple[Column, Column]:
        task = self.template
        _, speed, theta, omega = self.state
        sin = np.sin(theta)
        cos = np.cos(theta)
        push = (2 * task.force_mag * action - task.force_mag + task.polemass_length * omega**2 * sin) / task.total_mass
        inertia = task.length * (4 / 3 - task.masspole * (cos * cos) / task.total_mass)
        angular = (task.gravity * sin - cos * push) / inertia
        linear = push - task.polemass_length * angular * cos / task.total_mass
        self.state += task.tau * np.array((speed, linear, omega, angular))
        return 1.0, (abs(self.state[0]) > task.x_threshold) | (abs(self.state[2]) > task.theta_threshold_radians)


class Pendulums(ClassicEnvs):
    size = 2

    def move(self, action: Column) -> tuple[Column, Column]:
        task = self.template
        angle, speed = self.state
        from_upright = (angle + np.pi) % (2 * np.pi) - np.pi
        cost = from_upright**2 + 0.1 * speed**2 + 0.001 * action**2
        angular = 3 * task.g / (2 * task.l) * np.sin(angle) + 3 / (task.m * task.l**2) * action
        speed = _clip(speed + angular * task.dt, -task.max_speed, task.max_speed)
        self.state[:] = angle + speed * task.dt, speed
        return -cost, False

    def observe(self) -> np.ndarray:
        angle, speed = self.state
        return self.as_rows(np.cos(angle), np.sin(angle), speed)


class MountainCars(ClassicEnvs):
    """The mountain car of Moore 1990."""

    size = 2

    def move(self, action: Column) -> tuple[Column, Column]:
        task = self.template
        position, speed = self.state
        acceleration = (action - 1) * task.force - task.gravity * np.cos(3 * position)
        speed = _clip(speed + acceleration, -task.max_speed, task.max_speed)
        position = _clip(position + speed, task.min_position, task.max_position)
        hits_the_wall = (position == task.min_position) & (speed < 0)
        self.state[:] = position, np.where(hits_the_wall, 0, speed)
        return -1.0, (position >= task.goal_position) & (speed >= task.goal_velocity)


class Acrobots(ClassicEnvs):
    """The acrobot of Sutton 1996, integrated by one Runge-Kutta step of the env's own equations of motion."""

    size = 4

    def move(self, action: Column) -> tuple[Column, Column]:
        task = self.template

        def derivative(state: np.ndarray) -> np.ndarray:
            return np.array(task._dsdt((*state, action - 1.0))[:4])

        first = derivative(self.state)
        second = derivative(self.state + task.dt / 2 * first)
        third = derivative(self.state + task.dt / 2 * second)
        fourth = derivative(self.state + task.dt * third)
        self.state += task.dt / 6 * (first + 2 * second + 2 * third + fourth)
        angles = self.state[:2]
        while (needs_wrapping := abs(angles) > np.pi).any():
            angles -= 2 * np.pi * np.sign(angles) * needs_wrapping
        self.state[2] = _clip(self.state[2], -task.MAX_VEL_1, task.MAX_VEL_1)
        self.state[3] = _clip(self.state[3], -task.MAX_VEL_2, task.MAX_VEL_2)
        is_up = -np.cos(angles[0]) - np.cos(angles[1] + angles[0]) > 1
        return is_up - 1.0, is_up

    def observe(self) -> np.ndarray:
        rows = self._observation_rows(self.state)
        if not self.lengths.all():  # Gymnasium keeps an episode's initial state in float32
            first = self.lengths == 0
            rows[first] = self._observation_rows(self.state.astype(np.float32))[first]
        return rows

    def _observation_rows(self, state: np.ndarray) -> np.ndarray:
        upper, lower, *angular_speeds = state
        return self.as_rows(np.cos(upper), np.sin(upper), np.cos(lower), np.sin(lower), *angular_speeds)


def _clip(values: Column, low: float, high: float) -> Column:
    """Clip as np.clip does, which takes several times as long."""
    return np.minimum(np.maximum(values, low), high)
