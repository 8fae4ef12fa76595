"""Builds evaluation's own envs, plays episodes on them, and records videos."""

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
from rltrain.envs.batched.filming import Film
from rltrain.envs.batched.vector import BatchedEnvs
from rltrain.envs.vector import Episode, VectorEnv
from rltrain.envs.video import VideoRecorder
from rltrain.errors import InputError, RunError
from rltrain.evaluation.episodes import run_episodes, run_random_episodes
from rltrain.evaluation.step_cap import has_fixed_cap, play_to_the_end
from rltrain.progress import Progress
from rltrain.setup.env_setup import evaluation_factory
from rltrain.spaces.agents import Spaces
from rltrain.system.global_random import global_randomness

log = logging.getLogger("rltrain")

# The random policy plays as many episodes as an evaluation, up to this many.
MOST_RANDOM_EPISODES = 20
# It may use this share of the run's total steps, or RANDOM_STEPS if that is more.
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
    """Plays evaluations for a policy with `spaces`. Unless the envs are `as_in_training`, their spaces are checked."""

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
        self.film: Film | None = None

    def _build(self) -> None:
        with global_randomness(self.factory.seed):
            self.envs = self.source.build(self.num_envs)
        try:
            self.initial_fingerprints = self._fingerprints()
        except BaseException:
            self.envs.close()
            raise
        self.is_unused = True
        self.needs_rebuild = False

    def _fingerprints(self) -> list[dict[str, int]]:
        if self.factory.is_bundled or self.source.backend == "batched":  # its state_dict resets a simulator
            return []
        with global_randomness(self.factory.seed):
            self.envs.set_progress(self.total_steps, self.total_steps)
            self.envs.reset(0)
        return self.envs.fingerprints()

    def _fresh_envs(self, cap: int | None) -> VectorEnv:
        """Return envs with this step cap. They are rebuilt if they kept state that could affect a later score."""
        if cap != self.factory.step_cap:
            self.envs.close()
            self.factory = replace(self.factory, step_cap=cap)
            with global_randomness(self.factory.seed):
                self.source = self.open_source(self.factory, spaces=self.source.spaces)
            self._build()
        elif self.needs_rebuild or (not self.is_unused and self._fingerprints() != self.initial_fingerprints):
            self.envs.close()
            self._build()
        self.is_unused = False
        return self.envs

    def evaluate(
        self, algorithm: Algorithm, seed: int, deterministic: bool, progress: Progress, may_film: bool = True
    ) -> list[Episode]:
        """Play one evaluation. `progress` holds what is known about the lengths of episodes, and is updated.

        With `eval.video`, a simulator's first episode is left in `self.film`.
        """
        self.film = None

        def play(cap: int | None, give_up_at: int | None) -> list[Episode]:
            envs = self._fresh_envs(cap)
            if may_film and self.factory.is_filmed and isinstance(envs, BatchedEnvs) and not self.film:
                self.film = envs.start_film()
            count = self.settings.episodes
            return run_episodes(algorithm, envs, seed, count, deterministic, self.total_steps, give_up_at)

        episodes, cap = play_to_the_end(play, self.factory.step_cap, self.settings.max_steps, progress)
        if not self.has_warned and any(episode.length == cap for episode in episodes):
            log.warning("Evaluation stopped episodes at its cap of %s steps (eval.max_steps).", f"{cap:,}")
            self.has_warned = True
        return episodes

    def evaluate_random_policy(self, seed: int, progress: Progress) -> list[Episode]:
        """Play random actions. The result is empty if episodes last too long, or if the env fails on those actions."""
        cap = self.factory.step_cap
        envs = self._fresh_envs(cap if has_fixed_cap(cap, self.settings.max_steps) else progress.step_cap)
        # A simulator has no fingerprint that would show whether these episodes changed it.
        self.needs_rebuild = self.source.backend == "batched"
        episodes = min(self.settings.episodes, MOST_RANDOM_EPISODES)
        budget = max(RANDOM_STEPS, int(RANDOM_SHARE * self.total_steps))
        try:
            return run_random_episodes(envs, seed, episodes, self.total_steps, budget)
        except (InputError, RunError):
            log.debug("The random policy has no score, because the env failed.", exc_info=True)
            self.needs_rebuild = True
            return []

    def close(self) -> None:
        self.envs.close()


def film(
    video_recorder: VideoRecorder, algorithm: Algorithm, seed: int, deterministic: bool, total_steps: int
) -> bytes:
    """Play one episode, and return it as an MP4 file."""
    # The encoder outlives a renderer that crashes, so it must not write into the run's folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        draft = Path(folder, "draft.mp4")
        with closing(video_recorder.envs(draft)) as envs:
            run_episodes(algorithm, envs, seed, 1, deterministic, total_steps)
        return draft.read_bytes()
