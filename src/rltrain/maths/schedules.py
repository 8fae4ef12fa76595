"""Values that change over a run."""

import math

from torch import Tensor

KL_RATE_FACTOR = 1.5
KL_RATE_BOUNDS = (1e-5, 1e-2)


def is_learning_rate(name: str) -> bool:
    """Return whether the scheduled value of this name takes part in the warm-up."""
    return name == "lr" or name.endswith("_lr")


def scheduled_value(curve: str, start: float, final: float | None, progress: float) -> float:
    """Return the value at `progress`, from 0 to 1. Without a `final`, it ends at 0, or start / 100 if exponential."""
    progress = min(max(progress, 0.0), 1.0)
    if curve == "exponential":
        return start * (0.01 if final is None else final / start) ** progress
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[curve]
    return remaining * start + (1 - remaining) * (final or 0.0)


def adapt_rate(lr: Tensor, kl: Tensor, target: float) -> None:
    """Lower `lr` in place if `kl` is above twice the `target`, and raise it if `kl` is below half the `target`."""
    factor = 1 + (kl > 2 * target) * (1 / KL_RATE_FACTOR - 1) + (kl < target / 2) * (KL_RATE_FACTOR - 1)
    lr.copy_((lr * factor).clamp(*KL_RATE_BOUNDS))
