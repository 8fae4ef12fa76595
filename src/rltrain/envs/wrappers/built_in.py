"""The built-in env wrappers."""

import copy
import math
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rltrain.envs.episode_info import agent_numbers, holder_of
from rltrain.errors import InputError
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


class GreyResize(gym.ObservationWrapper):
    """Uses OpenCV's greyscale. Gymnasium's weights the colours differently, which would change a policy's input."""

    def __init__(self, env: gym.Env, size: int) -> None:
        import cv2

        super().__init__(env)
        shape = env.observation_space.shape or ()
        if env.observation_space.dtype != np.uint8 or len(shape) < 2 or shape[2:] not in ((), (3,)):
            raise InputError("wrappers.grey_resize needs a grey or RGB image of bytes. Drop it for this env.")
        cv2.setNumThreads(0)
        self.cv2 = cv2
        self.size = size
        self.observation_space = gym.spaces.Box(0, 255, (size, size), np.uint8)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        if observation.ndim == 3:
            observation = self.cv2.cvtColor(observation, self.cv2.COLOR_RGB2GRAY)
        return self.cv2.resize(observation, (self.size, self.size), interpolation=self.cv2.INTER_AREA)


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
