"""A run as the user asked for it, and how that compares with a run that is already stored."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from rltrain.config.automatic import AUTOMATIC_KEYS
from rltrain.config.changes import as_json, earlier_configs
from rltrain.config.keys import ABSENT, find, flatten, holds_arguments, identical, is_argument, lookup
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
    "threads",
    *(f"algo.{key}" for key in AUTOMATIC_KEYS),
    "env.backend",
    "env.num_envs",
    "network.encoder",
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


def describe_differences(changes: dict[str, tuple[Any, Any]], most: int = 5) -> str:
    """Name the first few changes that alter what is learned, for a refusal."""
    parts = [part for key, values in changes.items() if not may_change(key) for part in _narrowed(key, *values)]
    texts = [f"{key} is {old!s:.60} in this run, not {new!s:.60}" for key, new, old in parts[:most]]
    return "; ".join(texts) + (f"; and {len(parts) - most} more differ" if len(parts) > most else "")


def _narrowed(key: str, new: Any, old: Any) -> list[tuple[str, Any, Any]]:
    """Return the innermost keys at which two values differ, each with both of its values."""
    if not (isinstance(new, dict) and isinstance(old, dict)):
        return [] if identical(new, old) else [(key, new, old)]
    entries = [(f"{key}.{name}", new.get(name, ABSENT), old.get(name, ABSENT)) for name in old | new]
    return [part for entry in entries for part in _narrowed(*entry)]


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


def requested_changes(stored: RunSettings, request: Request, summary: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the keys that the request would change, each with the new value and the stored one.

    A training command may still give the values from before the changes that resumes have made, as a requeued job does.
    """
    asked = request.settings.model_dump()
    changes = differences(request.keys_to_compare(summary) - request.automatic, asked, stored.model_dump())
    for key, (value, _) in list(changes.items()):
        settles_anew = request.allows_changes and key.startswith("algo.")
        if is_left_open(key, value) and not settles_anew:
            del changes[key]
    record = [] if request.allows_changes else summary.get("changes", [])
    for config in earlier_configs(as_json(stored.model_dump()), record):
        differing = differences(changes, as_json(asked), config)
        changes = {key: values for key, values in changes.items() if key in differing or may_change(key)}
    return changes


def continue_with(stored: RunSettings, request: Request, changed_keys: Iterable[str]) -> RunSettings:
    """Return the stored settings with the request's values of these keys. Today's presets play no part."""
    asked = request.settings.model_dump()
    return stored.changed({key: lookup(asked, key) for key in (*changed_keys, *PER_LAUNCH)})


def has_finished(settings: RunSettings, summary: dict[str, Any]) -> bool:
    if summary.get("status") != "finished":
        return False
    score = summary["score"] if summary["metric"] == settings.eval.metric else None
    return settings.is_solved(summary["eval_return"], score) or summary["steps"] >= settings.total_steps
