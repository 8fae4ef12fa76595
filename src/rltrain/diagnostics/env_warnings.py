"""Warns of env settings that have no effect."""

import logging

from rltrain.setup.plan import Plan

log = logging.getLogger("rltrain")


def warn_of_env_settings(plan: Plan, typed: frozenset[str]) -> None:
    settings = plan.settings
    spaces = plan.spaces
    # A whole config, such as a stored one, sets every key, so setting one shows no intent.
    if {"algo.kind", "env.reseed_every", "env.replay_actions", "env.timeout_seconds"} <= typed:
        return
    is_timed = settings.env.backend in ("parallel", "async") or settings.eval.video
    if "env.timeout_seconds" in typed and not is_timed:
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
