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
from rltrain.envs.factory import EnvFactory
from rltrain.envs.vector import Episode, VectorEnv
from rltrain.envs.video import VideoRecorder
from rltrain.runs.files import write_atomically
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import Spaces
from rltrain.system.global_random import global_randomness
from rltrain.training.collector import Collector

log = logging.getLogger("rltrain")

DEFAULT_STEP_CAP = 10_000


def capped(factory: EnvFactory, spaces: Spaces, max_steps: int | None) -> EnvFactory:
    """The factory for evaluation, whose episodes are sure to end."""
    factory = replace(factory, replay_actions=False, seed=derive_seed(factory.seed, "evaluation"))
    if spaces.time_limit and (max_steps is None or max_steps >= spaces.time_limit):
        return factory
    return replace(factory, step_cap=max_steps or DEFAULT_STEP_CAP)


def run_episodes(algorithm: Algorithm, envs: VectorEnv, seed: int, episodes: int, deterministic: bool) -> list[Episode]:
    """Each env has a fixed share of the episodes: taking the first to finish would favour the short ones."""
    owed = [len(share) for share in np.array_split(range(episodes), envs.num_envs)]
    played: list[Episode] = []
    with global_randomness(seed), torch.no_grad():
        collector = Collector(algorithm, envs, seed, compiled=False, deterministic=deterministic)
        collector.restart()
        while True:
            for noise in collector.draw_noise(algorithm.settings.horizon):
                for episode in collector.step(noise)[1].episodes:
                    if owed[episode.env]:
                        owed[episode.env] -= 1
                        played.append(episode)
                collector.episodes.clear()
                if not any(owed):
                    return played


class Evaluator:
    def __init__(self, settings: RunSettings, factory: EnvFactory, spaces: Spaces, threads: int) -> None:
        self.settings = settings.eval
        self.factory = capped(factory, spaces, settings.eval.max_steps)
        # The cap on an episode's steps can rule out a source that training uses.
        source = find_source(settings.env.backend, self.factory) or SyncSource
        self.source = source(self.factory, threads, settings.env.timeout_seconds, spaces)
        self.num_envs = min(source.evaluation_envs or settings.env.num_envs or 1, self.settings.episodes)
        self.is_unused = True
        self.has_warned = False
        self._build()

    def _build(self) -> None:
        with global_randomness(self.factory.seed):
            self.envs = self.source.build(self.num_envs)
        try:
            self.when_new = self._fingerprints()
        except BaseException:
            self.envs.close()
            raise

    def _fingerprints(self) -> list[dict[str, int]]:
        if self.factory.is_bundled:
            return []
        with global_randomness(self.factory.seed):
            self.envs.reset(0)
        return self.envs.fingerprints()

    def evaluate(self, algorithm: Algorithm, seed: int) -> list[Episode]:
        # Envs that remember an earlier evaluation are built anew, so that no score depends on it, or on a resume.
        if not self.is_unused and self._fingerprints() != self.when_new:
            self.envs.close()
            self._build()
        self.is_unused = False
        episodes = run_episodes(algorithm, self.envs, seed, self.settings.episodes, self.settings.deterministic)
        if not self.has_warned and any(episode.length == self.factory.step_cap for episode in episodes):
            log.warning(
                "Evaluation stopped episodes at its cap of %s steps (eval.max_steps).", f"{self.factory.step_cap:,}"
            )
            self.has_warned = True
        return episodes

    def close(self) -> None:
        self.envs.close()


def episode_metrics(prefix: str, episodes: list[Episode], spaces: Spaces) -> dict[str, float]:
    """`return` is the mean over agents."""
    if not episodes:
        return {}
    returns = np.array([episode.returns for episode in episodes])
    metrics = {
        "return": returns.mean(),
        "return_std": returns.mean(axis=1).std(ddof=len(episodes) > 1),
        "length": np.mean([episode.length for episode in episodes]),
        "count": len(episodes),
    }
    if spaces.layout != "single":
        metrics["team_return"] = np.mean([episode.team_return for episode in episodes])
        metrics |= {f"return/{agent}": mean for agent, mean in zip(spaces.agents, returns.mean(axis=0))}
    return {f"{prefix}/{name}": float(value) for name, value in metrics.items()}


def record_video(
    video_recorder: VideoRecorder, algorithm: Algorithm, path: Path, seed: int, deterministic: bool
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # The encoder outlives a renderer that crashes, so it must not write into the run's folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        draft = Path(folder, "draft.mp4")
        with closing(video_recorder.envs(draft)) as envs:
            run_episodes(algorithm, envs, seed, 1, deterministic)
        write_atomically(path, draft.read_bytes())
