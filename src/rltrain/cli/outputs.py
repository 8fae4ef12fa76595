"""Writes a command's files where the user says. A command replaces only its own earlier output."""

import hashlib
import itertools
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from rltrain.errors import InputError
from rltrain.runs.files import PARTIAL
from rltrain.runs.folder import RunFolder

# Training writes these in a run's folder. The names are reserved even before the files exist.
_FILES_OF_A_RUN = (
    "config.yaml",
    "summary.json",
    "metrics.jsonl",
    "train.log*",
    "events.out.tfevents.*",
    "checkpoints",
    "checkpoints/*.safetensors",
    "checkpoints/replay",
    "trackers",
    "trackers/*",
    "videos",
    "videos/step_*.mp4",
    f"*{PARTIAL}",
)
_REMEDY = "Choose another place with out=."
GAME_COLUMNS = ("policy", "opponent", "seat", "episode", "seed", "return", "margin", "length")
_EPISODES_HEADER = re.compile(rb"(policy,episode,seed|episode),return,(team_return,.*,)?length(,.+)?")
PAGE = "report.html"
SCORE_FIGURES = ["scores.png", "scores.pdf"]
_CHECKSUM_LINE = re.compile(rb"(?m)^<!-- sha256 (\S+) (\w{64}) -->\n")


@dataclass(frozen=True)
class Output:
    """A file that a command will write. Construct it before the work begins, since that refuses a wrong place."""

    path: Path
    is_own: Callable[[Path], bool]  # whether an existing file is this command's earlier output

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> Path:
        """Raise InputError if the file may not be written. Otherwise return its path, with symbolic links resolved."""
        try:
            target = Path(os.path.realpath(self.path))
            if run := _run_that_owns(target):
                raise InputError(f"{self.path} belongs to the run in {run}. {_REMEDY}")
            if os.path.lexists(target) and not (target.is_file() and self.is_own(target)):
                raise InputError(
                    f"{self.path} exists, and is not as this command wrote it. "
                    "Move it away, or choose another place with out=."
                )
            folder = next(parent for parent in target.parents if parent.exists())
        except OSError as error:
            raise _cannot_write(self.path, error) from error
        if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
            raise InputError(f"cannot write {self.path}: {folder} is not a folder that you can write to. {_REMEDY}")
        return target

    def write(self, data: bytes) -> None:
        write_together({self: data})


def write_together(contents: Mapping[Output, bytes]) -> None:
    """Write all the files, and only then replace the old ones. A failure leaves no partial file or new folder."""
    drafts = {}
    with ExitStack() as undo:
        try:
            for output, data in contents.items():
                target = output.check()  # again, since the work may have taken long
                for folder in reversed(target.parents):
                    if not folder.exists():
                        folder.mkdir(exist_ok=True)
                        undo.callback(_remove_if_empty, folder)
                draft = target.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
                with draft.open("xb") as file:
                    undo.callback(draft.unlink, missing_ok=True)
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                drafts[output] = draft, target
            for output in contents:
                os.replace(*drafts[output])
        except OSError as error:
            raise _cannot_write(output.path, error) from error
        undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot write {path}: {error.strerror}. {_REMEDY}")


def _run_that_owns(target: Path) -> Path | None:
    for parent in target.parents:
        name = target.relative_to(parent).as_posix().lower()
        if any(fnmatch(name, pattern) for pattern in _FILES_OF_A_RUN):
            run = RunFolder(parent)
            if sum(file.exists() for file in (run.config_file, run.summary_file, run.metrics_file, run.log_file)) > 1:
                return parent
    return None


def is_exported_policy(path: Path) -> bool:
    """Return whether `path` is an ONNX file whose metadata, at the end of the file, has the entry "rltrain"."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2**20))
        return re.search(rb"(?s)\n\x07rltrain\x12.{1,3}\{", file.read()) is not None


def is_table_of_games(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.readline(2**20)
    return header.endswith(b"\r\n") and header[:-2].split(b",")[: len(GAME_COLUMNS)] == [*map(str.encode, GAME_COLUMNS)]


def is_table_of_episodes(path: Path) -> bool:
    """Return whether `path` has the columns of `rltrain eval`, and only numbers in the format that it writes."""
    with path.open("rb") as file:
        header = file.readline(2**20)
        if not (header.endswith(b"\r\n") and _EPISODES_HEADER.fullmatch(header[:-2])):
            return False
        rows = file.readlines()
    number = rb"(-?(\d+\.\d+|\d(\.\d+)?e[-+]\d+|inf))?"
    start = rb'("(?:[^"]|"")*"|[^,"]*),(\d+),\d*' if header.startswith(b"policy") else rb"()(\d+)"
    row = re.compile(rb"%b,%b(,(-?\d+|%b))+\r\n" % (start, number, number))
    counts: dict[bytes, Iterator[int]] = defaultdict(itertools.count)
    matches = map(row.fullmatch, rows)
    return bool(rows) and all(match and int(match[2]) == next(counts[match[1]]) for match in matches)


def is_stored_evaluation(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb'\{"step": \d+, "conditions": ', file.read(64)) is not None


def curve_files(axis_name: str) -> list[str]:
    return [f"curves_by_{axis_name}.{suffix}" for suffix in ("csv", "png", "pdf")]


class ReportFolder:
    """A report's folder. Its page lists the files' checksums, so the next report knows which ones it may replace."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self.path = path
        self.outputs = {name: Output(path / name, partial(self._is_own, name)) for name in (*names, PAGE)}

    def _is_own(self, name: str, _target: Path | None = None) -> bool:
        if not ((self.path / name).is_file() and (self.path / PAGE).is_file()):
            return False
        listed = dict(_CHECKSUM_LINE.findall((self.path / PAGE).read_bytes()))
        data = (self.path / name).read_bytes()
        return listed.get(name.encode()) == _checksum(_CHECKSUM_LINE.sub(b"", data) if name == PAGE else data)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write the report, and delete any curves of an earlier report that would otherwise be taken for this one's."""
        curves = [*curve_files("steps"), *curve_files("time"), *SCORE_FIGURES]
        outdated = [name for name in curves if name not in files and self._is_own(name)]
        lines = [b"<!-- sha256 %b %b -->\n" % (name.encode(), _checksum(data)) for name, data in files.items()]
        files = {**files, PAGE: files[PAGE] + b"".join(lines)}
        write_together({self.outputs[name]: data for name, data in files.items()})
        for name in outdated:
            (self.path / name).unlink()


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
