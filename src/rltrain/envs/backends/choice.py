"""Chooses the backend for a run's envs."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rltrain.envs.adapters.base import Adapter
from rltrain.envs.backends.native import NATIVE_SOURCES
from rltrain.envs.backends.portability import why_not_in_workers
from rltrain.envs.backends.sync import SyncSource, interfere_in_process, outside_state
from rltrain.envs.backends.workers import AsyncSource, ParallelSource
from rltrain.envs.batched.recognition import construct_either
from rltrain.envs.batched.source import BatchedSource
from rltrain.envs.building.construction import adapt_env
from rltrain.envs.building.description import as_batch, describe_env
from rltrain.envs.factory import EnvFactory
from rltrain.envs.source import EnvSource
from rltrain.envs.wrappers.layers import is_batched
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces

# Rough seconds that it takes to try the env in a worker and to start the workers, and that each adds to a step.
START_SECONDS = 1.5
SECONDS_PER_WORKER = 25e-6
# If one env's step takes longer than this, the trainer gains nothing by a share, and is safer without one.
SLOW_STEP_SECONDS = 0.001
TRIAL_STEPS = 20
TRIAL_SECONDS = 0.05

# `auto` takes the first source that can run the env.
SOURCES: tuple[type[EnvSource], ...] = (*NATIVE_SOURCES, SyncSource, ParallelSource, AsyncSource, BatchedSource)


class Usage(NamedTuple):
    """What `auto` must know about the run."""

    steps: int = 0  # that these envs will take, in all
    callbacks: Sequence[Any] = ()  # the user's


def find_source(backend: str, factory: EnvFactory) -> type[EnvSource] | None:
    for source in SOURCES:
        if backend in ("auto", source.backend) and source.recognizes(factory) and not source.incompatibility(factory):
            return source
    return None


def choose_source(
    backend: str, factory: EnvFactory, num_envs: int, threads: int, timeout: float, usage: Usage | None = None
) -> EnvSource:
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
    return _choose_processes(factory, adapt_env(factory, env), threads, timeout, usage or Usage())


def _choose_processes(factory: EnvFactory, probe: Adapter, threads: int, timeout: float, usage: Usage) -> EnvSource:
    """Choose among sync, parallel and async. They give the same results, so it is safe to choose by timing."""
    with closing(probe.env):
        spaces = describe_env(factory, probe)
        seconds = 0.0 if factory.is_hardware else _seconds_per_step(probe, spaces.by_seat)
        outside = outside_state(factory, probe.env)
    gains = seconds_saved(seconds, factory.num_envs, min(factory.num_envs, threads), usage.steps) > 0
    checksums = outside.checksums() if gains else {}  # taken only now, since first use may fill a cache
    workers = AsyncSource(factory, threads, timeout, spaces)
    if factory.needs_sharing_trial:
        workers.shares_world = False
        if interfere_in_process(factory, spaces):
            workers.isolate_copies()
            return workers
    in_process = SyncSource(factory, threads, timeout, spaces)
    if not gains:
        return in_process
    if reason := why_not_in_workers(in_process, outside, checksums, usage.callbacks):
        in_process.note = f"in one process, since it {reason}. env.backend=parallel overrules that"
        return in_process
    return workers if seconds > SLOW_STEP_SECONDS else ParallelSource(factory, threads, timeout, spaces)


def seconds_saved(step_seconds: float, num_envs: int, processes: int, steps: int) -> float:
    """Estimate how much sooner a run ends if its envs are divided among processes."""
    per_batch = step_seconds * (num_envs - math.ceil(num_envs / processes)) - SECONDS_PER_WORKER * (processes - 1)
    return per_batch * steps / num_envs - START_SECONDS


def _incompatibility(backend: str, factory: EnvFactory) -> str | None:
    for source in SOURCES:
        if source.backend == backend and source.recognizes(factory):
            return source.incompatibility(factory)
    return f"it runs only {', '.join(source.tasks for source in NATIVE_SOURCES)}"


def _seconds_per_step(adapter: Adapter, spaces: Spaces) -> float:
    """Return the median time to take a legal action and store what it shows. The median ignores one-off costs."""
    times: list[float] = []
    try:
        batch = as_batch(spaces, *adapter.reset(0))
        while len(times) < TRIAL_STEPS and sum(times) < TRIAL_SECONDS:
            (action,) = spaces.decode(spaces.allowed_action(batch, np.zeros))
            start = time.perf_counter()
            step = adapter.step(action)
            batch = as_batch(spaces, step.observations, step.infos)
            times.append(time.perf_counter() - start)
            if step.over:
                batch = as_batch(spaces, *adapter.reset(None))
    except InputError:
        raise
    except (Exception, SystemExit):  # training will hit the same error, and report it with the env's index
        return 0.0
    return float(np.median(times))
