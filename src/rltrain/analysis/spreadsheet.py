"""Writes CSV files that are safe to open in a spreadsheet."""

import csv
import io
import math
from typing import Any


def _cell(value: Any) -> Any:
    if isinstance(value, float) and math.isnan(value):
        return ""
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def as_csv(rows: list[dict[str, Any]], header: list[str] | None = None) -> bytes:
    header = header or list(rows[0])
    text = io.StringIO()
    csv.writer(text).writerows([map(_cell, header), *([_cell(row.get(key)) for key in header] for row in rows)])
    return text.getvalue().encode(errors="backslashreplace")
