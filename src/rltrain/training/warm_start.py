"""`init_from`: a new run that starts from another's weights."""

from typing import Any

from rltrain.algorithms.base import Algorithm
from rltrain.config.keys import lookup
from rltrain.config.request import Request
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.training.learner import first_mismatch

# Keys that change what the same weights compute.
_MEANING_OF_WEIGHTS = (
    "network.activation",
    "network.layer_norm",
    "network.actor_keys",
    "network.critic_keys",
    "algo.squash",
)
# A preset may set these, and may have set others when the source was trained.
_INHERITED = ("network.hidden", "network.activation", "network.layer_norm", "algo.squash")
_NORMALIZER = "wrappers.normalize_observation"


def with_network_of(source: dict[str, Any], settings: RunSettings, request: Request) -> RunSettings:
    """The settings with the network and observation normaliser of the checkpoint `source`, except as typed."""
    config = source["config"]
    typed = request.typed - request.automatic
    has_squash = "squash" in config["algo"] and "squash" in settings.algo
    keys = [key for key in _INHERITED if key not in typed and (has_squash or key != "algo.squash")]
    if not any(key == "wrappers" or key.startswith(_NORMALIZER) for key in typed):
        keys.append(_NORMALIZER)
    return settings.changed({key: lookup(config, key) for key in keys})


def take_weights(source: dict[str, Any], algorithm: Algorithm, settings: RunSettings) -> None:
    """Take the parts that both runs have, such as the actor-critic of a PPO run for GAIL."""
    weights = source["weights"]
    own = algorithm.state_dict()
    start = f"init_from={settings.init_from}"
    parts = {name.partition(".")[0] for name in weights} & {name.partition(".")[0] for name in own}
    needed = {name for name in (*own, *weights) if name.partition(".")[0] in parts | {"normalize_observation"}}
    if not parts - {"normalize_observation", "normalize_reward"}:
        raise InputError(f"{start} holds another kind of algorithm, with no network in common.")
    if mismatch := first_mismatch(needed, weights, own):
        name, there, here = mismatch
        raise InputError(
            f"{start} does not fit: {name} is {there} there and {here} here. Use the same network, wrappers and spaces."
        )
    for key in _MEANING_OF_WEIGHTS:
        if (there := lookup(source["config"], key)) != (here := lookup(settings.model_dump(), key)):
            raise InputError(f"{start} does not fit: {key} is {there} there and {here} here.")
    algorithm.load_state_dict({name: weights[name] for name in needed}, strict=False)
