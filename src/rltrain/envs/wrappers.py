"""The built-in env wrappers, and the checked form of a wrapper stack."""

import copy
from collections.abc import Callable, Mapping
from typing import Annotated, Any, SupportsFloat

import gymnasium as gym
import numpy as np
from pydantic import Field

from rltrain.errors import InputError, suggest
from rltrain.schema import Count, Fraction, Positive, Schema, Whole
from rltrain.spaces.observations import MASK_KEY
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error

# An info entry that ends the episode for the learner while the game goes on.
LIFE_LOST = "rltrain.life_lost"

PHASES = ("train", "eval")
MAX_FRAMES = 10_000
MAX_SIDE = 4096

Result = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
Stack = dict[str, dict[str, Any]]


class NoopStart(gym.Wrapper):
    """Begins each episode with a random number of action 0."""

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
    """Shows the previous step's reward, or 0, as the key "last_reward". What is no Dict becomes one."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        self.is_dict = isinstance(space, gym.spaces.Dict)
        parts = dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {"observation": space}
        self.observation_space = gym.spaces.Dict(parts | {"last_reward": gym.spaces.Box(-np.inf, np.inf, (1,))})

    def _show(self, observation: Any, reward: Any) -> dict[str, Any]:
        parts = observation if self.is_dict else {"observation": observation}
        return {**parts, "last_reward": np.array(reward, np.float32).reshape(1)}

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return self._show(observation, 0), info

    def step(self, action: Any) -> Result:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._show(observation, reward), reward, terminated, truncated, info


class FrameSkip(gym.Wrapper):
    """Repeats an action and sums the rewards. Atari draws some sprites on every other frame, hence `max_pool`."""

    def __init__(self, env: gym.Env, frames: int, max_pool: bool) -> None:
        super().__init__(env)
        self.frames = frames
        self.max_pool = max_pool

    def step(self, action: Any) -> Result:
        total = 0.0
        observation = None
        for _ in range(self.frames):
            previous = np.copy(observation) if self.max_pool and observation is not None else None
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        if previous is not None:
            observation = np.maximum(previous, observation)
        return observation, total, terminated, truncated, info


class GreyResize(gym.ObservationWrapper):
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
    """Tells the learner that an episode has ended when `info["lives"]` falls. The game is not reset."""

    def step(self, action: Any) -> Result:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {LIFE_LOST: self.lost_a_life(info)}


def fire_action(env: gym.Env) -> int | None:
    meanings: list[str] = getattr(env.unwrapped, "get_action_meanings", list)()
    return meanings.index("FIRE") if "FIRE" in meanings else None


class FireReset(LifeWatcher):
    """Presses FIRE, in games that have it, after a reset and as the first action of each further life."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.fire = fire_action(env)
        self.waiting = False

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = super().reset(**kwargs)
        self.waiting = False
        if self.fire is not None:
            observation, _, _, _, info = self.env.step(self.fire)
        return observation, info

    def step(self, action: Any) -> Result:
        result = self.env.step(self.fire if self.waiting else action)
        self.waiting = self.lost_a_life(result[4]) and self.fire is not None
        return result


class StickyActions(gym.Wrapper):
    """Repeats the previous action instead of the chosen one with some probability (Machado et al. 2018)."""

    def __init__(self, env: gym.Env, probability: float | None) -> None:
        super().__init__(env)
        # An Atari emulator does this itself: see `emulator_kwargs`.
        self.probability = 0.0 if hasattr(env.unwrapped, "ale") else probability
        self.previous: Any = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.previous = None
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Result:
        if self.previous is None or not self.probability or self.np_random.random() >= self.probability:
            self.previous = action
        return self.env.step(self.previous)


def _clip_reward(env: gym.Env, limit: float) -> gym.Env:
    return gym.wrappers.TransformReward(env, lambda reward: min(max(float(reward), -limit), limit))


def _frame_stack(env: gym.Env, frames: int) -> gym.Env:
    seen = env.observation_space
    env = gym.wrappers.TransformObservation(env, copy.deepcopy, seen)  # the env may reuse its arrays
    env = gym.wrappers.FrameStackObservation(env, frames, padding_type="zero")
    if not isinstance(seen, gym.spaces.Dict) or MASK_KEY not in seen.spaces:
        return env
    stacked: Any = env.observation_space

    def with_latest_mask(observation: Any) -> Any:
        *_, mask = gym.vector.utils.iterate(stacked[MASK_KEY], observation[MASK_KEY])
        return observation | {MASK_KEY: mask}

    space = gym.spaces.Dict(stacked.spaces | {MASK_KEY: seen[MASK_KEY]})
    return gym.wrappers.TransformObservation(env, with_latest_mask, space)


class _Sticky(Schema):
    probability: Fraction | None = None


class _Noops(Schema):
    max_noops: Annotated[Whole, Field(le=MAX_FRAMES)] = 30


class _Skip(Schema):
    frames: Annotated[Count, Field(le=MAX_FRAMES)] = 4
    max_pool: bool = False


class _Resize(Schema):
    size: Annotated[Count, Field(le=MAX_SIDE)] = 84


class _Limit(Schema):
    limit: Positive = 1.0


class _Frames(Schema):
    frames: Annotated[Count, Field(le=MAX_FRAMES)] = 4


class _Normalizer(Schema):
    clip: Positive = 10.0
    scale_free: bool = False


# The normalisers have no wrapper class: they run on the device, and are saved with the policy.
BUILT_IN: dict[str, tuple[type[Schema], Any]] = {
    "sticky_actions": (_Sticky, StickyActions),
    "noop_start": (_Noops, NoopStart),
    "frame_skip": (_Skip, FrameSkip),
    "grey_resize": (_Resize, GreyResize),
    "fire_reset": (Schema, FireReset),
    "life_loss": (Schema, LifeLoss),
    "clip_reward": (_Limit, _clip_reward),
    "frame_stack": (_Frames, _frame_stack),
    "last_reward": (Schema, LastReward),
    "normalize_observation": (_Normalizer, None),
    "normalize_reward": (_Normalizer, None),
}


def check_stack(stack: Mapping[str, Any]) -> Stack:
    """The stack with its defaults filled in, and without the entries set to null or false."""
    checked = {}
    for name, options in stack.items():
        if options is None or options is False:
            continue
        options = {} if options is True else options
        if not isinstance(options, dict):
            raise InputError(f"wrappers.{name} should be a mapping of options, or null to drop it.")
        only = options.get("only")
        if "_target_" in options:
            checked[name] = options
        elif name in BUILT_IN:
            if only not in (None, *PHASES) or (only and not BUILT_IN[name][1]):
                allowed = "should be train or eval" if BUILT_IN[name][1] else "is part of the policy, so has no `only`"
                raise InputError(f"wrappers.{name}.only={only} is not allowed: it {allowed}.")
            own = {key: value for key, value in options.items() if key != "only"}
            checked[name] = BUILT_IN[name][0].parse(own, f"wrappers.{name}").model_dump()
            checked[name] |= {"only": only} if only else {}
        else:
            raise InputError(
                f"unknown wrapper {name}. {suggest(name, BUILT_IN)} Your own needs a _target_, as module:Class."
            )
    return checked


def stack_for(phase: str, stack: Stack) -> Stack:
    """The entries for training or for evaluation. Any other `only` is an argument of a user's own wrapper."""
    return {
        name: {key: value for key, value in options.items() if (key, value) != ("only", phase)}
        for name, options in stack.items()
        if options.get("only") == phase or options.get("only") not in PHASES
    }


def env_side(stack: Stack) -> Stack:
    """The entries that wrap the env itself."""
    return {name: options for name, options in stack.items() if "_target_" in options or BUILT_IN[name][1]}


def emulator_kwargs(stack: Stack) -> dict[str, Any]:
    """What the stack asks of an Atari emulator, so that frames are not skipped or made grey twice."""
    kwargs: dict[str, Any] = {}
    if "frame_skip" in stack:
        kwargs["frameskip"] = 1
    if "grey_resize" in stack:
        kwargs["obs_type"] = "grayscale"
    if (probability := stack.get("sticky_actions", {}).get("probability")) is not None:
        kwargs["repeat_action_probability"] = probability
    return kwargs


def wrap(env: Any, stack: Stack, has_agents: Callable[[Any], bool]) -> Any:
    for name, options in env_side(stack).items():
        if "_target_" not in options and has_agents(env):
            raise InputError(f"wrappers.{name} wraps single-agent envs only. Drop it, or name your own wrapper.")
        arguments = {key: value for key, value in options.items() if key != "_target_"}
        wrapper = import_object(options["_target_"]) if "_target_" in options else BUILT_IN[name][1]
        try:
            env = wrapper(env, **arguments)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"wrappers.{name} cannot wrap this env with {arguments}, and raised{describe_error(error)}"
            ) from error
    return env
