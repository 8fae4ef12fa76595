"""Decides what a request means for the run that is already in its folder."""

import logging
from typing import Any

from rltrain.config.request import Request, continue_with, has_finished, may_change
from rltrain.config.settings import RunSettings
from rltrain.config.stored import read_settings
from rltrain.errors import InputError
from rltrain.runs.checkpoints import Checkpoints
from rltrain.runs.folder import RunFolder

log = logging.getLogger("rltrain")


def replaces_failed_start(folder: RunFolder, summary: dict[str, Any], request: Request) -> bool:
    """Whether this is a corrected command for a run that failed with nothing saved, so that nothing is lost by it."""
    has_saved = any(folder.checkpoints.glob("*.safetensors")) or summary.get("weights_sha256")
    describes_a_run = any(key != "run_dir" and not may_change(key) for key in request.typed)
    return summary.get("status") == "failed" and not has_saved and describes_a_run


def settings_to_continue(folder: RunFolder, summary: dict[str, Any], request: Request) -> RunSettings | None:
    """None if there is nothing to do."""
    stored = read_settings(folder)
    settings = continue_with(stored, request)
    checkpoints = Checkpoints(folder.checkpoints)
    saved = checkpoints.steps()
    if has_finished(settings, summary) and (not saved or checkpoints.is_whole(summary["steps"])):
        limit = "stop_at_return" if settings.stop_at is None else "stop_at"
        remedy = "raise total_steps" if summary["steps"] >= settings.total_steps else f"give {limit}=null"
        steps = f"{summary['steps']:,}"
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
    return settings
