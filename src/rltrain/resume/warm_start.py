"""Implements `init_from`, which starts a new run from the weights of another run's checkpoint."""

import logging
import shlex
from dataclasses import replace
from typing import Any

from rltrain.config.keys import ABSENT, assign, find, lookup
from rltrain.config.request import Request
from rltrain.config.resume_rules import SHAPE_KEYS, VARIANT_KEYS
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.learner.learner import Learner, first_mismatch
from rltrain.resume.actor_transfer import (
    actor_values,
    does_not_fit,
    fine_tuning_values,
    needs_fine_tuning,
    start_anchor,
    take_actor,
    takes_only_actor,
)
from rltrain.runs.folder import RunFolder
from rltrain.spaces.agents import Spaces
from rltrain.spaces.resizing import sized_like
from rltrain.spaces.serialization import spaces_from_json

log = logging.getLogger("rltrain")

# These keys change what the same weights compute.
_MEANING_OF_WEIGHTS = (
    "network.activation",
    "network.layer_norm",
    "network.actor_keys",
    "network.critic_keys",
    "network.picks",
    "network.attention_heads",
    "algo.squash",
    "algo.value_rescaling",
)
_ATTENTION = ("network.entity_width", "network.attention_layers")
_RANGE_OF_ATOMS = ("algo.value_min", "algo.value_max")
_SHAPES = (
    "network.hidden",
    "network.image_features",
    "network.agent_embedding",
    "algo.critic_heads",
    *(f"algo.{key}" for key in SHAPE_KEYS),
)
_CRITIC_WIDTHS = ("network.critic_hidden", "algo.critic_hidden")  # two names for one setting
_OF_CRITIC = ("network.hidden", "network.critic_hidden", "network.critic_keys")  # where the actor has actor_hidden
# A preset's values for these keys assume that rewards are normalised, or that they are not.
_TIED_TO_REWARD_SCALE = ("algo.normalize_advantage", "algo.alpha", "algo.return_range", "algo.loss")


def inherit_settings(source: dict[str, Any], settings: RunSettings, explicit_keys: frozenset[str]) -> RunSettings:
    """Return the settings with the network and built-in wrappers of the checkpoint `source`, but for explicit keys.

    No value that names code is inherited, since someone else's folder must not choose what runs.
    """
    config = source["config"]
    only_actor = takes_only_actor(source, settings)
    keys = [*_MEANING_OF_WEIGHTS, *_RANGE_OF_ATOMS, *_SHAPES, "network.actor_hidden", "network.critic_hidden"]
    keys += _ATTENTION
    if explicit_keys.intersection(_CRITIC_WIDTHS):
        keys = [key for key in keys if key not in _CRITIC_WIDTHS]
    if config["algo"]["name"] == settings.algo["name"]:
        keys += [f"algo.{key}" for key in VARIANT_KEYS]
    if "network.name" not in explicit_keys and not RunSettings.parse(config).network.is_custom:
        keys += ["network.name", "network.encoder", "network.memory"]
    is_normalized = {"normalize_reward" in stack for stack in (config["wrappers"], settings.wrappers)}
    if only_actor:
        keys = [key for key in keys if key.startswith("network.") and key not in _OF_CRITIC]
    elif len(is_normalized) > 1 and not explicit_keys & {"wrappers", "wrappers.normalize_reward"}:
        keys += _TIED_TO_REWARD_SCALE
    requested = settings.model_dump()
    inherited = {key: lookup(config, key) for key in keys if ABSENT not in (find(config, key), find(requested, key))}
    if "wrappers" not in explicit_keys:
        inherited["wrappers"] = _inherited_stack(config["wrappers"], settings)
        if only_actor:  # the new critic learns from rewards on the scale that its own defaults expect
            inherited["wrappers"].pop("normalize_reward", None)
            inherited["wrappers"] |= {
                name: own for name, own in settings.wrappers.items() if name == "normalize_reward"
            }
    if only_actor:
        inherited |= actor_values(source, settings, explicit_keys)
    if fine_tunes := needs_fine_tuning(source, settings):
        inherited |= fine_tuning_values(source, settings)
    overruling = [key for key in sorted(explicit_keys) if any(f"{key}.".startswith(f"{name}.") for name in inherited)]
    merged = settings.model_dump()
    for key, value in [*inherited.items(), *((key, lookup(requested, key)) for key in overruling)]:
        assign(merged, key, value)
    return RunSettings.parse(merged).with_algo_checked() if fine_tunes else RunSettings.parse(merged)


def _inherited_stack(stack: dict[str, Any], settings: RunSettings) -> dict[str, Any]:
    """Return the source's wrappers in their order. A user's wrapper keeps its place only if this run names it too."""
    custom = {name: options for name, options in settings.wrappers.items() if "_target_" in options}
    if missing := [name for name, options in stack.items() if "_target_" in options and name not in custom]:
        log.warning("init_from was trained with wrappers.%s, which this run has only if you give it.", missing[0])
    return {name: dict(options) for name, options in stack.items() if name not in missing} | custom


def spaces_to_keep(source: dict[str, Any]) -> Spaces | None:
    """Return the source's spaces if a new run would scale its actions in another way, and otherwise None."""
    spaces = spaces_from_json(source["spaces"])
    return spaces if replace(spaces, scales_one_sided=True).misfit(spaces) else None


def warn_of_other_task(source: dict[str, Any], folder: RunFolder, request: Request) -> None:
    """Warn if the run has another env or algorithm than the checkpoint `source`, and the user may not mean that."""
    trained = RunSettings.parse(source["config"])
    there = f"{trained.algorithm_name} on {trained.env.id}"
    here = f"{request.settings.algorithm_name} on {request.settings.env.id}"
    drops_class = trained.has_own_algorithm and trained.algorithm_name != request.settings.algorithm_name
    if drops_class or (there != here and not request.explicit_keys >= {"algo.name", "env.id"}):
        recipe = shlex.join([f"+experiment={folder.config_file}", f"init_from={request.settings.init_from}"])
        message = "%s was trained with %s, but this run is %s. To train on with that run's settings: rltrain %s"
        log.warning(message, folder.path, there, here, recipe)


def take_weights(source: dict[str, Any], learner: Learner, settings: RunSettings) -> None:
    """Load the source's weights, or only those of its actor if the two algorithms have different critics."""
    only_actor = takes_only_actor(source, settings)
    if only_actor:
        take_actor(source, learner.algorithm, settings)
    else:
        _take_common_networks(source, learner, settings)
        start_anchor(learner.algorithm)
    _check_meaning(source, learner, settings, only_actor)


def _take_common_networks(source: dict[str, Any], learner: Learner, settings: RunSettings) -> None:
    """Load the networks that both runs have, such as the actor-critic of a PPO run for GAIL."""
    algorithm = learner.algorithm
    weights = source["weights"]
    new_weights = algorithm.state_dict()
    parts = {name.partition(".")[0] for name in weights} & {name.partition(".")[0] for name in new_weights}
    if not parts - {"normalize_observation", "normalize_reward"}:
        raise does_not_fit(settings, "it holds another kind of algorithm, with no network in common")
    needed = {name for name in (*new_weights, *weights) if name.partition(".")[0] in parts | {"normalize_observation"}}
    if mismatch := first_mismatch(needed, weights, new_weights):
        name, there, here = mismatch
        raise does_not_fit(
            settings, f"{name} is {there} there and {here} here. Use the same network, wrappers and spaces"
        )
    algorithm.load_state_dict({name: weights[name] for name in needed}, strict=False)
    if source["attributes"] and learner.attributes:
        learner.attributes.load_own_arrays(source["attributes"], [value for value, _ in algorithm.schedules.values()])


def _check_meaning(source: dict[str, Any], learner: Learner, settings: RunSettings, only_actor: bool) -> None:
    """Refuse spaces and settings under which the same weights would compute something else."""
    algorithm = learner.algorithm
    trained = sized_like(spaces_from_json(source["spaces"]), algorithm.spaces)
    if misfit := algorithm.spaces.misfit(trained, only_weights=True):
        raise InputError(f"init_from={settings.init_from} does not fit: {misfit}.")
    for key in (*_MEANING_OF_WEIGHTS, *(_RANGE_OF_ATOMS if settings.algo.get("categorical") else ())):
        if only_actor and (key in _OF_CRITIC or key.startswith("algo.")):
            continue
        if (there := lookup(source["config"], key)) != (here := lookup(settings.model_dump(), key)):
            raise does_not_fit(settings, f"{key} is {there} there and {here} here")
