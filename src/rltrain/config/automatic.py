"""Fits an algorithm's values to a run's budget, its number of envs and its network."""

import math
from typing import Any

# The keys that may be `auto`. They are settled when a run starts, and stored.
AUTOMATIC_KEYS = ("horizon", "batch_size", "normalize_advantage", "value_coef")
# The longest that each kind of warm-up may be, as a share of the budget.
LONGEST_WARM_UPS = {"warmup_steps": 0.25, "random_steps": 0.25, "teacher_steps": 0.1}

SMALLEST_BATCH = 128
MOST_MINIBATCHES = 16


def with_values(algo: dict[str, Any], total_steps: int, num_envs: int, shares_layers: bool = False) -> dict[str, Any]:
    """Return the algorithm's keys, with a value in place of each `auto`."""
    algo = dict(algo)
    # In layers that actor and critic share, the value loss would otherwise drown the policy's.
    if algo.get("normalize_advantage") == "auto":
        algo["normalize_advantage"] = shares_layers
    if algo.get("value_coef") == "auto":
        algo["value_coef"] = 0.1 if shares_layers else 0.5
    if algo.get("horizon") == "auto":
        algo["horizon"] = _horizon(total_steps, num_envs, has_epochs="epochs" in algo)
    if algo.get("batch_size") == "auto":
        # A horizon that is no number is left for the schema to refuse.
        horizon = algo["horizon"] if isinstance(algo.get("horizon"), int | float) else 0
        algo["batch_size"] = max(SMALLEST_BATCH, int(horizon * num_envs) // MOST_MINIBATCHES)
    return algo


def _horizon(total_steps: int, num_envs: int, has_epochs: bool) -> int:
    """Return a power of two. A short run needs many updates, and a long one gains more from larger rollouts."""
    if has_epochs:
        rollout = min(max(total_steps / 200, 512), total_steps / 16, 4096)
        shortest = 16
    else:  # A2C takes one gradient step for each rollout
        rollout = min(max(total_steps / 4000, 32), 512)
        shortest = 4
    return max(shortest, 2 ** round(math.log2(rollout / num_envs)))


def shorter_warm_ups(algo: dict[str, Any], total_steps: int) -> dict[str, int]:
    """Return new values, by dotted key, for the warm-ups that would take too much of the budget."""
    longest = {key: max(1, int(share * total_steps)) for key, share in LONGEST_WARM_UPS.items()}
    return {f"algo.{key}": steps for key, steps in longest.items() if (algo.get(key) or 0) > steps}
