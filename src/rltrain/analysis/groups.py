"""Groups the runs that differ only in their seed, and names each group by what tells it from the others."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rltrain.analysis import statistics
from rltrain.analysis.ranking import rank_key, score_of_failure
from rltrain.analysis.runs import Run
from rltrain.config.changes import describe_changes, earlier_configs
from rltrain.config.keys import assign, flatten
from rltrain.config.request import is_left_open
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder

# These do not change what is learned or how it is scored, unless a user set out to compare them.
_INCIDENTAL = (
    "device",
    "compile",
    "cuda_graphs",
    "threads",
    "env.backend",
    "env.timeout_seconds",
    "eval.every",
    "eval.video",
)
_NEVER_COMPARED = ("seed", "run_dir", "jobs", "max_minutes", "stop_at_step", "checkpoint.", "log.", "search.")
_LEADING = ("algo.name", "network.name", "env.id")


@dataclass
class Group:
    env: str
    metric: str
    label: str
    members: list[Run]
    goal: str

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.members if not run.note]

    @property
    def failed(self) -> list[Run]:
        return [run for run in self.members if run.has_failed]

    @property
    def row(self) -> dict[str, Any]:
        return {"env": self.env, "metric": self.metric, "settings": self.label} | self._results

    @cached_property
    def _results(self) -> dict[str, Any]:
        counted = self.finished + self.failed
        row: dict[str, Any] = {
            "runs": len(counted),
            "failed": len(self.failed),
            "left_out": len(self.members) - len(counted),
        }
        if not self.finished:
            return row
        scores = np.array([run.counted_as for run in counted], float)
        for name, statistic in (("mean", statistics.mean), ("iqm", statistics.interquartile_mean)):
            low, high = statistics.bootstrap_interval(scores, statistic).tolist()
            row |= {name: float(statistic(scores)), f"{name}_low": low, f"{name}_high": high}
        row["std"] = statistics.standard_deviation(scores)
        return row | {key: float(np.mean([run.summary[key] for run in self.finished])) for key in ("steps", "seconds")}


def group_runs(runs: list[Run], goal: str | None = None, by_code: bool = True) -> list[Group]:
    """Groups, by env and metric, and then best first. Each is named by the few settings that tell it from the rest."""
    by_env: dict[tuple[str, str], list[Run]] = {}
    for run in runs:
        if run.settings:
            by_env.setdefault((str(run.settings.get("env.name")), run.metric), []).append(run)
    groups = []
    for (env, metric), members in sorted(by_env.items()):
        _settle_greedy_runs(members)
        for label in {run.label for run in members}:
            _name_groups([run for run in members if run.label == label], label, by_code)
        by_label = dict[str, list[Run]]()
        for run in members:
            by_label.setdefault(run.group, []).append(run)
        own_goal = goal or _goal_of(members[0])
        found = [Group(env, metric, label, _without_repeats(same), own_goal) for label, same in by_label.items()]
        groups += _ranked(found, own_goal)
    return groups


def _ranked(groups: list[Group], goal: str) -> list[Group]:
    """Give every run that counts its score, and sort the groups of one env and metric."""
    scores = [run.score for group in groups for run in group.finished]
    for group in groups:
        for run in group.finished:
            run.counted_as = run.score
        for run in group.failed:
            run.counted_as = score_of_failure(scores, run.last_logged_score, goal)
    return sorted(groups, key=lambda each: rank_key(len(each.finished), len(each.failed), each.row.get("mean"), goal))


def _settle_greedy_runs(runs: list[Run]) -> None:
    """Where eval.deterministic=auto left every run greedy, they are scored as those with `true` are."""
    undecided = [run for run in runs if run.settings.get("eval.deterministic") == "auto"]
    if all(run.summary.get("deterministic", True) for run in undecided):
        for run in undecided:
            run.settings["eval.deterministic"] = True


def _goal_of(run: Run) -> str:
    if run.tag in (None, f"eval/{run.settings.get('eval.metric')}"):
        return run.settings.get("eval.goal", "max")
    return "min" if str(run.tag).startswith(("loss/", "time/")) and run.tag != "time/steps_per_second" else "max"


def _name_groups(runs: list[Run], label: str, by_code: bool) -> None:
    for run in runs:
        _rewind_settings(run)
    keys = _telling_keys(runs)
    shown = keys + [key for key in _keys_set_apart(runs) if key not in keys]
    if label and len({run.settings.get("algo.name") for run in runs}) == 1:
        shown.remove("algo.name")
    by_name: dict[str, list[Run]] = {}
    for run in runs:
        named = [f"{key.removesuffix('.name')}={_text(run.settings.get(key))}" for key in shown if key in run.settings]
        run.group = f"{label} {' '.join(named).removeprefix('algo=')}".strip()
        if changes := describe_changes(run.summary.get("changes", [])):
            run.group += f" then {changes}"
        by_name.setdefault(run.group, []).append(run)
    if by_code:
        for same_settings in by_name.values():
            _split_by_code(same_settings)
    _place_unstarted(runs, keys)


def _rewind_settings(run: Run) -> None:
    """A run that a resume has changed is named by the settings that it began with, and then by its changes."""
    if changes := run.summary.get("changes"):
        config: dict[str, Any] = {}
        for key, value in run.settings.items():
            assign(config, key, value)
        *_, first = earlier_configs(config, changes)
        run.settings = flatten(first)


def _split_by_code(runs: list[Run]) -> None:
    """Add to the names of runs with equal settings the parts of the user's code in which they differ.

    A part that a run did not record is no difference, and neither is a value that is always the run's seed.
    """
    codes = [(run.summary.get("code") or {}) | (run.summary.get("variables") or {}) for run in runs]
    for code, run in zip(codes, runs):
        code |= {f"${name}": each["text"] for name, each in run.summary.get("env_set", {}).items()}
    differing = []
    for part in sorted({part for code in codes for part in code}):
        found = [(code[part], run.settings.get("seed")) for code, run in zip(codes, runs) if part in code]
        values = {_text(value) for value, _ in found}
        # The checksums of a secret compare only if one key made them, and its name comes before the colon.
        keys = {value.rpartition(":")[0] if part.startswith("$") else "" for value in values}
        if len(values) > len(keys) and any(value != seed for value, seed in found):
            differing.append(part)
    if not differing:
        return
    for run, code in zip(runs, codes):
        # Text is a checksum, and anything else is the value itself.
        named = [
            f"{part}{'@' if isinstance(code[part], str) else '='}{code[part]}" for part in differing if part in code
        ]
        run.group += " " + (" ".join(named) or "code=unknown")


def _place_unstarted(runs: list[Run], keys: list[str]) -> None:
    """A job that never began has recorded no code, and left values open. It joins the like run nearest in time."""
    started = [run for run in runs if _has_started(run) and not run.summary.get("changes")]
    for run in runs:
        if _has_started(run):
            continue
        if alike := [other for other in started if all(_would_settle_alike(run, other, key) for key in keys)]:
            gaps = [abs(_launch_time(other) - _launch_time(run)) for other in alike]
            run.group = alike[gaps.index(min(gaps))].group


def _has_started(run: Run) -> bool:
    return bool(run.summary.get("steps")) or "code" in run.summary


def _would_settle_alike(unstarted: Run, other: Run, key: str) -> bool:
    value = unstarted.settings.get(key)
    is_open_in_both = is_left_open(key, value) and key not in other.summary.get("typed_keys", [])
    return is_open_in_both or value == other.settings.get(key)


def _launch_time(run: Run) -> float:
    return RunFolder(run.path).config_file.stat().st_mtime


def rename_groups(groups: list[Group], names: dict[str, str]) -> None:
    """Each key is a word of a group's name, and the longest that fits wins. Groups stay apart."""
    patterns = {word: re.compile(rf"(?<![\w.]){re.escape(word)}(?![\w.])") for word in sorted(names, key=len)[::-1]}
    if unused := [word for word in names if not any(patterns[word].search(group.label) for group in groups)]:
        known = "; ".join(dict.fromkeys(group.label for group in groups))
        raise InputError(f"labels has {unused[0]}, which is no word of any group's name. They are: {known}.")
    words = [next((word for word, each in patterns.items() if each.search(group.label)), None) for group in groups]
    uses = Counter((group.env, group.metric, names[word]) for group, word in zip(groups, words) if word)
    for group, word in zip(groups, words):
        if word:
            is_shared = uses[group.env, group.metric, names[word]] > 1
            group.label = f"{names[word]} ({group.label})" if is_shared else names[word]
            for run in group.members:
                run.group = group.label


def _telling_keys(runs: list[Run]) -> list[str]:
    """Another algorithm or preset changes many values at once; a key is kept only if it splits the runs further."""
    typed = {key for run in runs for key in run.summary.get("typed_keys", [])}
    keys = ["algo.name"]
    labels = [_text(run.settings.get("algo.name")) for run in runs]
    for key in sorted(
        _compared_keys(runs), key=lambda key: (key not in _LEADING, key not in typed, key != "preset", key)
    ):
        if _differs(key, runs, labels):
            keys.append(key)
            labels = [f"{label} {_text(run.settings.get(key))}" for label, run in zip(labels, runs)]
    return keys


def _compared_keys(runs: list[Run]) -> set[str]:
    every = {key for run in runs for key in run.settings if not key.startswith(_NEVER_COMPARED)}
    return every - {key for key in _INCIDENTAL if not _is_compared_on_purpose(key, runs)}


def _differs(key: str, runs: list[Run], labels: list[str]) -> bool:
    """Whether it has several values among the runs that share a label."""
    values: dict[str, set[str]] = {}
    for label, run in zip(labels, runs):
        # A job that never started has not settled its open values, which is no difference.
        if run.summary.get("steps") or not is_left_open(key, run.settings.get(key)):
            values.setdefault(label, set()).add(_text(run.settings.get(key)))
    return any(len(found) > 1 for found in values.values())


def _keys_set_apart(runs: list[Run]) -> list[str]:
    """Return the keys that a user or a search gave different values, under one algorithm, network and preset."""
    labels = [_text([run.settings.get(key) for key in (*_LEADING, "preset")]) for run in runs]
    typed = {key for run in runs for key in run.summary.get("typed_keys", [])}
    return [key for key in sorted(typed & _compared_keys(runs)) if _differs(key, runs, labels)]


def unnamed_differences(group: Group, groups: list[Group]) -> list[str]:
    """Return, as `key=value`, its settings that differ among the groups of its env and that its name leaves out.

    An algorithm's keys are compared only with those of the same algorithm.
    """
    rivals = [other for other in groups if (other.env, other.metric) == (group.env, group.metric)]
    runs = [run for other in rivals for run in other.members]
    own = max(group.members, key=_has_started).settings
    alike = [run for run in runs if run.settings.get("algo.name") == own.get("algo.name")]
    found = []
    for key in sorted((_compared_keys(runs) & own.keys()) - {"algo.name", "algo.kind"}):
        among = alike if key.startswith("algo.") else runs
        text = f"{key.removesuffix('.name')}={_text(own[key])}"
        if _differs(key, among, [""] * len(among)) and f" {text} " not in f" {group.label} ":
            found.append(text)
    return found


def _is_compared_on_purpose(key: str, runs: list[Run]) -> bool:
    """True if the same seed was run with different typed values of `key`."""
    values: dict[Any, set[str]] = {}
    for run in runs:
        if key in run.summary.get("typed_keys", []):
            same_otherwise = (run.settings.get("seed"), run.settings.get("algo.name"))
            values.setdefault(same_otherwise, set()).add(_text(run.settings.get(key)))
    return any(len(found) > 1 for found in values.values())


def _without_repeats(runs: list[Run]) -> list[Run]:
    """A seed that was run twice is one sample, not two. A repeat that finished takes the place of a failure."""
    first: dict[Any, Run] = {}
    for run in [run for run in runs if not run.note] + [run for run in runs if run.has_failed]:
        if (earlier := first.setdefault(run.settings.get("seed"), run)) is not run:
            run.note = f"repeats the seed of {earlier.path}"
            run.has_failed = False
    return runs


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
