"""`rltrain eval RUN`"""

import hashlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from rltrain.analysis.statistics import mean_interval, standard_deviation
from rltrain.analysis.tables import as_csv, interval
from rltrain.cli.arguments import output_file, run_and_options
from rltrain.cli.outputs import Output, is_table_of_episodes
from rltrain.config.keys import flatten, merged
from rltrain.config.omega import resolved_over
from rltrain.config.settings import RunSettings
from rltrain.data.datasets.recording import Recorder
from rltrain.data.datasets.saving import dataset_id
from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.episode_info import SUCCESS_MEASURES
from rltrain.envs.mp4 import is_own_video
from rltrain.envs.vector import Episode
from rltrain.envs.video import has_display
from rltrain.errors import InputError
from rltrain.evaluation.episodes import run_episodes
from rltrain.evaluation.evaluator import Evaluator, check_fits, film
from rltrain.evaluation.measures import MissingMeasures, episode_metrics, measures_by_name
from rltrain.evaluation.step_cap import play_to_the_end
from rltrain.policies.trained import Trained, open_trained
from rltrain.progress import Progress
from rltrain.resume.conditions import edited_modules
from rltrain.resume.variables import check_job_variables, name_changed_variables
from rltrain.runs.folder import RunFolder
from rltrain.schema import Count, Schema, Whole
from rltrain.seeding import derive_seed
from rltrain.setup.env_setup import env_factory, evaluation_factory
from rltrain.setup.plan import video_recorder_for
from rltrain.spaces.agents import Spaces
from rltrain.system.machine import allowed_cores
from rltrain.system.terminal import say, score, show, table

DEFAULT_EPISODES = 10
_ENV_KEYS = ("env.kwargs.", "eval.kwargs.", "env.max_episode_steps", "env.backend", "log.info")


class Options(Schema):
    at: Literal["latest", "best"] | Whole = "latest"
    episodes: Count | None = None
    deterministic: bool | None = None
    max_steps: Count | None = None
    seed: Whole = 0
    device: str = "cpu"
    threads: Count | Literal["auto"] = "auto"
    out: str | None = None
    video: bool = False
    render: bool = False
    record: str | None = None
    trust: bool = False


def run(arguments: list[str]) -> int:
    path, values = run_and_options(arguments, "eval")
    values = flatten(values)
    env_changes = {key: values.pop(key) for key in list(values) if key.startswith(_ENV_KEYS)}
    options = Options.parse({key.removeprefix("eval."): value for key, value in values.items()})
    if env_changes.get("env.backend") == "auto":  # the run resolved it when it began
        del env_changes["env.backend"]
    if options.video and options.out and Path(options.out).suffix == ".mp4":
        raise InputError("out= names the CSV file, and the video goes beside it. End it in .csv.")
    if options.render and not has_display():
        raise InputError("render=true needs a display, and there is none. Use video=true.")
    dataset = dataset_id(options.record) if options.record else None
    torch.set_num_threads(1)
    trained = open_trained(path, options.at, options.device, options.trust, to_evaluate=True)
    eval_changes = options.model_dump(include={"episodes", "deterministic", "max_steps"}, exclude_none=True)
    if not trained.settings.eval.episodes:  # it trained without evaluations
        eval_changes.setdefault("episodes", DEFAULT_EPISODES)
    env_changes = resolved_over(trained.settings.model_dump(), env_changes)
    settings = _with_changes(
        trained.settings, env_changes | {f"eval.{key}": value for key, value in eval_changes.items()}
    )
    settings = settings.changed({"eval.video": options.video})
    name_changed_variables(settings.changed({"callbacks": {}}), RunFolder(path))
    check_job_variables(RunFolder(path), {}, to_train=False)
    spaces = trained.algorithm.spaces
    if settings.env.backend == "batched" and (dataset or options.render):
        raise InputError("a batched simulator cannot be recorded or shown. Leave out record= and render=.")
    # Evaluations with different options get different file names.
    variant = sorted((env_changes | eval_changes | ({"seed": options.seed} if options.seed else {})).items())
    stem = f"step_{trained.steps}" + (f"_{hashlib.sha256(repr(variant).encode()).hexdigest()[:6]}" if variant else "")
    out = Output(output_file(options.out, RunFolder(path).path / "eval" / f"{stem}.csv"), is_table_of_episodes)
    video_path = out.path.with_suffix(".mp4") if options.out else RunFolder(path).path / "videos" / f"eval_{stem}.mp4"
    video = Output(video_path, is_own_video) if options.video else None
    video_recorder = video_recorder_for(settings, spaces) if options.video else None

    # These seeds differ from training's, because the episodes that chose the best checkpoint must not also score it.
    seed = derive_seed(settings.seed, "fresh evaluation", options.seed)
    if options.deterministic is not None:
        trained = replace(trained, deterministic=options.deterministic)
    if any(".kwargs." in key for key in env_changes):  # a changed env may have episodes of other lengths
        trained = replace(trained, lengths=Progress(step_cap=trained.lengths.step_cap))
    if dataset or options.render:
        episodes = _play_on_one_env(trained, settings, seed, options.render, dataset)
    else:
        device = str(trained.algorithm.context.device)
        threads = allowed_cores() if options.threads == "auto" else options.threads
        with closing(Evaluator(settings, spaces, threads, device, as_in_training=False)) as evaluator:
            episodes = evaluator.evaluate(trained.algorithm, seed, trained.deterministic, trained.lengths)
            logged = episode_metrics("eval", episodes, spaces)
            MissingMeasures(settings).notice(episodes, logged, evaluator.envs.info_names)

    if edited := edited_modules(settings, env_factory(settings), RunFolder(path).read_summary().get("code", {})):
        say(f"The code of {', '.join(edited)} has changed since training.", "yellow")
    mode = "deterministic" if trained.deterministic else "sampled"
    say(f"{settings.algorithm_name} on {settings.env.name} at step {trained.steps:,}: {len(episodes)} episodes, {mode}")
    rows = [_row(number, episode, spaces) for number, episode in enumerate(episodes)]
    for name, column in measures_by_name(episodes, settings.eval.metric in SUCCESS_MEASURES).items():
        rows = [row | {name: value} for row, value in zip(rows, column.tolist())]
    _show_statistics(rows)

    out.write(as_csv(rows))
    say(f"Wrote {out.path}")
    if video and video_recorder:
        video.write(film(video_recorder, trained.algorithm, seed, trained.deterministic, settings.total_steps))
    elif video and evaluator.film:
        video.write(evaluator.film.result())
    if video:
        say(f"Wrote {video.path}")
    return 0


def _with_changes(settings: RunSettings, changes: dict[str, Any]) -> RunSettings:
    """Apply the command's overrides. They win over the run's eval.kwargs, as env.kwargs or as eval.kwargs."""
    settings = settings.changed({"env.kwargs": merged(settings.env.kwargs, settings.eval.kwargs), "eval.kwargs": {}})
    return settings.overridden({key.replace("eval.kwargs.", "env.kwargs."): value for key, value in changes.items()})


def _play_on_one_env(
    trained: Trained, settings: RunSettings, seed: int, render: bool, dataset: str | None
) -> list[Episode]:
    """Play on one env in this process, where a window can show it and a recorder can keep its raw steps."""
    factory = evaluation_factory(settings, trained.algorithm.spaces)
    spaces = check_fits(probe_spaces(factory), trained.algorithm.spaces)
    recorders: dict[int | None, Recorder] = {}

    def play(cap: int | None, give_up_at: int | None) -> list[Episode]:
        with closing(SyncEnvs(replace(factory, step_cap=cap), spaces, [0], "human" if render else None)) as envs:
            if dataset:
                envs.copies[0].adapter = recorders[cap] = Recorder(envs.copies[0].adapter)
            count, total_steps = settings.eval.episodes, settings.total_steps
            return run_episodes(trained.algorithm, envs, seed, count, trained.deterministic, total_steps, give_up_at)

    episodes, cap = play_to_the_end(play, factory.step_cap, settings.eval.max_steps, trained.lengths)
    if dataset:
        folder = recorders[cap].save(dataset, settings.algo["name"])
        say(f"Recorded {folder}. Learn from it with algo=bc, iql or gail, and algo.demonstrations={dataset}")
    return episodes


def _row(number: int, episode: Episode, spaces: Spaces) -> dict[str, Any]:
    row = {"episode": number, "return": float(np.mean(episode.returns))}
    if spaces.layout != "single":
        row["team_return"] = episode.team_return
        row |= {f"return/{agent}": value for agent, value in zip(spaces.agents, episode.returns)}
    return row | {"length": episode.length}


def _show_statistics(rows: list[dict[str, Any]]) -> None:
    header = ["", "mean", "std", "min", "max", "95% CI of the mean"]
    lines = []
    for name in list(rows[0])[1:]:
        values = np.array([row[name] for row in rows], float)
        values = values[~np.isnan(values)]
        figures = values.mean(), standard_deviation(values), values.min(), values.max()
        lines.append([name, *map(score, figures), interval(*mean_interval(values))])
    show(table(header, lines, tuple(header[1:])))
