"""One interface over the conventions of Gymnasium, EnvPool, Isaac Lab, mjlab, ManiSkill, rsl_rl and Brax."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from rltrain.envs.adapters.step_values import has_cost, with_cost_in_info
from rltrain.envs.batched.values import Faults, map_values, to_tensor
from rltrain.envs.building.constructors import parameters
from rltrain.envs.restore.calls import Call
from rltrain.envs.wrappers.layers import attribute, layers, methods
from rltrain.errors import InputError
from rltrain.system.cudnn import cudnn_switches

# The info keys that mark a time limit in a four-value step: rsl_rl's, Brax's, Gym's and EnvPool's, and Gymnasium's.
TIME_LIMIT_KEYS = ("time_outs", "truncation", "TimeLimit.truncated", "truncated")


class SimulatorStep(NamedTuple):
    """`observation` and `info` are as the simulator returned them. The other fields are copies, of shape [envs]."""

    observation: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    info: Mapping[str, Any]


class Simulator:
    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs = int(attribute(env, "num_envs"))
        classes = (each for layer in layers(env) for each in type(layer).__mro__)
        self.is_maniskill = any(each.__module__.startswith("mani_skill") for each in classes)
        self.declared_mode = self._declared_mode()
        is_vector_env = isinstance(env, gym.vector.VectorEnv)
        self.mode = self.declared_mode or (AutoresetMode.NEXT_STEP if is_vector_env else AutoresetMode.SAME_STEP)
        self.is_finite_horizon = bool(getattr(attribute(env, "cfg"), "is_finite_horizon", False))
        self.can_reset = hasattr(env, "reset")
        if not self.can_reset and not hasattr(env, "get_observations"):
            raise InputError("a batched simulator needs reset(seed=...), or get_observations() as in rsl_rl.")
        self.tensor_device: torch.device | None = None  # set by the first observation; None for NumPy
        self.device = torch.device("cpu")
        self.faults = Faults()

    def _declared_mode(self) -> AutoresetMode | None:
        env = self.env
        if False in (attribute(env, "auto_reset"), getattr(attribute(env, "cfg"), "auto_reset", None)):
            return AutoresetMode.DISABLED
        # Prefer the attribute, since several vector envs write their mode into a metadata dict that others share.
        declared = attribute(env, "autoreset_mode")
        metadata = attribute(env, "metadata") or {}
        if declared is None and (metadata is not gym.vector.VectorEnv.metadata or "ale_py" in type(env).__module__):
            declared = metadata.get("autoreset_mode")
        if declared is None:
            return AutoresetMode.DISABLED if self.is_maniskill else None
        try:
            return AutoresetMode(declared)
        except ValueError:
            choices = ", ".join(mode.value for mode in AutoresetMode)
            raise InputError(f"the simulator's autoreset_mode is {declared!r}. Choose from: {choices}.") from None

    def _reset_takes(self, name: str) -> bool:
        names, takes_kwargs = parameters(self.env.reset)
        return name in names or (name in ("seed", "options") and takes_kwargs)

    def reset(self, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, Mapping[str, Any]]:
        """Reset all envs, and return the observation and info. Without a `reset`, return the current observation."""
        if options is not None and not (self.can_reset and self._reset_takes("options")):
            raise InputError("eval.options needs a simulator whose reset takes `options`.")
        if self.can_reset:
            arguments: dict[str, Any] = {} if options is None else {"options": deepcopy(options)}
            with cudnn_switches():  # Isaac Lab's seeded reset turns determinism off
                result = self.env.reset(**arguments | ({"seed": seed} if self._reset_takes("seed") else {}))
        else:
            result = self.env.get_observations()
        observation, info = _with_info(result)
        map_values(self._note_device, observation)
        return observation, info

    def _note_device(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.tensor_device = self.device = value.device

    def reset_rows(self, done: Tensor) -> tuple[Any, Mapping[str, Any]]:
        """Reset the envs that are `done`, in a simulator with no autoreset. Return the observations of all envs."""
        if self._reset_takes("env_ids"):
            return _with_info(self.env.reset(env_ids=self.to_native(done.nonzero().flatten())))
        if self.is_maniskill:
            return _with_info(self.env.reset(options={"env_idx": done.nonzero().flatten()}))
        return _with_info(self.env.reset(options={"reset_mask": done.numpy(force=True).copy()}))

    def save(self) -> dict[str, Any]:
        """Return what a subclass keeps from one step to the next, beside the env's own state."""
        return {}

    def load(self, saved: dict[str, Any]) -> None:
        pass

    def to_native(self, tensor: Tensor) -> Any:
        return tensor.numpy() if self.tensor_device is None else tensor

    def step(self, action: Any) -> SimulatorStep:
        result = self.env.step(action)
        if has_cost(result):
            result = with_cost_in_info(result)
            if isinstance(final := result[4].get("final_info"), Mapping):  # there, it is read for the envs that ended
                result[4]["final_info"] = {**final, "cost": result[4]["cost"], "_cost": None}
        if len(result) == 5:
            observation, reward, terminated, truncated, info = result
            terminated = self._column("terminated", terminated, torch.bool)
            truncated = self._column("truncated", truncated, torch.bool)
        elif len(result) == 4 and isinstance(result[3], Mapping):
            observation, reward, done, info = result
            done = self._column("done", done, torch.bool)
            key = next((key for key in TIME_LIMIT_KEYS if key in info), None)
            truncated = done & self._column(f"info[{key!r}]", info[key], torch.bool) if key else torch.zeros_like(done)
            terminated = done & ~truncated
        else:
            raise InputError(
                "step must return (observation, reward, terminated, truncated, info), "
                "or (observation, reward, done, info) with a dict as the info."
            )
        if self.is_finite_horizon:
            terminated = terminated | truncated
            truncated = torch.zeros_like(truncated)
        precision = torch.float64 if self.device.type == "cpu" else torch.float32
        return SimulatorStep(observation, self._column("reward", reward, precision), terminated, truncated, info)

    def _column(self, name: str, value: Any, dtype: torch.dtype) -> Tensor:
        try:
            tensor = to_tensor(value, self.device)
        except (TypeError, ValueError):
            wanted = "True or False" if dtype == torch.bool else "a number"
            raise InputError(f"the simulator's {name} is {value!r:.80}. Give {wanted} for each env.") from None
        if tensor.shape not in ((self.num_envs,), (self.num_envs, 1)):
            raise InputError(
                f"{name} has the shape {tuple(tensor.shape)}, but the simulator has {self.num_envs} envs. "
                "Give one value for each."
            )
        if dtype == torch.bool and tensor.is_floating_point():
            message = f"the simulator's {name} holds a NaN, an infinity or a fraction. Give True or False for each env."
            self.faults.check(tensor.frac() != 0, message)
        return tensor.reshape(-1).to(dtype, copy=True)

    def methods(self, name: str) -> list[Callable[..., Any]]:
        """Return the layers' methods of this name, or else a call to the envs inside a Gymnasium vector env."""
        if (inner := self._vector_env_with_method(name)) is None:
            return methods(self.env, name)
        if name == "action_masks":
            return [lambda: np.stack(inner.call(name))]
        return [lambda *arguments: inner.call(name, *arguments)[0]]

    def _vector_env_with_method(self, name: str) -> Any:
        *_, inner = layers(self.env)
        holds_envs = isinstance(inner, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        if holds_envs and not methods(self.env, name) and all(inner.call("has_wrapper_attr", name)):
            return inner
        return None

    def make(self, call: Call) -> list[Any]:
        """Make a callback's call. Return the simulator's result, or one for each env inside a Gymnasium vector env."""
        if (inner := self._vector_env_with_method(call.name)) is not None:
            return list(inner.call(call.name, *call.arguments, **call.keywords))
        arguments, keywords = map_values(self._on_device, (call.arguments, call.keywords))  # a resume's are on the CPU
        return [Call(call.name, arguments, keywords).make_on(self.env)]

    def _on_device(self, value: Any) -> Any:
        return value.to(self.device) if isinstance(value, Tensor) else value

    def spaces(self, observation: Any) -> tuple[gym.Space, gym.Space]:
        """Return one env's observation and action spaces. An undeclared observation space is inferred from the data."""
        observation_space = attribute(self.env, "single_observation_space")
        if not isinstance(observation_space, gym.Space):
            observation_space = _space_like(observation)
        action_space = attribute(self.env, "single_action_space")
        if action_space is None:
            action_space = attribute(self.env, "action_space")
        if isinstance(action_space, gym.Space):
            return observation_space, action_space
        if hasattr(action_space, "low"):  # mjlab has a Box of its own
            return observation_space, gym.spaces.Box(action_space.low, action_space.high, action_space.shape)
        if (size := attribute(self.env, "num_actions")) is None:
            raise InputError("the simulator does not say what actions it takes. Give it a single_action_space.")
        return observation_space, gym.spaces.Box(-np.inf, np.inf, (size,))


def _with_info(result: Any) -> tuple[Any, Mapping[str, Any]]:
    has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
    return result if has_info else (result, {})


def _space_like(batch: Any) -> gym.Space:
    if hasattr(batch, "keys"):
        return gym.spaces.Dict({key: _space_like(batch[key]) for key in batch.keys()})  # noqa: SIM118  a TensorDict
    if isinstance(batch, tuple):
        return gym.spaces.Tuple(map(_space_like, batch))
    tensor = to_tensor(batch)
    shape = tuple(tensor.shape[1:])
    if tensor.dtype == torch.uint8:
        return gym.spaces.Box(0, 255, shape, np.uint8)
    return gym.spaces.Box(0, 1, shape, bool) if tensor.dtype == torch.bool else gym.spaces.Box(-np.inf, np.inf, shape)
