"""Warns of env settings that have no effect, and of observations that are likely to be misread."""

import logging
import shlex

from rltrain.spaces.nested import key_of
from rltrain.spaces.observations import Arrays
from rltrain.training.plan import Plan

log = logging.getLogger("rltrain")

# Bytes that stay this low are codes, and all but vanish when divided by 255.
LARGEST_CODE = 16


def warn_of_env_settings(plan: Plan, typed: frozenset[str]) -> None:
    settings = plan.settings
    spaces = plan.spaces
    # A whole config, such as a stored one, names every key without meaning each.
    if {"algo.kind", "env.reseed_every", "env.replay_actions", "env.timeout_seconds"} <= typed:
        return
    if "env.timeout_seconds" in typed and settings.env.backend != "async" and not settings.eval.video:
        log.warning(
            "env.timeout_seconds has no effect while env.backend is %s. To catch a hang, use env.backend=async.",
            settings.env.backend,
        )
    only_images = all(part.kind == "image" for parts in spaces.observations for part in parts)
    normalizes = "normalize_observation" in settings.wrappers and any(key.startswith("wrappers") for key in typed)
    if normalizes and only_images and not (spaces.state_size or spaces.extra_size):
        log.warning(
            "wrappers.normalize_observation has no effect on images. If these are no pixels, set "
            "env.observation_kind=grid."
        )


def warn_of_faint_parts(plan: Plan, observation: Arrays) -> None:
    """`observation` is the envs' first."""
    for part in plan.spaces.observations[0]:
        is_normalized = part.kind == "vector" and "normalize_observation" in plan.settings.wrappers
        highest = float(observation[part.field][:, 0].max())
        if part.full_scale == 255 and 0 < highest <= LARGEST_CODE and not is_normalized:
            setting = f"{{{key_of(part.path)}:grid}}" if part.path else "grid"
            log.warning(
                "%s is divided by 255, but begins no higher than %g. If it holds codes, start again with %s.",
                part.name,
                highest,
                shlex.quote(f"env.observation_kind={setting}"),
            )
