"""`rltrain eval POLICY...`"""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import field_validator

from rltrain.analysis.tables import as_csv
from rltrain.checkpoint.store import split_checkpoint
from rltrain.cli.arguments import folders_and_options, output_file
from rltrain.cli.eval_tables import Columns, comparison_table, statistics_table
from rltrain.cli.eval_task import task_settings, with_sweeps_listed
from rltrain.cli.game_tables import game_rows, show_round_robin
from rltrain.cli.outputs import Output, is_stored_evaluation, is_table_of_episodes, is_table_of_games, write_together
from rltrain.config.keys import flatten
from rltrain.config.settings import SELF, RunSettings
from rltrain.config.trust import links_out_of
from rltrain.data.datasets.saving import dataset_id
from rltrain.envs.mp4 import is_own_video
from rltrain.envs.video import has_display
from rltrain.errors import InputError
from rltrain.evaluation.contest import Contest, Result, columns_of
from rltrain.evaluation.round_robin import play_round_robin
from rltrain.policies.named import RANDOM, NamedPolicy, is_folder, open_policy, policy_names
from rltrain.progress import Progress
from rltrain.resume.conditions import edited_modules
from rltrain.resume.variables import check_job_variables, name_changed_variables
from rltrain.runs.evaluations import StoredEvaluation, evaluation_file, read_evaluation
from rltrain.runs.folder import safe_name
from rltrain.runs.limits import broken_limits, costs_in, describe_costs, highest
from rltrain.runtime.devices import choose_device
from rltrain.schema import Count, Schema, Text, Whole
from rltrain.seeding import derive_seed
from rltrain.setup.env_setup import env_factory
from rltrain.setup.games import check_game
from rltrain.system.machine import allowed_cores
from rltrain.system.terminal import counted, say, show
from rltrain.trust.approvals import require_approval, trusting

# The command passes these on to the settings of the env and of evaluation.
_ENV_KEYS = (
    *("env.kwargs", "eval.kwargs", "env.max_episode_steps", "env.backend", "env.num_envs", "log.info"),
    *("env.max_entities", "env.max_edges", "env.opponents"),
)
_LIMIT_KEYS = "constraints."
_EVAL_KEYS = ("episodes", "max_steps", "options", "metric")


class Options(Schema):
    at: Literal["latest", "best"] | Whole | None = None
    env: Text | None = None
    episodes: Count | None = None
    options: Any = None
    metric: Text | None = None
    deterministic: bool | None = None
    max_steps: Count | None = None
    seed: Whole = 0
    device: str = "cpu"
    threads: Count | Literal["auto"] = "auto"
    name: Text | None = None
    out: str | None = None
    video: bool = False
    render: bool = False
    record: str | None = None
    trust: bool = False

    @field_validator("name")
    @classmethod
    def _is_a_file_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise ValueError("should have only letters, digits, and the signs . - and _")
        return name


def run(arguments: list[str]) -> int:
    texts, values = folders_and_options(arguments)
    values = flatten(values)
    changes = {key: values.pop(key) for key in list(values) if key.startswith((*_ENV_KEYS, _LIMIT_KEYS))}
    options = Options.parse({key.removeprefix("eval."): value for key, value in values.items()})
    changes |= {f"eval.{key}": getattr(options, key) for key in _EVAL_KEYS if key in options.model_fields_set}
    texts = with_sweeps_listed(texts)
    _check(options, texts)
    if changes.get("env.opponents", SELF) not in (SELF, [SELF]):
        raise InputError("here env.opponents can only be self. Name each opponent as a policy: rltrain eval A B")
    dataset = dataset_id(options.record) if options.record else None
    torch.set_num_threads(1)
    policies = dict(zip(policy_names(texts), _open(texts, options)))
    contest = _contest(policies, options, changes)
    task = contest.task
    out, videos, stored = _outputs(policies, options, changes, task)
    if task.env.opponents:
        return _play_games(contest, policies, options, out, videos)

    results = [_play(contest, policy, len(policies)) for policy in policies.values()]
    by_policy = dict(zip(policies, columns_of(results, task.eval.metric)))
    _show(policies, by_policy, task)
    _show_limits(policies, by_policy, task, changes)
    if dataset and (recorder := results[0].recorder):
        ((name, policy),) = policies.items()
        folder = recorder.save(dataset, policy.trained.settings.algo["name"] if policy.trained else name)
        say(f"Recorded {folder}. Learn from it with algo=bc, iql or gail, and algo.demonstrations={dataset}")
    rows = [row for name, result in zip(policies, results) for row in _rows(name, result, by_policy[name])]
    files = {out: as_csv(rows)} | _evaluations(stored, policies, by_policy, task, options)
    files |= {output: result.video for output, result in zip(videos, results) if result.video}
    _write(files)
    return 0


def _play_games(
    contest: Contest, policies: dict[str, NamedPolicy], options: Options, out: Output, videos: list[Output]
) -> int:
    """Play a round robin. The random policy always takes part, since the ratings count from it."""
    for key in sorted(options.model_fields_set & {"record", "name", "metric"}):
        raise InputError(f"{key}= is not for games, whose result is a cross-table and ratings. Leave it out.")
    check_game(contest.task)
    entrants = {name: policy for name, policy in policies.items() if policy.text != RANDOM}
    result = play_round_robin(contest, entrants | {RANDOM: NamedPolicy(RANDOM)})
    _show_notices(policies, contest.task)
    show_round_robin(result, contest.task.env.name)
    files = {out: as_csv(game_rows(result))}
    _write(files | ({videos[0]: result.video} if result.video else {}))
    return 0


def _write(files: dict[Output, bytes]) -> None:
    write_together(files)
    for output in files:
        say(f"Wrote {output.path}")


def _check(options: Options, texts: list[str]) -> None:
    if options.video and options.out and Path(options.out).suffix == ".mp4":
        raise InputError("out= names the CSV file, and the video goes beside it. End it in .csv.")
    if options.render and not has_display():
        raise InputError("render=true needs a display, and there is none. Use video=true.")
    if options.record and len(texts) > 1:
        raise InputError("record= saves the episodes of one policy. Give only that one.")
    if not any(map(is_folder, texts)):
        for key in sorted(options.model_fields_set & {"at", "deterministic", "name"}):
            raise InputError(f"{key}= is for runs, and none of these policies is one. Leave it out.")


def _open(texts: list[str], options: Options) -> list[NamedPolicy]:
    """Open the policies. Every run is approved first, so that a refusal comes before any user's code is imported."""
    runs = list(filter(is_folder, texts))
    opened = {}
    with trusting(options.trust):
        for text in (*runs, *(text for text in texts if text not in runs)):
            gives_env = options.env is None and runs[:1] == [text]
            policy = opened[text] = open_policy(text, options.device, options.at, gives_env)
            if policy.folder:
                links = links_out_of(policy.folder.path, ("eval", "eval/*", "videos", "videos/*"))
                require_approval(links, policy.folder.path)
            if policy.trained and options.deterministic is not None:
                opened[text] = replace(policy, trained=replace(policy.trained, deterministic=options.deterministic))
    return [opened[text] for text in texts]


def _contest(policies: dict[str, NamedPolicy], options: Options, changes: dict[str, Any]) -> Contest:
    first = next((policy for policy in policies.values() if policy.trained), NamedPolicy(""))
    trained = first.trained
    device = str(choose_device(options.device))
    # Every policy's costs are measured, whichever run has a limit on them.
    limits = highest(policy.trained.settings.constraints for policy in policies.values() if policy.trained)
    settings = trained.settings.model_copy(update={"constraints": limits}) if trained else None
    task = task_settings(settings, options.env, changes, device)
    # A policy that is not a run gets the wrappers that all the runs have, so their order makes no difference.
    stacks = [policy.trained.settings.wrappers for policy in policies.values() if policy.trained]
    shared = {name: entry for name, entry in task.wrappers.items() if all(each.get(name) == entry for each in stacks)}
    task = task.changed({"eval.video": options.video, "wrappers": shared})
    if first.folder and not options.env:
        name_changed_variables(task.changed({"callbacks": {}}), first.folder)
        check_job_variables(first.folder, {}, to_train=False)
    lengths = trained.lengths if trained else Progress()
    if options.env or any(".kwargs" in key for key in changes):  # a changed env may have episodes of other lengths
        lengths = Progress(step_cap=lengths.step_cap)
    # This seed differs from training's, because the episodes that chose the best checkpoint must not also score it.
    seed = derive_seed(options.seed, "fresh evaluation")
    threads = allowed_cores() if options.threads == "auto" else options.threads
    spaces = trained.algorithm.spaces if trained and first.has_wrappers_of(task) else None
    return Contest(task, spaces, seed, lengths, device, threads, bool(options.record), options.render)


def _outputs(
    policies: dict[str, NamedPolicy], options: Options, changes: dict[str, Any], task: RunSettings
) -> tuple[Output, list[Output], dict[str, Output]]:
    """Return where the table goes, each policy's video, and each run's stored evaluation by the policy's name."""
    runs = {name: (each.folder, each.trained.steps) for name, each in policies.items() if each.folder and each.trained}
    folder, steps = next(iter(runs.values()), (None, 0))
    # Evaluations with different options get different file names.
    variant = changes | options.model_dump(include={"env", "deterministic", "seed"}, exclude_defaults=True)
    variant |= {"eval.options": task.eval.options} if "eval.options" in changes else {}
    if len(policies) > 1 or not folder:
        variant["policies"] = [(policy.text, runs.get(name, (0, 0))[1]) for name, policy in policies.items()]
    stem = f"step_{steps}" if folder else safe_name(next(iter(policies))) or "policy"
    stem += f"_{hashlib.sha256(repr(sorted(variant.items())).encode()).hexdigest()[:6]}" if variant else ""
    home = folder.path if folder else Path()
    is_own_table = is_table_of_games if task.env.opponents else is_table_of_episodes
    out = Output(output_file(options.out, home / "eval" / f"{stem}.csv"), is_own_table)

    video = out.path.with_suffix(".mp4") if options.out or not folder else home / "videos" / f"eval_{stem}.mp4"
    endings = [f"_{number}_{safe_name(name)}" for number, name in enumerate(policies, 1)]
    endings = endings if len(policies) > 1 and not task.env.opponents else [""]
    videos = [Output(video.with_stem(video.stem + ending), is_own_video) for ending in endings if options.video]
    if not options.name:
        return out, videos, {}
    stored = {name: Output(evaluation_file(run, options.name), is_stored_evaluation) for name, (run, _) in runs.items()}
    if len({output.check() for output in stored.values()}) < len(stored):
        raise InputError(f"name={options.name} stores one result in each run. Give only one checkpoint of a run.")
    return out, videos, stored


def _play(contest: Contest, policy: NamedPolicy, count: int) -> Result:
    try:
        return contest.play(policy)
    except InputError as error:
        if count == 1 or policy.text in str(error):
            raise
        raise InputError(f"{policy.text}: {error}") from None


def _show_notices(policies: dict[str, NamedPolicy], task: RunSettings) -> None:
    edited: dict[str, None] = {}
    for name, policy in policies.items():
        if policy.trained and policy.folder:
            settings = policy.settings_on(task)
            code = policy.folder.read_summary().get("code", {})
            edited |= dict.fromkeys(edited_modules(settings, env_factory(settings), code))
            if not policy.has_wrappers_of(task):
                say(f"{name} plays within wrappers of its own, which the other policies lack.", "yellow")
            own = policy.trained.settings.env
            if own.id != task.env.id:
                say(f"{name} was trained on {own.id}, and plays {task.env.id} here.", "yellow")
        elif notice := policy.wrapper_notice(task):
            say(notice, "yellow")
    if edited:
        say(f"The code of {', '.join(edited)} has changed since training.", "yellow")


def _show(policies: dict[str, NamedPolicy], by_policy: dict[str, Columns], task: RunSettings) -> None:
    _show_notices(policies, task)
    (name, first), *others = policies.items()
    episodes = counted(task.eval.count, "scenario" if task.eval.options else "episode")
    if others:
        say(f"{task.env.name}: the same {episodes} for each policy. Differences are from {name}, episode by episode.")
        show(comparison_table(by_policy, task.eval.metric if task.eval.metric in by_policy[name] else "return"))
        if sampled := [name for name, each in policies.items() if each.trained and not each.trained.deterministic]:
            say(f"Actions were sampled for {', '.join(sampled)}.")
        return
    if trained := first.trained:
        mode = "deterministic" if trained.deterministic else "sampled"
        say(f"{trained.settings.algorithm_name} on {task.env.name} at step {trained.steps:,}: {episodes}, {mode}")
    else:
        say(f"{name} on {task.env.name}: {episodes}")
    show(statistics_table(by_policy[name]))


def _show_limits(
    policies: dict[str, NamedPolicy], by_policy: dict[str, Columns], task: RunSettings, changes: dict[str, Any]
) -> None:
    """Judge each policy by the command's limits, then by its own, and then by the highest among the other runs."""
    for name, policy in policies.items() if task.constraints else ():
        own = policy.trained.settings.constraints if policy.trained else {}
        limits = {
            key: limit if f"{_LIMIT_KEYS}{key}" in changes else own.get(key, limit)
            for key, limit in task.constraints.items()
        }
        means = {measure: float(column.mean()) for measure, column in by_policy[name].items()}
        costs = {key: cost for key, cost in costs_in(means, limits, "info/{}").items() if not np.isnan(cost)}
        if not (broken := broken_limits(costs, limits)):
            say(f"{name} keeps the limits: {describe_costs(costs, limits)}")
        else:
            verdict = "breaks a limit" if costs.keys() & set(broken) else "is not known to keep the limits"
            say(f"{name} {verdict}: {describe_costs(costs, limits)}", "yellow")


def _rows(name: str, result: Result, columns: Columns) -> list[dict[str, Any]]:
    by_episode = zip(result.seeds, *(column.tolist() for column in columns.values()))
    header = ["seed", *columns]
    return [{"policy": name, "episode": number} | dict(zip(header, row)) for number, row in enumerate(by_episode)]


def _evaluations(
    outputs: dict[str, Output],
    policies: dict[str, NamedPolicy],
    by_policy: dict[str, Columns],
    task: RunSettings,
    options: Options,
) -> dict[Output, bytes]:
    """Return the files that `name=` stores. They keep any earlier baselines that played the same episodes."""
    plain = {
        name: {
            measure: np.where(np.isfinite(column), column, np.array(None)).tolist()
            for measure, column in columns.items()
        }
        for name, columns in by_policy.items()
    }
    conditions = {f"env.{key}": getattr(task.env, key) for key in ("name", "id", "kwargs", "max_episode_steps")}
    conditions |= {"episodes": task.eval.count, "seed": options.seed, "deterministic": options.deterministic}
    conditions |= task.eval.model_dump(include={"options", "max_steps"})
    if task.env.backend == "batched":  # a simulator's episodes depend on how many of them it plays at once
        conditions["at_once"] = min(task.env.num_envs or 1, task.eval.count)
    files = {}
    for name, output in outputs.items():
        policy = policies[name]
        assert policy.trained and policy.folder and options.name
        checkpoint = split_checkpoint(policy.text)[1] or options.at or "latest"
        own = json.loads(json.dumps(conditions | {"at": checkpoint}))
        earlier = read_evaluation(policy.folder, options.name)
        baselines = earlier.baselines if earlier and earlier.conditions == own else {}
        baselines |= {other: columns for other, columns in plain.items() if other not in outputs}
        files[output] = StoredEvaluation(policy.trained.steps, own, plain[name], baselines).to_bytes()
    return files
