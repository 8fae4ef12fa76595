"""Renders a report as one self-contained HTML file."""

import base64
from html import escape
from typing import Any

from rltrain.analysis.comparison import Comparison
from rltrain.analysis.curves import SEEDS_FOR_A_BAND
from rltrain.analysis.runs import StoredRun
from rltrain.analysis.tables import (
    HOW_FAILURES_COUNT,
    HOW_LIMITS_COUNT,
    Table,
    difference_table,
    group_table,
    run_table,
    unnamed_settings_table,
)

_ON_DIFFERENCES = (
    "An interval that includes 0 means that these seeds do not show which is better. Between groups the intervals are "
    "Welch's. Each holds for its own comparison: they are not widened for the number of comparisons."
)
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff; max-width: 72rem; margin: 2rem auto;
       padding: 0 1rem; }
h1 { font-size: 1.5rem; margin-bottom: 0; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
p { color: #57606a; margin: .4rem 0; } img { max-width: 100%; } .scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; border-block: 2px solid #1b1f24; }
th, td { padding: .3rem .6rem; text-align: left; overflow-wrap: break-word; } th { border-bottom: 1px solid #1b1f24; }
.number { text-align: right; white-space: nowrap; } tbody tr:nth-child(even) { background: #f6f8fa; }
"""


def _table(table: Table) -> str:
    classes = [' class="number"' if name in table.numeric else "" for name in table.header]

    def row(cells: list[Any], tag: str) -> str:
        html = "".join(f"<{tag}{kind}>{escape(str(cell))}</{tag}>" for cell, kind in zip(cells, classes))
        return f"<tr>{html}</tr>"

    body = "\n".join(row(cells, "td") for cells in table.rows)
    return f'<div class="scroll"><table><thead>{row(table.header, "th")}</thead><tbody>{body}</tbody></table></div>'


def render_page(sources: list[str], comparison: Comparison, runs: list[StoredRun], figures: dict[str, bytes]) -> str:
    """Return the page's HTML. `figures` maps each title to an SVG file."""
    groups, baselines, differences = comparison
    failed = [run for run in runs if run.has_failed]
    left_out = [run for run in runs if run.note and not run.has_failed]
    images = "".join(
        f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
        for title, svg in figures.items()
    )
    folders = ", ".join(f"<code>{escape(source)}</code>" for source in sources)
    unnamed = unnamed_settings_table(groups)
    caption = (
        f"A thick line is a group's mean. Below {SEEDS_FOR_A_BAND} seeds, each thin line is one seed, "
        "and otherwise a band is the mean's 95% interval."
    )
    if any(run.changes for group in groups for run in group.finished):
        caption += " A dotted vertical line marks where a resume changed the settings."
    heading = "Learning curves"
    if any(run.evaluation for run in runs):
        heading, caption = "Seeds", "A dot is one seed. A square is the group's mean, and its line the 95% interval."
    parts = [
        "<h1>Training report</h1>",
        f"<p>This report counts {len(runs) - len(left_out)} of the {len(runs)} runs found in {folders}.</p>",
        "<h2>Final score</h2>",
        _table(group_table(groups, baselines)),
        "<p>Each seed counts once. The intervals show the variation between seeds: Student's for the mean, and Yuen's "
        "for the IQM, which is the mean of the middle half (Agarwal et al. 2021).</p>",
        f"<p>{HOW_LIMITS_COUNT}</p>" if any(group.over_limit for group in groups) else "",
        f"<h2>Differences</h2>{_table(difference_table(differences))}<p>{_ON_DIFFERENCES}</p>" if differences else "",
        f"<h2>Settings that the names leave out</h2>{_table(unnamed)}" if unnamed.rows else "",
        f"<h2>Failed</h2><p>{HOW_FAILURES_COUNT}</p>{_table(run_table(failed))}" if failed else "",
        f"<h2>Left out</h2>{_table(run_table(left_out))}" if left_out else "",
        f"<h2>{heading}</h2><p>{caption}</p>{images}" if images else "",
        f"<h2>All runs</h2>{_table(run_table(runs))}",
    ]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Training report</title>'
    body = "\n".join(parts)
    return f'<!doctype html>\n<html lang="en"><head>{head}<style>{_STYLE}</style></head><body>\n{body}</body></html>\n'
