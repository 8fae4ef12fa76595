"""Decides what a request means for the run that is already in its folder."""

import logging
from typing import Any

from rltrain.checkpoint.archive import read_plain_entry
from rltrain.checkpoint.store import Checkpoints
from rltrain.config.changes import describe_changes
from rltrain.config.request import (
    PER_LAUNCH,
    ChangedKeyError,
    Request,
    continue_with,
    has_finished,
    may_change,
    requested_changes,
)
from rltrain.config.resume_rules import alters_steps, is_behind, outdates_replay, why_fixed
from rltrain.config.settings import RunSettings
from rltrain.config.stored import read_settings
from rltrain.errors import InputError
from rltrain.resume.remedies import resume_command
from rltrain.runs.folder import RunFolder
from rltrain.runtime.ranks import Ranks

log = logging.getLogger("rltrain")


def replaces_failed_start(folder: RunFolder, summary: dict[str, Any], request: Request) -> bool:
    """Whether this is a corrected command for a run that failed with nothing saved, so that nothing is lost by it."""
    has_saved = any(folder.checkpoints.glob("*.safetensors")) or summary.get("weights_sha256")
    describes_a_run = any(key != "run_dir" and not may_change(key) for key in request.explicit_keys)
    return summary.get("status") == "failed" and not has_saved and describes_a_run


def settings_to_continue(
    folder: RunFolder, summary: dict[str, Any], request: Request, ranks: Ranks, is_python: bool
) -> RunSettings | None:
    """None if there is nothing to do."""
    stored = read_settings(folder)
    record = summary.get("changes", [])
    found = requested_changes(stored, request, record)
    changed = {key: values for key, values in found.items() if not may_change(key)}
    _refuse_fixed_keys(changed, stored)
    try:
        settings = continue_with(stored, request, record)
    except ChangedKeyError as error:
        command = resume_command(
            folder, ranks, {key: value for key, (value, _) in found.items() if key not in PER_LAUNCH}
        )
        remedy = "add allow_changes=True" if is_python else f"run: {command}"
        raise InputError(
            f"{error}. Training again does not change the settings of a run. "
            f"For a new run, choose another run_dir. To change this one, {remedy}"
        ) from None
    if record and not request.allows_changes:
        log.info(
            "An earlier resume changed this run's settings, and it goes on with them: %s.", describe_changes(record)
        )
    checkpoints = Checkpoints(folder.checkpoints)
    saved = checkpoints.steps()
    if has_finished(settings, summary) and (not saved or checkpoints.is_whole(summary["steps"])):
        limit = "stop_at_return" if settings.stop_at is None else "stop_at"
        remedy = "raise total_steps" if summary["steps"] >= settings.total_steps else f"give {limit}=null"
        steps = f"{summary['steps']:,}"
        if changed:
            raise InputError(
                f"this run has finished, at {steps} steps, so {min(changed)} would have no effect. "
                f"To train on with it, {remedy}."
            )
        log.info("%s has finished, at %s steps: nothing to do. To train on, %s.", folder.path, steps, remedy)
        return None
    if saved and settings.total_steps < min(saved[-1], stored.total_steps):
        raise InputError(
            f"this run is at step {saved[-1]:,} of {stored.total_steps:,}, past total_steps={settings.total_steps}. "
            f"To end it where it stands, give total_steps={saved[-1]}."
        )
    if not saved and summary.get("steps"):
        if summary.get("weights_sha256"):
            raise InputError(
                f"{folder.path} was saved at step {summary['steps']:,}, but its checkpoints are missing. "
                "Restore them, or start again in another run_dir."
            )
        log.info("This run ended before its first checkpoint, so it starts again.")
    if (
        stored.env.backend == "native"
        and any(map(alters_steps, changed))
        and "env.backend" not in request.explicit_keys
    ):
        settings = settings.changed({"env.backend": "auto"})  # the native one may not take the new arguments
    return _suited_to_checkpoint(checkpoints, stored, settings, list(changed)) if saved else settings


def _refuse_fixed_keys(changed: dict[str, tuple[Any, Any]], stored: RunSettings) -> None:
    # Another algorithm has other keys, which are not the cause.
    for key in sorted(changed, key=lambda key: key not in ("algo.name", "algo.kind")):
        if reason := why_fixed(key, stored):
            value, stored_value = changed[key]
            raise InputError(
                f"{key} is {stored_value} in this run, and cannot change to {value}: {reason}. "
                "Leave it out to continue, or choose another run_dir."
            )


def _suited_to_checkpoint(
    checkpoints: Checkpoints, stored: RunSettings, settings: RunSettings, changed: list[str]
) -> RunSettings:
    """Refuse a change that comes too late, or that the stored replay buffer does not fit.

    Where that buffer cannot be used, checkpoint.replay=false only gives it up, and later ones are saved as before.
    """
    steps = checkpoints.steps()[-1]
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
    # An empty buffer warms up again.
    if stored.checkpoint.replay and (late := [key for key in changed if is_behind(key, stored, settings, steps)]):
        raise InputError(f"this run is at step {steps:,}, past {late[0]}, which would have no effect. Leave it out.")
    return settings
