"""The sources of the `native` backend, which steps every copy of a known task in one call.

Each source says which tasks and settings it supports. It imports its simulator only when its envs are built.
"""

from importlib.util import find_spec
from typing import ClassVar

from rltrain.envs.factory import EnvFactory
from rltrain.envs.source import EnvSource
from rltrain.envs.vector import VectorEnv
from rltrain.envs.wrappers.stack import BUILT_IN, env_side


class NativeSource(EnvSource):
    backend = "native"
    evaluation_envs: ClassVar[int | None] = 16
    tasks: ClassVar[str]  # the supported tasks, for error messages
    known_kwargs: ClassVar[tuple[str, ...]]

    @classmethod
    def incompatibility(cls, factory: EnvFactory) -> str | None:
        if reason := cls.wrapper_incompatibility(factory):
            return reason
        if factory.takes_calls:
            return "it has no Python envs for a callback to call"
        if factory.script or factory.scenarios or factory.has_opponents:
            return "it takes no scripted policy, no opponents and no options for reset"
        if factory.observation_kind != "auto":
            return "it cannot apply env.observation_kind"
        if unknown := sorted(set(factory.kwargs) - set(cls.known_kwargs)):
            return f"it does not know env.kwargs.{unknown[0]}"
        return "it gives the algorithm no info entries" if factory.extra_key or factory.info_keys else None

    @classmethod
    def wrapper_incompatibility(cls, factory: EnvFactory) -> str | None:
        stack = env_side(factory.wrappers)
        return f"it cannot apply wrappers.{next(iter(stack))}" if stack else None


class MujocoSource(NativeSource):
    ids = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
    tasks = ", ".join(ids)
    known_kwargs = (
        "frame_skip",
        "forward_reward_weight",
        "ctrl_cost_weight",
        "reset_noise_scale",
        "exclude_current_positions_from_observation",
        "healthy_reward",
        "terminate_when_unhealthy",
        "healthy_state_range",
        "healthy_z_range",
        "healthy_angle_range",
    )

    @classmethod
    def recognizes(cls, factory: EnvFactory) -> bool:
        return factory.id in cls.ids

    @staticmethod
    def is_installed() -> bool:
        return find_spec("mujoco.batch") is not None

    @classmethod
    def incompatibility(cls, factory: EnvFactory) -> str | None:
        if not cls.is_installed():
            return "it needs mujoco.batch, which this release of MuJoCo lacks"
        return super().incompatibility(factory)

    def build(self, num_envs: int) -> VectorEnv:
        from rltrain.envs.backends.mujoco import MujocoEnvs

        return MujocoEnvs(self.factory, self.spaces, num_envs, self.threads)


class ClassicSource(NativeSource):
    classes: ClassVar = {
        "CartPole-v1": "CartPoles",
        "Pendulum-v1": "Pendulums",
        "MountainCar-v0": "MountainCars",
        "Acrobot-v1": "Acrobots",
    }
    tasks = ", ".join(classes)
    known_kwargs = ("g", "goal_velocity")

    @classmethod
    def recognizes(cls, factory: EnvFactory) -> bool:
        spec = factory.spec() if factory.id in cls.classes else None
        return spec is not None and str(spec.entry_point).startswith("gymnasium.envs.classic_control")

    def build(self, num_envs: int) -> VectorEnv:
        from rltrain.envs.backends import classic

        return getattr(classic, self.classes[self.factory.id])(self.factory, self.spaces, num_envs)


class SpreadSource(NativeSource):
    tasks = "simple_spread"
    known_kwargs = ("N", "local_ratio", "max_cycles")

    @classmethod
    def recognizes(cls, factory: EnvFactory) -> bool:
        return factory.id == "mpe2.simple_spread_v4:parallel_env"

    def build(self, num_envs: int) -> VectorEnv:
        from rltrain.envs.backends.spread import SpreadEnvs

        return SpreadEnvs(self.factory, self.spaces, num_envs)


class AtariSource(NativeSource):
    tasks = "Atari games"
    known_kwargs = ("repeat_action_probability", "full_action_space", "max_num_frames_per_episode")

    @classmethod
    def recognizes(cls, factory: EnvFactory) -> bool:
        spec = factory.spec()
        return spec is not None and str(spec.entry_point).startswith("ale_py")

    @classmethod
    def wrapper_incompatibility(cls, factory: EnvFactory) -> str | None:
        stack = env_side(factory.wrappers)
        standard = [name for name in BUILT_IN if name in stack and "_target_" not in stack[name]]
        has_picture_options = "resize" in stack or stack.get("grey_resize", {}).get("key")
        if list(stack) != standard or has_picture_options or not {"frame_skip", "grey_resize"} <= set(stack):
            return "it runs only the standard Atari wrappers, in their order, with frame_skip and grey_resize"
        return "it cannot apply env.max_episode_steps" if factory.outer_limit else None

    def build(self, num_envs: int) -> VectorEnv:
        from rltrain.envs.backends.atari import AtariEnvs

        return AtariEnvs(self.factory, self.spaces, num_envs, self.threads)


NATIVE_SOURCES = (MujocoSource, ClassicSource, SpreadSource, AtariSource)
