"""A run as the user asked for it, and how that compares with a run that is already stored."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rltrain.config.automatic import AUTOMATIC_KEYS
from rltrain.config.changes import Change, as_json, earlier_configs
from rltrain.config.keys import ABSENT, find, flatten, holds_arguments, identical, is_argument, lookup
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.trust.secrets import revealed, variables_in

log = logging.getLogger("rltrain")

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
    "precision",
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


def requested_changes(
    stored: RunSettings, request: Request, record: Sequence[Change] = ()
) -> dict[str, tuple[Any, Any]]:
    """Return the keys that the request would change, each with the new value and the stored one.

    A training command may still give the values from before the changes in `record`, as a requeued job does.
    """
    asked = request.settings.model_dump()
    changes = differences(request.explicit_keys - request.automatic, asked, stored.model_dump())
    for key, (value, _) in list(changes.items()):
        settles_anew = request.allows_changes and key.startswith("algo.")
        if is_left_open(key, value) and not settles_anew:
            del changes[key]
    if "wrappers" in changes and _may_be_the_same_stack(stored, request):
        del changes["wrappers"]
    for config in () if request.allows_changes else earlier_configs(as_json(stored.model_dump()), record):
        differing = differences(changes, as_json(asked), config)
        changes = {key: values for key, values in changes.items() if key in differing or may_change(key)}
    return changes


def _may_be_the_same_stack(stored: RunSettings, request: Request) -> bool:
    """Return whether the command names a shipped wrapper stack that may have changed since the run began.

    A run stores its wrappers but not the stack's name, so this goes by whether the two have a shipped entry in common.
    """
    users_entries = {key.split(".")[1] for key in request.explicit_keys if key.startswith("wrappers.")}
    shipped_entries = request.settings.wrappers.keys() - users_entries
    return not request.allows_changes and bool(shipped_entries & stored.wrappers.keys())


def continue_with(stored: RunSettings, request: Request, record: Sequence[Change] = ()) -> RunSettings:
    """Return the stored settings with the changes that the request makes. Today's presets play no part."""
    changes = requested_changes(stored, request, record)
    if not request.allows_changes and not all(map(may_change, changes)):
        raise InputError(describe_differences(changes))
    chose_stack = "wrappers" in request.explicit_keys - request.automatic and "wrappers" not in changes
    if chose_stack and list(request.settings.wrappers) != list(stored.wrappers):
        message = "This run keeps the wrappers that it began with (%s). The command would give a new run these: %s."
        log.warning(message, ", ".join(stored.wrappers), ", ".join(request.settings.wrappers))
    asked = request.settings.model_dump()
    values = {key: lookup(asked, key) for key in changes}
    return stored.changed(values | {key: getattr(request.settings, key) for key in PER_LAUNCH})


def has_finished(settings: RunSettings, summary: dict[str, Any]) -> bool:
    if summary.get("status") != "finished":
        return False
    score = summary["score"] if summary["metric"] == settings.eval.metric else None
    return settings.is_solved(summary["eval_return"], score) or summary["steps"] >= settings.total_steps
