"""Fits the general defaults of a replay algorithm to the number of envs, which a simulator may choose for itself."""

from collections.abc import Collection
from typing import Any

from rltrain.algorithms.extensions.fine_tuning import radius_of_short_run
from rltrain.config.automatic import LONGEST_WARM_UPS
from rltrain.config.settings import RunSettings

# With one update for each of a thousand envs' steps, the simulator would stand idle, and its steps are cheap.
MOST_UPDATES_PER_BATCH_OF_STEPS = 16
LARGEST_BATCH = 2048
# The warm-up and the buffer hold at least these many steps of each env.
WARM_UP_DEPTH = 8
BUFFER_DEPTH = 256


def values_for_many_envs(settings: RunSettings, num_envs: int, explicit_keys: Collection[str]) -> dict[str, Any]:
    """Return the keys to change. Those that the user or a tuned preset has set stay, and a second call changes none."""
    algo = settings.algo
    has_many_envs = num_envs > MOST_UPDATES_PER_BATCH_OF_STEPS
    if not (settings.has_general_defaults and settings.algorithm().learns_from_replay and has_many_envs):
        return {}
    longest_warm_up = int(LONGEST_WARM_UPS["warmup_steps"] * settings.total_steps)
    values = {
        "updates_per_step": min(algo["updates_per_step"], MOST_UPDATES_PER_BATCH_OF_STEPS / num_envs),
        "batch_size": max(algo["batch_size"], min(2 ** (num_envs.bit_length() - 2), LARGEST_BATCH)),
        "warmup_steps": max(algo["warmup_steps"], min(WARM_UP_DEPTH * num_envs, longest_warm_up)),
        "buffer_size": max(algo["buffer_size"], min(BUFFER_DEPTH * num_envs, settings.total_steps)),
    }
    if "teacher_steps" in algo:  # the teacher should finish an episode in every env
        longest = int(LONGEST_WARM_UPS["teacher_steps"] * settings.total_steps)
        values["teacher_steps"] = max(algo["teacher_steps"], min(BUFFER_DEPTH * num_envs, longest))
    if "target_every" in algo and "algo.updates_per_step" not in explicit_keys:
        # The target network then moves after as many updates as it would with one env.
        values["target_every"] = round(algo["target_every"] * algo["updates_per_step"] / values["updates_per_step"])
    if algo.get("anchor") and "algo.updates_per_step" not in explicit_keys:
        values |= radius_of_short_run(algo, settings.total_steps * values["updates_per_step"])
    return {f"algo.{key}": value for key, value in values.items() if f"algo.{key}" not in explicit_keys}
