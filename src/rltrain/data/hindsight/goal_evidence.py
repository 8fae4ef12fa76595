"""Infers from real steps what `compute_reward` and `compute_terminated` do not say about an env's goals.

Each class keeps its state as a dict of CPU tensors, which is saved with the replay buffer.
"""

import math

import numpy as np
import torch

from rltrain.data.hindsight.goal_steps import GoalSteps
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors

# An env is rejected only on the evidence of at least this many frames or terminations.
ENOUGH_FRAMES = 500
ENOUGH_ENDINGS = 20
# Two gaps count as equal if their ratio is above this.
EQUAL_RATIO = 0.999


def _numbers(**values: float) -> Tensors:
    return {name: torch.tensor([value], dtype=torch.float64, device="cpu") for name, value in values.items()}


class RewardFit:
    """Fits the env's reward as scale · `compute_reward` + a term that does not depend on the goal."""

    def __init__(self) -> None:
        # This holds the sums of the pairwise products of 1, the computed reward x and the paid reward y.
        self.state = {"reward_products": torch.zeros(3, 3, dtype=torch.float64, device="cpu")}
        self.products = self.state["reward_products"].numpy()

    @property
    def frames(self) -> int:
        return int(self.products[0, 0])

    def add(self, computed: np.ndarray, paid: np.ndarray) -> None:
        values = np.stack([np.ones_like(paid), computed, paid])
        self.products += values @ values.T

    def scale(self) -> float:
        """Return the scale if y = x, y = a·x or y = a·x + b fits exactly, and otherwise 1."""
        (count, x, y), (_, xx, xy), (_, _, yy) = self.products.tolist()
        if xx - 2 * xy + yy <= 1e-10 * yy or not xx:
            return 1.0
        if xy > 0 and yy - xy * xy / xx <= 1e-10 * yy:
            return xy / xx
        variance = xx - x * x / count
        if variance <= 1e-10 * xx:
            return 1.0
        slope = (xy - x * y / count) / variance
        unexplained = yy - y * y / count - slope**2 * variance
        if slope > 0 and unexplained <= 1e-10 * yy:
            return slope
        # The reward cannot be relabelled if nine tenths of the variance of y − x follows the goal.
        if count >= ENOUGH_FRAMES and (slope - 1) ** 2 * variance > max(9 * unexplained, 1e-6 * variance):
            raise InputError(
                "the env's step pays a reward that depends on the goal in another way than its compute_reward does, "
                "so algo.her cannot relabel it. Make compute_reward return the whole reward, with any other term "
                "passed through info."
            )
        return 1.0


class TerminationRule:
    """Infers how near to its goal an episode ends, in terms of the gap that `GoalSteps.compute` returns.

    A termination is due to the goal if it is a success, or if its gap is smaller than that of any continuing step.
    """

    def __init__(self, capacity: int) -> None:
        self.state = _numbers(
            nearest_going_on=math.inf,
            farthest_going_on=0,
            farthest_success=-math.inf,
            farthest_ending=-math.inf,
            endings_at_goal=0,
            endings_elsewhere=0,
            has_terminated=0,
            is_overruled=0,  # whether an episode continued where compute_terminated said that it ends
        )
        self.stats = {name: tensor.numpy() for name, tensor in self.state.items()}
        # This is the gap of each termination that compute_terminated did not predict, or infinity for a failure.
        self.state["ending_gap"] = torch.full((capacity,), torch.nan, device="cpu")
        self.ending_gap = self.state["ending_gap"].numpy()

    def _declared(self, steps: GoalSteps, goal: np.ndarray) -> np.ndarray:
        # Calling an unbatched compute_terminated is slow, so it is skipped until the env has terminated once.
        return steps.compute_terminated(goal, bool(self.stats["has_terminated"])) & (not self.stats["is_overruled"])

    def add(
        self,
        indices: np.ndarray,
        steps: GoalSteps,
        gap: np.ndarray,
        terminated: np.ndarray,
        done: np.ndarray,
        success: np.ndarray,
    ) -> None:
        """Learn from real steps. `gap` is [steps, frames], the rest are [steps], and `success` is NaN if unknown."""
        stats = self.stats
        continued = steps.is_played.copy()
        continued[np.arange(len(done)), steps.last_frame] = ~done
        if terminated.any():
            stats["has_terminated"][:] = 1
        declared = self._declared(steps, steps.desired)
        if (declared & continued).any():
            stats["is_overruled"][:] = 1
        _keep_max(stats["farthest_going_on"], gap[continued])
        nearest = 0 if (success[~done] == 1).any() else gap[continued].min(initial=math.inf)
        nearest = stats["nearest_going_on"][0] = min(stats["nearest_going_on"][0], nearest)

        gap = steps.at_last_frame(gap)
        ended = terminated & ~steps.at_last_frame(declared)
        self.ending_gap[indices] = np.where(ended, np.where(success == 0, np.inf, gap), np.nan)
        gaps = self.ending_gap[indices]
        if ended.any():
            _keep_max(stats["farthest_success"], gap[ended & (success == 1)])
            stats["endings_at_goal"] += (gaps == 0).sum()
            stats["endings_elsewhere"] += (gaps > 0).sum()
        if not nearest:
            stats["farthest_ending"][:] = -math.inf
        else:
            limit = EQUAL_RATIO * nearest
            if stats["farthest_ending"] >= limit and stats["farthest_ending"] > stats["farthest_success"]:
                stats["farthest_ending"][:] = -math.inf
                gaps = self.ending_gap
            _keep_max(stats["farthest_ending"], np.append(gaps[gaps < limit], stats["farthest_success"]))
        if ended.any():
            self._check_that_the_gap_decides()

    def _check_that_the_gap_decides(self) -> None:
        stats = self.stats
        if stats["endings_at_goal"] + stats["endings_elsewhere"] < ENOUGH_ENDINGS:
            return
        only_sometimes = not stats["nearest_going_on"] and not stats["endings_elsewhere"]
        at_any_gap = 0 < EQUAL_RATIO * stats["farthest_going_on"] <= stats["farthest_ending"]
        if only_sometimes or at_any_gap:
            raise InputError(
                "this env's episodes end at their goal, but its reward does not show when, so algo.her cannot tell "
                "whether another goal would end one. Give the env a compute_terminated(achieved, desired, info)."
            )

    def for_goal(
        self, indices: np.ndarray, steps: GoalSteps, goal: np.ndarray, gap: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each frame would have ended its episode under `goal`, and whether that is uncertain."""
        (farthest,), (nearest,) = self.stats["farthest_ending"], self.stats["nearest_going_on"]
        is_near = gap <= farthest
        is_far = gap >= EQUAL_RATIO * nearest
        ends = self._declared(steps, goal) | (is_near & ~is_far)
        ends[np.arange(len(gap)), steps.last_frame] |= self.ending_gap[indices] > farthest
        is_uncertain = (is_near == is_far) & ~ends & (farthest >= 0)
        return ends & steps.is_played, is_uncertain & steps.is_played


def _keep_max(bound: np.ndarray, values: np.ndarray) -> None:
    bound[0] = max(bound[0], values.max(initial=-math.inf))
