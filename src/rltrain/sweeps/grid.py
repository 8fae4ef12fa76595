"""Runs a grid, which has one job for every combination of the swept values."""

import itertools
import math

from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.sweeps.board import show_ranking
from rltrain.sweeps.jobs import describe
from rltrain.sweeps.sweep import MAX_JOBS, Composed, Sweep, values_of
from rltrain.system.exit_codes import PAUSED
from rltrain.system.terminal import counted, say


def run_grid(sweep: Sweep) -> int:
    axes = {key: values_of(override) for key, override in sweep.swept.items()}
    if math.prod(map(len, axes.values())) > MAX_JOBS:
        raise InputError(f"this grid has more than {MAX_JOBS:,} jobs, the limit. Search it instead: search.trials=50.")
    planned: list[tuple[Composed, dict[str, str]]] = []
    seen = set()
    checked = set()
    for values in itertools.product(*axes.values()):
        overrides = sweep.fixed + [f"{sweep.swept[key].get_key_element()}={value}" for key, value in zip(axes, values)]
        varied = {key: value.strip("'\"").replace("\\:", ":") for key, value in zip(axes, values)}
        try:
            composed = sweep.compose(overrides, number=len(planned))
            request = composed.request
            if (setting := repr(request.settings.model_dump(exclude={"seed", "run_dir"}))) not in checked:
                checked.add(setting)
                sweep.check(composed)
        except InputError as error:
            raise InputError(f"{describe(varied)}: {error}" if varied else str(error)) from None
        identity = setting, request.settings.seed, composed.place.base, repr(composed.variables)
        if identity not in seen:  # 1e-3 and 0.001 are one job
            seen.add(identity)
            planned.append((composed, varied))

    executor = sweep.open([composed.place for composed, _ in planned], len(planned))
    jobs = [
        sweep.job(composed, varied, sweep.folders.claim(composed.request, varied, composed.place))
        for composed, varied in planned
    ]
    for job in jobs:
        job.prepare_folder()
    finished = sum(job.is_finished() for job in jobs)
    resumed = sum(not job.is_finished() and job.has_begun() for job in jobs)
    new = len(jobs) - finished - resumed
    say(f"{counted(len(jobs), 'job')} in {sweep.root}: {finished} skipped, {resumed} resumed, {new} started")

    exit_code = executor.run(jobs)
    show_ranking(jobs)
    unfinished = [job for job in jobs if not job.is_finished()]
    if not unfinished:
        say(f"\nNext: rltrain report {RunFolder(sweep.root).quoted}")
        return 0
    failed = [job.name for job in unfinished if job.folder.status() == "failed"]
    failures = f"; failed: {', '.join(failed)}" if failed else ""
    say(f"\n{len(unfinished)} of {counted(len(jobs), 'job')} did not finish{failures}.")
    sweep.say_how_to_continue()
    return exit_code or (1 if failed else PAUSED)
