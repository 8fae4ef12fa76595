"""Sets groups beside the baselines that played the same episodes, and works out the differences between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rltrain.analysis import statistics
from rltrain.analysis.groups import EPISODE_KEYS, Group, has_word, setting_text
from rltrain.analysis.runs import StoredRun
from rltrain.errors import InputError
from rltrain.runs.limits import costs_in, highest

# A baseline's score also depends on these. Groups that differ in them are still compared, since that may be the study.
_TASK_KEYS = ("env.id", "env.kwargs", "env.max_episode_steps", "eval.episodes")

Conditions = frozenset[str]  # settings, each as key=value


@dataclass
class Baseline:
    env: str
    metric: str
    name: str
    label: str
    conditions: Conditions
    scores: np.ndarray  # each score that it got: just one, unless it is the random policy on varying episodes
    limits: dict[str, float]  # the loosest among the groups
    costs: dict[str, float]

    @property
    def row(self) -> dict[str, Any]:
        identity = {"env": self.env, "metric": self.metric, "settings": self.label}
        low, high = statistics.mean_interval(self.scores).tolist()
        return identity | {"mean": float(self.scores.mean()), "mean_low": low, "mean_high": high}


Entry = Group | Baseline


class Difference(NamedTuple):
    entry: Entry
    reference: Entry

    @property
    def row(self) -> dict[str, Any]:
        entry, reference = self
        scores, others = entry.scores, reference.scores
        if _is_exact(entry) or _is_exact(reference):
            low, high = statistics.mean_interval(scores - others).tolist()
        else:
            low, high = statistics.difference_interval(scores, others).tolist()
        identity = {"env": entry.env, "metric": entry.metric, "settings": entry.label, "versus": reference.label}
        estimate = {"difference": float(scores.mean() - others.mean()), "difference_low": low, "difference_high": high}
        return identity | estimate


class Comparison(NamedTuple):
    groups: list[Group]
    baselines: list[Baseline]
    differences: list[Difference]


def compare(groups: list[Group], versus: str | None = None) -> Comparison:
    """Compare each group and baseline with the one that `versus` names, or else with the best group on its env.

    With several metrics, the first decides which is best. Those that played other episodes are compared separately.
    """
    scored = [group for group in groups if group.finished]
    baselines = [baseline for peers in by_env_and_metric(scored) for baseline in _baselines_of(peers)]
    entries: list[Entry] = [*scored, *baselines]
    if versus and not _named(versus, entries):
        known = "; ".join(dict.fromkeys(entry.label for entry in entries))
        raise InputError(f"versus={versus} names no group or baseline with a score. The names are: {known}.")
    best_first = list(dict.fromkeys((group.env, group.label) for group in scored))
    differences = []
    for peers in by_env_and_metric(entries):
        conditions = [_conditions_of(entry) for entry in peers]
        for entry, own in zip(peers, conditions):
            rivals = [other for other, theirs in zip(peers, conditions) if _are_comparable(entry, own, other, theirs)]
            if versus:
                reference = _only_one(versus, _named(versus, rivals))
            else:
                rival_groups = [rival for rival in rivals if isinstance(rival, Group)]
                reference = min(rival_groups, key=lambda group: best_first.index((group.env, group.label)))
            if reference is not None and reference is not entry:
                differences.append(Difference(entry, reference))
    return Comparison(groups, baselines, differences)


def by_env_and_metric(entries: Sequence[Any]) -> list[list[Any]]:
    found: dict[tuple[str, str], list[Any]] = {}
    for entry in entries:
        found.setdefault((entry.env, entry.metric), []).append(entry)
    return list(found.values())


def in_table_order(groups: Sequence[Group], baselines: Sequence[Baseline]) -> list[Entry]:
    """Return the groups of each env and metric, each time followed by their baselines."""
    return [entry for peers in by_env_and_metric([*groups, *baselines]) for entry in peers]


def _baselines_of(groups: list[Group]) -> list[Baseline]:
    """Return the baselines of one env and metric. One that played under several conditions has an entry for each."""
    played: dict[tuple[str, Conditions, str], list[StoredRun]] = {}
    for group in groups:
        for run in group.finished:
            for name, score in run.baselines.items():
                # Policies that share a name and score differently are not one policy. Only random's score may vary.
                version = "" if name == "random" else f"{score:.4g}"
                played.setdefault((name, _conditions_of(group), version), []).append(run)
    shared = frozenset.intersection(*map(_conditions_of, groups))
    versions = Counter((name, conditions) for name, conditions, _ in played)
    limits = highest(run.limits for group in groups for run in group.finished)
    baselines = []
    for (name, conditions, version), runs in played.items():
        role = f"baseline of {runs[0].path}" if versions[name, conditions] > 1 else "baseline"
        label = " ".join([f"{name} ({role})", *sorted(conditions - shared)])
        costs = highest(costs_in(run.baseline_measures[name], run.own_limits, "info/{}") for run in runs)
        scores = np.array(sorted({float(f"{run.baselines[name]:.12g}") for run in (runs[:1] if version else runs)}))
        baselines.append(Baseline(groups[0].env, groups[0].metric, name, label, conditions, scores, limits, costs))
    return sorted(baselines, key=lambda baseline: baseline.label)


def _conditions_of(entry: Entry) -> Conditions:
    if isinstance(entry, Baseline):
        return entry.conditions
    run = entry.finished[0]
    keys = EPISODE_KEYS if run.evaluation else EPISODE_KEYS + _TASK_KEYS
    settings = run.final_settings.items()
    conditions = {setting_text(key, value) for key, value in settings if key.startswith(keys) and value is not None}
    if run.final_settings.get("env.backend") == "batched" and not run.evaluation and run.measure:
        # A simulator's episodes depend on how many of them it plays at once.
        width = min(run.final_settings.get(key) or 1 for key in ("env.num_envs", "eval.episodes"))
        conditions.add(setting_text("episodes.at_once", width))
    return frozenset(conditions)


def _are_comparable(entry: Entry, conditions: Conditions, other: Entry, other_conditions: Conditions) -> bool:
    differing = conditions ^ other_conditions
    if isinstance(entry, Group) and isinstance(other, Group):
        return not any(text.startswith(EPISODE_KEYS) for text in differing)
    return not differing


def _is_exact(entry: Entry) -> bool:
    """Return whether the score has no uncertainty on these episodes. That of a group with one seed is unknown."""
    return isinstance(entry, Baseline) and len(entry.scores) == 1


def _named(name: str, entries: list[Entry]) -> list[Entry]:
    """Return the entries with exactly this name, or if there are none, those that have it as a word."""
    exact = [entry for entry in entries if entry.label == name or (isinstance(entry, Baseline) and entry.name == name)]
    return exact or [entry for entry in entries if has_word(entry.label, name)]


def _only_one(name: str, entries: list[Entry]) -> Entry | None:
    if len(entries) > 1:
        labels = "; ".join(entry.label for entry in entries)
        raise InputError(f"versus={name} fits several names on {entries[0].env}. Give one, in quotes: {labels}.")
    return entries[0] if entries else None
