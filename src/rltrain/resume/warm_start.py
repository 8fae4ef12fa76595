"""`init_from`: a new run that starts with another's actions and values."""

import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from rltrain.checkpoint.store import find_start
from rltrain.config.keys import assign, lookup
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.learner.learner import Learner, first_mismatch
from rltrain.runs.folder import RunFolder
from rltrain.spaces.agents import Spaces
from rltrain.spaces.serialization import spaces_from_json

log = logging.getLogger("rltrain")

# Keys that change what the same weights compute.
_MEANING_OF_WEIGHTS = (
    "network.activation",
    "network.layer_norm",
    "network.actor_keys",
    "network.critic_keys",
    "algo.squash",
    "algo.value_rescaling",
)
_RANGE_OF_ATOMS = ("algo.value_min", "algo.value_max")
# Keys that only change the shapes of the weights.
_SHAPES = (
    "network.hidden",
    "network.agent_embedding",
    "algo.gsde",
    "algo.share_torso",
    "algo.critic_hidden",
    "algo.critic_layers",
    "algo.critic_heads",
    "algo.discriminator_hidden",
    "algo.embedding_size",
    "algo.policy_checkpoints",
    "algo.atoms",
    "algo.quantiles",
    "algo.mixing_width",
    "algo.hypernetwork_hidden",
)
# These make one algorithm another, so they are inherited only under the same name.
_VARIANT = ("algo.categorical", "algo.dueling", "algo.noisy", "algo.num_critics", "algo.share_weights", "algo.critic")
# A preset's values for these assume that rewards are normalised, or that they are not.
_TIED_TO_REWARD_SCALE = ("algo.normalize_advantage", "algo.alpha", "algo.return_range", "algo.loss")


def inherit_settings(source: dict[str, Any], settings: RunSettings, explicit_keys: frozenset[str]) -> RunSettings:
    """The settings with the network and the built-in wrappers of the checkpoint `source`, except as typed.

    Nothing is inherited that names code, since that would run what another's folder chooses.
    """
    config = source["config"]
    keys = [*_MEANING_OF_WEIGHTS, *_RANGE_OF_ATOMS, *_SHAPES]
    if config["algo"]["name"] == settings.algo["name"]:
        keys += _VARIANT
    if "network.name" not in explicit_keys and not RunSettings.parse(config).network.is_custom:
        keys += ["network.name", "network.encoder", "network.memory"]
    is_normalized = {"normalize_reward" in stack for stack in (config["wrappers"], settings.wrappers)}
    if len(is_normalized) > 1 and not explicit_keys & {"wrappers", "wrappers.normalize_reward"}:
        keys += _TIED_TO_REWARD_SCALE
    own = settings.model_dump()
    values = {key: lookup(config, key) for key in keys if _both_have(key, config, own)}
    if "wrappers" not in explicit_keys:
        values["wrappers"] = _inherited_stack(config["wrappers"], settings)
    overruled = [key for key in explicit_keys if any(f"{key}.".startswith(f"{inherited}.") for inherited in values)]
    for key, value in [*values.items(), *((key, lookup(settings.model_dump(), key)) for key in sorted(overruled))]:
        assign(own, key, value)
    return RunSettings.parse(own)


def _both_have(key: str, config: dict[str, Any], own: dict[str, Any]) -> bool:
    section, name = key.split(".")
    return name in config[section] and name in own[section]


def _inherited_stack(stack: dict[str, Any], settings: RunSettings) -> dict[str, Any]:
    """The source's entries in their order. A user's own wrapper keeps its place if this run names it too."""
    own = {name: options for name, options in settings.wrappers.items() if "_target_" in options}
    if missing := [name for name, options in stack.items() if "_target_" in options and name not in own]:
        log.warning("init_from was trained with wrappers.%s, which this run has only if you give it.", missing[0])
    return {name: dict(options) for name, options in stack.items() if name not in missing} | own


def spaces_to_keep(source: dict[str, Any]) -> Spaces | None:
    """The source's, if a new run would scale its actions in another way."""
    spaces = spaces_from_json(source["spaces"])
    return spaces if replace(spaces, scales_one_sided=True).misfit(spaces) else None


@contextmanager
def explaining_mismatch(source: dict[str, Any] | None, settings: RunSettings) -> Iterator[None]:
    """Begin a refusal with its likely cause, where the checkpoint `source` has another env or another algorithm."""
    try:
        yield
    except InputError as error:
        if source is None:
            raise
        both = RunSettings.parse(source["config"]), settings
        there, here = (f"{each.algorithm_name} on {each.env.id}" for each in both)
        if there == here:
            raise
        start = str(settings.init_from)
        config = RunFolder(find_start(start)[0].folder.parent).config_file
        recipe = shlex.join([f"+experiment={config}", f"init_from={start}"])
        raise InputError(
            f"{start} was trained with {there}, but this run is {here}. "
            f"To train on with that run's settings: rltrain {recipe}\n{error}"
        ) from error


def take_weights(source: dict[str, Any], learner: Learner, settings: RunSettings) -> None:
    """Take the parts that both runs have, such as the actor-critic of a PPO run for GAIL."""
    algorithm = learner.algorithm
    weights = source["weights"]
    own = algorithm.state_dict()
    start = f"init_from={settings.init_from}"
    parts = {name.partition(".")[0] for name in weights} & {name.partition(".")[0] for name in own}
    if not parts - {"normalize_observation", "normalize_reward"}:
        raise InputError(f"{start} holds another kind of algorithm, with no network in common.")
    needed = {name for name in (*own, *weights) if name.partition(".")[0] in parts | {"normalize_observation"}}
    if mismatch := first_mismatch(needed, weights, own):
        name, there, here = mismatch
        raise InputError(
            f"{start} does not fit: {name} is {there} there and {here} here. Use the same network, wrappers and spaces."
        )
    if misfit := algorithm.spaces.misfit(spaces_from_json(source["spaces"]), only_weights=True):
        raise InputError(f"{start} does not fit: {misfit}.")
    for key in (*_MEANING_OF_WEIGHTS, *(_RANGE_OF_ATOMS if settings.algo.get("categorical") else ())):
        if (there := lookup(source["config"], key)) != (here := lookup(settings.model_dump(), key)):
            raise InputError(f"{start} does not fit: {key} is {there} there and {here} here.")
    if ":" in (kind := source["config"]["algo"]["kind"]) and kind != settings.algo["kind"]:
        log.warning(
            "%s was trained with the algorithm %s, but this run uses %s. To use that one again, add algo.kind=%s.",
            *(settings.init_from, kind, settings.algorithm_name, kind),
        )
    algorithm.load_state_dict({name: weights[name] for name in needed}, strict=False)
    if source["attributes"] and learner.attributes:
        learner.attributes.load_own_arrays(source["attributes"], [value for value, _ in algorithm.schedules.values()])
