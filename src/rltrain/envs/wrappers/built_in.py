"""The built-in env wrappers."""

import copy
import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rltrain.envs.episode_info import agent_numbers, holder_of
from rltrain.errors import InputError
from rltrain.spaces.kinds import PICTURE_SIDE, check_keys
from rltrain.spaces.nested import Path, describe_space, is_within, leaves, pick
from rltrain.spaces.observations import MASK_KEY

# When this info entry is true, the learner sees a termination although the game continues.
LIFE_LOST = "rltrain.life_lost"

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class NoopStart(gym.Wrapper):
    def __init__(self, env: gym.Env, max_noops: int) -> None:
        super().__init__(env)
        self.max_noops = max_noops

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        for _ in range(self.np_random.integers(self.max_noops + 1)):
            observation, _, terminated, truncated, info = self.env.step(0)
            if terminated or truncated:
                observation, info = self.env.reset()
        return observation, info


class LastReward(gym.Wrapper):
    """Adds the previous reward (0 after a reset) to the observation, which becomes a Dict if it is not one."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        self.is_dict = isinstance(space, gym.spaces.Dict)
        parts = dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {"observation": space}
        self.observation_space = gym.spaces.Dict(parts | {"last_reward": gym.spaces.Box(-np.inf, np.inf, (1,))})

    def _with_reward(self, observation: Any, reward: Any) -> dict[str, Any]:
        parts = observation if self.is_dict else {"observation": observation}
        return {**parts, "last_reward": np.array(reward, np.float32).reshape(1)}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self._with_reward(observation, 0), info

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._with_reward(observation, reward), reward, terminated, truncated, info


class FrameSkip(gym.Wrapper):
    """Repeats an action and sums the rewards. `max_pool` is for Atari, which draws some sprites on alternate frames."""

    def __init__(self, env: gym.Env, frames: int, max_pool: bool) -> None:
        super().__init__(env)
        self.frames = frames
        self.max_pool = max_pool
        self.cost_keys: tuple[str, ...] = ()  # these entries of the info are summed too

    def step(self, action: Any) -> StepResult:
        total = 0.0
        costs: dict[str, float] = {}
        observation = None
        for _ in range(self.frames):
            previous = np.copy(observation) if self.max_pool and observation is not None else None
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            for key in self.cost_keys:
                costs[key] = costs.get(key, 0.0) + agent_numbers([info], key)[0]
            if terminated or truncated:
                break
        if previous is not None:
            observation = np.maximum(previous, observation)
        if costs:
            info = info | {key: cost for key, cost in costs.items() if holder_of(info, key)}
        return observation, total, terminated, truncated, info


class Resize(gym.ObservationWrapper):
    """Resizes the images of an observation, or those under one `key`. Every other part stays as it is."""

    name = "resize"
    to_grey = False

    def __init__(self, env: gym.Env, size: int, key: str | None = None) -> None:
        import cv2

        super().__init__(env)
        space = env.observation_space
        check_keys(f"wrappers.{self.name}.key", [] if key is None else [key], [space])
        chosen = {path: leaf for path, leaf in leaves(space) if key is None or is_within(path, key)}
        # In a nested observation, a small array of bytes is a map or a table, unless the user names it.
        least_side = PICTURE_SIDE if key is None and () not in chosen else 1
        self.images = {path: leaf for path, leaf in chosen.items() if _is_picture(leaf, least_side)}
        if not self.images:
            raise InputError(
                f"wrappers.{self.name} needs a grey or RGB image of bytes, with any channels last, "
                f"but this env has {describe_space(space)}. Drop it, or give it the key of such an image."
            )
        cv2.setNumThreads(0)
        self.cv2 = cv2
        self.size = size
        self.observation_space = space
        for path, leaf in self.images.items():
            shape = (size, size, *(() if self.to_grey else leaf.shape[2:]))
            self.observation_space = _replaced(self.observation_space, path, gym.spaces.Box(0, 255, shape, np.uint8))

    def observation(self, observation: Any) -> Any:
        for path in self.images:
            observation = _replaced(observation, path, self.resized(pick(observation, path)))
        return observation

    def resized(self, image: np.ndarray) -> np.ndarray:
        if self.to_grey and image.shape[2:] == (3,):
            image = self.cv2.cvtColor(image, self.cv2.COLOR_RGB2GRAY)
        image_is_flat = self.to_grey or image.ndim == 2
        resized = self.cv2.resize(image, (self.size, self.size), interpolation=self.cv2.INTER_AREA)
        return resized if image_is_flat else resized.reshape(self.size, self.size, -1)  # OpenCV drops a lone channel


class GreyResize(Resize):
    """Uses OpenCV's greyscale. Gymnasium's weights the colours differently, which would change a policy's input."""

    name = "grey_resize"
    to_grey = True


def _is_picture(space: Any, least_side: int) -> bool:
    shape = space.shape or ()
    return (
        space.dtype == np.uint8 and len(shape) >= 2 and shape[2:] in ((), (1,), (3,)) and min(shape[:2]) >= least_side
    )


def _replaced(nested: Any, path: Path, new: Any) -> Any:
    """Return a copy of a nested space or observation that has `new` at `path`."""
    if not path:
        return new
    part = _replaced(nested[path[0]], path[1:], new)
    if isinstance(nested, Mapping):
        entries = [(key, part if key == path[0] else value) for key, value in nested.items()]
        return gym.spaces.Dict(entries) if isinstance(nested, gym.Space) else dict(entries)
    parts = tuple(part if index == path[0] else value for index, value in enumerate(nested))
    return gym.spaces.Tuple(parts) if isinstance(nested, gym.Space) else parts


class LifeWatcher(gym.Wrapper):
    lives = 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self.lives = info.get("lives", 0)
        return observation, info

    def lost_a_life(self, info: dict[str, Any]) -> bool:
        before = self.lives
        self.lives = info.get("lives", 0)
        return bool(self.lives < before)


class LifeLoss(LifeWatcher):
    """Ends the episode for the learner when `info["lives"]` falls. The game is not reset."""

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {LIFE_LOST: self.lost_a_life(info)}


def fire_action(env: gym.Env) -> int | None:
    meanings: list[str] = getattr(env.unwrapped, "get_action_meanings", list)()
    return meanings.index("FIRE") if "FIRE" in meanings else None


class FireReset(LifeWatcher):
    """Presses FIRE after a reset and as the first action of each new life, in games that have that action."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.fire = fire_action(env)
        self.waiting = False  # for FIRE, after a lost life

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(**kwargs)
        self.waiting = False
        if self.fire is not None:
            observation, _, _, _, info = self.env.step(self.fire)
        return observation, info

    def step(self, action: Any) -> StepResult:
        result = self.env.step(self.fire if self.waiting else action)
        self.waiting = self.lost_a_life(result[4]) and self.fire is not None
        return result


def sticky_actions(env: gym.Env, probability: float | None) -> gym.Env:
    # An Atari emulator repeats actions itself: see `emulator_kwargs`. Gymnasium's wrapper draws a random number even at
    # probability 0, which would shift the env's random stream. An empty layer keeps the depths of saved state the same.
    if not probability or hasattr(env.unwrapped, "ale"):
        return gym.Wrapper(env)
    return gym.wrappers.StickyAction(env, min(probability, math.nextafter(1, 0)))  # it refuses exactly 1


def clip_reward(env: gym.Env, limit: float) -> gym.Env:
    # Gymnasium's ClipReward is this with np.clip, which is several times slower on one number.
    return gym.wrappers.TransformReward(env, lambda reward: min(max(float(reward), -limit), limit))


def frame_stack(env: gym.Env, frames: int) -> gym.Env:
    single_space = env.observation_space
    env = gym.wrappers.TransformObservation(env, copy.deepcopy, single_space)  # the env may reuse its arrays
    env = gym.wrappers.FrameStackObservation(env, frames, padding_type="zero")
    if not isinstance(single_space, gym.spaces.Dict) or MASK_KEY not in single_space.spaces:
        return env
    stacked: Any = env.observation_space

    def with_latest_mask(observation: Any) -> Any:
        *_, mask = gym.vector.utils.iterate(stacked[MASK_KEY], observation[MASK_KEY])
        return observation | {MASK_KEY: mask}

    space = gym.spaces.Dict(stacked.spaces | {MASK_KEY: single_space[MASK_KEY]})
    return gym.wrappers.TransformObservation(env, with_latest_mask, space)
