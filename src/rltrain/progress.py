"""How far a run has come, and how well it has scored. Every checkpoint holds these fields, under these names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rltrain.config.changes import Change
from rltrain.config.settings import TRAINING_SCORE
from rltrain.envs.episode_table import EpisodeTable
from rltrain.envs.vector import Episode
from rltrain.runs.metrics import Row

DEFAULT_STEP_CAP = 10_000
LATEST_EPISODES = 20


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    eval_return: float | None = None
    eval_step: int | None = None
    score: float | None = None  # the latest value of `metric`
    metric: str = "return"
    costs: dict[str, float] = field(default_factory=dict)  # those that `constraints` limit, measured with the score
    gives_success: bool = False  # whether the info of any training episode has reported success
    # The metric's sum over the training episodes since the last score, and their count, for runs that do not evaluate.
    unscored: list[float] = field(default_factory=lambda: [0.0, 0.0])
    unevaluated_row: Row | None = None  # this step's metrics, while its evaluation is still to be done
    inexact_resumes: list[dict[str, Any]] = field(default_factory=list)  # the step and the reason of each such resume
    changes: list[Change] = field(default_factory=list)  # the settings that resumes have changed
    row_step: int = 0  # the step of the latest logged row
    latest_episodes: list[list[Any]] = field(default_factory=list)  # from training, each as an Episode's fields
    deterministic: bool = True  # whether the latest evaluation scored greedy actions, and not sampled ones
    baselines: dict[str, Row] = field(default_factory=dict)  # the scores of the baselines that have been played
    # A game's rating comes from playing these earlier policies. Each has its "steps", "rating" and "weights".
    ladder: list[dict[str, Any]] = field(default_factory=list)
    largest_margin: float = 0.0  # the win that counts as a whole point toward a rating
    scored_since: int = 0  # scores from before this step were measured in another way
    # The limit on an evaluation episode's steps, where neither the env nor eval.max_steps gives one.
    step_cap: int = DEFAULT_STEP_CAP
    has_endless_episodes: bool = False  # whether evaluation has given up waiting for one to end
    cap_raises: int = 0  # how often `step_cap` has grown after it had cut episodes short

    def note_training_episodes(self, episodes: Sequence[Episode]) -> None:
        latest = [list(episode) for episode in episodes[-LATEST_EPISODES:]]
        self.latest_episodes = [*self.latest_episodes, *latest][-LATEST_EPISODES:]
        self.make_room_for(episodes)

    def make_room_for(self, episodes: Sequence[Episode]) -> None:
        """Raise the step cap above the lengths of these episodes, which have ended by themselves."""
        if (longest := int(EpisodeTable.of(episodes).length.max(initial=0))) < self.step_cap:
            return
        self.step_cap = 2 * longest
        if self.has_endless_episodes:
            self.cap_raises += 1
            self.start_scoring_afresh()

    def start_scoring_afresh(self) -> None:
        """Stop comparing new scores with the earlier ones."""
        self.scored_since = 0 if self.eval_step is None else self.eval_step + 1
        self.baselines = {}
        self.ladder = []
        self.largest_margin = 0.0
        self.unscored = [0.0, 0.0]

    def count_toward_score(self, row: Row, metric: str) -> None:
        if (value := row.get(f"episode/{metric}")) is not None:
            total, count = self.unscored
            self.unscored = [total + value * row["episode/count"], count + row["episode/count"]]

    def take_training_score(self) -> Row:
        total, count = self.unscored
        self.unscored = [0.0, 0.0]
        return {TRAINING_SCORE: total / count} if count else {}
