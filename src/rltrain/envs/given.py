"""Supports an env that was passed to `rltrain.train` as an object, and so has no name that could be imported."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

from gymnasium.utils import EzPickle

from rltrain.envs.building.constructors import parameters
from rltrain.envs.wrappers.layers import is_batched, layers
from rltrain.errors import InputError
from rltrain.state.identity import identity_of

# The `env.id` of such an env begins with this.
PREFIX = "<python>:"
_GIVE_A_FUNCTION = "Give a function that makes it, as in env=lambda: MyEnv()"

_current: ContextVar["GivenEnv | None"] = ContextVar("given_env", default=None)


def is_env(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "step")


class GivenEnv:
    """Calling it builds a copy of the env. `source` is a function, a class, or an env object to copy."""

    def __init__(self, source: Any) -> None:
        if not (is_env(source) or callable(source)):
            raise InputError(f"env= takes an env, its class or a function that makes one, but got {source!r:.60}.")
        self.source = source
        self.is_only_one = False  # true if the run needs a single copy, so that `source` itself can be used
        self.latest: Any = None  # the innermost layer of the copy that was built last
        self.name = _name_of(source) if is_env(source) else getattr(source, "__name__", "<>")
        self.id = PREFIX + (self.name if self.name.isidentifier() else "env")
        self.module = getattr(source, "__module__", "")
        self.identity = identity_of(source, "env")  # taken now, since building copies may change the source

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature() if is_env(self.source) else inspect.signature(self.source)

    def __call__(self, **arguments: Any) -> Any:
        names, takes_kwargs = parameters(self)
        if "render_mode" not in names and not takes_kwargs:
            arguments.pop("render_mode", None)  # the source may already set a render mode itself
        if not is_env(self.source):
            env = self.source(**arguments)
        elif arguments:
            raise InputError(f"an env that is already built takes no kwargs. {_GIVE_A_FUNCTION}.")
        else:
            env = self.source if self.is_only_one else _copy_of(self.source)
        if is_env(env):
            self._remember(env)
        return env

    def _remember(self, env: Any) -> None:
        *_, inner = layers(env)
        if inner is self.latest and not self.is_only_one:
            raise InputError("env= gave the same env twice, and a run needs several. Make a new one at each call.")
        self.latest = inner
        self.name = _name_of(env)
        self.module = type(inner).__module__

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"latest": None, "stack": None}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make this the env that `given_env` returns, for the duration of the block."""
        with ExitStack() as self.stack:
            self.stack.callback(_current.reset, _current.set(self))
            yield

    def prepare(self, num_envs: int, evaluates: bool) -> None:
        source = self.source
        self.is_only_one = not evaluates and (num_envs == 1 or (is_env(source) and is_batched(source)))
        if is_env(source) and self.is_only_one and hasattr(source, "close"):  # the caller closes their own env
            self.stack.enter_context(patch.object(source, "close", lambda: None))


def given_env(env_id: str) -> GivenEnv | None:
    """Return the env that this id stands for, or None if the id is an ordinary one."""
    if not env_id.startswith(PREFIX):
        return None
    if (given := _current.get()) is None:
        raise InputError(
            "this run's env was given to rltrain.train, so only Python can build it. Call rltrain.train again with "
            "the same env= and this run_dir to continue, or use rltrain.load to play its policy."
        )
    return given


def _name_of(env: Any) -> str:
    *_, inner = layers(env)
    return getattr(getattr(inner, "spec", None), "name", None) or type(inner).__name__


def _copy_of(env: Any) -> Any:
    """Deep-copy an env. An `EzPickle` is copied by attribute, since it would lose changes made after `__init__`."""
    ez_pickles = [layer for layer in layers(env) if isinstance(layer, EzPickle)]
    copies: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in ez_pickles}
    try:
        for layer in ez_pickles:
            vars(copies[id(layer)]).update(copy.deepcopy(vars(layer), copies))
        return copy.deepcopy(env, copies)
    except Exception as error:
        raise InputError(
            f"a run needs several copies of its env, and this one cannot be copied ({error}). {_GIVE_A_FUNCTION}. "
            "If there can be only one, add env.num_envs=1 eval.episodes=0."
        ) from None
