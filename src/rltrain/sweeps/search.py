"""A hyperparameter search on Optuna.

Pruning rests on exact resume: a trial's runs stop at an evaluation, and go on only if the trial is worth it. So it
works the same under every launcher, and only this process ever opens the study.
"""

import math
import shlex
import sqlite3
import statistics
from typing import Any

import yaml
from hydra.core.override_parser.types import IntervalSweep, RangeSweep

from rltrain.config.overrides import parse, spell
from rltrain.config.request import Request, former_defaults, may_change
from rltrain.config.settings import lookup
from rltrain.config.stored import read_settings
from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.runs.folder import RunFolder
from rltrain.runs.locks import hold_lock
from rltrain.runs.metrics import read_rows
from rltrain.seeding import derive_env_seed
from rltrain.sweeps.jobs import Job, describe
from rltrain.sweeps.sweep import MAX_JOBS, Sweep, values_of
from rltrain.system.exit_codes import PAUSED
from rltrain.system.imports import import_extra
from rltrain.system.terminal import say, score, show, table

DEFAULT_TRIALS = 20
DEFAULT_EVALUATIONS = 4
# Trials that must have finished before their median means enough to prune by.
TRIALS_BEFORE_PRUNING = 3
FAILURES_TO_GIVE_UP = 3


class Search:
    def __init__(self, sweep: Sweep) -> None:
        self.optuna = import_extra("optuna", "search")
        self.optuna.logging.set_verbosity(self.optuna.logging.ERROR)
        self.sweep = sweep
        self.settings = sweep.settings
        search = self.settings.search
        fixed_keys = {each.key_or_group for each in parse(sweep.fixed)}
        fixed_keys |= {key for key in sweep.typed if f"search.space.{key}" not in sweep.typed}
        shipped = parse([f"{key}={value}" for key, value in search.space.items() if key not in fixed_keys])
        self.space = {each.key_or_group: each for each in shipped} | sweep.swept
        self.seeds = [str(self.settings.seed + offset) for offset in range(min(search.seeds, MAX_JOBS + 1))]
        if "seed" in self.space:
            self.seeds = values_of(self.space.pop("seed"))
        self.trials = search.trials or DEFAULT_TRIALS
        self.every = self.settings.eval.every or math.ceil(self.settings.total_steps / DEFAULT_EVALUATIONS)
        self.total_steps = self.settings.total_steps
        self.kept: list[str] = []  # overrides that hold a continued search to the defaults that it began with
        self._check_space()
        self.jobs: dict[int, list[Job]] = {}

    def _check_space(self) -> None:
        if not self.space:
            raise InputError("there is nothing to search. Give search=ppo, or algo.lr='tag(log,interval(1e-5,1e-2))'.")
        if self.trials * len(self.seeds) > MAX_JOBS:
            raise InputError(f"search.trials times search.seeds is more than {MAX_JOBS:,} jobs, the limit.")
        first = {}
        further = []
        value: Any
        for key, override in self.space.items():
            if not override.is_sweep_override() or key in ("total_steps", "eval.every"):
                raise InputError(
                    f"{override.input_line} cannot be searched. Give it an interval or choices, or fix it."
                )
            value = override.value()
            is_interval = override.is_interval_sweep()
            if is_interval and not (0 if "log" in value.tags else -math.inf) < value.start < value.end:
                raise InputError(f"{override.input_line}: an interval must rise, and start above 0 if it is log.")
            first[key] = str(value.start) if is_interval else values_of(override)[0]
            if is_interval:
                inside = (
                    value.end if isinstance(value.start, int) else value.start + (value.end - value.start) / math.pi
                )
                further += [(override, value.end), (override, inside)]
        self.sweep.try_out(self.sweep.compose(self._overrides(first)))
        for override, value in further:
            try:
                self.sweep.compose(self._overrides(first | {override.key_or_group: str(value)}))
            except InputError as error:
                raise InputError(f"{override.input_line}: {error} For whole numbers, use int(interval(a,b)).") from None

    def _overrides(self, values: dict[str, str]) -> list[str]:
        fixed = [line for line in self.sweep.fixed if line.partition("=")[0] != "seed"]
        return fixed + self.kept + [f"{self.space[key].get_key_element()}={value}" for key, value in values.items()]

    def run(self) -> int:
        self.folders, executor = self.sweep.open(self.trials * len(self.seeds))
        with hold_lock(self.sweep.root / "study.lock", f"another search is running in {self.sweep.root}."):
            self.study = self._open_study()
            self._keep_former_defaults()
            self._check_question()
            say(f"{self.trials} trials of {len(self.seeds)} seeds in {self.sweep.root}, over {', '.join(self.space)}")
            active = [self.optuna.trial.Trial(self.study, trial._trial_id) for trial in self._in_state("RUNNING")]
            written_off = self.study.user_attrs.get("written_off", 0)
            while True:
                width = math.ceil(self.settings.jobs / len(self.seeds))
                while len(active) < width and len(self.study.trials) < self.trials + written_off:
                    active.append(self._ask())
                if not active:
                    return self._conclude()
                goals = {trial: self._next_goal(trial) for trial in active}
                goals = {trial: goal for trial, goal in goals.items() if self._plan_jobs(trial, goal)}
                exit_code = executor.run([job for trial in goals for job in self.jobs[trial.number]])
                if not exit_code and not all(self._reached(trial, goal) for trial, goal in goals.items()):
                    exit_code = PAUSED
                if exit_code:
                    self.sweep.say_how_to_continue()
                    return exit_code
                active = [trial for trial in goals if self._judge(trial)]
                failed = len(self._in_state("FAIL"))
                if failed == len(self.study.trials) >= written_off + min(FAILURES_TO_GIVE_UP, self.trials):
                    self.study.set_user_attr("written_off", failed)
                    say("Every trial so far has failed, so none is counted. Mend the cause first.", "red")
                    self.sweep.say_how_to_continue()
                    return 1

    def _open_study(self) -> Any:
        path = self.sweep.root / "study.db"
        # A creator, not a URL, so that any character may be in the path.
        storage = self.optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": lambda: sqlite3.connect(path)})
        pruner = self.optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING)
        return self.optuna.create_study(
            storage=storage, study_name="rltrain", direction="maximize", pruner=pruner, load_if_exists=True
        )

    def _keep_former_defaults(self) -> None:
        """Whatever the command leaves open stays as it was for the first trial, so that all trials compare."""
        if not (stored := self.study.user_attrs.get("question")):
            return
        typed = self.sweep.typed | set(self.sweep.swept)
        if "total_steps" not in typed and stored["total_steps"] != self.total_steps:
            self.total_steps = stored["total_steps"]
            self.kept.append(f"total_steps={self.total_steps}")
        if "eval.every" not in typed:
            self.every = stored["eval.every"]
        if not {"seed", "search.seeds"} & typed:
            self.seeds = stored["seeds"]
        if self.settings.search.space and not any(key.startswith("search.space") for key in typed):
            lines = parse([line for line in stored.values() if isinstance(line, str)])
            shipped = {each.key_or_group: each for each in lines if each.is_sweep_override()}
            self.space = shipped | {key: each for key, each in self.sweep.swept.items() if key != "seed"}

        first = RunFolder(self.sweep.root / _job_name(0, self.seeds[0]))
        values = self.study.trials[0].user_attrs.get("settings", {}) if self.study.trials else {}
        # One trial says nothing of the defaults that go with another algorithm, env or preset.
        if first.holds_run() and set(values) == set(self.space) and not {"algo", "env", "preset"} & set(self.space):
            request = self.sweep.compose([*self._overrides(values), f"seed={self.seeds[0]}"])
            for key, value in former_defaults(read_settings(first), request).items():
                if key.partition(".")[0] not in self.space and key != "network.name":
                    self.kept.append(f"{key}={spell(value)}")

    def _check_question(self) -> None:
        keys = {line: line.partition("=")[0].lstrip("+~") for line in self.sweep.fixed}
        question: dict[str, Any] = {
            key: line for line, key in keys.items() if not may_change(key) and not key.startswith("search")
        }
        question |= {key: override.input_line for key, override in self.space.items()}
        question |= {"seeds": self.seeds, "total_steps": self.total_steps, "eval.every": self.every}
        stored = self.study.user_attrs.get("question", question)
        for key in sorted({*stored, *question}):
            if stored.get(key) != question.get(key):
                raise InputError(
                    f"the search in {self.sweep.root} was begun with another {key} ({stored.get(key, 'not given')}), "
                    "so its trials would not compare. Repeat that, or choose another run_dir."
                )
        self.study.set_user_attr("question", question)

    def _in_state(self, state: str) -> list[Any]:
        return [trial for trial in self.study.trials if trial.state.name == state]

    def _ask(self) -> Any:
        # Seeded by the trial's number, so that a rerun does not draw the first trials again.
        seed = derive_env_seed(self.settings.seed, "search", len(self.study.trials))
        self.study.sampler = self.optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(10, 2 + self.trials // 3))
        trial = self.study.ask()
        self._values(trial)
        return trial

    def _values(self, trial: Any) -> dict[str, str]:
        """The trial's settings as they would be typed. Asking again gives the same."""
        values = {}
        for key, override in self.space.items():
            value = override.value()
            if isinstance(value, IntervalSweep) and isinstance(value.start, int):
                values[key] = str(trial.suggest_int(key, value.start, value.end, log="log" in value.tags))
            elif isinstance(value, IntervalSweep):
                values[key] = f"{trial.suggest_float(key, value.start, value.end, log='log' in value.tags):.4g}"
            elif isinstance(value, RangeSweep):  # ordered, unlike a choice
                choices = values_of(override)
                values[key] = choices[trial.suggest_int(key, 0, len(choices) - 1)]
            else:
                values[key] = trial.suggest_categorical(key, values_of(override))
        return values

    def _next_goal(self, trial: Any) -> int:
        """The step to train to: the next evaluation, or the end while nothing could be pruned anyway."""
        if not self.settings.search.prune or len(self._in_state("COMPLETE")) < TRIALS_BEFORE_PRUNING:
            return self.total_steps
        judged = self.study.trials[trial.number].last_step or 0
        return min((judged + 1) * self.every, self.total_steps)

    def _plan_jobs(self, trial: Any, goal: int) -> bool:
        """False if the values that the trial drew are not allowed together, which fails it."""
        values = self._values(trial)
        known = self.jobs.get(trial.number)
        jobs = []
        trial.set_user_attr("settings", values)
        try:
            for index, seed in enumerate(self.seeds):
                overrides = [
                    *self._overrides(values),
                    f"seed={seed}",
                    f"eval.every={self.every}",
                    f"stop_at_step={goal}",
                ]
                request = self.sweep.compose(overrides)
                varied = values | {"seed": seed}
                name = _job_name(trial.number, seed)
                folder = known[index].folder if known else self.folders.claim(request, varied, name)
                jobs.append(Job(overrides, request, varied, folder))
                jobs[-1].prepare_folder()
        except InputError as error:
            self._tell(trial, "FAIL", f"failed: {error}")
            return False
        self.jobs[trial.number] = jobs
        return True

    def _reached(self, trial: Any, goal: int) -> bool:
        summaries = [job.folder.read_summary() for job in self.jobs[trial.number]]
        return all(each.get("status") in ("failed", "finished") or each.get("steps", 0) >= goal for each in summaries)

    def _judge(self, trial: Any) -> bool:
        """Report the trial's evaluations. Returns whether it goes on."""
        jobs = self.jobs[trial.number]
        if any(job.folder.status() == "failed" for job in jobs):
            self._tell(trial, "FAIL", "failed")
            return False
        curves = [read_rows(job.folder.metrics_file, b'"eval/return"') for job in jobs]
        judged = self.study.trials[trial.number].intermediate_values
        for rung in range(1, max(curve[-1]["step"] for curve in curves) // self.every + 1):
            # A run that met stop_at_return keeps its last score.
            rows = [next((row for row in curve if row["step"] >= rung * self.every), curve[-1]) for curve in curves]
            if rung not in judged:
                trial.report(statistics.fmean(row["eval/return"] for row in rows), rung)
        mean = statistics.fmean(curve[-1]["eval/return"] for curve in curves)
        if all(job.is_finished() for job in jobs):
            self._tell(trial, "COMPLETE", f"scored {score(mean)}", mean)
        elif trial.should_prune():
            self._tell(trial, "PRUNED", f"pruned at step {curves[0][-1]['step']:,} with {score(mean)}")
        else:
            return True
        return False

    def _tell(self, trial: Any, state: str, outcome: str, value: float | None = None) -> None:
        self.study.tell(trial, value, self.optuna.trial.TrialState[state])
        say(f"trial {trial.number} ({describe(trial.user_attrs['settings'])}) {outcome}", "bold")

    def _conclude(self) -> int:
        ranked = sorted(self._in_state("COMPLETE"), key=lambda trial: -trial.value)
        pruned = len(self._in_state("PRUNED"))
        failed = len(self._in_state("FAIL"))
        say(f"\n{len(ranked)} trials finished, {pruned} pruned, {failed} failed.")
        if not ranked:
            return 1
        rows = [[trial.number, score(trial.value), *trial.user_attrs["settings"].values()] for trial in ranked[:10]]
        show(table(["trial", "eval return", *ranked[0].user_attrs["settings"]], rows, ("trial", "eval return")))
        winner = [line for line in self._overrides(ranked[0].user_attrs["settings"]) if _is_part_of_result(line)]
        path = self.sweep.root / "best.yaml"
        write_atomically(path, _as_experiment(self.sweep.compose(winner)).encode())
        say(f"\nBest: rltrain {shlex.join(winner)}")
        say(f"Or:   rltrain {shlex.quote(f'+experiment={path}')}")
        say(f"Next: rltrain report {RunFolder(self.sweep.root).quoted}")
        return 0


def _job_name(trial: int, seed: str) -> str:
    return f"trial-{trial:03d}_seed-{seed}"


def _is_part_of_result(line: str) -> bool:
    return not line.lstrip("+").startswith(("search", "jobs=", "max_minutes=", "hydra"))


def _as_experiment(request: Request) -> str:
    values = request.settings.model_dump()
    keys = {key for key in request.typed if _is_part_of_result(f"{key}=")} | {"algo.name", "env.id", "preset"}
    keys = {key for key in keys if not key.startswith("env.kwargs")}
    keys |= {f"env.kwargs.{key}" for key in values["env"]["kwargs"]}
    keys |= {"network.encoder"} if request.settings.network.is_custom else set()
    experiment: dict[str, Any] = {}
    if any(key.startswith("wrappers") for key in keys):
        experiment = {"defaults": [{"override /wrappers": "none"}], "wrappers": values["wrappers"]}
    for key in sorted(key for key in keys if not key.startswith("wrappers")):
        *sections, last = key.split(".")
        holder = experiment
        for section in sections:
            holder = holder.setdefault(section, {})
        holder[last] = lookup(values, key)
    return "# @package _global_\n" + yaml.safe_dump(experiment, sort_keys=False, allow_unicode=True)
