"""Builds evaluation's own envs, plays episodes on them, and records videos."""

import logging
import math
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.collection.actor import Actor, BatchScriptActor, RandomActor, StandIn
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import find_source
from rltrain.envs.backends.sync import SyncSource
from rltrain.envs.batched.filming import Film
from rltrain.envs.batched.vector import BatchedEnvs
from rltrain.envs.restore.history import TRIAL_SEED
from rltrain.envs.scripts.script import Script
from rltrain.envs.vector import Episode, VectorEnv
from rltrain.envs.video import VideoRecorder
from rltrain.errors import InputError, RunError
from rltrain.evaluation.episodes import Match, run_episodes
from rltrain.evaluation.step_cap import has_fixed_cap, play_to_the_end
from rltrain.games.matches import Duel, Lineup, play_games
from rltrain.games.players import Player
from rltrain.learner.resizing import resized
from rltrain.progress import Progress
from rltrain.seeding import derive_seed
from rltrain.setup.env_setup import evaluation_factory
from rltrain.spaces.agents import Spaces
from rltrain.spaces.resizing import sized_like
from rltrain.system.global_random import global_randomness

log = logging.getLogger("rltrain")

# Unless it is listed as a baseline, the random policy may use this share of the run's steps, or RANDOM_STEPS if more.
RANDOM_SHARE = 0.1
RANDOM_STEPS = 20_000
# Each lineup plays only a few dozen games, and an env that has finished its share plays on in vain.
MOST_GAMES_AT_ONCE = 16


def check_fits(spaces: Spaces, trained: Spaces) -> Spaces:
    if misfit := spaces.misfit(sized_like(trained, spaces)):
        raise InputError(
            f"the policy does not fit the env that evaluates it: {misfit}. "
            "That env's kwargs and wrappers must leave the spaces as they are."
        )
    return spaces


def actor_for(algorithm: Actor | None, script: Script | None, envs: VectorEnv, seed: int) -> Actor:
    """Return the actor for one match: the algorithm, or else the script's, or else the random one."""
    if algorithm is not None:
        return resized(algorithm, envs.spaces) if isinstance(algorithm, Algorithm) else algorithm
    if script is None:
        return RandomActor(envs.spaces, derive_seed(seed, "acting"))
    return BatchScriptActor(envs) if isinstance(envs, BatchedEnvs) else StandIn(envs.spaces)


class Evaluator:
    """Plays evaluations for one trained policy with `spaces`, or for a `script`, or for the random policy.

    The env's spaces are compared with the policy's, unless it is built `as_in_training`.
    """

    def __init__(
        self,
        settings: RunSettings,
        spaces: Spaces | None,
        threads: int,
        device: str,
        as_in_training: bool = False,
        script: Script | None = None,
        players: tuple[Script, ...] = (),
    ) -> None:
        self.settings = settings.eval
        self.total_steps = settings.total_steps
        self.device = torch.device(device)
        factory = replace(evaluation_factory(settings, spaces, device, script), players=players)
        backend = settings.env.backend
        if any(each and each.given is not None for each in (script, *players)) and backend == "parallel":
            backend = "sync"  # an object from Python may not survive pickling
        # A script, scenarios or the cap on an episode's steps can rule out a source that training uses.
        source = find_source(backend, factory) or SyncSource
        self.num_envs = min(source.evaluation_envs or settings.env.num_envs or 1, self.settings.count)
        self.num_envs = min(self.num_envs, MOST_GAMES_AT_ONCE) if settings.env.opponents else self.num_envs
        self.factory = replace(factory, num_envs=self.num_envs)
        self.open_source = partial(source, threads=threads, timeout=settings.env.timeout_seconds)
        with global_randomness(self.factory.seed):
            self.source = self.open_source(self.factory, spaces=spaces if as_in_training else None)
        with closing(self.source):
            if spaces:
                check_fits(self.source.spaces, spaces)
            self._build()
        self.has_warned = False
        self.film: Film | None = None

    def _build(self) -> None:
        with global_randomness(self.factory.seed):
            self.envs = self.source.build(self.num_envs)
        self.is_open = True
        try:
            self.initial_fingerprints = self._fingerprints()
        except BaseException:
            self.close()
            raise
        self.is_unused = True

    def _fingerprints(self) -> list[dict[str, int]]:
        if self.factory.is_bundled or self.source.backend == "batched":  # its state_dict resets a simulator
            return []
        with global_randomness(self.factory.seed):
            self.envs.set_progress(self.total_steps, self.total_steps)
            self.envs.reset(TRIAL_SEED)
        return self.envs.fingerprints()

    def _fresh_envs(self, cap: int | None) -> VectorEnv:
        """Return envs with this step cap. They are rebuilt if they kept state that could affect a later score."""
        if cap != self.factory.step_cap:
            self.close()
            self.factory = replace(self.factory, step_cap=cap)
            with global_randomness(self.factory.seed):
                self.source = self.open_source(self.factory, spaces=self.source.spaces)
        elif self.is_open and not self.is_unused and self._fingerprints() != self.initial_fingerprints:
            self.close()
        if not self.is_open:
            self._build()
        self.is_unused = False
        return self.envs

    def match(self, seed: int, deterministic: bool = True) -> Match:
        return Match(seed, self.settings.count, self.total_steps, deterministic)

    def evaluate(
        self, algorithm: Actor | Lineup | None, match: Match, progress: Progress, may_film: bool = True
    ) -> list[Episode]:
        """Play one evaluation. `progress` holds what is known about the lengths of episodes, and is updated.

        With `eval.video`, a simulator's first episode is left in `self.film`.
        """
        self.film = None

        def play(cap: int | None, give_up_at: int | None) -> list[Episode]:
            envs = self._fresh_envs(cap)
            if may_film and self.factory.is_filmed and isinstance(envs, BatchedEnvs) and not self.film:
                self.film = envs.start_film()
            return _play(algorithm, self.factory.script, envs, replace(match, give_up_at=give_up_at))

        episodes, cap = play_to_the_end(play, self.factory.step_cap, self.settings.max_steps, progress)
        if not self.has_warned and any(episode.length == cap for episode in episodes):
            log.warning("Evaluation stopped episodes at its cap of %s steps (eval.max_steps).", f"{cap:,}")
            self.has_warned = True
        return episodes

    def duel(self, player: Player, opponent: Player, seed: int, progress: Progress, share: float = 1.0) -> Duel:
        """Play this `share` of `eval.episodes` games, divided among the seats. Each seat plays every scenario."""
        seats = len(self.source.spaces.seats)
        deals = self.settings.count if self.settings.options else math.ceil(share * self.settings.count / seats)
        match = replace(self.match(seed), episodes=deals)
        lineups = ([player if each == seat else opponent for each in range(seats)] for seat in range(seats))
        return Duel([self.evaluate(Lineup(players, self.device), match, progress) for players in lineups])

    def try_random_policy(self, seed: int, progress: Progress) -> list[Episode]:
        """Play random actions. The result is empty if episodes last too long, or if the env fails on those actions."""
        cap = self.factory.step_cap
        envs = self._fresh_envs(cap if has_fixed_cap(cap, self.settings.max_steps) else progress.step_cap)
        match = replace(self.match(seed), budget=max(RANDOM_STEPS, int(RANDOM_SHARE * self.total_steps)))
        try:
            episodes = run_episodes(actor_for(None, None, envs, seed), envs, match)
        except (InputError, RunError):
            log.debug("The random policy has no score, because the env failed.", exc_info=True)
            self.close()
            return []
        if self.source.backend == "batched":  # it has no fingerprint that would show whether these episodes changed it
            self.close()
        return episodes

    def close(self) -> None:
        """Close the envs. A later evaluation builds them again."""
        if self.is_open:
            self.is_open = False
            self.envs.close()


def _play(algorithm: Actor | Lineup | None, script: Script | None, envs: VectorEnv, match: Match) -> list[Episode]:
    if not isinstance(algorithm, Lineup):
        return run_episodes(actor_for(algorithm, script, envs, match.seed), envs, match)
    envs.set_progress(match.total_steps, match.total_steps)
    return play_games(algorithm, envs, match.seed, match.episodes, match.give_up_at)


def film(video_recorder: VideoRecorder, algorithm: Actor | Lineup | None, match: Match) -> bytes:
    """Play the match's first episode, and return it as an MP4 file."""
    # The encoder outlives a renderer that crashes, so it must not write into the run's folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        draft = Path(folder, "draft.mp4")
        with closing(video_recorder.envs(draft)) as envs:
            _play(algorithm, video_recorder.script, envs, replace(match, episodes=1))
        return draft.read_bytes()
