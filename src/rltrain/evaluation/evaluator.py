"""Evaluation's own envs, and the videos of its episodes."""

import logging
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from rltrain.algorithms.base import Algorithm
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import find_source
from rltrain.envs.backends.sync import SyncSource
from rltrain.envs.vector import Episode, VectorEnv
from rltrain.envs.video import VideoRecorder
from rltrain.errors import InputError, RunError
from rltrain.evaluation.episodes import run_episodes, run_random_episodes
from rltrain.evaluation.step_cap import has_fixed_cap, play_to_the_end
from rltrain.progress import Progress
from rltrain.runs.files import write_atomically
from rltrain.setup.env_setup import evaluation_factory
from rltrain.spaces.agents import Spaces
from rltrain.system.global_random import global_randomness

log = logging.getLogger("rltrain")

# The random policy plays as many episodes as an evaluation, up to this many.
MOST_RANDOM_EPISODES = 20
# It may take this share of the run's budget, or this many env steps if that is more.
RANDOM_SHARE = 0.1
RANDOM_STEPS = 20_000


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
        self.open_source = partial(source, threads=threads, timeout=settings.env.timeout_seconds)
        with global_randomness(self.factory.seed):
            self.source = self.open_source(self.factory, spaces=spaces if as_in_training else None)
        with closing(self.source):
            check_fits(self.source.spaces, spaces)
            self._build()
        self.has_warned = False

    def _build(self) -> None:
        with global_randomness(self.factory.seed):
            self.envs = self.source.build(self.num_envs)
        try:
            self.when_new = self._fingerprints()
        except BaseException:
            self.envs.close()
            raise
        self.is_unused = True
        self.is_spoiled = False

    def _fingerprints(self) -> list[dict[str, int]]:
        if self.factory.is_bundled or self.source.backend == "batched":  # which goes back by its state_dict
            return []
        with global_randomness(self.factory.seed):
            self.envs.set_progress(self.total_steps, self.total_steps)
            self.envs.reset(0)
        return self.envs.fingerprints()

    def _fresh_envs(self, cap: int | None) -> VectorEnv:
        """Envs that remember earlier episodes are built anew, so that no score depends on those, or on a resume."""
        if cap != self.factory.step_cap:
            self.envs.close()
            self.factory = replace(self.factory, step_cap=cap)
            with global_randomness(self.factory.seed):
                self.source = self.open_source(self.factory, spaces=self.source.spaces)
            self._build()
        elif self.is_spoiled or (not self.is_unused and self._fingerprints() != self.when_new):
            self.envs.close()
            self._build()
        self.is_unused = False
        return self.envs

    def evaluate(self, algorithm: Algorithm, seed: int, deterministic: bool, progress: Progress) -> list[Episode]:
        """`progress` holds what is known of the length of the env's episodes, and learns from these."""

        def play(cap: int | None, gives_up: bool) -> list[Episode]:
            envs = self._fresh_envs(cap)
            count = self.settings.episodes
            return run_episodes(
                algorithm, envs, seed, count, deterministic, self.total_steps, cap if gives_up else None
            )

        episodes, cap = play_to_the_end(play, self.factory.step_cap, self.settings.max_steps, progress)
        if not self.has_warned and any(episode.length == cap for episode in episodes):
            log.warning("Evaluation stopped episodes at its cap of %s steps (eval.max_steps).", f"{cap:,}")
            self.has_warned = True
        return episodes

    def evaluate_random_policy(self, seed: int, progress: Progress) -> list[Episode]:
        """Return no episodes if they last too long, or if the env fails on random actions."""
        cap = self.factory.step_cap
        envs = self._fresh_envs(cap if has_fixed_cap(cap, self.settings.max_steps) else progress.step_cap)
        # A simulator has no fingerprint that would show what it remembers of these episodes.
        self.is_spoiled = self.source.backend == "batched"
        episodes = min(self.settings.episodes, MOST_RANDOM_EPISODES)
        budget = max(RANDOM_STEPS, int(RANDOM_SHARE * self.total_steps))
        try:
            return run_random_episodes(envs, seed, episodes, self.total_steps, budget)
        except (InputError, RunError):
            log.debug("The random policy has no score, because the env failed.", exc_info=True)
            self.is_spoiled = True
            return []

    def close(self) -> None:
        self.envs.close()


def record_video(
    video_recorder: VideoRecorder, algorithm: Algorithm, path: Path, seed: int, deterministic: bool, total_steps: int
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, film(video_recorder, algorithm, seed, deterministic, total_steps))


def film(
    video_recorder: VideoRecorder, algorithm: Algorithm, seed: int, deterministic: bool, total_steps: int
) -> bytes:
    """Return one episode as MP4."""
    # The encoder outlives a renderer that crashes, so it must not write into the run's folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        draft = Path(folder, "draft.mp4")
        with closing(video_recorder.envs(draft)) as envs:
            run_episodes(algorithm, envs, seed, 1, deterministic, total_steps)
        return draft.read_bytes()
