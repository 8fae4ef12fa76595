"""Finds the policy that a `POLICY` names: a run, `random`, or a user's function, class or object."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rltrain.algorithms.base import Algorithm
from rltrain.checkpoint.store import split_checkpoint
from rltrain.config.settings import RunSettings
from rltrain.config.trust import actions_to_evaluate
from rltrain.envs.scripts.script import Script
from rltrain.envs.wrappers.stack import env_side, stack_for
from rltrain.errors import InputError
from rltrain.policies.trained import Trained, open_trained
from rltrain.runs.folder import RunFolder
from rltrain.trust.approvals import require_approval

RANDOM = "random"
# These keys say how a trained policy sees the env, so it keeps its own values on any env.
_OWN_KEYS = ("ignore_keys", "observation_kind", "action_bound", "num_agents")


@dataclass(frozen=True)
class NamedPolicy:
    """A policy that is neither `trained` nor a `script` is the random one."""

    text: str  # as the user wrote it
    trained: Trained | None = None
    folder: RunFolder | None = None
    script: Script | None = None

    @property
    def algorithm(self) -> Algorithm | None:
        return self.trained.algorithm if self.trained else None

    def has_wrappers_of(self, task: RunSettings) -> bool:
        own, usual = (env_side(stack_for("eval", each.wrappers)) for each in (self.settings_on(task), task))
        return own == usual

    def wrapper_notice(self, task: RunSettings) -> str | None:
        """Say which wrappers change what a scripted policy sees, since it may have been written for the bare env."""
        stack = env_side(stack_for("eval", task.wrappers))
        if self.script is None or not stack:
            return None
        return f"{self.script.name} sees the env through these wrappers, as a trained policy does: {', '.join(stack)}."

    def settings_on(self, task: RunSettings) -> RunSettings:
        """Return the settings with which it plays the env of `task`. A trained policy brings its own wrappers."""
        if self.trained is None:
            return task
        own = self.trained.settings
        env = task.env.model_copy(update={key: getattr(own.env, key) for key in _OWN_KEYS})
        return task.model_copy(update={"env": env, "wrappers": own.wrappers, "algo": own.algo, "network": own.network})


def is_folder(text: str) -> bool:
    return text != RANDOM and Path(split_checkpoint(text)[0]).expanduser().is_dir()


def open_policy(text: str, device: str, at: str | int | None = None, uses_its_env: bool = False) -> NamedPolicy:
    """Open a policy. The code that a run names needs the user's approval, and so does its env if that is used."""
    if text == RANDOM:
        return NamedPolicy(text)
    if not is_folder(text):
        if ":" not in text:
            raise InputError(f"{text} is not a run folder. A policy is RUN, RUN@best, RUN@STEP, random or module:name.")
        return NamedPolicy(text, script=Script.find(text))
    path, checkpoint = split_checkpoint(text)

    def admit(settings: RunSettings) -> None:
        actions = actions_to_evaluate(settings)
        require_approval([action for action in actions if uses_its_env or action.details[0] != "env"], path)

    trained = open_trained(path, at if checkpoint is None else checkpoint, device, admit)
    return NamedPolicy(text, trained, RunFolder(path))


def policy_names(texts: Sequence[str]) -> list[str]:
    """Return the name of each function, class or folder. Names that would be equal keep more of what was written."""
    paths = [_parts_of_name(text) for text in texts]
    if repeated := [text for text, path in zip(texts, paths) if paths.count(path) > 1]:
        raise InputError(f"the policy {repeated[0]} is given twice. Leave one out.")
    lengths = [1] * len(paths)
    while True:
        names = [".".join(path[-length:]) for path, length in zip(paths, lengths)]
        counts = Counter(names)
        clashes = [counts[name] > 1 and length < len(path) for name, path, length in zip(names, paths, lengths)]
        if not any(clashes):
            return names
        lengths = [length + clash for length, clash in zip(lengths, clashes)]


def _parts_of_name(text: str) -> tuple[str, ...]:
    if text == RANDOM or (":" in text and not is_folder(text)):
        return tuple(re.split("[:/]", text))
    path, checkpoint = split_checkpoint(text)
    *parents, name = Path(os.path.abspath(Path(path).expanduser())).parts
    return (*parents[1:], name if checkpoint is None else f"{name}@{checkpoint}")
