"""The files of a report. Its page lists their checksums, so the next report knows which files it may replace."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from rltrain.cli.outputs import Output, write_together

PAGE = "report.html"
_CHECKSUM_LINE = re.compile(rb"(?m)^<!-- sha256 (\S+) (\w{64}) -->\n")
_PAGE_START = re.compile(rb'<!doctype html>\n<html lang="en"><head>.*<title>Training report</title><style>')
_TABLE_STARTS = (b"run,status,env,settings,seed,", b"env,settings,runs,left_out,", b"env,settings,metric,runs,")


def curve_files(axis_name: str) -> list[str]:
    return [f"curves_by_{axis_name}.{suffix}" for suffix in ("csv", "png", "pdf")]


class ReportFolder:
    """A report's folder. Constructing one fails if the page, or any of `names`, is a file that no report wrote."""

    def __init__(self, path: Path, names: Iterable[str]) -> None:
        self.path = path
        self.outputs = {name: Output(path / name, partial(self._is_own, name)) for name in (*names, PAGE)}

    def _is_own(self, name: str, _target: Path | None = None) -> bool:
        if not (self.path / name).is_file():
            return False
        data = self._read(name)
        if listed := dict(_CHECKSUM_LINE.findall(self._read(PAGE))):
            return listed.get(name.encode()) == _checksum(_CHECKSUM_LINE.sub(b"", data) if name == PAGE else data)
        # If the page lists no checksums, a file is recognised by its first bytes, and a figure by its CSV file.
        if name.endswith((".png", ".pdf")):
            return b"Matplotlib" in data and self._is_own(f"{Path(name).stem}.csv")
        return bool(_PAGE_START.match(data)) if name == PAGE else data.startswith(_TABLE_STARTS)

    def _read(self, name: str) -> bytes:
        path = self.path / name
        return path.read_bytes() if path.is_file() else b""

    def write(self, files: Mapping[str, bytes]) -> None:
        """Write the report, and delete any curves of an earlier report that would otherwise be taken for this one's."""
        curves = [*curve_files("steps"), *curve_files("time")]
        outdated = [name for name in curves if name not in files and self._is_own(name)]
        lines = [b"<!-- sha256 %b %b -->\n" % (name.encode(), _checksum(data)) for name, data in files.items()]
        files = {**files, PAGE: files[PAGE] + b"".join(lines)}
        write_together({self.outputs[name]: data for name, data in files.items()})
        for name in outdated:
            (self.path / name).unlink()


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()
