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
from rltrain.runs.migrations.upgrade import FORMAT_VERSION, Stored, check_version, upgrade, upgrade_summary
from rltrain.trust.secrets import masked

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def safe_name(text: str, length: int = 40) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).strip("-.")[:length]


def create_unique_folder(label: str) -> Path:
    """A new folder under runs/. Creating it is the test for a free name, so two launches never share one."""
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
        """The path as it can be pasted into a shell."""
        return shlex.quote(f"./{self.path}" if str(self.path).startswith("-") else str(self.path))

    def holds_run(self) -> bool:
        return any(path.exists() for path in (self.config_file, self.summary_file, self.metrics_file, self.checkpoints))

    def read_config(self) -> dict[str, Any]:
        """As plain values, in today's format."""
        try:
            values = yaml.load(self.config_file.read_bytes(), _YAML_LOADER)
            version = int(values.pop("format_version"))
        except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.config_file} is missing, damaged or not a run's. Restore it, or choose another run_dir."
            ) from error
        check_version(version, self.config_file)
        upgrade(Stored(values), version)
        return values

    def write_config(self, values: dict[str, Any]) -> None:
        values = {"format_version": FORMAT_VERSION} | values
        write_atomically(self.config_file, yaml.safe_dump(values, sort_keys=False, allow_unicode=True).encode())

    def read_summary(self) -> dict[str, Any]:
        """Empty if there is none or it is damaged: the next launch writes it anew."""
        try:
            summary = json.loads(self.summary_file.read_bytes())
        except (OSError, ValueError):
            return {}
        return upgrade_summary(summary) if isinstance(summary, dict) else {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        summary = summary | ({"error": masked(summary["error"])} if summary.get("error") else {})
        text = json.dumps(summary | {"format_version": FORMAT_VERSION}, indent=2)
        write_atomically(self.summary_file, text.encode() + b"\n", durable=summary["status"] != "running")

    def status(self) -> str:
        """The summary's, except that a run whose process was killed is "stopped"."""
        status = self.read_summary().get("status", "stopped")
        return "stopped" if status == "running" and not self.is_locked() else status

    def locked(self, patience: float = 0.5) -> AbstractContextManager[None]:
        return hold_lock(self.log_file, f"another process is training in {self.path}.", patience)

    def is_locked(self) -> bool:
        return is_held(self.log_file)
