"""Warns of settings that are allowed, but have no effect or are unlikely to be meant."""

import logging

from rltrain.training.plan import Plan

log = logging.getLogger("rltrain")


def warn_of_doubts(plan: Plan, typed: frozenset[str], in_sweep: bool) -> None:
    for caution in plan.algo.cautions(plan.settings.total_steps):
        log.warning("%s", caution)
    if "algo.kind" in typed:  # a whole config, such as a stored one, names every key without meaning each
        return
    for key, reason in _idle_keys(plan, in_sweep).items():
        if any(each == key or each.startswith(f"{key}.") for each in typed):
            log.warning("%s has no effect while %s.", key, reason)


def _idle_keys(plan: Plan, in_sweep: bool) -> dict[str, str]:
    settings, algo = plan.settings, plan.settings.algo
    idle = {f"algo.{key}": reason for key, reason in plan.algo.idle_keys().items()}
    idle |= {f"network.{key}": reason for key, reason in settings.network.idle_keys().items()}
    if plan.spaces.num_agents == 1:
        idle |= dict.fromkeys(("network.agent_embedding", "algo.share_weights"), "there is one agent")
    elif algo.get("share_weights") is False:
        idle["network.agent_embedding"] = "each agent has its own weights"
    if "buffer_size" not in algo:
        idle["checkpoint.replay"] = f"{plan.algo.name} has no replay"
    if settings.wrappers.get("sticky_actions") == {"probability": None} and settings.env.family != "atari":
        idle["wrappers.sticky_actions"] = "its probability is unset"
    if settings.init_from:
        learned = ("algo.initial_log_std", "algo.noisy_sigma", *["algo.alpha"] * bool(algo.get("learn_alpha")))
        idle |= dict.fromkeys(learned, "init_from gives the weights")
    if not in_sweep:
        idle |= dict.fromkeys(("jobs", "search.trials", "search.seeds"), "-m is not given")
    return idle
