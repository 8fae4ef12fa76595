"""What a search asks: its space, seeds and budget. These stay as they began, so that all its trials compare."""

import math
from contextlib import suppress
from typing import Any

from rltrain.config.automatic import AUTOMATIC_KEYS
from rltrain.config.composer.hydra_job import folder_key
from rltrain.config.keys import holds_arguments, lookup
from rltrain.config.omega import from_omega
from rltrain.config.overrides import check_tags, parse, with_secrets_by_name
from rltrain.config.request import former_defaults, may_change
from rltrain.config.stored import read_settings
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.runs.migrations.search_format import upgrade_question
from rltrain.sweeps.admission import admit_study, admitted_overrides
from rltrain.sweeps.folders import check_distinct
from rltrain.sweeps.search.space import ordered_values
from rltrain.sweeps.sweep import MAX_JOBS, Sweep

DEFAULT_TRIALS = 20
DEFAULT_EVALUATIONS = 4
# A single run may change these as it goes on, but they decide what a trial scores.
_SCORING_KEYS = ("eval.episodes", "eval.max_steps", "eval.deterministic", "stop_at_return", "stop_at")
_METRIC_KEYS = ("eval.metric", "eval.goal")


def job_name(trial: int, seed: str) -> str:
    return f"trial-{trial:03d}_seed-{seed}"


class Question:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.settings = sweep.settings
        search = self.settings.search
        self.fixed_keys = {each.key_or_group for each in parse(sweep.fixed)}
        self.fixed_keys |= {key for key in sweep.typed if f"search.space.{key}" not in sweep.typed}
        lines = [f"{key}={value}" for key, value in search.space.items() if key not in self.fixed_keys]
        shipped = parse(lines, sweep.loader)
        for override in shipped:
            check_tags(override)
        self.space = {each.key_or_group: each for each in shipped} | sweep.swept
        self.seeds = [str(self.settings.seed + offset) for offset in range(min(search.seeds, MAX_JOBS + 1))]
        if "seed" in self.space:
            self.seeds = self._listed_seeds(self.space.pop("seed"))
        self.trials = search.trials or DEFAULT_TRIALS
        self.every = self.settings.eval.every or math.ceil(self.settings.total_steps / DEFAULT_EVALUATIONS)
        self.total_steps = self.settings.total_steps
        self.kept: list[str] = []  # overrides that hold a continued search to the defaults that it began with
        self._check_space()

    @staticmethod
    def _listed_seeds(override: Any) -> list[str]:
        if not override.is_discrete_sweep():
            raise InputError(f"{override.input_line} cannot be searched. Set search.seeds, or list them: seed=0,1,2.")
        return ordered_values(override)

    def _check_space(self) -> None:
        if not self.space:
            raise InputError("there is nothing to search. Give search=ppo, or algo.lr='tag(log,interval(1e-5,1e-2))'.")
        if self.trials * len(self.seeds) > MAX_JOBS:
            raise InputError(f"search.trials times search.seeds is more than {MAX_JOBS:,} jobs, the limit.")
        first = {}
        last = {}
        further = []
        value: Any
        for key, override in self.space.items():
            if not override.is_sweep_override() or key in ("total_steps", "eval.every", *_METRIC_KEYS):
                raise InputError(
                    f"{override.input_line} cannot be searched. Give it an interval or choices, or fix it."
                )
            value = override.value()
            is_interval = override.is_interval_sweep()
            if is_interval and not (0 if "log" in value.tags else -math.inf) < value.start < value.end:
                raise InputError(f"{override.input_line}: an interval must rise, and start above 0 if it is log.")
            first[key] = str(value.start) if is_interval else ordered_values(override)[0]
            last[key] = str(value.end) if is_interval else ordered_values(override)[-1]
            if is_interval:
                inside = (
                    value.end if isinstance(value.start, int) else value.start + (value.end - value.start) / math.pi
                )
                further += [(override, value.end), (override, inside)]
        composed = self.sweep.compose([*self.overrides(first), f"seed={self.seeds[0]}"])
        self.sweep.try_out(composed)
        self.place = composed.place
        self._check_folders(first, last)
        for override, value in further:
            try:
                self.sweep.compose(self.overrides(first | {override.key_or_group: str(value)}))
            except InputError as error:
                raise InputError(f"{override.input_line}: {error} For whole numbers, use int(interval(a,b)).") from None

    def _check_folders(self, first: dict[str, str], last: dict[str, str]) -> None:
        """Try the jobs that differ from the first in one value."""
        changes = [(first | {key: last[key]}, self.seeds[0]) for key in first if last[key] != first[key]]
        changes += [(first, seed) for seed in self.seeds[1:2]]
        places = [self.place]
        if not (self.place.subdir is not None or "$" in str(from_omega(self.sweep.config)["run_dir"])):
            return
        for number, (values, seed) in enumerate(changes, 1):
            with suppress(InputError):  # such values fail their trial
                places.append(self.sweep.compose([*self.overrides(values), f"seed={seed}"], number).place)
        if any(place.base != self.place.base for place in places):
            raise InputError(
                f"a search keeps its study in one folder, so {folder_key(self.sweep.config.hydra)} cannot differ "
                "between its jobs. Name each job's folder within it by hydra.sweep.subdir."
            )
        check_distinct(places)

    def overrides(self, values: dict[str, str]) -> list[str]:
        fixed = [line for line in self.sweep.fixed if line.partition("=")[0] != "seed"]
        return fixed + self.kept + [f"{self.space[key].get_key_element()}={value}" for key, value in values.items()]

    def settle(self, study: Any) -> None:
        """Store the question in a new study, or hold it to the one that is stored."""
        if stored := study.user_attrs.get("question"):
            stored = upgrade_question(stored)
            automatic_keys = stored.pop("automatic_keys")
            self._keep_former_question(stored)
            self._compare(stored)
            self._keep_former_defaults(study.trials, automatic_keys)
        else:
            automatic_keys = [key for key in AUTOMATIC_KEYS if self.settings.algo.get(key) == "auto"]
            study.set_user_attr("question", self._record() | {"automatic_keys": automatic_keys})

    def _record(self) -> dict[str, Any]:
        keys = {line: line.partition("=")[0].lstrip("+~") for line in self.sweep.fixed}
        record: dict[str, Any] = {
            key: line for line, key in keys.items() if not may_change(key) and not key.startswith(("search", "run_dir"))
        }
        record |= {key: override.input_line for key, override in self.space.items()}
        record |= {"seeds": self.seeds, "total_steps": self.total_steps, "eval.every": self.every}
        return record | {key: lookup(self.settings.model_dump(), key) for key in _METRIC_KEYS}

    def _compare(self, stored: dict[str, Any]) -> None:
        asked = self._record()
        for key in sorted({*stored, *asked}):
            before = stored.get(key, "not given")
            if holds_arguments(key) and "=" in str(before):  # it may have been stored with a secret's value
                before = with_secrets_by_name(*parse([str(before)])).input_line
            if asked.get(key, "not given") not in (before, stored.get(key)):
                raise InputError(
                    f"the search in {self.sweep.root} was begun with another {key} ({before}), "
                    "so its trials would not compare. Repeat that, or choose another run_dir."
                )

    def _keep_former_question(self, stored: dict[str, Any]) -> None:
        """Wherever the command leaves it to the defaults."""
        typed = self.sweep.typed | set(self.sweep.swept)
        if "total_steps" not in typed and stored["total_steps"] != self.total_steps:
            self.total_steps = stored["total_steps"]
            self.kept.append(f"total_steps={self.total_steps}")
        if "eval.every" not in typed:
            self.every = stored["eval.every"]
        if not {"seed", "search.seeds"} & typed:
            self.seeds = stored["seeds"]
        if self.settings.search.space and not any(key.startswith("search.space") for key in typed):
            lines = parse(
                [line for line in stored.values() if isinstance(line, str) and "=" in line], self.sweep.loader
            )
            searched = {each.key_or_group: each for each in lines if each.is_sweep_override()}
            self.space = {key: each for key, each in searched.items() if key not in self.fixed_keys}
            self.space |= {key: each for key, each in self.sweep.swept.items() if key != "seed"}

    def _keep_former_defaults(self, trials: list[Any], automatic_keys: list[str]) -> None:
        """Whatever the command leaves open stays as it was for the first trial that has a run."""
        own = [f"{key}={value}" for key, value in self.settings.search.space.items()]
        own += [str(each.input_line) for each in self.sweep.swept.values()]
        admit_study(self.sweep.root, self.space, own, [*self.seeds, self.total_steps, self.every], trials)
        # One trial says nothing of the defaults that go with another algorithm, env or preset.
        if {"algo", "env", "preset"} & set(self.space):
            return
        for trial in trials:
            folder = RunFolder(self.sweep.root / trial.user_attrs.get("folder", job_name(trial.number, self.seeds[0])))
            if folder.holds_run():
                break
        else:
            return
        stored = read_settings(folder)
        overrides = [*self.overrides(trial.user_attrs["settings"]), f"seed={self.seeds[0]}"]
        request = self.sweep.compose(overrides, trial.number * len(self.seeds)).request
        former = former_defaults(stored, request)
        for key in AUTOMATIC_KEYS:
            if request.settings.algo.get(key) == "auto" and key not in automatic_keys:
                former[f"algo.{key}"] = stored.algo[key]
        for key in _SCORING_KEYS:
            value = lookup(stored.model_dump(), key)
            if key not in request.explicit_keys and value != lookup(request.settings.model_dump(), key):
                former[key] = value
        former = {
            key: value
            for key, value in former.items()
            if key.partition(".")[0] not in self.space and key != "network.name"
        }
        self.kept += admitted_overrides(self.sweep.root, former)
