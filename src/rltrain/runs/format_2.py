"""Converts a run from format 2 to format 3.

It spells out both formats itself, and calls nothing that follows today's, so later changes cannot reach it.
"""

from typing import Any

_NORMALIZERS = ("normalize_observation", "normalize_reward")
# What format 2 added to a variance, unless its normaliser was `scale_free`.
_FIXED_FLOOR = 1e-8


def convert_normalizers(config: dict[str, Any], checkpoint: dict[str, Any] | None) -> None:
    """The `scale_free` switch goes, and each normaliser's statistics gain the floor that it stood for."""
    wrappers = config.get("wrappers")
    for normalizer in _NORMALIZERS:
        options = wrappers.get(normalizer) if isinstance(wrappers, dict) else None
        is_scale_free = isinstance(options, dict) and options.pop("scale_free", False)
        if checkpoint:
            ranks = [rank["learner"] for rank in checkpoint.get("ranks", [])]
            for tensors in (checkpoint["weights"], *(own["tensors"]["buffers"] for own in ranks if "tensors" in own)):
                _add_floors(tensors, normalizer, is_scale_free)


def _add_floors(tensors: dict[str, Any], normalizer: str, is_scale_free: bool) -> None:
    for name in [name for name in tensors if name.startswith(f"{normalizer}.") and name.endswith(".variance")]:
        prefix = name.removesuffix("variance")
        variance = tensors[name]
        if is_scale_free:
            # Its floor hid the rounding in a constant's variance. That is now exactly 0, and the input has no effect.
            rounding = (1e-5 * tensors[f"{prefix}mean"]) ** 2
            is_constant = (variance <= 0.01 * rounding) & (normalizer == "normalize_observation")
            floor = rounding * ~is_constant
            variance = variance * ~is_constant
        else:
            floor = variance.new_full(variance.shape, _FIXED_FLOOR)
        tensors[name] = variance + floor
        tensors[f"{prefix}floor"] = floor


def add_fields(checkpoint: dict[str, Any], is_resuming: bool) -> None:
    """Each gets the value that continues the run as it was."""
    if "learner" in checkpoint:
        checkpoint["learner"]["unreported"] = {}
    if "spaces" in checkpoint:
        checkpoint["spaces"]["scales_one_sided"] = False
    for rank in checkpoint.get("ranks", ()) if is_resuming else ():
        for env in rank["collector"].get("envs", ()):
            if tally := env.get("start", {}).get("tally"):
                tally["best_success"] = tally["running"][0] * float("nan")
