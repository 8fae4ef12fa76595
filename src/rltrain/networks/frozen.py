"""Implements `network.freeze`: finds the weights that it names, and holds them and their statistics still."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.errors import InputError, suggest
from rltrain.maths.normalizers import Moments
from rltrain.networks.custom_encoder import CustomEncoder
from rltrain.networks.factory import Networks
from rltrain.networks.inputs import Inputs
from rltrain.networks.layers import MLP
from rltrain.networks.q_networks import QNetwork

PARTS = ("encoder", "hidden", "actor", "critic")
# These are the attributes under which the algorithms keep the networks of each role.
_ACTOR = (
    *("network.actor_torso", "network.memories.actor", "network.head"),
    *("actor", "actor_encoder", "log_std", "embeddings", "torso", "head", "q"),
)
_CRITIC = (
    *("network.critic_torso", "network.memories.critic", "network.attention", "network.value_head"),
    *("critic", "critics", "value", "mixer"),
)
# A normaliser that has no statistics yet would give only zeros, so it stands still after this many observations.
OBSERVATIONS_TO_FIT = 1000


def freeze_weights(algorithm: nn.Module, entries: Sequence[str]) -> list[Tensor]:
    """Freeze the weights that the entries name, among those built so far. Return the ones that were not frozen yet."""
    named = {weight for entry in entries for weight in _weights_named(algorithm, entry)}
    return [weight.requires_grad_(False) for weight in named if weight.requires_grad]


def hold_statistics(algorithm: nn.Module, networks: Networks, is_warm_start: bool) -> None:
    """Check the entries against a finished algorithm, and stop the statistics that its frozen layers depend on."""
    frozen: set[Tensor] = set()
    for entry in networks.settings.freeze:
        if not (weights := _weights_named(algorithm, entry)):
            raise InputError(_explain_unknown(algorithm, entry))
        frozen |= weights
    if not any(weight.requires_grad for weight in algorithm.parameters()):
        raise InputError("network.freeze leaves no weight to learn. Freeze fewer parts.")
    modules = list(_frozen_modules(algorithm, frozen))
    for module in modules:
        vars(module)["keeps_statistics"] = True
    layers = {module for module in modules if list(module.parameters(recurse=False))}
    for moments in _normalizers_feeding(algorithm, layers, networks):
        moments.final_count = 1 if is_warm_start else OBSERVATIONS_TO_FIT


def _weights_named(algorithm: nn.Module, entry: str) -> set[Tensor]:
    """Return the weights of a part, or else those whose dotted name has a run of whole words that fits the pattern."""
    by_name = dict(algorithm.named_parameters(remove_duplicate=False))
    if entry not in PARTS:
        return {weight for name, weight in by_name.items() if fnmatchcase(f".{name}.", f"*.{entry}.*")}

    def under(*attributes: str) -> set[Tensor]:
        prefixes = tuple(f"{attribute}." for attribute in attributes)
        return {weight for name, weight in by_name.items() if f"{name}.".startswith(prefixes)}

    actor = under(*_ACTOR)
    if getattr(algorithm, "actor_encoder", True) is None:  # so the actor reads the critics' encoder
        actor |= under("critics.encoder")
    critic = under(*_CRITIC) - actor
    if entry in ("actor", "critic"):
        return actor if entry == "actor" else critic
    # A further network, such as a discriminator, starts untrained, unless its encoder is the user's own.
    eligible = (actor | critic) or set(by_name.values())
    encoders = _encoders(algorithm)
    eligible |= _weights_of([encoder for encoder in encoders if isinstance(encoder, CustomEncoder)])
    in_encoders = _weights_of(encoders) & eligible
    if entry == "encoder" and in_encoders:
        return in_encoders
    return _weights_of(list(_hidden_layers(algorithm))) & eligible - in_encoders


def _weights_of(modules: Sequence[nn.Module]) -> set[Tensor]:
    return {weight for module in modules for weight in module.parameters()}


def _encoders(algorithm: nn.Module) -> list[nn.Module]:
    return [module for module in algorithm.modules() if isinstance(getattr(module, "inputs", None), Inputs)]


def _hidden_layers(algorithm: nn.Module) -> Iterator[nn.Module]:
    for module in algorithm.modules():
        if isinstance(module, MLP):
            yield from (child for child in module.children() if child is not module.output)
        elif isinstance(module, QNetwork):
            yield from (*module.layers[:-1], *module.value_layers[:-1])


def _explain_unknown(algorithm: nn.Module, entry: str) -> str:
    names = [name for name, weight in algorithm.named_parameters() if weight.requires_grad]
    layers = list(dict.fromkeys(name.removesuffix(".weight").removesuffix(".bias") for name in names))
    parts = [part for part in PARTS if _weights_named(algorithm, part)]
    shown = ", ".join(layers if len(layers) <= 12 else [*layers[:6], "...", *layers[-6:]])
    return (
        f"network.freeze: no weight belongs to {entry}. {suggest(entry, parts)} "
        f"You can also give any piece of a layer's name, with * as a wildcard: {shown}."
    )


def _frozen_modules(module: nn.Module, frozen: Collection[Tensor], parent_is_frozen: bool = False) -> Iterator[Any]:
    """Yield the modules in which every weight is frozen. One that has no weights follows its parent."""
    weights = list(module.parameters())
    is_frozen = all(weight in frozen for weight in weights) if weights else parent_is_frozen
    if is_frozen:
        yield module
    for child in module.children():
        yield from _frozen_modules(child, frozen, is_frozen)


def _normalizers_feeding(algorithm: nn.Module, layers: set[nn.Module], networks: Networks) -> list[Moments]:
    """Return the statistics that the input of one of these layers depends on.

    An encoder may pass a vector around its frozen backbone, so each statistic is shifted to see what it reaches.
    """
    statistics = list(networks.normalizer.by_name.values())
    encoders = [encoder for encoder in _encoders(algorithm) if layers.intersection(encoder.modules())]
    follows_encoder = layers.difference(*(encoder.modules() for encoder in encoders))
    if not statistics or follows_encoder or any(encoder.copies != 1 for encoder in encoders):
        return statistics
    spaces = networks.spaces
    observation = {name: torch.ones_like(torch.as_tensor(field)) for name, field in spaces.blank(2).items()}

    def inputs_after_shifting(shifted: Moments | None) -> list[Tensor]:
        for moments in statistics:
            moments.mean.fill_(-1.0 if moments is shifted else 0.0)
            moments.variance.fill_(1.0)
        seen: list[Tensor] = []
        hooks = [layer.register_forward_pre_hook(lambda _, given: seen.extend(_tensors_in(given))) for layer in layers]
        for encoder in encoders:
            encoder(observation)
        for hook in hooks:
            hook.remove()
        return seen

    saved = {name: value.clone() for name, value in networks.normalizer.state_dict().items()}
    with torch.no_grad():
        plain = inputs_after_shifting(None)
        feeding = [each for each in statistics if not all(map(torch.equal, plain, inputs_after_shifting(each)))]
    networks.normalizer.load_state_dict(saved)
    return feeding


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict | tuple | list):
        return [
            tensor for part in (value.values() if isinstance(value, dict) else value) for tensor in _tensors_in(part)
        ]
    return [value] if isinstance(value, Tensor) else []
