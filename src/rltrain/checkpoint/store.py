"""A run's checkpoints: the latest few, the best, and the replay chunks that they share."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor

from rltrain.checkpoint.archive import DamagedError, read_archive, read_plain_entry, write_archive
from rltrain.errors import InputError
from rltrain.runs.files import PARTIAL, write_atomically
from rltrain.runs.folder import RunFolder
from rltrain.runs.limits import describe_costs, violation
from rltrain.runs.migrations.upgrade import Resuming, Stored, upgrade
from rltrain.trust.secret_state import with_secrets, without_secrets

log = logging.getLogger("rltrain")

Result = TypeVar("Result")
_NORMALIZERS = ("normalize_observation", "normalize_reward")  # these do not affect a score


class ChunkError(DamagedError):
    """A checkpoint's replay buffer is damaged, and the rest of it is whole."""


class ChunkStore:
    """Immutable files named by their checksum, so a save writes only what is new."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, tensors: dict[str, Tensor]) -> str:
        data = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        name = hashlib.sha256(data).hexdigest()[:32]
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._path(name), data)
        return name

    def get(self, name: str) -> dict[str, Tensor]:
        path = self._path(name)
        data = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(data).hexdigest()[:32] != name:
            raise ChunkError(f"{path} is missing or does not match its checksum")
        return safetensors.torch.load(data)

    def are_whole(self, names: list[str]) -> bool:
        try:
            for name in names:
                self.get(name)
        except DamagedError:
            return False
        return True

    def keep_only(self, names: set[str]) -> None:
        for path in self.folder.glob("*.safetensors"):
            if path.stem not in names:
                path.unlink()

    def _path(self, name: str) -> Path:
        return self.folder / f"{Path(name).name}.safetensors"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.chunks = ChunkStore(folder / "replay")
        self.best = folder / "best.safetensors"

    def path(self, steps: int) -> Path:
        return self.folder / f"step_{steps:010d}.safetensors"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step_(\d+)\.safetensors", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(match[1]) for match in matches if match)

    def _newest_first(self) -> Iterator[int]:
        """Yield the saved steps. The folder is listed anew each time, since a live run adds and prunes checkpoints."""
        tried: set[int] = set()
        while untried := set(self.steps()) - tried:
            tried.add(newest := max(untried))
            yield newest

    def save(self, steps: int, tree: dict[str, Any], keep: int) -> None:
        """Write a checkpoint. Only once it is safely on disk, delete all but the newest `keep`."""
        self.folder.mkdir(exist_ok=True)
        write_archive(self.path(steps), without_secrets(tree))
        for old in self.steps()[:-keep]:
            self.path(old).unlink()
        in_use = (read_plain_entry(self.path(kept), "chunks") or [] for kept in self.steps())
        self.chunks.keep_only({name for names in in_use for name in names})
        for leftover in self.folder.rglob(f"*{PARTIAL}"):
            leftover.unlink()

    def save_if_best(self, tree: dict[str, Any], reaches: Callable[[float, float], bool]) -> None:
        """Save the best checkpoint, if `reaches(score, best_score)` says that this one is at least as good.

        Before the score, it counts how far each breaks the run's constraints, which is not at all for most.
        Scores compare only under the same scoring settings, so a best is kept for each set of those.
        """
        current_path = self._best_path(tree["config"], tree["cap_raises"])
        is_comparable = True
        if (config := read_plain_entry(self.best, "config")) is not None:
            earlier_path = self._best_path(config, read_plain_entry(self.best, "cap_raises"))
            if earlier_path != current_path:
                is_comparable = False
                write_atomically(earlier_path, self.best.read_bytes())  # a copy, so that a reader always finds a best
                steps = read_plain_entry(earlier_path, "steps")
                log.info(
                    "The env or the evaluation has changed, so new scores are not compared with the earlier ones. "
                    "The best checkpoint from before the change is kept: choose it with at=%s.",
                    steps,
                )
        if current_path.exists():
            current_path.replace(self.best)
            is_comparable = True
        best = read_plain_entry(self.best, "score")
        limits = tree["config"]["constraints"]
        excess = violation(tree["costs"], limits)
        best_excess = violation(read_plain_entry(self.best, "costs") or {}, limits) if limits else 0.0
        is_better = excess < best_excess or (excess == best_excess and reaches(tree["score"], best))
        if best is None or not is_comparable or is_better:
            self.folder.mkdir(exist_ok=True)
            write_archive(self.best, without_secrets(tree))

    def _best_path(self, config: dict[str, Any], cap_raises: int) -> Path:
        """Return where the best under these settings is kept while other settings are in use."""
        name = hashlib.sha256(repr((scoring_settings(config), cap_raises)).encode()).hexdigest()[:8]
        return self.folder / f"best_{name}.safetensors"

    def _open(
        self, path: Path, trained_parameters: Collection[str] | None = None, may_lose_replay: bool = False
    ) -> dict[str, Any]:
        """Read a checkpoint in the current format. Training state is upgraded only if `trained_parameters` is given."""
        tree, version = read_archive(path)
        if may_lose_replay and not self.chunks.are_whole(tree["chunks"]):
            tree["learner"]["replay"] = None
        resuming = None if trained_parameters is None else Resuming(trained_parameters, self.chunks)
        upgrade(Stored(tree["config"], tree, resuming), version)
        return with_secrets(tree)

    def use_latest(
        self,
        use: Callable[[dict[str, Any]], Result],
        trained_parameters: Collection[str] | None = None,
        may_lose_replay: bool = False,
    ) -> Result:
        """Call `use` on the newest checkpoint that is whole, warning of any newer that is not."""
        problems: list[DamagedError] = []
        for steps in self._newest_first():
            try:
                result = use(self._open(self.path(steps), trained_parameters, may_lose_replay))
            except DamagedError as error:
                if os.path.lexists(self.path(steps)):  # a checkpoint that has just been pruned is not damaged
                    problems.append(error)
                continue
            if problems:
                log.warning("%s. Using the last good checkpoint, at step %s.", problems[0], f"{steps:,}")
            return result
        if lost := next((error for error in problems if isinstance(error, ChunkError)), None):
            raise InputError(
                f"the saved replay is damaged: {lost}. Restore it, or let the buffer fill again: "
                f"rltrain resume {RunFolder(self.folder.parent).quoted} checkpoint.replay=false"
            )
        if problems:
            raise InputError(f"no checkpoint is whole: {problems[0]}. Restore it, or start again in another run_dir.")
        raise InputError(f"{self.folder.parent} has no checkpoint yet. Train or resume it first.")

    def is_whole(self, steps: int) -> bool:
        """Return whether a checkpoint can be read, apart from its replay buffer."""
        try:
            read_archive(self.path(steps))
        except DamagedError:
            return False
        return True

    def peek(self) -> dict[str, Any] | None:
        """Return the newest checkpoint that can be read, without checking its replay buffer."""
        for steps in self._newest_first():
            with suppress(DamagedError):
                return self._open(self.path(steps))
        return None

    def set_aside_after(self, steps: int) -> None:
        """Rename the newer checkpoints, which are damaged, so that they do not count among those to keep."""
        for newer in self.steps():
            if newer > steps:
                self.path(newer).replace(self.path(newer).with_suffix(".damaged"))

    def best_within_limits(self, config: dict[str, Any]) -> int | None:
        """Return the step of the best checkpoint, if it is known to keep the constraints of this config."""
        own = read_plain_entry(self.best, "config")
        if own is None or scoring_settings(own) != scoring_settings(config):
            return None
        is_within = not violation(read_plain_entry(self.best, "costs") or {}, config["constraints"])
        return read_plain_entry(self.best, "steps") if is_within else None

    def _default(self) -> dict[str, Any]:
        """Return the latest checkpoint, unless only the best one is known to keep the run's constraints."""
        tree = self.read("latest")
        limits = tree["config"]["constraints"]
        if not limits:
            return tree
        is_measured = tree["eval_step"] == tree["steps"] >= tree["scored_since"]
        if is_measured and not violation(tree["costs"], limits):
            return tree
        problem = f"breaks a limit ({describe_costs(tree['costs'], limits)})" if is_measured else "is not evaluated"
        start = f"The latest checkpoint of {self.folder.parent} {problem}"
        if (steps := self.best_within_limits(tree["config"])) is None:
            log.warning("%s, and no earlier one has kept the constraints.", start)
            return tree
        log.warning("%s, so this is the best one within the constraints, of step %s.", start, f"{steps:,}")
        return self.read("best")

    def read(self, at: str | int | None) -> dict[str, Any]:
        """Return the checkpoint that `at` names: "latest", "best", a step, or with None the one to use."""
        if at is None:
            return self._default()
        if at == "latest":
            return self.use_latest(lambda tree: tree)
        bests = sorted(self.folder.glob("best_*.safetensors"))
        by_step = {steps: path for path in bests if (steps := read_plain_entry(path, "steps")) is not None}
        by_step |= {steps: self.path(steps) for steps in self.steps()}
        kept: dict[str | int, Path] = {"best": self.best, **dict(sorted(by_step.items()))}
        if at not in kept or not kept[at].exists():
            choices = ", ".join(["latest", *(str(name) for name, path in kept.items() if path.exists())])
            raise InputError(f"{self.folder.parent} has no checkpoint {at}. Choose from: {choices}.")
        try:
            return self._open(kept[at])
        except DamagedError as error:
            if not kept[at].exists():  # it has just been pruned, so say which are left
                return self.read(at)
            raise InputError(f"{error}. Choose another with at=.") from error


def scoring_settings(config: dict[str, Any]) -> list[Any]:
    """Return the settings that decide what a score means. Scores compare only where these are equal."""
    evaluation = config["eval"]
    info = config["log"]["info"]
    key = evaluation["metric"].removeprefix("info/")
    reduction = info.get(key, "last") if isinstance(info, dict) and key != evaluation["metric"] else "last"
    wrappers = {name: options for name, options in config["wrappers"].items() if name not in _NORMALIZERS}
    task = json.loads(json.dumps([config["env"]["kwargs"], config["env"]["max_episode_steps"], wrappers], default=repr))
    values = [evaluation["metric"], reduction, evaluation["goal"], evaluation["episodes"]]
    values.append(json.dumps(task, sort_keys=True))
    if limits := config["constraints"]:
        values.append(sorted(limits.items()))
    if evaluation["episodes"]:
        values += [
            evaluation["max_steps"],
            evaluation["seed"],
            json.dumps(evaluation["options"]),
            evaluation["deterministic"],
            sorted(map(repr, evaluation["kwargs"].items())),
            *sorted(evaluation["opponents"]),
        ]
    return values


def split_checkpoint(text: str) -> tuple[str, str | int | None]:
    """Split RUN@best or RUN@STEP into the folder and the checkpoint, which is None if the text names none."""
    path, _, at = text.rpartition("@")
    if not path or RunFolder(text).path.is_dir():
        return text, None
    return path, int(at) if re.fullmatch(r"[0-9]+(_[0-9]+)*", at) else at


def find_start(text: str) -> tuple[Checkpoints, str | int]:
    """Return the checkpoints and the choice among them that RUN, RUN@best or RUN@STEP names."""
    path, at = split_checkpoint(text)
    return Checkpoints(RunFolder.existing(path).checkpoints), "latest" if at is None else at
