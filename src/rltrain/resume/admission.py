"""What a launch remembers as the user's own, and what it checks in a folder besides the settings."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.config.request import Request
from rltrain.config.secret_names import arguments_in, is_bare_secret
from rltrain.config.settings import RunSettings
from rltrain.config.stored import peek_settings, read_settings
from rltrain.config.trust import actions_to_train, is_plain, links_out_of
from rltrain.errors import InputError
from rltrain.resume.continuation import replaces_failed_start
from rltrain.resume.variables import check_job_variables, name_changed_variables
from rltrain.runs.folder import RunFolder
from rltrain.trackers.record import tracker_action
from rltrain.trust.approvals import Action, approve, require_approval
from rltrain.trust.secrets import leaves, masked

log = logging.getLogger("rltrain")

# What training opens or writes into. Its other files are replaced whole, which follows no link.
_WRITTEN = (
    *("train.log*", "metrics.jsonl", "events.out.*", "checkpoints", "checkpoints/replay"),
    *("videos", "videos/*", "trackers", "trackers/*", "trackers/wandb/*"),
)


def admit(request: Request) -> None:
    """A request is the user's own: they typed it, or it came through `read_settings`."""
    settings = request.settings
    approve(actions_to_train(settings))
    if bare := [key for key, value in arguments_in(settings.model_dump()) if is_bare_secret(key, value)]:
        log.warning(
            "The run stores the value of %s. If that is a secret, pass it as '${oc.env:NAME}'.", ", ".join(bare)
        )
    if not settings.run_dir:
        return
    folder = RunFolder(settings.run_dir)
    actions = links_out_of(folder.path, _WRITTEN)
    if "log.trackers" not in request.explicit_keys:
        with suppress(InputError):  # a new run has no config, and a damaged one is reported later
            actions += [tracker_action(name, folder.path) for name in peek_settings(folder).log.trackers]
    require_approval(actions, folder.path)
    if request.allows_changes or not replaces_failed_start(folder, folder.read_summary(), request):
        check_job_variables(folder, request.env_set, to_train=True)
    with suppress(InputError):
        stored = read_settings(folder)
        name_changed_variables(settings if request.allows_changes else stored, folder)


def admit_checkpoint(tree: dict[str, Any], settings: RunSettings, folder: Path) -> None:
    """A checkpoint has its own copy of the settings, and lists calls of the env's methods that a resume repeats."""
    in_use = set(map(_as_json, actions_to_train(settings)))
    others = [each for each in actions_to_train(RunSettings.parse(tree["config"])) if _as_json(each) not in in_use]
    require_approval([*others, *_calls(tree["ranks"], settings)], folder)


def _as_json(action: Action) -> str:
    """A checkpoint may hold the keys of arguments as text."""
    return json.dumps(action.details, default=repr)


def approve_calls(ranks: list[dict[str, Any]], settings: RunSettings) -> None:
    approve(_calls(ranks, settings))


def _calls(ranks: list[dict[str, Any]], settings: RunSettings) -> Iterator[Action]:
    found = set()
    for env in (env for rank in ranks for env in rank["collector"]["envs"]):
        for calls in (env.get("earlier_calls", []), *env.get("recent_calls", {}).values()):
            for name, *arguments in calls:
                found.add((name, *(masked(str(each)) for each in leaves(arguments) if not is_plain(each))))
    for name, *texts in found:
        yield Action(f"call the env's method {name}({', '.join(texts):.300})", ["method", settings.env.id, name, texts])
