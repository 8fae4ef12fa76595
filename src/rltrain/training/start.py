"""Settles how a launch starts, and with which settings, before anything is built."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal

from rltrain.callbacks.base import Callback
from rltrain.checkpoint.store import Checkpoints, find_start
from rltrain.config.request import Request
from rltrain.config.settings import RunSettings
from rltrain.data.replay.storage import Placement, saved_placement
from rltrain.errors import InputError
from rltrain.resume.continuation import replaces_failed_start, settings_to_continue
from rltrain.resume.warm_start import inherit_settings, spaces_to_keep, warn_of_other_task
from rltrain.runs.folder import RunFolder
from rltrain.runtime.ranks import Ranks
from rltrain.spaces.agents import Spaces
from rltrain.spaces.serialization import spaces_from_json

log = logging.getLogger("rltrain")


@dataclass(frozen=True)
class Caller:
    """Who launches the run, and what they bring to it besides a request."""

    kind: Literal["command", "sweep", "python"] = "command"
    cores: int | None = None  # the run's share of the machine; by default, all of it
    callbacks: Sequence[Callback] = ()  # these are part of the run, so only Python can continue it
    observers: Sequence[Callback] = ()  # these only watch this launch, and are neither saved nor needed to continue


class Mode(Enum):
    NEW = auto()  # from step 0, as also in a folder that has settings but no checkpoint
    REPLACING = auto()  # from step 0, in place of a run that failed with nothing saved
    RESUMED = auto()  # from the folder's latest checkpoint
    FINISHED = auto()  # there is nothing left to train


@dataclass(frozen=True)
class Start:
    mode: Mode
    settings: RunSettings
    explicit_keys: frozenset[str]  # those that this launch or an earlier one has set
    steps: int = 0
    spaces: Spaces | None = None  # how the weights that will be loaded read observations and give actions
    placement: Placement | None = None  # where a resumed run keeps its replay buffer
    device: str | None = None  # the type of device that a resumed run had
    saved_config: dict[str, Any] | None = None  # that of the checkpoint to resume from
    warm_start: dict[str, Any] | None = None  # the checkpoint that init_from names, unless the run is resumed
    weights_origin: str = ""  # where that checkpoint is from, in words


def settle_start(request: Request, caller: Caller, ranks: Ranks, stored_run: RunFolder | None) -> Start:
    """Return how the launch starts. `stored_run` is the requested folder, if that already holds a run."""
    start = Start(Mode.NEW, request.settings, request.explicit_keys)
    if stored_run:
        summary = ranks.gather(stored_run.read_summary())[0]
        # A sweep's job has its settings in its folder before it starts, so it never replaces them.
        if caller.kind != "sweep" and replaces_failed_start(stored_run, summary, request):
            log.info("The run in %s failed with nothing saved, so this one takes its place.", stored_run.path)
            start = replace(start, mode=Mode.REPLACING)
        elif settings := settings_to_continue(stored_run, summary, request, ranks, caller.kind == "python"):
            start = Start(Mode.NEW, settings, request.explicit_keys.union(summary.get("typed_keys", [])))
            if (checkpoints := Checkpoints(stored_run.checkpoints)).steps():
                return _resumed(start, checkpoints, caller)
        else:
            return replace(start, mode=Mode.FINISHED)
    if not start.settings.init_from:
        for key in filter(start.settings.algo.get, ("critic_warmup", "anchor")):
            if key in start.settings.algorithm().switched_on:
                raise InputError(f"algo.{key} protects a trained actor, so it needs init_from. Or leave it out.")
        return start
    checkpoints, at = find_start(start.settings.init_from)
    source = ranks.gather(checkpoints.read(at))[0]  # the ranks could read different ones, if that run is saving
    warn_of_other_task(source, RunFolder(checkpoints.folder.parent), replace(request, settings=start.settings))
    return replace(
        start,
        settings=inherit_settings(source, start.settings, request.explicit_keys - request.automatic),
        spaces=spaces_to_keep(source),
        warm_start=source,
        weights_origin=f"from {checkpoints.folder.parent}, at step {source['steps']:,}",
    )


def _resumed(start: Start, checkpoints: Checkpoints, caller: Caller) -> Start:
    start = replace(start, mode=Mode.RESUMED)
    if (tree := checkpoints.peek()) is None:  # restoring will say what is damaged
        return start
    configured = tree["config"]["callbacks"] | start.settings.callbacks
    from_python = [name for name in tree["ranks"][0]["callbacks"]["states"] if name not in configured]
    if from_python and caller.kind != "python":
        raise InputError(
            f"this run's callback {from_python[0]} was given to rltrain.train, so only Python can continue it. "
            "Call rltrain.train again with that callback and this run_dir."
        )
    spaces = spaces_from_json(tree["spaces"])
    placement = saved_placement(tree["learner"]["replay"])
    start = replace(start, device=tree["arithmetic"]["device"])
    return replace(start, steps=tree["steps"], spaces=spaces, placement=placement, saved_config=tree["config"])
