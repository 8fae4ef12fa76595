"""Approves what the user has asked for, and requires approval for whatever else a run's folder would make it do."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rltrain.config.request import Request
from rltrain.config.settings import RunSettings
from rltrain.config.stored import peek_settings, read_settings
from rltrain.config.trust import actions_to_train, is_plain, links_out_of
from rltrain.config.variables import arguments_in, is_bare_secret
from rltrain.errors import InputError
from rltrain.resume.continuation import replaces_failed_start
from rltrain.resume.variables import check_job_variables, name_changed_variables
from rltrain.runs.folder import RunFolder
from rltrain.trackers.record import tracker_action
from rltrain.trust.approvals import Action, approve, require_approval
from rltrain.trust.secrets import leaves, masked

log = logging.getLogger("rltrain")

# Training writes into these, and so would follow a link. It replaces its other files whole, which follows none.
_WRITTEN = (
    *("train.log*", "metrics.jsonl", "events.out.*", "checkpoints", "checkpoints/replay"),
    *("videos", "videos/*", "trackers", "trackers/*", "trackers/wandb/*"),
)


def admit(request: Request) -> None:
    """Approve the request, which the user has typed or `read_settings` has checked. Then check its folder."""
    settings = request.settings
    approve(actions_to_train(settings))
    if secret_keys := [key for key, value in arguments_in(settings.model_dump()) if is_bare_secret(key, value)]:
        keys = ", ".join(secret_keys)
        log.warning("The run stores the value of %s. If that is a secret, pass it as '${oc.env:NAME}'.", keys)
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
    """Require approval for a checkpoint's own settings, and for the calls of env methods that a resume repeats."""
    in_use = set(map(_as_json, actions_to_train(settings)))
    saved_actions = actions_to_train(RunSettings.parse(tree["config"]))
    others = [action for action in saved_actions if _as_json(action) not in in_use]
    require_approval([*others, *calls_to_repeat(tree["ranks"], settings)], folder)


def _as_json(action: Action) -> str:
    """Return the action in a form that compares equal where a checkpoint holds the keys of arguments as text."""
    return json.dumps(action.details, default=repr)


def calls_to_repeat(ranks: list[dict[str, Any]], settings: RunSettings) -> Iterator[Action]:
    distinct_calls = set()
    for env in (env for rank in ranks for env in rank["collector"]["envs"]):
        for calls in (env.get("earlier_calls", []), *env.get("recent_calls", {}).values()):
            for name, *arguments in calls:
                distinct_calls.add((name, *(masked(str(leaf)) for leaf in leaves(arguments) if not is_plain(leaf))))
    for name, *texts in distinct_calls:
        yield Action(f"call the env's method {name}({', '.join(texts):.300})", ["method", settings.env.id, name, texts])
