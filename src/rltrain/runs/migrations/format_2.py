"""Converts a run from format 2 to format 3.

It describes both formats itself and imports nothing from rltrain, so that later changes cannot affect it.
"""

import math
import re
from typing import Any

_NORMALIZERS = ("normalize_observation", "normalize_reward")
# What format 2 added to a variance, unless its normaliser was `scale_free`.
_FIXED_FLOOR = 1e-8


def convert_normalizers(config: dict[str, Any], checkpoint: dict[str, Any] | None) -> None:
    """Remove the `scale_free` switch, and add the variance floor that it chose to each normaliser's statistics."""
    wrappers = config.get("wrappers")
    for normalizer in _NORMALIZERS:
        options = wrappers.get(normalizer) if isinstance(wrappers, dict) else None
        is_scale_free = isinstance(options, dict) and options.pop("scale_free", False)
        if checkpoint:
            learners = [rank["learner"] for rank in checkpoint.get("ranks", [])]
            buffers = [learner["tensors"]["buffers"] for learner in learners if "tensors" in learner]
            for tensors in (checkpoint["weights"], *buffers):
                _add_floors(tensors, normalizer, is_scale_free)


def escape_variables(values: Any) -> Any:
    """Escape text that contains `${oc.env:`, which was literal and would now be an interpolation."""
    if isinstance(values, dict | list):
        for key in values if isinstance(values, dict) else range(len(values)):
            values[key] = escape_variables(values[key])
    is_marked = isinstance(values, str) and "${oc.env:" in values
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", values) if is_marked else values


def _add_floors(tensors: dict[str, Any], normalizer: str, is_scale_free: bool) -> None:
    for name in [name for name in tensors if name.startswith(f"{normalizer}.") and name.endswith(".variance")]:
        prefix = name.removesuffix("variance")
        variance = tensors[name]
        if is_scale_free:
            # The floor hid rounding errors in a constant input's variance, which is now exactly 0.
            rounding = (1e-5 * tensors[f"{prefix}mean"]) ** 2
            is_constant = (variance <= 0.01 * rounding) & (normalizer == "normalize_observation")
            floor = rounding * ~is_constant
            variance = variance * ~is_constant
        else:
            floor = variance.new_full(variance.shape, _FIXED_FLOOR)
        tensors[name] = variance + floor
        tensors[f"{prefix}floor"] = floor


def convert_policy(checkpoint: dict[str, Any]) -> None:
    """Add the fields that every checkpoint has, each with the value that keeps the run as it was."""
    checkpoint["spaces"]["scales_one_sided"] = False
    checkpoint |= {
        "row_step": checkpoint["steps"],
        "latest_episodes": [],
        "deterministic": checkpoint["config"]["eval"]["deterministic"],
        "baselines": {},
        "ladder": [],
        "largest_margin": 0.0,
        "scored_since": 0,
        "costs": {},
        "step_cap": 10_000,
        "has_endless_episodes": False,
        "cap_raises": 0,
        "changes": [],
    }
    if checkpoint.get("attributes"):
        checkpoint["attributes"] |= {"changed": [], "added": []}


def convert_training_state(checkpoint: dict[str, Any]) -> None:
    learner = checkpoint["learner"]
    learner["unreported"] = {}
    checkpoint["variables"] = {"checksums": {}, "changes": []}
    if learner["replay"] and "failed" in learner["replay"].get("sampler", {}):
        _convert_hindsight(learner["replay"]["sampler"])
    for rank in checkpoint["ranks"]:
        rank["hardware"] = {}
        if rank.get("callbacks"):
            rank["callbacks"]["set_by"] = {}
        rank["compiler"] = {"eager": {}, "traces": {}}
        rank["collector"]["rewards"] = [0.0, 0.0]
        _forget_sticky_fingerprints(rank["collector"]["envs"])
        for env in rank["collector"]["envs"]:
            if tally := env.get("start", {}).get("tally"):
                tally["best_success"] = tally["running"][0] * math.nan


def _forget_sticky_fingerprints(envs: list[dict[str, Any]]) -> None:
    """wrappers.sticky_actions had a class of its own, so the checksums of its attributes can no longer match."""
    for env in envs:
        if any(name.startswith("StickyActions.") for name in env.get("fingerprint") or ()):
            env["fingerprint"] = None


def _convert_hindsight(state: dict[str, Any]) -> None:
    """Replace the hindsight sampler's flags with the distances from the goal at which episodes have ended."""
    failed, ended, went_past = (state.pop(name) for name in ("failed", "ended_at_goal", "went_past_goal"))
    numbers = {
        "nearest_going_on": 0 if went_past else math.inf,
        "farthest_going_on": 0,
        "farthest_success": -math.inf,
        "farthest_ending": 0 if ended and not went_past else -math.inf,
        "endings_at_goal": 0,
        "endings_elsewhere": 0,
        "has_terminated": bool(ended or failed.any()),
        "is_overruled": 0,
    }
    like = ended.double()
    state |= {name: like.new_tensor([number]) for name, number in numbers.items()}
    state["reward_products"] = like.new_zeros(3, 3)
    state["ending_gap"] = failed.float().fill_(math.nan).masked_fill(failed, math.inf)


def convert_idle_steps(checkpoint: dict[str, Any], chunks: Any) -> None:
    """An idle step was marked in the observation, as an absent agent is. Replay now has a column "valid" for it."""
    if not checkpoint["spaces"].get("has_idle_steps"):
        return
    for rank in checkpoint["ranks"]:
        rank["collector"]["observation"].pop("alive", None)
    replay = checkpoint["learner"]["replay"]
    is_recurrent = checkpoint["config"]["network"]["memory"] is not None
    for chunk in replay["storage"]["rings"]["steps"]["chunks"] if replay and is_recurrent else ():
        columns = chunks.get(chunk[2])
        del columns["next_alive"]
        chunk[2] = chunks.put({"valid" if name == "alive" else name: column for name, column in columns.items()})


def add_absent_entries(checkpoint: dict[str, Any]) -> None:
    """Add empty records of the user's callbacks, attributes, code and dataset."""
    checkpoint.setdefault("attributes", None)
    checkpoint.setdefault("data", None)
    if checkpoint.get("code") is None:
        checkpoint["code"] = {}
        checkpoint["env_caveats"] = ["the release that saved it recorded too little to tell that the env is as it was"]
    for rank in checkpoint.get("ranks", []):
        rank.setdefault(
            "callbacks", {"states": {}, "logged": {}, "failed_hook": None, "has_lent_algorithm": False, "set_by": {}}
        )


def drop_oversampling(config: dict[str, Any], checkpoint: dict[str, Any] | None) -> None:
    """Remove SIL's `imitation_oversample`, and the checksum of the settings that included it."""
    algo = config.get("algo")
    if not isinstance(algo, dict) or algo.pop("imitation_oversample", None) is None:
        return
    if attributes := (checkpoint or {}).get("attributes"):
        checksums = attributes["checksums"]
        attributes["checksums"] = {name: checksums[name] for name in checksums if not name.endswith(".settings")}
