"""Warns of settings that are allowed, but have no effect or are unlikely to be meant."""

import logging
import math

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.settings import EpsilonGreedyKeys
from rltrain.callbacks.hooks import mentions
from rltrain.setup.plan import Plan

log = logging.getLogger("rltrain")

LARGE_ROLLOUT = 2**16
FEW_ROLLOUTS = 20
# The methods that only some algorithms call.
OVERRIDDEN = ("learning_reward", "compute_advantages", "build_networks", "loss", "critic_loss", "actor_loss", "learn")


def warn_of_settings(plan: Plan, typed: frozenset[str], in_sweep: bool) -> None:
    for warning in plan.algo.warnings(plan.settings.total_steps, plan.settings.network, plan.num_envs):
        log.warning("%s", warning)
    for name in plan.algo.own_keys:
        log.info("Your class declares and reads algo.%s, so rltrain does not apply it as well.", name)
    rise = plan.algo.applied("lr_warmup_steps")
    if rise and plan.algo.steps_before_learning() + rise > plan.settings.total_steps:
        log.warning("the run ends before the learning rate has risen to algo.lr. Lower algo.lr_warmup_steps.")
    rollout = plan.algo.horizon * plan.num_envs
    if 0 < rise <= (between_changes := plan.algo.horizon if plan.algo.is_offline else rollout):
        log.warning("algo.lr_warmup_steps has no effect, as the rate changes only every %s steps.", between_changes)
    if rollout >= LARGE_ROLLOUT and (rollouts := plan.settings.total_steps / rollout) < FEW_ROLLOUTS:
        log.warning(
            "total_steps allows only %s rollouts of %s steps. Raise it, or lower algo.horizon or env.num_envs.",
            math.ceil(rollouts),
            f"{rollout:,}",
        )
    # A whole config, such as a stored one, sets every key, so setting one shows no intent.
    if {"algo.kind", "algo.optimizer"} <= typed:
        return
    for key, reason in _unused_keys(plan, in_sweep).items():
        if any(f"{name}.".startswith(f"{key}.") for name in typed):
            log.warning("%s has no effect while %s.", key, reason)


def warn_of_own_algorithm(algorithm: Algorithm) -> None:
    """Warn of the methods, optimisers and parameters of a user's algorithm that training will never use."""
    for name in OVERRIDDEN:
        if hasattr(algorithm, name) and not mentions([algorithm], name):
            log.warning("%s.%s is never called: it belongs to another algorithm.", type(algorithm).__name__, name)
    optimizers = {name: value for name, value in vars(algorithm).items() if isinstance(value, torch.optim.Optimizer)}
    if optimizers and not any(mentions([algorithm], name) for name in ("backward", "zero_grad")):
        log.warning(
            "%s.%s is a torch optimiser, which rltrain never steps. Step it in your update, or use self.optimize.",
            type(algorithm).__name__,
            next(iter(optimizers)),
        )
    if optimizers and algorithm.context.ranks.count > 1:
        log.warning("a torch.optim optimiser's gradients are not averaged over ranks. Use self.optimize.")
    trained = {parameter for optimizer in algorithm.optimizers for parameter in optimizer.parameters}
    for optimizer in optimizers.values():
        trained |= {parameter for group in optimizer.param_groups for parameter in group["params"]}
    idle = [name for name, weight in algorithm.named_parameters() if weight.requires_grad and weight not in trained]
    if idle:
        log.warning(
            "no optimiser trains %s. Give it to self.optimize, or freeze it with requires_grad_(False).",
            ", ".join(dict.fromkeys(name.partition(".")[0] for name in idle)),
        )


def _unused_keys(plan: Plan, in_sweep: bool) -> dict[str, str]:
    """Return the keys that have no effect in this run, each with the reason."""
    settings = plan.settings
    algo = settings.algo
    unused = {f"algo.{key}": reason for key, reason in plan.algo.unused_keys().items()}
    unused |= {f"network.{key}": reason for key, reason in settings.network.unused_keys().items()}
    if plan.spaces.num_agents == 1:
        for_teams = ("network.agent_embedding", "algo.share_weights", "algo.team_value")
        unused |= dict.fromkeys(for_teams, "there is one agent")
    elif algo.get("share_weights") is False:
        unused["network.agent_embedding"] = "each agent has its own weights"
    if not plan.spaces.continuous:
        unused["algo.initial_log_std"] = "the actions are discrete"
    if not plan.algo.reads_critic_keys(has_state=plan.spaces.state_size > 0):
        unused["network.critic_keys"] = "no critic of its own reads the observation"
    has_one_network = isinstance(plan.algo, EpsilonGreedyKeys)  # a Q-network, which either key sets
    if not (plan.algo.has_critic_keys or has_one_network):
        unused["network.critic_hidden"] = f"{plan.algo.name} has no critic"
    roles = [settings.network.actor_hidden is not None, settings.network.critic_hidden is not None]
    if (any(roles) if has_one_network else all(roles)) and "embedding_size" not in algo:
        unused["network.hidden"] = "network.actor_hidden or network.critic_hidden replaces it in every network"
    if "buffer_size" not in algo:
        unused["network.memory.burn_in"] = f"{plan.algo.name} replays no sequences"
        unused["checkpoint.replay"] = f"{plan.algo.name} has no replay"
    if plan.algo.is_offline:
        for_training = ("env.reseed_every", "env.replay_actions")
        unused |= dict.fromkeys(for_training, f"{plan.algo.name} steps envs only to evaluate")
    if settings.env.num_envs != plan.num_envs:
        unused["env.num_envs"] = f"the simulator has {plan.num_envs} envs whatever it is asked for"
    if not settings.eval.episodes:
        unused |= dict.fromkeys(
            ("eval.kwargs", "eval.max_steps", "eval.deterministic", "eval.seed"), "eval.episodes is 0"
        )
    if settings.eval.count != settings.eval.episodes:
        unused["eval.episodes"] = "each scenario of eval.options is played once"
    if settings.env.backend == "batched":
        unused["env.reseed_every"] = "the simulator is batched"
    if settings.wrappers.get("sticky_actions") == {"probability": None} and settings.env.family != "atari":
        unused["wrappers.sticky_actions"] = "its probability is unset"
    if settings.init_from and not (algo.get("critic_warmup") or algo.get("anchor")):  # those set the noise afresh
        learned = ["algo.initial_log_std", "algo.noisy_sigma"] + (["algo.alpha"] if algo.get("learn_alpha") else [])
        unused |= dict.fromkeys(learned, "init_from gives the weights")
    if settings.cuda_graphs is True and not (plan.device.type == "cuda" and settings.compile):
        unused["cuda_graphs"] = "training is eager" if plan.device.type == "cuda" else f"the device is {plan.device}"
    if settings.precision == "tf32" and plan.device.type != "cuda":
        unused["precision"] = f"only a CUDA GPU has tf32, and the device is {plan.device}"
    if not in_sweep:
        unused |= dict.fromkeys(("jobs", "search.trials", "search.seeds"), "-m is not given")
    return unused
