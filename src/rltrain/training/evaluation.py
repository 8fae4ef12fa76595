"""Plays whole episodes with a policy, on envs and random streams of their own."""

import logging
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from rltrain.algorithms.base import Algorithm
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import find_source
from rltrain.envs.backends.sync import SyncSource
from rltrain.envs.vector import Episode, VectorEnv
from rltrain.envs.video import VideoRecorder
from rltrain.errors import InputError
from rltrain.runs.files import write_atomically
from rltrain.spaces.agents import Spaces
from rltrain.system.global_random import global_randomness
from rltrain.training.collector import Collector
from rltrain.training.env_setup import evaluation_factory

log = logging.getLogger("rltrain")


def run_episodes(
    algorithm: Algorithm, envs: VectorEnv, seed: int, episodes: int, deterministic: bool, progress: tuple[int, int]
) -> list[Episode]:
    """Each env has a fixed share of the episodes: taking the first to finish would favour the short ones.

    `progress` is the policy's step, and its run's budget.
    """
    owed = [len(share) for share in np.array_split(range(episodes), envs.num_envs)]
    played: list[Episode] = []
    with global_randomness(seed), torch.no_grad():
        envs.set_progress(*progress)
        collector = Collector(algorithm, envs, seed, compiled=False, deterministic=deterministic)
        collector.restart()
        while True:
            for noise in collector.draw_noise(algorithm.settings.horizon):
                collector.step(noise)
                envs.take_log()
                for episode in collector.take_episodes():
                    if owed[episode.env]:
                        owed[episode.env] -= 1
                        played.append(episode)
                if len(played) == episodes:
                    return played


def check_fits(spaces: Spaces, trained: Spaces) -> Spaces:
    if misfit := spaces.misfit(trained):
        raise InputError(
            f"the policy does not fit the env that evaluates it: {misfit}. "
            "That env's kwargs and wrappers must leave the spaces as they are."
        )
    return spaces


class Evaluator:
    """`spaces` are the policy's. Unless the envs are `as_in_training`, theirs are checked against those."""

    def __init__(self, settings: RunSettings, spaces: Spaces, threads: int, device: str, as_in_training: bool) -> None:
        self.settings = settings.eval
        self.total_steps = settings.total_steps
        factory = evaluation_factory(settings, spaces, device)
        # The cap on an episode's steps can rule out a source that training uses.
        source = find_source(settings.env.backend, factory) or SyncSource
        self.num_envs = min(source.evaluation_envs or settings.env.num_envs or 1, self.settings.episodes)
        self.factory = replace(factory, num_envs=self.num_envs)
        with global_randomness(self.factory.seed):
            self.source = source(
                self.factory, threads, settings.env.timeout_seconds, spaces if as_in_training else None
            )
        with closing(self.source):
            check_fits(self.source.spaces, spaces)
            self._build()
        self.is_unused = True
        self.has_warned = False

    def _build(self) -> None:
        with global_randomness(self.factory.seed):
            self.envs = self.source.build(self.num_envs)
        try:
            self.when_new = self._fingerprints()
        except BaseException:
            self.envs.close()
            raise

    def _fingerprints(self) -> list[dict[str, int]]:
        if self.factory.is_bundled or self.source.backend == "batched":  # which goes back by its state_dict
            return []
        with global_randomness(self.factory.seed):
            self.envs.set_progress(0, self.total_steps)
            self.envs.reset(0)
        return self.envs.fingerprints()

    def evaluate(self, algorithm: Algorithm, seed: int, steps: int) -> list[Episode]:
        # Envs that remember an earlier evaluation are built anew, so that no score depends on it, or on a resume.
        if not self.is_unused and self._fingerprints() != self.when_new:
            self.envs.close()
            self._build()
        self.is_unused = False
        settings = self.settings
        progress = steps, self.total_steps
        episodes = run_episodes(algorithm, self.envs, seed, settings.episodes, settings.deterministic, progress)
        if not self.has_warned and any(episode.length == self.factory.step_cap for episode in episodes):
            log.warning(
                "Evaluation stopped episodes at its cap of %s steps (eval.max_steps).", f"{self.factory.step_cap:,}"
            )
            self.has_warned = True
        return episodes

    def close(self) -> None:
        self.envs.close()


def record_video(
    video_recorder: VideoRecorder,
    algorithm: Algorithm,
    path: Path,
    seed: int,
    deterministic: bool,
    progress: tuple[int, int],
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The encoder outlives a renderer that crashes, so it must not write into the run's folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        draft = Path(folder, "draft.mp4")
        with closing(video_recorder.envs(draft)) as envs:
            run_episodes(algorithm, envs, seed, 1, deterministic, progress)
        write_atomically(path, draft.read_bytes())
