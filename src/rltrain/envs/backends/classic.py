"""The `native` backend for Gymnasium's classic-control tasks: every copy moves in a few array operations.

The constants are those of Gymnasium's own env, and the arithmetic keeps its order, so that the last bits agree.
"""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np

from rltrain.envs.backends.physics import PhysicsEnvs
from rltrain.envs.factory import EnvFactory
from rltrain.spaces.agents import Spaces

# One number for each env: an array, or for a single env a scalar, on which NumPy is several times as quick.
Column = Any


class ClassicEnvs(PhysicsEnvs):
    size: ClassVar[int]  # of the state

    def __init__(self, factory: EnvFactory, spaces: Spaces, num_envs: int) -> None:
        super().__init__(factory, spaces, num_envs)
        self.physics = np.zeros((self.size, num_envs)).T
        self.state = self.physics[0] if num_envs == 1 else self.physics.T
        self.action_part: Any = spaces.actions[0].parts[0]

    @abstractmethod
    def move(self, action: Column) -> tuple[Column, Column]:
        """Change `state`. Returns the reward, and whether the episode has terminated."""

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
    """Barto et al. 1983, by Euler's method."""

    size = 4

    def move(self, action: Column) -> tuple[Column, Column]:
        task = self.template
        _, speed, angle, spin = self.state
        sin = np.sin(angle)
        cos = np.cos(angle)
        push = (2 * task.force_mag * action - task.force_mag + task.polemass_length * spin**2 * sin) / task.total_mass
        inertia = task.length * (4 / 3 - task.masspole * (cos * cos) / task.total_mass)
        angular = (task.gravity * sin - cos * push) / inertia
        linear = push - task.polemass_length * angular * cos / task.total_mass
        self.state += task.tau * np.array((speed, linear, spin, angular))
        return 1.0, (abs(self.state[0]) > task.x_threshold) | (abs(self.state[2]) > task.theta_threshold_radians)


class Pendulums(ClassicEnvs):
    size = 2

    def move(self, action: Column) -> tuple[Column, Column]:
        task = self.template
        angle, spin = self.state
        from_upright = (angle + np.pi) % (2 * np.pi) - np.pi
        cost = from_upright**2 + 0.1 * spin**2 + 0.001 * action**2
        angular = 3 * task.g / (2 * task.l) * np.sin(angle) + 3 / (task.m * task.l**2) * action
        spin = _clip(spin + angular * task.dt, -task.max_speed, task.max_speed)
        self.state[:] = angle + spin * task.dt, spin
        return -cost, False

    def observe(self) -> np.ndarray:
        angle, spin = self.state
        return self.as_rows(np.cos(angle), np.sin(angle), spin)


class MountainCars(ClassicEnvs):
    """Moore 1990."""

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
    """Sutton 1996, by one step of Runge and Kutta on the env's own equations of motion."""

    size = 4

    def move(self, action: Column) -> tuple[Column, Column]:
        task = self.template

        def slope(state: np.ndarray) -> np.ndarray:
            return np.array(task._dsdt((*state, action - 1.0))[:4])

        first = slope(self.state)
        second = slope(self.state + task.dt / 2 * first)
        third = slope(self.state + task.dt / 2 * second)
        fourth = slope(self.state + task.dt * third)
        self.state += task.dt / 6 * (first + 2 * second + 2 * third + fourth)
        angles = self.state[:2]
        while (is_wound := abs(angles) > np.pi).any():
            angles -= 2 * np.pi * np.sign(angles) * is_wound
        self.state[2] = _clip(self.state[2], -task.MAX_VEL_1, task.MAX_VEL_1)
        self.state[3] = _clip(self.state[3], -task.MAX_VEL_2, task.MAX_VEL_2)
        is_up = -np.cos(angles[0]) - np.cos(angles[1] + angles[0]) > 1
        return is_up - 1.0, is_up

    def observe(self) -> np.ndarray:
        rows = self._show(self.state)
        if not self.lengths.all():  # Gymnasium has a first state in single precision
            first = self.lengths == 0
            rows[first] = self._show(self.state.astype(np.float32))[first]
        return rows

    def _show(self, state: np.ndarray) -> np.ndarray:
        upper, lower, *spins = state
        return self.as_rows(np.cos(upper), np.sin(upper), np.cos(lower), np.sin(lower), *spins)


def _clip(values: Column, low: float, high: float) -> Column:
    """np.clip takes several times as long."""
    return np.minimum(np.maximum(values, low), high)
