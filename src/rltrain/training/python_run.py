"""Trains for `rltrain.train`, and leaves the caller's process as it was."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch

from rltrain.callbacks.base import Callback, RowFunction
from rltrain.compile.cache import CACHE_VARIABLE
from rltrain.config.compose import composed
from rltrain.config.overrides import quote
from rltrain.config.python_values import importable_name, plain_config
from rltrain.envs.given import GivenEnv
from rltrain.envs.scripts.script import accepting_objects
from rltrain.errors import InputError
from rltrain.training.launch import launch
from rltrain.training.start import Caller

# rltrain, or a library that it loads for a run, sets these environment variables.
_VARIABLES = ("PYGAME_HIDE_SUPPORT_PROMPT", "SDL_AUDIODRIVER", CACHE_VARIABLE)


def train(
    overrides: Sequence[str], env: Any, config: Mapping[str, Any] | None, caller: Caller, allow_changes: bool
) -> dict[str, Any]:
    if wrong := [override for override in overrides if not isinstance(override, str)]:
        raise InputError(f"an override is text, as in 'algo=ppo', but got {wrong[0]!r:.60}. Use env= or config=.")
    with _leaving_no_trace(), accepting_objects(), ExitStack() as stack:
        arguments = list(overrides)
        values = {} if config is None else plain_config(config)
        if env is not None:
            is_in_config = isinstance(values.get("env"), str) or "id" in (values.get("env") or {})
            if is_in_config or any(override.lstrip("+").startswith(("env=", "env.id=")) for override in overrides):
                raise InputError("the env is given twice, as env= and in the config or an override. Leave one out.")
            arguments.append(f"env={quote(_name_env(env, stack))}")
        request = replace(stack.enter_context(composed(arguments, values)), allows_changes=allow_changes)
        return launch(request, caller).summary


def caller_with(callback: Any, callbacks: Any) -> Caller:
    callbacks = [*callbacks] if isinstance(callbacks, list | tuple) else [callbacks]
    if isinstance(callback, Callback | type):
        callbacks.insert(0, callback)
        return Caller("python", callbacks=callbacks)
    if callback is None:
        return Caller("python", callbacks=callbacks)
    if not callable(callback):
        raise InputError(
            f"callback= takes a Callback or a function, not {callback!r:.60}. For several, use callbacks=."
        )
    return Caller("python", callbacks=callbacks, observers=[RowFunction(callback)])


def _name_env(env: Any, stack: ExitStack) -> str:
    """Return the env's ID. An importable class goes by its name, so that the command line can continue the run."""
    name = env if isinstance(env, str) else importable_name(env)
    if name and (isinstance(env, str) or not name.startswith("__main__:")):
        return name
    given = GivenEnv(env)
    stack.enter_context(given.in_use())
    return given.id


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Restore the process afterwards. `launch` itself restores the threads, generators, signal handlers and logger."""
    dtype = torch.get_default_dtype()
    folder = os.getcwd()
    was_on_path = folder in sys.path
    unset = [name for name in _VARIABLES if name not in os.environ]
    mujoco = sys.modules.get("mujoco")
    mujoco_handler = mujoco and mujoco.get_mju_user_warning()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        if not was_on_path and folder in sys.path:
            sys.path.remove(folder)
        for name in unset:
            os.environ.pop(name, None)
        if mujoco := sys.modules.get("mujoco"):
            mujoco.set_mju_user_warning(mujoco_handler)
