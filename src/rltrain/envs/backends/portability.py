"""Decides whether an env would behave in worker processes as it does in the trainer's."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from rltrain.envs.backends.sharing import trajectory
from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.backends.workers import try_in_worker
from rltrain.envs.factory import EnvFactory
from rltrain.envs.outside_state import OutsideState
from rltrain.envs.source import EnvSource
from rltrain.errors import InputError, RunError
from rltrain.spaces.agents import Spaces

log = logging.getLogger("rltrain")


def why_not_in_workers(
    source: EnvSource, outside: OutsideState, checksums: dict[str, int], callbacks: Sequence[Any]
) -> str | None:
    """Return the reason as it follows "it", or None. `checksums` are those of `outside` before the sharing trial."""
    if name := outside.changed_since(checksums):
        return f"changes {name}"
    if source.factory.is_bundled:
        return None
    return outside.tie(callbacks) or _difference_in_a_worker(source)


def _difference_in_a_worker(source: EnvSource) -> str | None:
    """Compare a copy in a worker with one here. A worker imports afresh, so it misses what a script has patched."""
    try:
        their_values, theirs = try_in_worker(_observe, source.factory, source.spaces, source.timeout)
        our_values, ours = _observe(source.factory, source.spaces)
        if missing := our_values - their_values:
            return f"would find another {min(name for name, _ in missing)} in a worker"
        if not _same(ours, theirs) and _same(ours, _observe(source.factory, source.spaces)[1]):
            return "would take other steps in a worker"
    except (InputError, RunError):
        log.debug("The env failed its trial in a worker.", exc_info=True)
        return "failed in a worker"
    return None


def _observe(factory: EnvFactory, spaces: Spaces) -> tuple[set[tuple[str, Any]], np.ndarray]:
    """Return what a new copy finds outside itself, and its first steps."""
    with closing(SyncEnvs(factory, spaces, [0])) as envs:
        steps = trajectory(envs, None)
        return {*envs.outside.checksums().items(), *envs.outside.code}, steps


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second, equal_nan=True)
