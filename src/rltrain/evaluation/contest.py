"""Has one policy after another play the same episodes, for `rltrain eval`."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rltrain.config.settings import RunSettings
from rltrain.data.datasets.recording import Recorder
from rltrain.envs.backends.sync import SyncEnvs
from rltrain.envs.building.description import probe_spaces
from rltrain.envs.episode_info import SUCCESS_MEASURES
from rltrain.envs.episode_table import EpisodeTable
from rltrain.envs.scripts.adapters import Scripted
from rltrain.envs.vector import Episode
from rltrain.errors import InputError
from rltrain.evaluation.batch_recording import BatchRecording
from rltrain.evaluation.episodes import Match, episode_seeds, run_episodes
from rltrain.evaluation.evaluator import Evaluator, actor_for, check_fits, film
from rltrain.evaluation.measures import MissingMeasures, episode_metrics, gives_success, measures_by_name
from rltrain.evaluation.step_cap import play_to_the_end
from rltrain.policies.named import NamedPolicy
from rltrain.progress import Progress
from rltrain.setup.env_setup import evaluation_factory
from rltrain.setup.plan import video_recorder_for
from rltrain.spaces.agents import Spaces


class Result(NamedTuple):
    episodes: list[Episode]
    seeds: list[int | None]
    spaces: Spaces
    recorder: Recorder | None = None
    video: bytes | None = None


@dataclass(frozen=True)
class Contest:
    task: RunSettings  # its `env` and `eval` say what is played
    spaces: Spaces | None  # how a policy that is not a run sees that env, if a run has settled it
    seed: int
    lengths: Progress  # what is known about the lengths of episodes, so that all policies have one step cap
    device: str
    threads: int
    records: bool
    renders: bool

    def play(self, policy: NamedPolicy) -> Result:
        trained = policy.trained
        settings = policy.settings_on(self.task)
        spaces = trained.algorithm.spaces if trained else self.spaces
        match = Match(self.seed, settings.eval.count, settings.total_steps, trained.deterministic if trained else True)
        is_batched = settings.env.backend == "batched"
        if is_batched and self.renders:
            raise InputError("a batched simulator cannot be shown. Leave out render=, or use video=true.")
        recorder = None
        if settings.eval.video and not is_batched:
            spaces = spaces or probe_spaces(evaluation_factory(settings, None))
            recorder = video_recorder_for(settings, spaces, policy.script)
        play = self._play_on_one_env if (self.records or self.renders) and not is_batched else self._play_on_a_batch
        result = play(policy, settings, spaces, match)
        return result._replace(video=film(recorder, policy.algorithm, match)) if recorder else result

    def _play_on_a_batch(
        self, policy: NamedPolicy, settings: RunSettings, spaces: Spaces | None, match: Match
    ) -> Result:
        with closing(Evaluator(settings, spaces, self.threads, self.device, script=policy.script)) as evaluator:
            spaces = evaluator.source.spaces
            recording = BatchRecording(spaces) if self.records else None
            match = replace(match, watcher=recording.watch if recording else None)
            episodes = evaluator.evaluate(policy.algorithm, match, self.lengths)
            logged = episode_metrics("eval", episodes, spaces)
            MissingMeasures(settings).notice(episodes, logged, evaluator.envs.info_names)
            seeds = episode_seeds(evaluator.envs, match.seed, len(episodes))
        video = evaluator.film.result() if evaluator.film else None
        return Result(episodes, seeds, spaces, recording.recorder_of(episodes) if recording else None, video)

    def _play_on_one_env(
        self, policy: NamedPolicy, settings: RunSettings, spaces: Spaces | None, match: Match
    ) -> Result:
        """Play in this process, where a window can show the env and a recorder can keep its raw steps."""
        factory = evaluation_factory(settings, spaces)
        found = probe_spaces(factory)
        found = check_fits(found, spaces) if spaces else found
        results: dict[int | None, Result] = {}

        def play(cap: int | None, give_up_at: int | None) -> list[Episode]:
            mode = "human" if self.renders else None
            with closing(SyncEnvs(replace(factory, step_cap=cap), found, [0], mode)) as envs:
                (copy,) = envs.copies
                recorder = Recorder(copy.adapter) if self.records else None
                adapter = recorder or copy.adapter
                copy.adapter = Scripted(adapter, policy.script) if policy.script else adapter
                actor = actor_for(policy.algorithm, policy.script, envs, match.seed)
                episodes = run_episodes(actor, envs, replace(match, give_up_at=give_up_at))
                results[cap] = Result(episodes, episode_seeds(envs, match.seed, len(episodes)), found, recorder)
            return episodes

        return results[play_to_the_end(play, factory.step_cap, settings.eval.max_steps, self.lengths)[1]]


def columns_of(results: list[Result], metric: str) -> list[dict[str, np.ndarray]]:
    """Return each policy's measures, with a value for every episode. All have the same measures, with NaN in gaps."""
    rates_success = metric in SUCCESS_MEASURES or any(gives_success(result.episodes) for result in results)
    tables = [_columns(result, rates_success) for result in results]
    names = dict.fromkeys(name for table in tables for name in table)
    return [{name: table.get(name, np.full(len(table["return"]), np.nan)) for name in names} for table in tables]


def _columns(result: Result, rates_success: bool) -> dict[str, Any]:
    table = EpisodeTable.of(result.episodes)
    columns = {"return": table.returns.mean(axis=1)}
    if result.spaces.layout != "single":
        columns["team_return"] = table.team_return
        columns |= {f"return/{agent}": returns for agent, returns in zip(result.spaces.agents, table.returns.T)}
    return columns | {"length": table.length} | measures_by_name(table, rates_success)
