"""CSV files in which users' text stays text."""

import csv
import io
import math
from pathlib import Path
from typing import Any

from rltrain.runs.files import write_atomically


def _cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return ""
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_csv(path: Path, rows: list[dict[str, Any]], header: list[str] | None = None) -> None:
    header = header or list(rows[0])
    text = io.StringIO()
    csv.writer(text).writerows([map(_cell, header), *([_cell(row.get(key)) for key in header] for row in rows)])
    write_atomically(path, text.getvalue().encode(errors="backslashreplace"))
