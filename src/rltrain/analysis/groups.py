"""Groups the runs that differ only in their seed, and names each group by the settings that distinguish it."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from rltrain.analysis import statistics
from rltrain.analysis.ranking import rank_key, score_of_failure
from rltrain.analysis.runs import StoredRun
from rltrain.config.changes import describe_changes, earlier_configs
from rltrain.config.keys import assign, flatten
from rltrain.config.request import is_left_open
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.runs.limits import highest

# These keys change neither learning nor scoring, so they split groups only if the user set out to compare them.
_INCIDENTAL = (
    "device",
    "compile",
    "cuda_graphs",
    "threads",
    "env.backend",
    "env.timeout_seconds",
)
_NEVER_COMPARED = (
    *("seed", "run_dir", "jobs", "max_minutes", "stop_at_step", "checkpoint.", "log.", "search."),
    *("eval.every", "eval.video", "eval.baselines"),
)
# These keys pick the episodes that are scored, so the scores of groups that differ in them are not comparable.
EPISODE_KEYS = ("eval.seed", "eval.options", "eval.kwargs", "eval.max_steps", "episodes.")
# A name shows a longer value of one of them, such as a list of scenarios, as a checksum.
_LONGEST_VALUE = 40
_LEADING = ("algo.name", "network.name", "env.id")


@dataclass
class Group:
    env: str
    metric: str
    label: str
    members: list[StoredRun]
    goal: str

    @property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.members if not run.note]

    @property
    def failed(self) -> list[StoredRun]:
        return [run for run in self.members if run.has_failed]

    @property
    def scores(self) -> np.ndarray:
        """Return the score that each seed counts as. The group must have a finished run."""
        return np.array([run.counted_as for run in self.finished + self.failed], float)

    @property
    def is_offline(self) -> bool:
        return any(run.is_offline for run in self.members)

    @property
    def row(self) -> dict[str, Any]:
        return {"env": self.env, "metric": self.metric, "settings": self.label} | self._results

    @property
    def over_limit(self) -> list[StoredRun]:
        """Return the finished runs that are not known to keep the limits."""
        return [run for run in self.finished if run.violation]

    def rank_key(self) -> tuple[bool, float, float, float]:
        violation = sum(run.violation for run in self.finished) / max(1, len(self.finished))
        return rank_key(len(self.finished), len(self.failed), self.row.get("mean"), self.goal, violation)

    @cached_property
    def _results(self) -> dict[str, Any]:
        counted = self.finished + self.failed
        row: dict[str, Any] = {
            "runs": len(counted),
            "failed": len(self.failed),
            "left_out": len(self.members) - len(counted),
            "over_limit": len(self.over_limit),
        }
        if not self.finished:
            return row
        seconds = np.mean([run.summary["seconds"] for run in self.finished])
        budget = {"steps": float(np.mean([run.steps for run in self.finished])), "seconds": float(seconds)}
        return row | statistics.estimates(self.scores) | budget


def group_runs(runs: list[StoredRun], goal: str | None = None, by_code: bool = True) -> list[Group]:
    """Return the groups, sorted by env and metric, and then best first."""
    by_env: dict[tuple[str, str], list[StoredRun]] = {}
    for run in runs:
        if run.settings:
            by_env.setdefault((str(run.settings.get("env.name")), run.metric), []).append(run)
    groups = []
    for (env, metric), members in sorted(by_env.items()):
        _settle_greedy_runs(members)
        for label in {run.label for run in members}:
            _name_groups([run for run in members if run.label == label], label, by_code)
        by_label = dict[str, list[StoredRun]]()
        for run in members:
            by_label.setdefault(run.group, []).append(run)
        env_goal = goal or _goal_of(members[0])
        env_groups = [Group(env, metric, label, _without_repeats(seeds), env_goal) for label, seeds in by_label.items()]
        groups += _ranked(env_groups, env_goal)
    return groups


def _ranked(groups: list[Group], goal: str) -> list[Group]:
    """Set the score that each run counts as, and sort the groups of one env and metric, best first."""
    scores = [run.score for group in groups for run in group.finished]
    limits = highest(run.own_limits for group in groups for run in group.members)
    for group in groups:
        for run in group.finished:
            run.limits = limits | run.own_limits
            run.counted_as = run.score
        for run in group.failed:
            run.counted_as = score_of_failure(scores, run.last_logged_score, goal)
    return sorted(groups, key=Group.rank_key)


def _settle_greedy_runs(runs: list[StoredRun]) -> None:
    """Treat eval.deterministic=auto as `true` if every such run chose greedy actions, so that they group together."""
    undecided = [run for run in runs if run.settings.get("eval.deterministic") == "auto"]
    if all(run.summary.get("deterministic", True) for run in undecided):
        for run in undecided:
            run.settings["eval.deterministic"] = True


def _goal_of(run: StoredRun) -> str:
    if run.tag in (None, f"eval/{run.settings.get('eval.metric')}"):
        return run.settings.get("eval.goal", "max")
    return "min" if str(run.tag).startswith(("loss/", "time/")) and run.tag != "time/steps_per_second" else "max"


def _name_groups(runs: list[StoredRun], label: str, by_code: bool) -> None:
    for run in runs:
        _rewind_settings(run)
    keys = _distinguishing_keys(runs)
    shown = keys + [key for key in _varied_explicit_keys(runs) if key not in keys]
    shown += [key for key in _always_named_keys(runs) if key not in shown]
    if label and len({run.settings.get("algo.name") for run in runs}) == 1:
        shown.remove("algo.name")
    by_name: dict[str, list[StoredRun]] = {}
    for run in runs:
        named = [setting_text(key, run.settings[key]) for key in shown if key in run.settings]
        run.group = f"{label} {' '.join(named).removeprefix('algo=')}".strip()
        if changes := describe_changes(run.changes):
            run.group += f" then {changes}"
        by_name.setdefault(run.group, []).append(run)
    if by_code:
        for same_settings in by_name.values():
            _split_by_code(same_settings)
    _place_unstarted(runs, keys)


def _rewind_settings(run: StoredRun) -> None:
    """Restore the settings that the run began with. Its name shows those, and then what resumes changed."""
    ignored = (*_NEVER_COMPARED, "eval.") if run.evaluation_name else _NEVER_COMPARED
    run.changes = [change for change in run.summary.get("changes", []) if not change["key"].startswith(ignored)]
    run.final_settings = run.settings
    if run.changes:
        config: dict[str, Any] = {}
        for key, value in run.settings.items():
            assign(config, key, value)
        *_, first = earlier_configs(config, run.changes)
        run.settings = flatten(first)


def _split_by_code(runs: list[StoredRun]) -> None:
    """Split runs with equal settings by the user's code and variables, and add the differences to their names.

    A part that a run did not record is no difference, and neither is a value that always equals the run's seed.
    """
    codes = [(run.summary.get("code") or {}) | (run.summary.get("variables") or {}) for run in runs]
    for code, run in zip(codes, runs):
        code |= {f"${name}": variable["text"] for name, variable in run.summary.get("env_set", {}).items()}
    differing = []
    for part in sorted({part for code in codes for part in code}):
        recorded = [(code[part], run.settings.get("seed")) for code, run in zip(codes, runs) if part in code]
        values = {_text(value) for value, _ in recorded}
        # Checksums of a secret are comparable only if the same key made them. The key's name precedes the colon.
        secret_keys = {value.rpartition(":")[0] if part.startswith("$") else "" for value in values}
        if len(values) > len(secret_keys) and any(value != seed for value, seed in recorded):
            differing.append(part)
    if not differing:
        return
    for run, code in zip(runs, codes):
        # A string is a checksum, shown after `@`. Anything else is the value itself, shown after `=`.
        named = [
            f"{part}{'@' if isinstance(code[part], str) else '='}{code[part]}" for part in differing if part in code
        ]
        run.group += " " + (" ".join(named) or "code=unknown")


def _place_unstarted(runs: list[StoredRun], keys: list[str]) -> None:
    """Put each job that never started, and so lacks code and settled values, with the closest matching run in time."""
    started = [run for run in runs if _has_started(run) and not run.changes]
    for run in runs:
        if _has_started(run):
            continue
        if alike := [other for other in started if all(_would_match(run, other, key) for key in keys)]:
            gaps = [abs(_launch_time(other) - _launch_time(run)) for other in alike]
            run.group = alike[gaps.index(min(gaps))].group


def _has_started(run: StoredRun) -> bool:
    return bool(run.summary.get("steps")) or "code" in run.summary


def _would_match(unstarted: StoredRun, other: StoredRun, key: str) -> bool:
    value = unstarted.settings.get(key)
    is_open_in_both = is_left_open(key, value) and key not in other.summary.get("typed_keys", [])
    return is_open_in_both or value == other.settings.get(key)


def _launch_time(run: StoredRun) -> float:
    return RunFolder(run.path).config_file.stat().st_mtime


def has_word(name: str, word: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(word)}(?![\w.])", name) is not None


def match_words(names: list[str], words: Iterable[str], option: str) -> dict[str, str]:
    """Return, for each name that has one of the words which the user gave for `option`, the longest such word."""
    words = sorted(words, key=len)
    if unused := [word for word in words if not any(has_word(name, word) for name in names)]:
        known = "; ".join(dict.fromkeys(names))
        raise InputError(f"{option} has {unused[0]}, which is not a word of any group's name. The names are: {known}.")
    return {name: word for word in words for name in names if has_word(name, word)}


def rename_groups(groups: list[Group], names: dict[str, str]) -> None:
    """Rename each group by the longest key of `names` that is a word of its name. This never merges groups."""
    word_of = match_words([group.label for group in groups], names, "labels")
    words = [word_of.get(group.label) for group in groups]
    uses = Counter((group.env, group.metric, names[word]) for group, word in zip(groups, words) if word)
    for group, word in zip(groups, words):
        if word:
            is_shared = uses[group.env, group.metric, names[word]] > 1
            group.label = f"{names[word]} ({group.label})" if is_shared else names[word]
            for run in group.members:
                run.group = group.label


def _distinguishing_keys(runs: list[StoredRun]) -> list[str]:
    """Return a few keys that tell the runs apart. A key is added only if it splits them further than earlier ones."""
    explicit_keys = {key for run in runs for key in run.summary.get("typed_keys", [])}
    keys = ["algo.name"]
    labels = [_text(run.settings.get("algo.name")) for run in runs]

    def priority(key: str) -> tuple[bool, bool, bool, bool, str]:
        return key not in _LEADING, key.startswith("eval."), key not in explicit_keys, key != "preset", key

    for key in sorted(_compared_keys(runs), key=priority):
        if _differs(key, runs, labels):
            keys.append(key)
            labels = [f"{label} {_text(run.settings.get(key))}" for label, run in zip(labels, runs)]
    return keys


def _compared_keys(runs: list[StoredRun]) -> set[str]:
    keys = {key for run in runs for key in run.settings if not key.startswith(_NEVER_COMPARED)}
    return keys - {key for key in _INCIDENTAL if not _is_compared_on_purpose(key, runs)}


def _differs(key: str, runs: list[StoredRun], labels: list[str]) -> bool:
    """Return whether `key` has several values among runs that share a label."""
    values: dict[str, set[str]] = {}
    for label, run in zip(labels, runs):
        # A job that never started still has values such as `auto`, which do not count as differences.
        if run.summary.get("steps") or not is_left_open(key, run.settings.get(key)):
            values.setdefault(label, set()).add(_text(run.settings.get(key)))
    return any(len(texts) > 1 for texts in values.values())


def _varied_explicit_keys(runs: list[StoredRun]) -> list[str]:
    """Return the keys of learning that a user or a search varied, under one algorithm, network and preset."""
    labels = [_text([run.settings.get(key) for key in (*_LEADING, "preset")]) for run in runs]
    explicit_keys = {key for run in runs for key in run.summary.get("typed_keys", [])}
    keys = sorted(explicit_keys & _compared_keys(runs))
    return [key for key in keys if not key.startswith("eval.") and _differs(key, runs, labels)]


def _always_named_keys(runs: list[StoredRun]) -> list[str]:
    """Return the budget and the keys that pick the episodes, where they differ. Omitting them would mislead."""
    keys = ["total_steps", *sorted(key for key in _compared_keys(runs) if key.startswith(EPISODE_KEYS))]
    return [key for key in keys if _differs(key, runs, [""] * len(runs))]


def unnamed_differences(groups: list[Group]) -> list[list[str]]:
    """Return, as `key=value`, each group's settings that differ among its env's groups but are not in its name.

    An algorithm's keys are compared only between runs of that algorithm.
    """

    @cache
    def differing_keys(env: str, metric: str, algorithm: str) -> list[str]:
        runs = [run for group in groups if (group.env, group.metric) == (env, metric) for run in group.members]
        alike = [run for run in runs if _text(run.settings.get("algo.name")) == algorithm]
        keys = sorted(_compared_keys(runs) - {"algo.name", "algo.kind"})
        rivals = {key: alike if key.startswith("algo.") else runs for key in keys}
        return [key for key, among in rivals.items() if _differs(key, among, [""] * len(among))]

    differences = []
    for group in groups:
        settings = max(group.members, key=_has_started).settings
        keys = differing_keys(group.env, group.metric, _text(settings.get("algo.name")))
        texts = [setting_text(key, settings[key]) for key in keys if key in settings]
        differences.append([text for text in texts if f" {text} " not in f" {group.label} "])
    return differences


def _is_compared_on_purpose(key: str, runs: list[StoredRun]) -> bool:
    """Return whether the user ran the same seed and algorithm with different explicit values of `key`."""
    explicit = [run for run in runs if key in run.summary.get("typed_keys", [])]
    return _differs(key, explicit, [f"{run.settings.get('seed')} {run.settings.get('algo.name')}" for run in explicit])


def _without_repeats(runs: list[StoredRun]) -> list[StoredRun]:
    """Mark repeats of a seed as left out, so that each seed counts once. A finished run wins over a failed one."""
    first: dict[Any, StoredRun] = {}
    for run in [run for run in runs if not run.note] + [run for run in runs if run.has_failed]:
        if (earlier := first.setdefault(run.settings.get("seed"), run)) is not run:
            run.note = f"repeats the seed of {earlier.path}"
            run.has_failed = False
    return runs


def setting_text(key: str, value: Any) -> str:
    text = _text(value)
    if key.startswith(EPISODE_KEYS) and len(text) > _LONGEST_VALUE:
        return f"{key}@{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"
    return f"{key.removesuffix('.name')}={text}"


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
