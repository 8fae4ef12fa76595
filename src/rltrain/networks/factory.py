"""Chooses encoders and observation keys, and builds the networks that an algorithm asks for."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from rltrain.errors import InputError
from rltrain.networks.custom_encoder import CustomEncoder
from rltrain.networks.encoders import NATURE_MIN_SIDE, Encoder, is_small_grid
from rltrain.networks.entities import AttentionEncoder
from rltrain.networks.inputs import Inputs, ObservationNormalizer
from rltrain.networks.layers import MLP, Nonlinearity
from rltrain.networks.picks import PickingMLP
from rltrain.networks.settings import CNNS, NetworkSettings
from rltrain.spaces.agents import Spaces
from rltrain.spaces.kinds import MIN_MAP_SIDE, PICTURE_SIDE, check_keys
from rltrain.spaces.nested import key_of
from rltrain.spaces.observations import Keys, ObservationPart

# Observation keys with these names, such as critic, critic_obs and privileged_state, are hidden from the actor.
PRIVILEGED = re.compile(r"privileged|critic(?![a-z])", re.IGNORECASE)
LARGEST_UNPOOLED = 24  # cells on a side

AnyEncoder = Encoder | AttentionEncoder | CustomEncoder


def choose_encoder(name: str, spaces: Spaces) -> str:
    """Resolve `auto`, and refuse an encoder that does not fit the observations."""
    if spaces.sets and name in ("mlp", *CNNS):
        raise InputError(f"network {name} cannot read {spaces.sets[0].part.name} as a set. Use network=attention.")
    if name == "attention" and not spaces.sets:
        raise InputError(
            "network attention needs a table of [entities, features], a Sequence or a Graph, "
            f"but this env has {spaces.describe()}. Use network=auto."
        )
    return "attention" if spaces.sets and name == "auto" else _choose_for_arrays(name, spaces)


def _choose_for_arrays(name: str, spaces: Spaces) -> str:
    if name == "auto" and spaces.images and all(map(_suits_small_cnn, spaces.images)):
        return "small_cnn"
    pictures = [part for part in spaces.images if not is_small_grid(part)] or spaces.images
    side = min((min(part.shape[1:]) for part in pictures), default=0)
    # The Nature CNN never sees the last rows and columns of a side that is not 8n + 4, and every cell of a grid counts.
    is_cropped = any(length % 8 != 4 for part in pictures if part.kind == "grid" for length in part.shape[1:])
    if name == "auto" and is_cropped and side >= PICTURE_SIDE:
        return "impala_cnn"
    if name == "auto" and side < NATURE_MIN_SIDE:
        return "impala_cnn" if side >= PICTURE_SIDE else "mlp"
    if name == "auto":
        return "nature_cnn"
    if name in CNNS and not side:
        raise InputError(
            f"network {name} needs images or grids, but this env has {spaces.describe()}. "
            "Use network=mlp, or say which array is one with env.observation_kind."
        )
    if name == "nature_cnn" and side < NATURE_MIN_SIDE:
        raise InputError(
            f"nature_cnn needs images of {NATURE_MIN_SIDE} pixels a side, not {side}. Use network=impala_cnn."
        )
    return name


def _suits_small_cnn(part: ObservationPart) -> bool:
    """Return whether this is a grid that is small enough to encode without pooling, which would blur its cells."""
    sides = part.shape[1:]
    fits_unpooled = min(sides) >= MIN_MAP_SIDE and max(sides) <= LARGEST_UNPOOLED
    return is_small_grid(part) or (part.kind == "grid" and fits_unpooled)


def choose_keys(settings: NetworkSettings, spaces: Spaces) -> dict[str, Any]:
    """Resolve `actor_keys` and `critic_keys`, and refuse those that the observation does not have."""
    chosen = {
        "network.actor_keys": settings.actor_keys or _unprivileged_keys(spaces),
        "network.critic_keys": settings.critic_keys or "all",
    }
    for name, keys in chosen.items():
        if keys != "all":
            check_keys(name, keys, spaces.observation_spaces)
            if not all(spaces.parts_among(keys)):
                raise InputError(f"{name} leaves an agent nothing to read. Name one of its keys too.")
    return chosen


def _unprivileged_keys(spaces: Spaces) -> list[str] | str:
    """Return the keys that are not privileged, naming a whole nested Dict wherever nothing in it is privileged."""
    paths = [part.path for parts in spaces.observations for part in parts]
    privileged = [path for path in paths if any(PRIVILEGED.match(str(name)) for name in path)]
    if not privileged:
        return "all"
    privileged_parents = {path[:depth] for path in privileged for depth in range(len(path))}
    keys = {
        key_of(next(path[:depth] for depth in range(1, len(path) + 1) if path[:depth] not in privileged_parents)): None
        for path in paths
        if path not in privileged
    }
    if not keys:
        raise InputError("every key of the observation is named as privileged. Choose some with network.actor_keys.")
    return list(keys)


def is_asymmetric(settings: NetworkSettings, spaces: Spaces) -> bool:
    """Return whether actor and critic read different observation parts, and so can share no layer."""
    actors, critics = (spaces.parts_among(keys) for keys in (settings.keys_of("actor"), settings.keys_of("critic")))
    return [[part.path for part in parts] for parts in actors] != [[part.path for part in parts] for parts in critics]


@dataclass(frozen=True)
class Networks:
    """Builds networks from the run's settings. A `gain` asks for orthogonal weights instead of torch's default."""

    spaces: Spaces
    settings: NetworkSettings
    normalizer: ObservationNormalizer
    pretrained: dict[str, nn.Module] = field(default_factory=dict)  # a user's modules that are built only once

    @property
    def actor_keys(self) -> Keys:
        return self.settings.keys_of("actor")

    @property
    def critic_keys(self) -> Keys:
        return self.settings.keys_of("critic")

    @property
    def is_asymmetric(self) -> bool:
        return is_asymmetric(self.settings, self.spaces)

    @property
    def hidden(self) -> list[int]:
        assert self.settings.hidden is not None
        return self.settings.hidden

    @property
    def for_actor(self) -> "Networks":
        return self.with_hidden(self.settings.actor_hidden)

    @property
    def for_critic(self) -> "Networks":
        return self.with_hidden(self.settings.critic_hidden)

    def with_hidden(self, hidden: list[int] | None) -> "Networks":
        """Return a factory with these hidden widths, or this one if `hidden` is None."""
        return self if hidden is None else replace(self, settings=self.settings.model_copy(update={"hidden": hidden}))

    def nonlinearity(self) -> Nonlinearity:
        assert self.settings.activation is not None
        return Nonlinearity(self.settings.activation, bool(self.settings.layer_norm))

    @property
    def picks(self) -> bool:
        return self.spaces.picks is not None

    @property
    def action_embedding(self) -> int:
        """The width of the previous action's embedding. The number of a picked row means nothing, so it has none."""
        return self.settings.memory.action_embedding if self.settings.memory and not self.picks else 0

    def encoder(self, copies: int = 1, gain: float | None = None, keys: Keys = None, picks: bool = False) -> AnyEncoder:
        """Build an encoder. If it `picks`, the entities' features come before its `size` others, as in picks.py."""
        inputs = Inputs(self.spaces, self.normalizer, keys)
        settings = self.settings
        if picks and not inputs.picked:
            raise InputError(
                f"the action picks from {self.spaces.picks}, so a network that scores actions must read it. "
                "Add it to network.actor_keys and network.critic_keys."
            )
        if settings.is_custom:
            return CustomEncoder(inputs, settings, copies, picks, self.pretrained)
        if settings.encoder != "attention":
            return Encoder(inputs, settings, copies, gain)
        for_arrays = settings.model_copy(update={"encoder": _choose_for_arrays("auto", self.spaces)})
        rest = Encoder(inputs, for_arrays, copies, gain)
        return AttentionEncoder(inputs, settings, copies, rest if rest.size else None, picks) if inputs.sets else rest

    def mlp(self, inputs: int, outputs: int | None = None, copies: int = 1, gain: float | None = None) -> MLP:
        return MLP(inputs, self.hidden, self.nonlinearity(), outputs, copies, gain)

    def action_mlp(self, inputs: int, outputs: int, copies: int = 1) -> MLP | PickingMLP:
        """Build the layers from an encoder that `picks` if the action does, to the outputs for all actions."""
        if not self.picks:
            return self.mlp(inputs, outputs, copies)
        return PickingMLP(self.mlp(inputs, 1 + self.spaces.other_actions, copies), self.settings.entity_width)
