"""Chooses the backend for a run's envs."""

import time
from contextlib import closing
from dataclasses import replace

import numpy as np

from rltrain.envs.adapters.base import Adapter
from rltrain.envs.backends.native import NATIVE_SOURCES
from rltrain.envs.backends.sync import SyncSource, interfere_in_process
from rltrain.envs.backends.workers import AsyncSource
from rltrain.envs.batched.recognition import construct_either
from rltrain.envs.batched.source import BatchedSource
from rltrain.envs.building.construction import adapt_env
from rltrain.envs.building.description import as_batch, describe_env
from rltrain.envs.factory import EnvFactory
from rltrain.envs.source import EnvSource
from rltrain.envs.wrappers.layers import is_batched
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces

# If one step of all the envs takes fewer seconds than this, talking to workers costs more than it saves.
MIN_SECONDS_FOR_WORKERS = 0.001
TRIAL_STEPS = 20
TRIAL_SECONDS = 0.05

# `auto` takes the first source that can run the env.
SOURCES: tuple[type[EnvSource], ...] = (*NATIVE_SOURCES, SyncSource, AsyncSource, BatchedSource)


def find_source(backend: str, factory: EnvFactory) -> type[EnvSource] | None:
    for source in SOURCES:
        if backend in ("auto", source.backend) and source.recognizes(factory) and not source.incompatibility(factory):
            return source
    return None


def choose_source(backend: str, factory: EnvFactory, num_envs: int, threads: int, timeout: float) -> EnvSource:
    factory = replace(factory, num_envs=num_envs)
    source = find_source(backend, factory)
    if source is None:
        reason = _incompatibility(backend, factory)
        raise InputError(f"env.backend={backend} cannot run this env: {reason}. Use env.backend=auto.")
    if backend != "auto" or source is not SyncSource:
        return source(factory, threads, timeout)
    # Whether the name means a single env or a batched simulator shows only after it is constructed.
    env = construct_either(factory)
    if is_batched(env):
        return BatchedSource(factory, threads, timeout, env=env)
    # Workers give the same results as the sync backend, so it is safe to choose by timing.
    with closing((probe := adapt_env(factory, env)).env):
        spaces = describe_env(factory, probe)
        is_slow = not factory.is_hardware and _is_slow(probe, spaces, num_envs)
    workers = AsyncSource(factory, threads, timeout, spaces)
    if factory.needs_sharing_trial:
        workers.shares_world = False
        if interfere_in_process(factory, spaces):
            workers.isolate_copies()
            return workers
    if is_slow and min(num_envs, threads) > 1 and not (factory.given or factory.id.startswith("__main__:")):
        return workers
    return SyncSource(factory, threads, timeout, spaces)


def _incompatibility(backend: str, factory: EnvFactory) -> str | None:
    for source in SOURCES:
        if source.backend == backend and source.recognizes(factory):
            return source.incompatibility(factory)
    return f"it runs only {', '.join(source.tasks for source in NATIVE_SOURCES)}"


def _is_slow(probe: Adapter, spaces: Spaces, num_envs: int) -> bool:
    try:
        return _seconds_per_step(probe, spaces) * num_envs > MIN_SECONDS_FOR_WORKERS
    except InputError:
        raise
    except (Exception, SystemExit):  # training will hit the same error, and report it with the env's index
        return False


def _seconds_per_step(adapter: Adapter, spaces: Spaces) -> float:
    """Return the median time of a step with a legal action. The median ignores one-off costs."""
    observations, infos = adapter.reset(0)
    times: list[float] = []
    while len(times) < TRIAL_STEPS and sum(times) < TRIAL_SECONDS:
        action = spaces.allowed_action(as_batch(spaces, observations, infos), np.zeros)[0]
        start = time.perf_counter()
        step = adapter.step([codec.decode(row) for codec, row in zip(spaces.actions, action)])
        times.append(time.perf_counter() - start)
        observations, infos = adapter.reset(None) if step.over else (step.observations, step.infos)
    return float(np.median(times))
