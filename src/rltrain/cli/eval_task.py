"""Settles which policies `rltrain eval` compares, and on which env and episodes."""

import logging
from contextlib import closing
from typing import Any

from rltrain.analysis.runs import find_runs
from rltrain.checkpoint.store import split_checkpoint
from rltrain.config.compose import compose
from rltrain.config.keys import merged
from rltrain.config.omega import resolved_over
from rltrain.config.overrides import quote
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import choose_source
from rltrain.errors import InputError
from rltrain.evaluation.evaluator import MOST_GAMES_AT_ONCE
from rltrain.policies.named import is_folder
from rltrain.runs.folder import RunFolder
from rltrain.setup.env_setup import evaluation_factory
from rltrain.setup.games import EVALUATION_GAMES, values_for_game
from rltrain.system.global_random import global_randomness

log = logging.getLogger("rltrain")

DEFAULT_EPISODES = 10
# A simulator that no run has given a size gets an env for each episode, up to this many.
MOST_SIMULATED_ENVS = 1024


def with_sweeps_listed(texts: list[str]) -> list[str]:
    """Replace each folder of runs, such as a sweep's, with those of its runs that have a checkpoint."""
    listed = []
    for text in texts:
        path, checkpoint = split_checkpoint(text)
        if not is_folder(text) or RunFolder(path).holds_run():
            listed.append(text)
            continue
        for run in find_runs([path]):
            if any(RunFolder(run.path).checkpoints.glob("*.safetensors")):
                listed.append(f"{run.path}" + ("" if checkpoint is None else f"@{checkpoint}"))
            else:
                log.warning("%s is left out, because it has no checkpoint.", run.path)
    if not listed:
        raise InputError("eval needs a policy: rltrain eval POLICY... A policy is a run, random or module:name.")
    return listed


def task_settings(run: RunSettings | None, env: str | None, changes: dict[str, Any], device: str) -> RunSettings:
    """Return settings whose `env` and `eval` say what to play: the first `run`'s task, or `env`, with the changes."""
    if env is not None:
        task = compose([f"env={quote(env)}", "preset=none"]).settings
        if run and (run.env.kwargs or run.eval.kwargs or run.eval.options or run.env.max_episode_steps):
            log.warning("env= takes the place of the run's env with its kwargs, its time limit and its scenarios.")
        if run:
            named = task.env.model_dump(include={"id", "name", "family", "kwargs", "backend", "max_episode_steps"})
            task = run.changed(
                {f"env.{key}": value for key, value in named.items()} | {"eval.kwargs": {}, "eval.options": None}
            )
    elif run:
        task = run
    else:
        raise InputError("none of these policies is a run, so name their env, as in env=module:Class.")
    if changes.get("env.backend") == "auto":  # the run resolved it when it began
        del changes["env.backend"]
    changes = resolved_over(task.model_dump(), changes)
    # The command's arguments win over the run's eval.kwargs, whether it gives them as env.kwargs or as eval.kwargs.
    merged_kwargs = {"env.kwargs": merged(task.env.kwargs, task.eval.kwargs), "eval.kwargs": {}}
    task = task.changed(merged_kwargs | {"eval.episodes": task.eval.episodes or DEFAULT_EPISODES, "eval.baselines": []})
    task = task.overridden({key.replace("eval.kwargs", "env.kwargs"): value for key, value in changes.items()})
    if "eval.episodes" in changes and (scenarios := task.eval.options):
        if task.eval.episodes > len(scenarios):
            raise InputError(
                f"episodes={task.eval.episodes} is more than the {len(scenarios)} scenarios, and each is played once. "
                "Leave it out, or add options=null to play episodes without scenarios."
            )
        task = task.changed({"eval.options": scenarios[: task.eval.episodes]})
    if task.env.backend == "auto" or not run:
        task = _with_backend(task, device)
    is_counted = "eval.episodes" in changes or (run and run.eval.episodes)
    return task.changed({"eval.episodes": EVALUATION_GAMES}) if task.env.opponents and not is_counted else task


def _with_backend(task: RunSettings, device: str) -> RunSettings:
    """Find out how the env is stepped, and whether it is a game, as a run does when it begins."""
    env = task.env
    factory = evaluation_factory(task, None, device)
    count = min(env.num_envs or 1, task.eval.count)
    with (
        global_randomness(factory.seed),
        closing(choose_source(env.backend, factory, count, 1, env.timeout_seconds)) as source,
    ):
        num_envs = min(task.eval.count, MOST_SIMULATED_ENVS) if source.backend == "batched" else 1
        if source.spaces.seats:
            task = task.changed(values_for_game(task, source, None))
            num_envs = MOST_GAMES_AT_ONCE if source.backend == "sync" else 1
        return task.changed({"env.backend": source.backend, "env.num_envs": env.num_envs or num_envs})
