"""Decides what a request means for the run that is already in its folder."""

import logging
from collections.abc import Iterable
from typing import Any

from rltrain.checkpoint.archive import read_plain_entry
from rltrain.checkpoint.store import Checkpoints
from rltrain.config.changes import as_json, describe_changes, earlier_configs
from rltrain.config.keys import ABSENT, identical, lookup
from rltrain.config.request import PER_LAUNCH, Request, differences, is_left_open, may_change
from rltrain.config.resume_rules import alters_steps, is_behind, outdates_replay, why_fixed
from rltrain.config.settings import RunSettings
from rltrain.config.stored import read_settings
from rltrain.envs.backends.native import MujocoSource
from rltrain.errors import InputError
from rltrain.resume.remedies import resume_command
from rltrain.runs.folder import RunFolder
from rltrain.runtime.ranks import Ranks

log = logging.getLogger("rltrain")


def replaces_failed_start(folder: RunFolder, summary: dict[str, Any], request: Request) -> bool:
    """Return whether this is a corrected command for a run that failed with nothing saved."""
    has_saved = any(folder.checkpoints.glob("*.safetensors")) or summary.get("weights_sha256")
    describes_a_run = any(key != "run_dir" and not may_change(key) for key in request.explicit_keys)
    return summary.get("status") == "failed" and not has_saved and describes_a_run


def settings_to_continue(
    folder: RunFolder, summary: dict[str, Any], request: Request, ranks: Ranks, is_python: bool
) -> RunSettings | None:
    """Return the settings that the stored run continues with, or None if it has finished."""
    stored = read_settings(folder)
    changes = requested_changes(stored, request, summary)
    learning_changes = {key: values for key, values in changes.items() if not may_change(key)}
    _refuse_fixed_keys(learning_changes, stored)
    if learning_changes and not request.allows_changes:
        overrides = {key: new for key, (new, _) in changes.items() if key not in PER_LAUNCH}
        remedy = "add allow_changes=True" if is_python else f"run: {resume_command(folder, ranks, overrides)}"
        raise InputError(
            f"{_describe_differences(changes)}. Training again does not change the settings of a run. "
            f"For a new run, choose another run_dir. To change this one, {remedy}"
        )
    settings = continue_with(stored, request, changes)
    chose_stack = "wrappers" in request.explicit_keys - request.automatic
    if chose_stack and list(request.settings.wrappers) != list(stored.wrappers):
        message = "This run keeps the wrappers that it began with (%s). The command would give a new run these: %s."
        log.warning(message, ", ".join(stored.wrappers), ", ".join(request.settings.wrappers))
    if (record := summary.get("changes")) and not request.allows_changes:
        earlier = describe_changes(record)
        log.info("An earlier resume changed this run's settings, and it goes on with them: %s.", earlier)
    checkpoints = Checkpoints(folder.checkpoints)
    saved_steps = checkpoints.steps()
    if has_finished(settings, summary) and (not saved_steps or checkpoints.is_whole(summary["steps"])):
        _explain_finished(folder, settings, summary["steps"], list(learning_changes))
        return None
    keeps_native = stored.env.backend == "native" and "env.backend" not in request.explicit_keys
    is_missing = keeps_native and stored.env.id in MujocoSource.ids and not MujocoSource.is_installed()
    # The native backend may also not take the new arguments.
    outgrows_native = keeps_native and any(map(alters_steps, learning_changes))
    # New settings or callbacks may tie the envs to the trainer's process.
    ever_explicit = {*request.explicit_keys, *summary.get("typed_keys", ())}
    chose_workers = stored.env.backend in ("parallel", "async") and "env.backend" not in ever_explicit
    if is_missing or outgrows_native or (chose_workers and (learning_changes or is_python)):
        settings = settings.changed({"env.backend": "auto"})
    if saved_steps:
        return _suited_to_checkpoint(checkpoints, stored, settings, list(learning_changes))
    if summary.get("steps"):
        if summary.get("weights_sha256"):
            raise InputError(
                f"{folder.path} was saved at step {summary['steps']:,}, but its checkpoints are missing. "
                "Restore them, or start again in another run_dir."
            )
        log.info("This run ended before its first checkpoint, so it starts again.")
    return settings


def _explain_finished(folder: RunFolder, settings: RunSettings, steps: int, changed: list[str]) -> None:
    """Say how to train a finished run further. Refuse any changed key, since it would have no effect."""
    limit = "stop_at_return" if settings.stop_at is None else "stop_at"
    remedy = "raise total_steps" if steps >= settings.total_steps else f"give {limit}=null"
    if changed:
        raise InputError(
            f"this run has finished, at {steps:,} steps, so {min(changed)} would have no effect. "
            f"To train on with it, {remedy}."
        )
    log.info("%s has finished, at %s steps: nothing to do. To train on, %s.", folder.path, f"{steps:,}", remedy)


def _refuse_fixed_keys(changed: dict[str, tuple[Any, Any]], stored: RunSettings) -> None:
    # A changed algorithm is named first, since it also changes other keys.
    for key in sorted(changed, key=lambda key: key not in ("algo.name", "algo.kind")):
        value, stored_value = changed[key]
        if reason := why_fixed(key, stored_value, stored):
            raise InputError(
                f"{key} is {stored_value} in this run, and cannot change to {value}: {reason}. "
                "Leave it out to continue, or choose another run_dir."
            )


def _suited_to_checkpoint(
    checkpoints: Checkpoints, stored: RunSettings, settings: RunSettings, changed: list[str]
) -> RunSettings:
    """Return the settings, but refuse a change that comes too late, or that the stored replay buffer does not fit.

    If that buffer cannot be used, checkpoint.replay=false only discards it, and later checkpoints save the new one.
    """
    steps = checkpoints.steps()[-1]
    if settings.total_steps < min(steps, stored.total_steps):
        raise InputError(
            f"this run is at step {steps:,} of {stored.total_steps:,}, past total_steps={settings.total_steps}. "
            f"To end it where it stands, give total_steps={steps}."
        )
    chunks = read_plain_entry(checkpoints.path(steps), "chunks") or []
    outdating = [key for key in changed if outdates_replay(key, stored)] if chunks else []
    if outdating and settings.checkpoint.replay:
        raise InputError(
            f"the stored replay buffer would not fit another {outdating[0]}. "
            "To go on with an empty one, add checkpoint.replay=false."
        )
    gives_up = stored.checkpoint.replay and not settings.checkpoint.replay
    if gives_up and (outdating or not checkpoints.chunks.are_whole(chunks)):
        log.info("checkpoint.replay=false gives up the stored replay buffer. The new one will be saved.")
        return settings.changed({"checkpoint.replay": True})
    if gives_up and chunks:
        log.info("From now on, no checkpoint holds the replay buffer. checkpoint.replay=true undoes that.")
    # Without a saved buffer, the run warms up again, so such a key still has an effect.
    if stored.checkpoint.replay and (late := [key for key in changed if is_behind(key, stored, settings, steps)]):
        raise InputError(f"this run is at step {steps:,}, past {late[0]}, which would have no effect. Leave it out.")
    return settings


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
    is_solved = settings.is_solved(summary["eval_return"], score, summary.get("costs", {}))
    return is_solved or summary["steps"] >= settings.total_steps


def _describe_differences(changes: dict[str, tuple[Any, Any]], most: int = 5) -> str:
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
