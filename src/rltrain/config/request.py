"""A run as the user asked for it, and the differences between two configs."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rltrain.config.automatic import AUTOMATIC_KEYS
from rltrain.config.changes import as_json
from rltrain.config.keys import find, flatten, holds_arguments, identical, is_argument, lookup
from rltrain.config.settings import RunSettings
from rltrain.trust.secrets import revealed, variables_in

# These keys do not alter what is learned, so even a repeated training command may change them.
MAY_CHANGE = (
    "total_steps",
    "max_minutes",
    "stop_at_step",
    "stop_at_return",
    "stop_at",
    "device",
    "threads",
    "compile",
    "cuda_graphs",
    "jobs",
    "env.timeout_seconds",
    "eval.",
    "log.",
    "checkpoint.",
)
# These keys hold for one launch, and are stored with these values.
PER_LAUNCH = {"run_dir": None, "max_minutes": None, "stop_at_step": None, "jobs": 1}
# If a config leaves these keys open, the first launch settles and stores them.
_SETTLED_AT_START = (
    "compile",
    "precision",
    "threads",
    *(f"algo.{key}" for key in AUTOMATIC_KEYS),
    "env.backend",
    "env.num_envs",
    "network.encoder",
    "network.picks",
    "network.attention_layers",
    "network.hidden",
    "network.activation",
    "network.layer_norm",
    "network.actor_keys",
    "network.critic_keys",
)


@dataclass(frozen=True)
class Request:
    settings: RunSettings
    explicit_keys: frozenset[str]  # the dotted keys that the user set, on the command line or in their own YAML
    automatic: frozenset[str] = frozenset()  # the groups left to `auto`, whose choice may differ between releases
    allows_changes: bool = False  # whether it may change what a stored run learns, as `rltrain resume` may
    env_set: dict[str, str] = field(default_factory=dict)  # hydra.job.env_set, as it was written
    stack_name: str | None = None  # what `wrappers=` chose

    @property
    def stack(self) -> list[str | None]:
        """Name the wrapper stack, and then the entries that the user has set in it, in the order that they apply."""
        entries = {key.split(".")[1] for key in self.explicit_keys if key.startswith("wrappers.")}
        dropped = sorted(entries - self.settings.wrappers.keys())
        return [self.stack_name, *(name for name in self.settings.wrappers if name in entries), *dropped]

    def keys_to_compare(self, summary: dict[str, Any], others: Iterable[str] = ()) -> frozenset[str]:
        """Return the explicit keys and the `others`. The stack that a run began with matches, whatever it holds now."""
        keys = self.explicit_keys.union(others)
        return keys - {"wrappers"} if summary.get("wrapper_stack") == self.stack else keys


def may_change(key: str) -> bool:
    return any(key == allowed or (allowed.endswith(".") and key.startswith(allowed)) for allowed in MAY_CHANGE)


def is_left_open(key: str, value: Any) -> bool:
    """Return whether the first launch settles this value. For a key of `algo`, null is an ordinary value."""
    return key in _SETTLED_AT_START and (value == "auto" or (value is None and not key.startswith("algo.")))


def differences(keys: Iterable[str], new: dict[str, Any], old: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return those of `keys` whose value differs between two dumped configs, each with its new and old value."""
    changes = {}
    for key in sorted(keys):
        if key == "run_dir" or key.startswith("search"):
            continue
        value = lookup(new, key)
        stored_value = lookup(old, key)
        if key in ("wrappers", "callbacks"):
            value = list(value)
            stored_value = list(stored_value)
        elif holds_arguments(key) and not is_argument(key) and isinstance(value, dict) and stored_value is not None:
            continue  # it was set with no arguments, so its arguments are defaults
        is_same = identical(value, stored_value) if holds_arguments(key) else value == stored_value
        if not is_same and is_argument(key) and not variables_in(stored_value):  # the run may store a variable's value
            is_same = identical(revealed(value, key), stored_value)
        if not is_same:
            changes[key] = value, stored_value
    return changes


def learning_differences(new: dict[str, Any], old: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the differences between two dumped configs that alter what is learned, each with both values.

    A callback that only one of them has is one difference.
    """
    new, old = as_json(new), as_json(old)
    unmatched = sorted(new["callbacks"].keys() ^ old["callbacks"].keys())
    changes = {f"callbacks.{name}": (find(new["callbacks"], name), find(old["callbacks"], name)) for name in unmatched}
    for config in (new, old):
        config["callbacks"] = {name: args for name, args in config["callbacks"].items() if name not in unmatched}
    # An empty mapping is a key of its own, but whatever has filled it has its own key too.
    flat = [*flatten(new).items(), *flatten(old).items()]
    keys = {key for key, value in flat if not may_change(key) and (value != {} or is_argument(key))}
    return changes | differences(keys, new, old)
