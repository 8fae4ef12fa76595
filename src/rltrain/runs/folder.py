"""A run's folder: its config, its summary, and the lock that admits one writer."""

import itertools
import json
import re
import shlex
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import yaml

from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.runs.locks import hold_lock, is_held
from rltrain.runs.migrations.upgrade import FORMAT_VERSION, parse_config, upgrade_summary
from rltrain.trust.secrets import masked


def safe_name(text: str, length: int = 40) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("-.")[:length]


def create_unique_folder(label: str) -> Path:
    """Create a new folder under runs/. Creating it is the test for a free name, so two launches never share one."""
    stem = f"{safe_name(label)}_{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot create {path}: {error.strerror}. Set run_dir to a writable place.") from error
        break
    return path


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.summary_file = self.path / "summary.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.log_file = self.path / "train.log"
        self.checkpoints = self.path / "checkpoints"

    @classmethod
    def existing(cls, path: Path | str) -> "RunFolder":
        folder = cls(path)
        if not folder.holds_run():
            inside = sorted(file.parent for file in folder.path.glob("*/config.yaml"))
            hint = f"It holds runs, such as {inside[0]}." if inside else "Give the folder that training printed."
            raise InputError(f"{path} is not a run folder. {hint}")
        return folder

    @property
    def quoted(self) -> str:
        """Return the path as it can be pasted into a shell."""
        return shlex.quote(f"./{self.path}" if str(self.path).startswith("-") else str(self.path))

    def holds_run(self) -> bool:
        return any(path.exists() for path in (self.config_file, self.summary_file, self.metrics_file, self.checkpoints))

    def read_config(self) -> dict[str, Any]:
        """Return the config as plain values, in the current format."""
        try:
            text = self.config_file.read_bytes()
        except OSError:
            text = b""
        return parse_config(text, self.config_file)

    def write_config(self, values: dict[str, Any]) -> None:
        values = {"format_version": FORMAT_VERSION} | values
        write_atomically(self.config_file, yaml.safe_dump(values, sort_keys=False, allow_unicode=True).encode())

    def read_summary(self) -> dict[str, Any]:
        """Return the summary, or an empty one if it is missing or damaged. The next launch writes it anew."""
        try:
            summary = json.loads(self.summary_file.read_bytes())
        except (OSError, ValueError):
            return {}
        return upgrade_summary(summary) if isinstance(summary, dict) else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        if summary.get("error"):
            summary = summary | {"error": masked(summary["error"])}
        text = json.dumps(summary | {"format_version": FORMAT_VERSION}, indent=2)
        write_atomically(self.summary_file, text.encode() + b"\n", durable=summary["status"] != "running")

    def status(self) -> str:
        """Return the summary's status, except that a run whose process was killed is "stopped"."""
        status = self.read_summary().get("status", "stopped")
        return "stopped" if status == "running" and not self.is_locked() else status

    def locked(self, patience: float = 0.5) -> AbstractContextManager[None]:
        return hold_lock(self.log_file, f"another process is training in {self.path}.", patience)

    def is_locked(self) -> bool:
        return is_held(self.log_file)
