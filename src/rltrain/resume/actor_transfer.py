"""Implements `init_from` across algorithms: the new run takes the other's actor, and builds a critic of its own."""

import math
from typing import Any

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.extensions.constraints import Multiplier
from rltrain.algorithms.extensions.fine_tuning import Anchor, radius_of_short_run
from rltrain.algorithms.lookup import find_algorithm, possible_extensions, settings_class
from rltrain.algorithms.on_policy.base import OnPolicy
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import first_mismatch, load_weights
from rltrain.networks.targets import Targets
from rltrain.runtime.ranks import Ranks
from rltrain.spaces.serialization import spaces_from_json
from rltrain.state.attributes import Attributes

CPU = torch.device("cpu")

# A trained actor explores with less noise than a new one, and takes smaller steps.
LOG_STD = -1.5
ALPHA = 0.005
ENTROPY_PER_DIMENSION = -2.0
ACTOR_LR = 1.75e-4
TARGET_KL = 0.02
CRITIC_WARMUP_ROLLOUTS = 10
CRITIC_WARMUP_SHARES = (0.05, 0.2)  # those rollouts take at least and at most these shares of the run
REPLAY_WARMUP_STEPS = 256
# A new critic sees only a few steps ahead, and would trade the policy's future for them. These make it look further.
N_STEP = 5
TAU = 0.02


def takes_only_actor(source: dict[str, Any], settings: RunSettings) -> bool:
    """Return whether both runs have an actor, but are algorithms with different critics.

    The source's class is not imported if it is a user's, so such a run can only give its weights by their names.
    """
    trained = RunSettings.parse(source["config"])
    if trained.has_own_algorithm:
        return False
    classes = [find_algorithm(run.algo["kind"]) for run in (trained, settings)]
    if any(kind.actor_weights is Algorithm.actor_weights for kind in classes):
        return False
    there, here = (next(base for base in kind.__mro__ if base.__module__.startswith("rltrain.")) for kind in classes)
    if there is here:
        is_variant = trained.algo["name"] != settings.algo["name"]  # as DDPG is of TD3
        return is_variant and trained.algo.get("num_critics") != settings.algo.get("num_critics")
    return not (issubclass(there, OnPolicy) and issubclass(here, OnPolicy))


def actor_values(source: dict[str, Any], settings: RunSettings, explicit_keys: frozenset[str]) -> dict[str, Any]:
    """Return, by dotted key, the values that give this run an actor like the source's."""
    network = source["config"]["network"]
    widths = network["hidden"] if network["actor_hidden"] is None else network["actor_hidden"]
    values: dict[str, Any] = {} if "network.hidden" in explicit_keys else {"network.actor_hidden": widths}
    if issubclass(find_algorithm(settings.algo["kind"]), OnPolicy):
        trained = _build_source(source, settings)
        squashes = trained.actor_weights().squashes and trained.spaces.continuous
        values |= {"algo.squash": squashes, "algo.gsde": False, "algo.initial_log_std": LOG_STD}
    return values


def needs_fine_tuning(source: dict[str, Any], settings: RunSettings) -> bool:
    """Return whether this run is the first in which the actor follows this kind of critic."""
    trained = RunSettings.parse(source["config"])
    if trained.has_own_algorithm or settings.algorithm().only_imitates:
        return False
    return trained.algorithm().only_imitates or takes_only_actor(source, settings)


def fine_tuning_values(source: dict[str, Any], settings: RunSettings) -> dict[str, Any]:
    """Return, by dotted key, the values with which this run does not begin by destroying its actor.

    Applying them twice changes nothing, since a run that died before it saved starts again from its stored values.
    """
    algo = settings.algo
    extensions = possible_extensions(settings_class({"kind": algo["kind"]}))
    values: dict[str, Any] = {}
    if "critic_warmup" in extensions:
        parsed = settings.algorithm()
        rollout = parsed.horizon * (settings.env.num_envs or parsed.default_num_envs)
        shortest, longest = (share * settings.total_steps for share in CRITIC_WARMUP_SHARES)
        values["algo.critic_warmup"] = math.ceil(min(max(CRITIC_WARMUP_ROLLOUTS * rollout, shortest), longest))
        values |= {"algo.lr": min(algo["lr"], ACTOR_LR), "algo.critic_lr": algo["critic_lr"] or algo["lr"]}
        if "target_kl" in algo and algo["lr_schedule"] != "adaptive":
            values["algo.target_kl"] = min(algo["target_kl"] or math.inf, TARGET_KL)
    if "anchor" in extensions:
        values |= {"algo.anchor": True, "algo.random_steps": 0}
        values["algo.warmup_steps"] = min(algo["warmup_steps"], REPLAY_WARMUP_STEPS)
        radius = radius_of_short_run(algo, settings.total_steps * algo["updates_per_step"])
        values |= {f"algo.{key}": value for key, value in radius.items()}
        values |= {"algo.n_step": max(algo["n_step"], N_STEP), "algo.tau": max(algo["tau"], TAU)}
        if algo.get("learn_alpha"):
            values["algo.alpha"] = min(algo["alpha"], ALPHA)
            if (spaces := spaces_from_json(source["spaces"])).continuous:
                values["algo.target_entropy"] = ENTROPY_PER_DIMENSION * spaces.action_size
    return values


def _build_source(source: dict[str, Any], settings: RunSettings) -> Algorithm:
    """Build the source's algorithm with its weights. Any encoder of a user's is the one that this run names."""
    trained = RunSettings.parse(source["config"])
    if trained.network.is_custom:
        if trained.network.encoder != settings.network.encoder:
            raise does_not_fit(settings, f"its encoder is {trained.network.encoder}, so name that here too")
        trained = trained.changed({"network.kwargs": settings.network.kwargs})
    algorithm = build_algorithm(trained, spaces_from_json(source["spaces"]), CPU, Ranks(), training=False)
    load_weights(algorithm, source["weights"])
    if source["attributes"] and trained.network.is_custom:
        Attributes(algorithm, CPU).load_own_arrays(source["attributes"], [])
    return algorithm


def take_actor(source: dict[str, Any], algorithm: Algorithm, settings: RunSettings) -> None:
    """Copy the source's actor, its observation normaliser and the price of each common limit into `algorithm`."""
    trained = _build_source(source, settings)
    given, own = trained.actor_weights(), algorithm.actor_weights()
    if isinstance(algorithm, OnPolicy) and algorithm.spaces.continuous and own.squashes != given.squashes:
        raise does_not_fit(settings, f"its actor needs algo.squash={str(given.squashes).lower()}")
    prefix = "normalize_observation."
    weights = given.by_name() | trained.normalize_observation.state_dict(prefix=prefix)
    targets = own.by_name() | algorithm.normalize_observation.state_dict(prefix=prefix)
    for name in weights.keys() & targets.keys():
        if weights[name].dim() > 1 and weights[name].shape == targets[name][:1].shape:
            weights[name] = weights[name].expand_as(targets[name])  # every agent starts from the shared weights
    if mismatch := first_mismatch({*weights, *targets}, weights, targets):
        raise does_not_fit(settings, "the actor's {} is {} there and {} here".format(*mismatch))
    for name, weight in weights.items():
        targets[name].copy_(weight)
    for name, multiplier in algorithm.named_children():
        if isinstance(multiplier, Multiplier) and hasattr(trained, name):
            multiplier.load_state_dict(getattr(trained, name).state_dict())
    if settings.network.is_custom:
        Attributes(own.encoder, algorithm.context.device).load_own_arrays(Attributes(given.encoder, CPU).save(), [])
    if own.log_std_layer:
        for name, value in (given.log_std_layer or {"weight": torch.tensor(0), "bias": torch.tensor(LOG_STD)}).items():
            own.log_std_layer[name].copy_(value)
    if isinstance(target_networks := getattr(algorithm, "targets", None), Targets) and target_networks.averaged:
        target_networks.update(1.0)
    start_anchor(algorithm, given.squashes)


def start_anchor(algorithm: Algorithm, squashes: bool = True) -> None:
    for term in algorithm.extensions.loss_terms:
        if isinstance(term, Anchor):
            term.start_here(squashes)


def does_not_fit(settings: RunSettings, reason: str) -> InputError:
    """Explain why `init_from` cannot be used. A teacher needs only the same env, so that is the remedy."""
    remedy = f"replace init_from with algo.teacher={settings.init_from}"
    if settings.algorithm().is_offline:
        remedy = f"train with algo=distill algo.teacher={settings.init_from}"
    return InputError(f"init_from={settings.init_from} does not fit: {reason}. To learn from any policy, {remedy}.")
