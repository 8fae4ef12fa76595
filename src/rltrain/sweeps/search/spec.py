"""A search's space, seeds, budget and config. They stay as they began, so that all its trials can be compared."""

import math
from contextlib import suppress
from typing import Any

import yaml

from rltrain.config.composer.hydra_job import folder_key
from rltrain.config.keys import flatten, holds_arguments, identical, lookup
from rltrain.config.omega import from_omega
from rltrain.config.overrides import check_tags, parse, with_secrets_by_name
from rltrain.config.request import Request, differences, is_left_open, may_change
from rltrain.errors import InputError
from rltrain.runs.migrations.searches import upgrade_study
from rltrain.runs.migrations.upgrade import FORMAT_VERSION
from rltrain.sweeps.admission import admit_study, admitted_config, admitted_overrides
from rltrain.sweeps.folders import check_distinct
from rltrain.sweeps.search.sampler import ordered_values
from rltrain.sweeps.sweep import MAX_JOBS, Sweep

DEFAULT_TRIALS = 20
DEFAULT_EVALUATIONS = 4
# A single run may change these keys when it continues, but they decide what a trial scores.
_SCORING_KEYS = (
    "eval.episodes",
    "eval.max_steps",
    "eval.deterministic",
    "eval.seed",
    "eval.options",
    "stop_at_return",
    "stop_at",
)
_METRIC_KEYS = ("eval.metric", "eval.goal")


class SearchSpec:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.settings = sweep.settings
        search = self.settings.search
        self.fixed_keys = {override.key_or_group for override in parse(sweep.fixed)}
        self.fixed_keys |= {key for key in sweep.explicit_keys if f"search.space.{key}" not in sweep.explicit_keys}
        lines = [f"{key}={value}" for key, value in search.space.items() if key not in self.fixed_keys]
        self.space = {override.key_or_group: override for override in parse(lines, sweep.loader)}
        for override in self.space.values():
            check_tags(override)
        self.space |= sweep.swept
        self.seeds = [str(self.settings.seed + offset) for offset in range(min(search.seeds, MAX_JOBS + 1))]
        if (seeds := self.space.pop("seed", None)) is not None:
            if not seeds.is_discrete_sweep():
                raise InputError(f"{seeds.input_line} cannot be searched. Set search.seeds, or list them: seed=0,1,2.")
            self.seeds = ordered_values(seeds)
        self.trials = search.trials or DEFAULT_TRIALS
        self.total_steps = self.settings.total_steps
        self.eval_every = self.settings.eval.every or math.ceil(self.total_steps / DEFAULT_EVALUATIONS)
        self.pinned: list[str] = []  # these overrides keep a continued search on the config that it began with
        self._check_space()

    def overrides(self, values: dict[str, str]) -> list[str]:
        """Return the overrides of a trial that has these values of the searched keys, without its seed."""
        fixed = [line for line in self.sweep.fixed if line.partition("=")[0] != "seed"]
        return fixed + self.pinned + [f"{self.space[key].get_key_element()}={value}" for key, value in values.items()]

    def _check_space(self) -> None:
        if not self.space:
            raise InputError("there is nothing to search. Give search=ppo, or algo.lr='tag(log,interval(1e-5,1e-2))'.")
        if self.trials * len(self.seeds) > MAX_JOBS:
            raise InputError(f"search.trials times search.seeds is more than {MAX_JOBS:,} jobs, the limit.")
        samples = {key: _sample_values(override) for key, override in self.space.items()}
        self.first_values = {key: values[0] for key, values in samples.items()}
        self.first_job = self.sweep.compose([*self.overrides(self.first_values), f"seed={self.seeds[0]}"])
        self.sweep.check(self.first_job)
        self._check_folders({key: values[-1] for key, values in samples.items() if values[-1] != values[0]})
        for key, override in self.space.items():
            try:
                for value in samples[key][:0:-1] if override.is_interval_sweep() else ():
                    self.sweep.compose(self.overrides(self.first_values | {key: value}))
            except InputError as error:
                raise InputError(f"{override.input_line}: {error} For whole numbers, use int(interval(a,b)).") from None

    def _check_folders(self, other_values: dict[str, str]) -> None:
        """Check that jobs which differ from the first in one value get distinct folders within the same one."""
        places = [self.first_job.place]
        if places[0].subdir is None and "$" not in str(from_omega(self.sweep.config)["run_dir"]):
            return
        jobs = [(self.first_values | {key: value}, self.seeds[0]) for key, value in other_values.items()]
        jobs += [(self.first_values, seed) for seed in self.seeds[1:2]]
        for number, (values, seed) in enumerate(jobs, 1):
            with suppress(InputError):  # such values only fail their own trial
                places.append(self.sweep.compose([*self.overrides(values), f"seed={seed}"], number).place)
        if any(place.base != places[0].base for place in places):
            raise InputError(
                f"a search keeps its study in one folder, so {folder_key(self.sweep.config.hydra)} cannot differ "
                "between its jobs. Name each job's folder within it by hydra.sweep.subdir."
            )
        check_distinct(places)

    def attach(self, study: Any) -> None:
        """Store the spec in a new study. For an existing one, adopt its defaults and refuse any other difference."""
        root = self.sweep.root
        stored = upgrade_study(study, root)
        if "spec" not in stored:
            if study.trials:
                raise InputError(f"the study in {root} is not one of rltrain's. Choose another run_dir.")
            settings = self.first_job.request.settings.changed({"run_dir": None, "search.space": {}})
            text = yaml.safe_dump({"format_version": FORMAT_VERSION} | settings.model_dump(), sort_keys=False)
            study.set_user_attr("config", {"values": self.first_values, "yaml": text})
            study.set_user_attr("spec", self._record())
            return
        self._adopt(stored["spec"])
        self._refuse_differences(stored["spec"])
        own_lines = [f"{key}={value}" for key, value in self.settings.search.space.items()]
        own_lines += [str(override.input_line) for override in self.sweep.swept.values()]
        points = [trial.user_attrs.get("settings", {}) for trial in study.trials]
        points.append(stored.get("config", {}).get("values", {}))
        admit_study(root, self.space, own_lines, [*self.seeds, self.total_steps, self.eval_every], points)
        # One config says nothing about the defaults that go with another algorithm, env or preset.
        if "config" in stored and not {"algo", "env", "preset"} & set(self.space):
            config = admitted_config(root, stored["config"]["yaml"])
            job = self.sweep.compose([*self.overrides(stored["config"]["values"]), f"seed={self.seeds[0]}"])
            values = _values_to_pin(config, job.request)
            values = {key: value for key, value in values.items() if key.partition(".")[0] not in self.space}
            self.pinned += admitted_overrides(root, values)

    def _record(self) -> dict[str, Any]:
        keys = {line: line.partition("=")[0].lstrip("+~") for line in self.sweep.fixed}
        record: dict[str, Any] = {
            key: line for line, key in keys.items() if not may_change(key) and not key.startswith(("search", "run_dir"))
        }
        record |= {key: override.input_line for key, override in self.space.items()}
        record |= {"seeds": self.seeds, "total_steps": self.total_steps, "eval.every": self.eval_every}
        return record | {key: lookup(self.settings.model_dump(), key) for key in _METRIC_KEYS}

    def _refuse_differences(self, stored: dict[str, Any]) -> None:
        asked = self._record()
        for key in sorted({*stored, *asked}):
            before = stored.get(key, "not given")
            if holds_arguments(key) and "=" in str(before):  # the stored line may hold a secret's value
                before = with_secrets_by_name(*parse([str(before)])).input_line
            if asked.get(key, "not given") not in (before, stored.get(key)):
                raise InputError(
                    f"the search in {self.sweep.root} was begun with another {key} ({before}), "
                    "so its trials would not compare. Repeat that, or choose another run_dir."
                )

    def _adopt(self, stored: dict[str, Any]) -> None:
        """Take the stored budget, seeds and space, wherever the command leaves them to the defaults."""
        explicit_keys = self.sweep.explicit_keys | set(self.sweep.swept)
        if "total_steps" not in explicit_keys and stored["total_steps"] != self.total_steps:
            self.total_steps = stored["total_steps"]
            self.pinned.append(f"total_steps={self.total_steps}")
        if "eval.every" not in explicit_keys:
            self.eval_every = stored["eval.every"]
        if not {"seed", "search.seeds"} & explicit_keys:
            self.seeds = stored["seeds"]
        if self.settings.search.space and not any(key.startswith("search.space") for key in explicit_keys):
            lines = [line for line in stored.values() if isinstance(line, str) and "=" in line]
            sweeps = [override for override in parse(lines, self.sweep.loader) if override.is_sweep_override()]
            self.space = {sweep.key_or_group: sweep for sweep in sweeps if sweep.key_or_group not in self.fixed_keys}
            self.space |= {key: override for key, override in self.sweep.swept.items() if key != "seed"}


def _sample_values(override: Any) -> list[str]:
    """Return a key's choices, or an interval's start, a value inside it and its end."""
    if not override.is_sweep_override() or override.key_or_group in ("total_steps", "eval.every", *_METRIC_KEYS):
        raise InputError(f"{override.input_line} cannot be searched. Give it an interval or choices, or fix it.")
    if not override.is_interval_sweep():
        return ordered_values(override)
    start, end = override.value().start, override.value().end
    if start >= end or start <= (0 if "log" in override.value().tags else -math.inf):
        raise InputError(f"{override.input_line}: an interval must rise, and start above 0 if it is log.")
    inside = end if isinstance(start, int) else start + (end - start) / math.pi  # which is no whole number
    return [str(start), str(inside), str(end)]


def _values_to_pin(stored: dict[str, Any], request: Request) -> dict[str, Any]:
    """Return the values of a study's config that the same command no longer composes, because a default changed."""
    now = request.settings.model_dump()
    code_keys = [key for key in ("env.id", "algo.kind", "network.encoder") if ":" in str(lookup(now, key))]
    code_keys += {"env.id"} & request.explicit_keys  # a script may have registered the env
    if differences(code_keys, now, stored):  # the user's code must not get arguments that were approved for other code
        return {}
    unpinned = ("wrappers", "callbacks", "search", "preset", "network.name")
    keys = {key for key in flatten(stored) | flatten(now) if not key.startswith(unpinned)} - request.explicit_keys
    values = {}
    for key, (new, old) in differences(keys, now, stored).items():
        is_chosen_per_run = is_left_open(key, new) and not key.startswith("algo.")
        if key in _SCORING_KEYS or not (may_change(key) or is_chosen_per_run):
            values[key] = old
    for name in stored["wrappers"] | now["wrappers"]:
        if not identical(stored["wrappers"].get(name), now["wrappers"].get(name)):
            values[f"wrappers.{name}"] = stored["wrappers"].get(name)
    return values
