"""How far a run has come, and how well it has done. Every checkpoint holds it."""

from dataclasses import dataclass, field
from typing import Any

from rltrain.config.settings import TRAINING_SCORE
from rltrain.runs.metrics import Row


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    eval_return: float | None = None
    eval_step: int | None = None
    score: float | None = None  # the latest value of `metric`
    metric: str = "return"
    gives_success: bool = False  # whether any training episode has mentioned it
    # With no evaluation: the metric's sum over the training episodes since the last score, and their number.
    unscored: list[float] = field(default_factory=lambda: [0.0, 0.0])
    unevaluated_row: Row | None = None  # this step's metrics, while its evaluation is still to be done
    inexact_resumes: list[dict[str, Any]] = field(default_factory=list)  # the step and the reason of each

    def count_toward_score(self, row: Row, metric: str) -> None:
        if (value := row.get(f"episode/{metric}")) is not None:
            total, count = self.unscored
            self.unscored = [total + value * row["episode/count"], count + row["episode/count"]]

    def take_training_score(self) -> Row:
        total, count = self.unscored
        self.unscored = [0.0, 0.0]
        return {TRAINING_SCORE: total / count} if count else {}
