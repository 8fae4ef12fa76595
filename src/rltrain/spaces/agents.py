"""All that the rest of rltrain knows about an env: its agents, and the shapes of what they see and do."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.actions import ContinuousPart, DiscretePart, action_codec
from rltrain.spaces.observations import MASK_KEY, Arrays, ObservationCodec

# How the env lays out its agents' values: only one, by name (PettingZoo), in a tuple, or along a first axis.
Layout = Literal["single", "named", "tuple", "stacked"]


@dataclass(frozen=True)
class Spaces:
    """Encoded observations are a dict of arrays [envs, agents, ...], zero-padded where agents differ:

    vector, image0, ...  what the policy sees
    mask                 the allowed choices, or the action dimensions in use (only if any can be disallowed)
    alive                whether the agent takes part in this step (only if agents can leave)
    state                the env's global state (only if a critic asks for it)
    extra                the observation or info entry that an algorithm asks for by key
    """

    layout: Layout
    agents: tuple[Any, ...]
    observation_spaces: tuple[spaces.Space, ...]
    action_spaces: tuple[spaces.Space, ...]
    masked: bool = False
    state_size: int = 0
    extra_key: str | None = None
    extra_size: int = 0
    frame_stack: int = 1
    time_limit: int | None = None

    @property
    def num_agents(self) -> int:
        return len(self.agents)

    @cached_property
    def observations(self) -> list[ObservationCodec]:
        codecs = [ObservationCodec(space) for space in self.observation_spaces]
        if len({tuple(leaf.image_shape for leaf in codec.images.values()) for codec in codecs}) > 1:
            raise InputError("the agents see images of different shapes. Resize them to one shape with a wrapper.")
        return codecs

    @cached_property
    def actions(self) -> list[ContinuousPart | DiscretePart]:
        codecs = [action_codec(space) for space in self.action_spaces]
        if len({codec.continuous for codec in codecs}) > 1:
            raise InputError("some agents act continuously and others discretely. Give all of them one kind.")
        return codecs

    @property
    def continuous(self) -> bool:
        return self.actions[0].continuous

    @cached_property
    def action_size(self) -> int:
        return max(codec.size for codec in self.actions)

    @cached_property
    def action_shape(self) -> tuple[int, ...]:
        """What a policy outputs: [dimensions] means, or [choices made, most options of a choice] logits."""
        options = [int(codec.choices.max()) for codec in self.actions if isinstance(codec, DiscretePart)]
        return (self.action_size, max(options)) if options else (self.action_size,)

    @cached_property
    def usable_actions(self) -> np.ndarray:
        """[agents, *action_shape]: false on padding."""
        usable = np.zeros((self.num_agents, *self.action_shape), bool)
        for row, codec in zip(usable, self.actions):
            if isinstance(codec, ContinuousPart):
                row[: codec.size] = True
            else:
                row[: codec.size] = np.arange(row.shape[1]) < codec.choices[:, None]
                row[codec.size :, 0] = True  # a choice with one option has no entropy and no gradient
        return usable

    @cached_property
    def action_limits(self) -> np.ndarray:
        """[2, agents, dimensions]: the least and most of a continuous action that reaches the env unclipped."""
        limits = np.zeros((2, self.num_agents, self.action_size), np.float32)
        for agent, codec in enumerate(self.actions):
            if isinstance(codec, ContinuousPart):
                limits[:, agent, : codec.size] = codec.encode(codec.low), codec.encode(codec.high)
        return limits

    @cached_property
    def fields(self) -> dict[str, tuple[tuple[int, ...], type]]:
        """The shape and dtype of each field of one agent's encoded observation."""
        found: dict[str, tuple[tuple[int, ...], type]] = {}
        sizes = {
            "vector": max(codec.size for codec in self.observations),
            "state": self.state_size,
            "extra": self.extra_size,
        }
        found |= {name: ((size,), np.float32) for name, size in sizes.items() if size}
        for name, leaf in self.observations[0].images.items():
            found[name] = (leaf.image_shape, np.uint8 if leaf.space.dtype == np.uint8 else np.float32)
        if self.masked or not self.usable_actions.all():
            found["mask"] = (self.action_shape, np.bool_)
        if self.layout != "single":
            found["alive"] = ((), np.bool_)
        return found

    @property
    def image_shapes(self) -> dict[str, tuple[int, int, int]]:
        return {name: leaf.image_shape for name, leaf in self.observations[0].images.items()}

    def fits(self, other: "Spaces") -> bool:
        """Whether networks built for `other` work here."""
        return (self.fields, self.action_shape, self.num_agents) == (other.fields, other.action_shape, other.num_agents)

    def blank(self, num_envs: int) -> Arrays:
        out: Arrays = {
            name: np.zeros((num_envs, self.num_agents, *shape), dtype) for name, (shape, dtype) in self.fields.items()
        }
        if "mask" in out:
            out["mask"][:] = self.usable_actions
        return out

    def write(self, observations: Sequence[Any], infos: Sequence[Any], out: Arrays, env: int) -> None:
        """Encode each agent's observation (None if it is absent) into row `env` of blank arrays."""
        for agent, (observation, info) in enumerate(zip(observations, infos)):
            if observation is None:
                continue
            self.observations[agent].write(observation, out, (env, agent))
            if "alive" in out:
                out["alive"][env, agent] = True
            codec = self.actions[agent]
            if isinstance(codec, DiscretePart) and (mask := find_entry(MASK_KEY, observation, info)) is not None:
                if not self.masked:
                    raise InputError(f"an {MASK_KEY} came that the env's first reset did not give. Give one there too.")
                codec.restrict(out["mask"][env, agent], mask)
            if self.extra_key and (extra := find_entry(self.extra_key, observation, info)) is not None:
                out["extra"][env, agent, : np.size(extra)] = np.ravel(extra)

    def split(self, value: Any) -> list[Any]:
        """An observation or action in the env's layout, as one value per agent."""
        if self.layout == "single":
            return [value]
        if self.layout == "named":
            return [value.get(agent) for agent in self.agents]
        return [unstack(value, agent) for agent in range(self.num_agents)]

    def split_info(self, info: dict[Any, Any]) -> list[Any]:
        """An env's info as one per agent. Where agents share it, the entries that rltrain reads are taken apart."""
        if self.layout in ("single", "named"):
            return self.split(info)
        keys = [key for key in (MASK_KEY, self.extra_key) if key in info and _length(info[key]) == self.num_agents]
        return [info | {key: info[key][agent] for key in keys} for agent in range(self.num_agents)]

    def join(self, actions: Sequence[Any]) -> Any:
        """One action per agent (None if it is absent), in the env's layout."""
        if self.layout == "single":
            return actions[0]
        if self.layout == "named":
            return {agent: action for agent, action in zip(self.agents, actions) if action is not None}
        return tuple(actions) if self.layout == "tuple" else np.stack(actions)

    def describe(self) -> str:
        pairs = dict.fromkeys(
            f"{describe_space(seen)} -> {describe_space(done)}"
            for seen, done in zip(self.observation_spaces, self.action_spaces)
        )
        return ("" if self.layout == "single" else f"{self.num_agents} agents, ") + "; ".join(pairs)

    def to_json(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        return plain | {key: [_space_to_json(space) for space in plain[key]] for key in _SPACE_KEYS}

    @classmethod
    def from_json(cls, plain: dict[str, Any]) -> "Spaces":
        restored: dict[str, Any] = {key: tuple(_space_from_json(space) for space in plain[key]) for key in _SPACE_KEYS}
        restored["agents"] = tuple(plain["agents"])
        return cls(**plain | restored)


_SPACE_KEYS = ("observation_spaces", "action_spaces")


def find_entry(key: str, observation: Any, info: Any) -> Any:
    for holder in (observation, info):
        if isinstance(holder, dict) and key in holder:
            return holder[key]
    return None


def unstack(value: Any, agent: int) -> Any:
    return {key: unstack(part, agent) for key, part in value.items()} if isinstance(value, dict) else value[agent]


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | tuple) or np.ndim(value) else 0


def describe_space(space: spaces.Space) -> str:
    """A short form: a Box's own prints every bound."""
    if isinstance(space, spaces.Dict):
        return "{" + ", ".join(f"{key}: {describe_space(space[key])}" for key in sorted(space.spaces, key=str)) + "}"
    if isinstance(space, spaces.Tuple):
        return "(" + ", ".join(map(describe_space, space.spaces)) + ")"
    return f"Box({'x'.join(map(str, space.shape))})" if isinstance(space, spaces.Box) else str(space)


def _space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, _space_to_json(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [_space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.Box):
        low, high = (bound.flat[0] if (bound == bound.flat[0]).all() else bound for bound in (space.low, space.high))
        bounds = {"low": low.tolist(), "high": high.tolist()}
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    return {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist(), "dtype": str(space.dtype)}


def _space_from_json(plain: dict[str, Any]) -> spaces.Space:
    match plain["type"]:
        case "Dict":
            return spaces.Dict([(key, _space_from_json(part)) for key, part in plain["parts"]])
        case "Tuple":
            return spaces.Tuple([_space_from_json(part) for part in plain["parts"]])
        case "Box":
            low, high = (np.full(plain["shape"], plain[bound], plain["dtype"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=plain["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(plain["n"])
        case "Discrete":
            return spaces.Discrete(plain["n"], start=plain["start"])
    return spaces.MultiDiscrete(plain["n"], dtype=plain["dtype"], start=plain["start"])
