"""Checksums of what an env and its wrappers hold in Python.

A counter that outlives a reset may have no effect until long after a resume. Comparing these shows it at once.
"""

from typing import Any

import gymnasium as gym

from rltrain.envs.adapters.returns import ReturnRecorder
from rltrain.envs.catalog import BUNDLED_PACKAGES
from rltrain.envs.wrappers.layers import layers
from rltrain.state.checksums import attributes_of, checksum, class_state

# These wrappers only observe the env, and they keep caches and handles that differ between processes.
_OBSERVERS = (
    ReturnRecorder,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.PassiveEnvChecker,
)
# PettingZoo adds this attribute when a turn-based env's first game ends. It is None between moves.
_TURN_MARKER = "_skip_agent_selection"


def fingerprint(env: Any) -> dict[str, int]:
    """Return a checksum for each attribute, under a name such as "Maze.level"."""
    stack = list(layers(env))
    checksums: dict[str, int] = {}
    for layer in stack:
        if type(layer).__module__.startswith(BUNDLED_PACKAGES) or isinstance(layer, _OBSERVERS):
            continue
        state = [
            (f"{type(layer).__name__}.{name}", value)
            for name, value in attributes_of(layer).items()
            if not name.endswith("_space") and name not in ("_cached_spec", "step", "reset", _TURN_MARKER)
        ]
        for name, value in (*state, *class_state(type(layer))):
            checksums[name] = checksum(value, stack, checksums.get(name, 0))  # a class may be in the stack twice
    return checksums


def first_difference(saved: dict[str, int], now: dict[str, int]) -> str | None:
    names = (name for name in saved | now if not name.endswith(_TURN_MARKER))  # an older checkpoint may hold it
    return next((name for name in names if saved.get(name) != now.get(name)), None)
