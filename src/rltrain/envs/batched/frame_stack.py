"""Implements `wrappers.frame_stack` for a batched simulator, on its own device.

It gives what that wrapper gives for a single env: the oldest frame first, zeros before an episode's start, and only
the latest action mask.
"""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.utils import create_zero_array
from torch import Tensor

from rltrain.envs.batched.fields import choose_rows
from rltrain.envs.batched.simulator import Simulator, SimulatorStep
from rltrain.envs.batched.values import to_tensor
from rltrain.errors import InputError
from rltrain.spaces.nested import SUPPORTED, Path, dotted, key_of, pick
from rltrain.spaces.observations import MASK_KEY


class StackingSimulator(Simulator):
    """Its tensors are replaced and never changed in place, so a stack that was returned or saved stays as it was."""

    def __init__(self, env: Any, frames: int) -> None:
        super().__init__(env)
        self.frames = frames
        self.single_spaces: tuple[gym.Space, gym.Space] | None = None
        # Both hold [envs, frames, ...] for each part of the observation.
        self.stacks: dict[str, Tensor] = {}
        self.padding: dict[str, Tensor] = {}

    def spaces(self, observation: Any) -> tuple[gym.Space, gym.Space]:
        assert self.single_spaces is not None
        observation_space, action_space = self.single_spaces
        stacked: Any = gym.vector.utils.batch_space(observation_space, self.frames)
        if isinstance(observation_space, gym.spaces.Dict) and MASK_KEY in observation_space.spaces:
            stacked = gym.spaces.Dict(stacked.spaces | {MASK_KEY: observation_space[MASK_KEY]})
        return stacked, action_space

    def save(self) -> dict[str, Any]:
        return {"stacks": dict(self.stacks), "has_ended": self.has_ended}

    def load(self, saved: dict[str, Any]) -> None:
        self.stacks = {name: stack.to(self.device) for name, stack in saved["stacks"].items()}
        self.has_ended: Tensor = saved["has_ended"].to(self.device)

    def reset(self, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, Mapping[str, Any]]:
        observation, info = super().reset(seed, options)
        self.single_spaces = self.single_spaces or super().spaces(observation)
        self.stacks = {}
        self.has_ended = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        return self._push(observation, self.stacks), info

    def reset_rows(self, done: Tensor) -> tuple[Any, Mapping[str, Any]]:
        observation, info = super().reset_rows(done)
        fresh: dict[str, Tensor] = {}
        observation = self._push(observation, fresh)
        self.stacks = choose_rows(done, fresh, self.stacks)
        return observation, info  # only the rows that were reset are read from it

    def step(self, action: Any) -> SimulatorStep:
        outcome = super().step(action)
        done = outcome.terminated | outcome.truncated
        info = outcome.info
        if self.mode is AutoresetMode.SAME_STEP:
            for key in ("final_obs", "final_observation"):
                if (final := info.get(key)) is not None:
                    final = self._as_batch(final, done, outcome.observation)
                    info = {**info, key: self._push(final, dict(self.stacks))}
            self.stacks = choose_rows(done, self.padding, self.stacks)
        elif self.mode is AutoresetMode.NEXT_STEP:
            self.stacks = choose_rows(self.has_ended, self.padding, self.stacks)
            self.has_ended = done
        return outcome._replace(observation=self._push(outcome.observation, self.stacks), info=info)

    def _push(self, observation: Any, stacks: dict[str, Tensor]) -> Any:
        """Add the observation to `stacks`, where a missing stack counts as padding. Return it stacked."""

        def push(path: Path, space: gym.Space, value: Any) -> Any:
            if path[:1] == (MASK_KEY,):
                return value
            frame = to_tensor(value, self.device)
            shape = space.shape or ()
            if frame.numel() != self.num_envs * np.prod(shape):
                raise InputError(
                    f"{dotted('observation', path)} has the shape {tuple(frame.shape)}, but {self.num_envs} envs with "
                    f"its space give {(self.num_envs, *shape)}. Change num_envs, the space or the batch to match."
                )
            if (name := key_of(path)) not in self.padding:
                zeros = to_tensor(np.asarray(create_zero_array(space)), self.device).to(frame.dtype)
                self.padding[name] = zeros.expand(self.num_envs, self.frames, *shape)
            earlier = stacks.get(name, self.padding[name])[:, 1:]
            stacks[name] = torch.cat([earlier, frame.reshape(self.num_envs, 1, *shape)], dim=1)
            return self.to_native(stacks[name])

        return self._map_parts(push, observation)

    def _as_batch(self, final: Any, done: Tensor, observation: Any) -> Any:
        """Convert final observations from Gymnasium's object array, with `observation` for the envs that go on."""
        if not (isinstance(final, np.ndarray) and final.dtype.hasobject):
            return final

        def fill(path: Path, space: gym.Space, value: Any) -> Any:
            batch = to_tensor(value, self.device).clone()
            for row in done.nonzero().flatten().tolist():
                batch[row] = to_tensor(pick(final[row], path), self.device)
            return batch

        return self._map_parts(fill, observation)

    def _map_parts(self, function: Callable[[Path, gym.Space, Any], Any], observation: Any) -> Any:
        def visit(path: Path, space: gym.Space, value: Any) -> Any:
            if isinstance(space, gym.spaces.Dict):
                parts = {key: value[key] for key in value.keys()}  # noqa: SIM118  it may be a TensorDict
                return parts | {
                    key: visit((*path, key), space[key], parts[key]) for key in parts if key in space.spaces
                }
            if isinstance(space, gym.spaces.Tuple):
                return tuple(visit((*path, index), part, value[index]) for index, part in enumerate(space.spaces))
            return function(path, space, value) if isinstance(space, SUPPORTED) else value

        assert self.single_spaces is not None
        return visit((), self.single_spaces[0], observation)
