"""Constructs one copy of an env, puts the configured wrappers on it, and adapts it."""

import platform
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym

from rltrain.envs import catalog
from rltrain.envs.adapters import old_gym
from rltrain.envs.adapters.base import Adapter
from rltrain.envs.adapters.gymnasium_envs import GymnasiumAdapter, find_agents
from rltrain.envs.adapters.pettingzoo_envs import PettingZooAdapter
from rltrain.envs.adapters.returns import ReturnRecorder
from rltrain.envs.adapters.turn_based import TurnBasedAdapter
from rltrain.envs.building.constructors import call_with_index
from rltrain.envs.factory import EnvFactory
from rltrain.envs.wrappers.built_in import FrameSkip
from rltrain.envs.wrappers.layers import is_batched, layers
from rltrain.envs.wrappers.stack import check_emulator_kwargs, emulator_kwargs, wrap
from rltrain.errors import InputError
from rltrain.system.imports import import_extra, install_hint
from rltrain.system.programs import programs_end_at_exit
from rltrain.system.tracebacks import describe_error

DEFAULT_FRAME_RATE = 30


def build_env(factory: EnvFactory, render_mode: str | None = None) -> Adapter:
    kwargs = factory.kwargs | ({"render_mode": render_mode} if render_mode else {})
    modes = getattr(factory.constructor(), "metadata", {}).get("render_modes", ()) if render_mode == "human" else ()
    if "rgb_array" in modes and "human" not in modes:
        env = construct_env(factory, kwargs | {"render_mode": "rgb_array"})
        return adapt_env(factory, _in_a_window(env), render_mode)
    return adapt_env(factory, construct_env(factory, kwargs), render_mode)


@programs_end_at_exit()
def adapt_env(factory: EnvFactory, env: Any, render_mode: str | None = None) -> Adapter:
    """Wrap and adapt a single env that has just been constructed. Close it if that fails."""
    try:
        return _adapt(factory, env, render_mode)
    except BaseException:
        with suppress(Exception):
            env.close()
        raise


def _adapt(factory: EnvFactory, env: Any, render_mode: str | None) -> Adapter:
    if is_batched(env):
        raise InputError(f"{factory.id} is a batched simulator, which only env.backend=auto or batched can run.")
    if hasattr(env, "possible_agents"):
        if hasattr(env, "agent_iter") and getattr(env, "metadata", {}).get("is_parallelizable"):
            env = import_extra("pettingzoo.utils", "multiagent").aec_to_parallel(env)
        env = wrap(env, factory.wrappers, lambda _: True, factory.env_index)
        return (TurnBasedAdapter if hasattr(env, "agent_iter") else PettingZooAdapter)(env, factory.outer_limit)
    if old_gym.is_gym_env(env):
        env = old_gym.as_gymnasium(env)
    if not isinstance(env, gym.Env):
        raise InputError(
            f"{factory.id} gave a {type(env).__name__}, which is neither a gymnasium.Env nor a PettingZoo env. "
            "Subclass one of those."
        )
    if render_mode and not any("camera" in key for key in factory.kwargs):
        _follow_the_body(env)
    spec = factory.spec()
    env = recorder = ReturnRecorder(env)
    if spec and spec.max_episode_steps and not factory.max_episode_steps:
        env = gym.wrappers.TimeLimit(env, spec.max_episode_steps)
    stored = factory.stored_spaces
    num_agents = stored.num_agents if stored and stored.layout == "tuple" else factory.num_agents
    index = factory.env_index
    env = wrap(env, factory.wrappers, lambda inner: find_agents(inner, num_agents).layout != "single", index)
    for layer in layers(env):
        if isinstance(layer, FrameSkip):
            layer.cost_keys = factory.cost_keys
    if any("_target_" in options for options in factory.wrappers.values()):
        recorder.watch_wrappers(env)
    if factory.outer_limit:
        env = gym.wrappers.TimeLimit(env, factory.outer_limit)
    return GymnasiumAdapter(env, recorder, num_agents, calls_action_masks=not stored or stored.masked)


@programs_end_at_exit()
def construct_env(factory: EnvFactory, kwargs: dict[str, Any], vectorized: bool = False) -> Any:
    """Construct the env with no wrappers. `vectorized` selects a registered id's `vector_entry_point`."""
    factory.import_modules()
    spec = factory.spec()
    entry_point = str(spec.entry_point) if spec else ""
    if spec and entry_point.startswith("ale_py"):
        if not factory.stored_spaces:
            check_emulator_kwargs(factory.wrappers, kwargs, spec.kwargs)
        kwargs = kwargs | emulator_kwargs(factory.wrappers)
    constructor = factory.constructor()
    if "mujoco" in entry_point or "mujoco" in sys.modules:
        catalog.quieten_mujoco()
    try:
        if spec and vectorized:
            make: Any = partial(gym.make_vec, spec, vectorization_mode="vector_entry_point")
        elif spec:
            # `_adapt` adds the time limit outside the ReturnRecorder, which must be the first to see the old Gym API.
            bare = replace(spec, order_enforce=False, max_episode_steps=None)
            make = partial(gym.make, bare, disable_env_checker=True)
        elif constructor:
            make = constructor
        else:
            zoo = import_extra("pettingzoo", "multiagent")
            make = partial(zoo.make, "parallel" if factory.id in zoo.parallel_registry else "aec", factory.id)
        return call_with_index(make, kwargs, factory.env_index, factory.entry_point(vectorized))
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, gym.error.DependencyNotInstalled) and "box2d" in entry_point:
            is_arm_linux = (sys.platform, platform.machine()) == ("linux", "aarch64")  # there the extra is empty
            remedy = "On ARM, build it: pip install swig box2d-py" if is_arm_linux else install_hint("box2d")
            raise InputError(f"{factory.id} needs the box2d extra. {remedy}") from error
        is_missing = any(isinstance(each, ImportError) for each in (error, error.__cause__))
        if is_missing and factory.id.startswith(catalog.CLASSIC_GAMES):
            raise InputError(f"{factory.id} needs the games extra. {install_hint('games')}") from error
        # Gymnasium re-raises a constructor's TypeError without its traceback, so report the original.
        cause = error.__context__ if "from the environment creator" in str(error) and error.__context__ else error
        text = describe_error(cause)
        if factory.kwargs or isinstance(error, TypeError):
            text += ("\n" if "\n" in text else ". ") + "Check env.kwargs."
        raise InputError(f"building {factory.id} raised{text}") from error


def _in_a_window(env: Any) -> gym.Env:
    """Show the frames of an env that has only render_mode="rgb_array" in a window."""
    if not isinstance(env, gym.Env):
        raise InputError("this env has no render_mode='human'. Use video=true.")
    env.render_mode = "rgb_array"
    env.metadata = {"render_fps": DEFAULT_FRAME_RATE} | env.metadata
    return gym.wrappers.HumanRendering(env)


def _follow_the_body(env: gym.Env) -> None:
    """Select the MuJoCo model's tracking camera. Gymnasium's default one stands still, so a runner leaves the frame."""
    if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
        names = [renderer.model.camera(index).name for index in range(renderer.model.ncam)]
        if "track" in names:
            renderer.camera_id = names.index("track")
