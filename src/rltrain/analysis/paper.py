"""The table for a paper: a row for each group and baseline, and columns for each metric, in Markdown and in LaTeX."""

import math
import re
import statistics
import unicodedata
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

from rltrain.analysis.comparison import Comparison, Entry, by_env_and_metric, in_table_order
from rltrain.analysis.tables import metric_title, notes_on_ranking, step_count
from rltrain.system.terminal import plain


class Estimate(NamedTuple):
    value: str
    margin: str  # half the width of the interval, or empty if there is none
    remark: str = ""


Cell = str | Estimate
Cells = dict[tuple[str, str, str], Cell]  # by env, name and metric


class PaperTable(NamedTuple):
    header: list[str]
    sections: list[list[list[Cell]]]  # the rows of each env
    text_columns: int  # how many columns at the left hold names
    caption: str


def paper_table(comparison: Comparison) -> PaperTable:
    entries = in_table_order(comparison.groups, comparison.baselines)
    metrics = list(dict.fromkeys(entry.metric for entry in entries))
    differences = [difference.row for difference in comparison.differences]
    means, gaps = _cells(entries, differences)
    columns = [(metric, cells) for metric in metrics for cells in ([means, gaps] if gaps else [means])]
    sections: dict[str, dict[str, list[Cell]]] = {}
    for entry in entries:
        results = [cells.get((entry.env, entry.label, metric), "-") for metric, cells in columns]
        row = [entry.label, str(entry.row.get("runs", "-")), step_count(entry), *results]
        sections.setdefault(entry.env, {}).setdefault(entry.label, row)
    header = ["Method", "Seeds", "Steps"]
    header += [metric_title(metric) if cells is means else "Difference" for metric, cells in columns]
    caption = _caption(comparison, list(sections), differences)
    if len(sections) == 1:
        return PaperTable(header, [list(rows.values()) for rows in sections.values()], 1, caption)
    with_envs = [[[env, *row] for row in rows.values()] for env, rows in sections.items()]
    return PaperTable(["Env", *header], with_envs, 2, caption)


def _cells(entries: list[Entry], differences: list[dict[str, Any]]) -> tuple[Cells, Cells]:
    """Return the cells of the means, and those of the differences."""
    decimals = {(peers[0].env, peers[0].metric): _decimals(peers) for peers in by_env_and_metric(entries)}

    def cell(row: dict[str, Any], name: str, sign: str = "") -> Cell:
        remark = f" ({row['failed']} failed)" if row.get("failed") else ""
        if row.get("over_limit"):
            remark += f" ({row['over_limit']} not within limits)"
        if name not in row:
            return f"-{remark}"
        form = f",.{decimals[row['env'], row['metric']]}f"
        margin = row[f"{name}_high"] - row[name]
        return Estimate(format(row[name], f"{sign}z{form}"), "" if math.isnan(margin) else format(margin, form), remark)

    means = {(entry.env, entry.label, entry.metric): cell(entry.row, "mean") for entry in entries}
    gaps: Cells = {}
    for row in differences:
        gaps[row["env"], row["settings"], row["metric"]] = cell(row, "difference", "+")
        gaps[row["env"], row["versus"], row["metric"]] = "reference"
    return means, gaps


def _decimals(peers: list[Entry]) -> int:
    """Return enough decimals for two digits of the usual margin, and for three of the largest score."""
    rows = [entry.row for entry in peers if "mean" in entry.row]
    margins = [row["mean_high"] - row["mean"] for row in rows if row["mean_high"] > row["mean"]]
    largest = max((abs(row["mean"]) for row in rows), default=0) or 1
    finest = max(min(statistics.median(margins or [math.inf]), largest / 10), largest / 1e6)
    return min(12, max(0, 1 - math.floor(math.log10(finest))))


def _caption(comparison: Comparison, envs: list[str], differences: list[dict[str, Any]]) -> str:
    sentences = [f"Means over seeds{f' on {envs[0]}' if len(envs) == 1 else ''}, with 95% Student's intervals."]
    if differences:
        sentences.append("A difference is the row minus the reference, with a 95% interval (Welch's between groups).")
    if any(group.is_offline for group in comparison.groups):
        sentences.append("Offline steps are gradient steps.")
    return " ".join(sentences + notes_on_ranking(comparison.groups))


def _written(row: list[Any], text: Callable[[str], str], estimate: Callable[[Estimate], str]) -> list[str]:
    return [estimate(cell) + cell.remark if isinstance(cell, Estimate) else text(cell) for cell in row]


def _one_line(text: str) -> str:
    return " ".join(plain(text).split())


def as_markdown(table: PaperTable) -> str:
    def estimate(cell: Estimate) -> str:
        return f"{cell.value} ± {cell.margin}" if cell.margin else cell.value

    cells: list[list[Any]] = [table.header, *chain(*table.sections)]
    rows = [_written(row, _markdown_text, estimate) for row in cells]
    rows.insert(1, [":--"] * table.text_columns + ["--:"] * (len(table.header) - table.text_columns))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{_markdown_text(table.caption)}\n"


def _markdown_text(text: str) -> str:
    """Escape what is markup in some dialect. Every dialect reads a character reference, but not every backslash."""
    markup = r"[\\`*\[\]<>|&~$^{}]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", _one_line(text))


def as_latex(table: PaperTable) -> str:
    def estimate(cell: Estimate) -> str:
        return (rf"${cell.value} \pm {cell.margin}$" if cell.margin else f"${cell.value}$").replace(",", "{,}")

    def line(row: list[Any]) -> str:
        return " & ".join(_written(row, lambda text: "--" if text == "-" else _latex_text(text), estimate)) + r" \\"

    lines = [
        r"% This needs \usepackage{booktabs,graphicx}. The table shrinks if it is wider than the text.",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex_text(table.caption)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * table.text_columns:r<{len(table.header)}}}}",
        r"\toprule",
        line(table.header),
        *(text for rows in table.sections for text in (r"\midrule", *map(line, rows))),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


_GREEK = "alpha beta gamma delta epsilon eta theta kappa lambda mu nu pi rho sigma tau phi psi omega"
_LATEX_CHARACTERS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # at the start of a row, they would be options of \\
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    **{letter: rf"$\{name}$" for letter, name in zip("αβγδεηθκλμνπρστφψω", _GREEK.split(), strict=True)},
}
# The accented letters and signs that pdfLaTeX sets with its default fonts.
_LATIN = "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿČčŁłŒœŠšŽž°±×–—"


def _latex_text(text: str) -> str:
    def written(character: str) -> str:
        if character.isascii() or character in _LATIN or character in _LATEX_CHARACTERS:
            return _LATEX_CHARACTERS.get(character, character)
        # pdfLaTeX would stop at any other character, so it prints the code. XeLaTeX and LuaLaTeX print it as it is.
        return rf"{{\ifdefined\Umathchar {character}\else[U+{ord(character):04X}]\fi}}"

    escaped = "".join(map(written, unicodedata.normalize("NFC", _one_line(text))))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # a pair of these would join into another sign
