"""Runs a grid, which has one job for every combination of the swept values."""

import itertools
import math
from contextlib import suppress

from rltrain.analysis.groups import group_runs
from rltrain.analysis.runs import find_runs
from rltrain.analysis.scoring import scored_by_tag
from rltrain.analysis.tables import group_table, notes_on_ranking
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.sweeps.jobs import Job, describe
from rltrain.sweeps.sweep import MAX_JOBS, Sweep, values_of
from rltrain.system.exit_codes import PAUSED
from rltrain.system.terminal import WARNING, counted, say, show, table


def run_grid(sweep: Sweep) -> int:
    if unused := sorted(sweep.explicit_keys & {"search.seeds", "search.prune"}):
        say(f"{WARNING}{unused[0]} has no effect on a grid. Sweep seed=0,1,2, or set search.trials.", "yellow")
    axes = {key: values_of(override) for key, override in sweep.swept.items()}
    if math.prod(map(len, axes.values())) > MAX_JOBS:
        raise InputError(f"this grid has more than {MAX_JOBS:,} jobs, the limit. Search it instead: search.trials=50.")
    planned: list[tuple[Job, dict[str, str]]] = []
    seen = set()
    checked = set()
    for values in itertools.product(*axes.values()):
        overrides = sweep.fixed + [f"{sweep.swept[key].get_key_element()}={value}" for key, value in zip(axes, values)]
        varied = {key: value.strip("'\"").replace("\\:", ":") for key, value in zip(axes, values)}
        try:
            job = sweep.compose(overrides, number=len(planned))
            if (setting := repr(job.request.settings.model_dump(exclude={"seed", "run_dir"}))) not in checked:
                checked.add(setting)
                sweep.check(job)
        except InputError as error:
            raise InputError(f"{describe(varied)}: {error}" if varied else str(error)) from None
        identity = setting, job.request.settings.seed, job.place.base, repr(job.variables)
        if identity not in seen:  # 1e-3 and 0.001 are one job
            seen.add(identity)
            planned.append((job, varied))

    executor = sweep.open([job.place for job, _ in planned], len(planned))
    for job, varied in planned:
        sweep.assign_folder(job, sweep.folders.claim(job.request, varied, job.place))
    jobs = [job for job, _ in planned]
    for job in jobs:
        job.prepare_folder()
    finished = sum(job.is_finished() for job in jobs)
    resumed = sum(not job.is_finished() and job.has_begun() for job in jobs)
    new = len(jobs) - finished - resumed
    say(f"{counted(len(jobs), 'job')} in {sweep.root}: {finished} skipped, {resumed} resumed, {new} started")

    exit_code = executor.run(jobs)
    _show_ranking(jobs)
    unfinished = [job for job in jobs if not job.is_finished()]
    if not unfinished:
        say(f"\nNext: rltrain report {RunFolder(sweep.root).quoted}")
        return 0
    failed = [job.name for job in unfinished if job.folder.status() == "failed"]
    failures = f"; failed: {', '.join(failed)}" if failed else ""
    say(f"\n{len(unfinished)} of {counted(len(jobs), 'job')} did not finish{failures}.")
    sweep.say_how_to_continue()
    return exit_code or (1 if failed else PAUSED)


def _show_ranking(jobs: list[Job]) -> None:
    """Print the table that `rltrain report` gives for these jobs."""
    runs = find_runs([str(job.folder.path) for job in jobs])
    scorings = {(job.request.settings.eval.metric, job.request.settings.eval.goal) for job in jobs}
    metric, goal = scorings.pop() if len(scorings) == 1 else (None, None)
    if metric and any(run.settings.get("eval.metric") != metric for run in runs):  # they finished under another one
        with suppress(InputError):
            runs = scored_by_tag(runs, jobs[0].request.settings.score_tag)
    groups = group_runs(runs, goal)
    say("")
    show(table(*group_table(groups)))
    for note in notes_on_ranking(groups):
        say(note)
