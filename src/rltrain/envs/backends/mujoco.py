"""The `native` backend for MuJoCo's 2D locomotion tasks: all copies step in one threaded call."""

import inspect

import mujoco
import mujoco.batch
import numpy as np

from rltrain.envs.backends.physics import PhysicsEnvs
from rltrain.envs.factory import EnvFactory
from rltrain.errors import RunError
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays


class MujocoEnvs(PhysicsEnvs):
    def __init__(self, factory: EnvFactory, spaces: Spaces, num_envs: int, threads: int) -> None:
        super().__init__(factory, spaces, num_envs)
        self.uses_other_cores = num_envs > 1
        parameters = inspect.signature(type(self.template)).parameters
        self.options = {name: parameter.default for name, parameter in parameters.items()} | factory.kwargs
        self.can_fall = "healthy_z_range" in self.options
        self.hidden_positions = int(self.options["exclude_current_positions_from_observation"])
        self.dt = self.template.dt
        (part,) = spaces.actions[0].parts
        assert isinstance(part, ContinuousPart)
        self.motors = part

        self.batch = mujoco.batch.Batch(self.template.model, num_envs, min(threads, num_envs))
        self.physics = self.batch.state
        self.position, self.velocity, self.control = map(self.batch.bind, ("qpos", "qvel", "ctrl"))
        self.all_false = np.zeros(num_envs, bool)
        # The terms of the latest step's reward, for `info`.
        self.speed, self.control_cost, self.survival = np.zeros((3, num_envs))

    def copy_template(self, index: int) -> None:
        template = self.template
        mujoco.mj_getState(template.model, template.data, self.physics[index], mujoco.mjtState.mjSTATE_INTEGRATION)

    def observe(self) -> np.ndarray:
        velocity = np.minimum(np.maximum(self.velocity, -10), 10) if self.can_fall else self.velocity
        return np.concatenate((self.position[:, self.hidden_positions :], velocity), axis=1, dtype=np.float32)

    def _healthy(self) -> np.ndarray:
        def within(values: np.ndarray, option: str) -> np.ndarray:
            low, high = self.options[option]
            return (low < values) & (values < high)

        healthy = within(self.position[:, 1], "healthy_z_range") & within(self.position[:, 2], "healthy_angle_range")
        if "healthy_state_range" in self.options:
            state = np.concatenate((self.position[:, 2:], self.velocity), axis=1)
            healthy &= within(state, "healthy_state_range").all(axis=1)
        return healthy

    def advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        options = self.options
        self.control[:] = control = self.motors.decode_flat(actions)
        start = self.position[:, 0].copy()
        try:
            self.batch.step(nstep=options["frame_skip"])
        except mujoco.batch.SimulationError as error:
            raise RunError(str(error)) from error

        self.speed = (self.position[:, 0] - start) / self.dt
        reward = options["forward_reward_weight"] * self.speed
        terminated = self.all_false
        if self.can_fall:
            healthy = self._healthy()
            self.survival = healthy * options["healthy_reward"]
            reward += self.survival
            terminated = ~healthy if options["terminate_when_unhealthy"] else terminated
        self.control_cost = options["ctrl_cost_weight"] * np.add.reduce(control * control, axis=1)
        reward -= self.control_cost
        return reward, terminated

    def info(self) -> Arrays:
        info = {
            "x_position": self.position[:, 0],
            "x_velocity": self.speed,
            "reward_forward": self.options["forward_reward_weight"] * self.speed,
            "reward_ctrl": -self.control_cost,
        }
        if self.can_fall:
            info["reward_survive"] = self.survival
            info["z_distance_from_origin"] = self.position[:, 1] - self.template.init_qpos[1]
        return info
