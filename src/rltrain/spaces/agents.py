"""Describes an env to the rest of rltrain: its agents, and the parts of their observations and actions."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.actions import ActionCodec, ActionSlot, ContinuousPart, action_parts, action_slots
from rltrain.spaces.misfits import Comparison, compare_actions, compare_observations
from rltrain.spaces.nested import describe_space
from rltrain.spaces.observations import MASK_KEY, NO_CATEGORY, Arrays, Keys, ObservationPart
from rltrain.spaces.parts import observation_parts
from rltrain.spaces.sets import EntitySet, PaddedPart, entity_sets

# An env has a single agent, or gives its agents' values by name (PettingZoo), in a tuple, or along a first axis.
Layout = Literal["single", "named", "tuple", "stacked"]

_BY_AGENT = ("observation_spaces", "action_spaces", "kinds")


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: type


@dataclass(frozen=True)
class Spaces:
    """A batch of observations is a dict of arrays [envs, agents, ...], padded where agents differ. Its fields are:

    observation, observation.KEY  each part of what an agent sees
    mask, mask1, ...              for each action part, the allowed options or the dimensions in use (only if needed)
    alive                         whether the agent is present (only with several agents)
    state                         the env's global state (only if a critic asks for it)
    extra                         the observation or info entry that an algorithm asks for by key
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
    # For each agent, this maps an array's name to "vector", "image", "grid" or "set". The default is "vector".
    kinds: tuple[dict[str, str], ...] = ()
    # Whether an env takes a step of its own to reset. Such an idle step is not `valid`, so it is not learned from.
    has_idle_steps: bool = False
    # Whether an action with only one bound is on a logarithmic scale. A resumed run keeps its original choice.
    scales_one_sided: bool = True
    # A Sequence's elements and a Graph's nodes are padded to the first number, and a Graph's edges to the second.
    max_entities: int = 0
    max_edges: int = 0
    # The name of the set whose rows the first Discrete actions choose. Any further actions choose no row.
    picks: str | None = None
    # In a game, the other fields describe one player. These are the env's names for its seats, and its layout of them.
    seats: tuple[Any, ...] = ()
    seat_layout: Layout = "named"
    takes_turns: bool = False  # whether one agent acts at a time

    def as_game(self) -> "Spaces":
        """Return the spaces of one player, given those of an env that has an agent for each seat."""
        first = {name: getattr(self, name)[:1] for name in _BY_AGENT}
        return replace(self, layout="single", agents=("agent_0",), seats=self.agents, seat_layout=self.layout, **first)

    @cached_property
    def by_seat(self) -> "Spaces":
        """The spaces as the envs have them. For a game, that is with an agent for each seat."""
        if not self.seats:
            return self
        repeated = {name: getattr(self, name) * len(self.seats) for name in _BY_AGENT}
        return replace(self, layout=self.seat_layout, agents=self.seats, seats=(), **repeated)

    @cached_property
    def num_agents(self) -> int:
        return len(self.agents)

    @cached_property
    def observations(self) -> list[list[ObservationPart]]:
        """The parts of each agent's observation."""
        kinds: Sequence[dict[str, str]] = self.kinds or [{}] * self.num_agents
        return observation_parts(self.observation_spaces, kinds, self.max_entities, self.max_edges)

    def parts_among(self, keys: Keys) -> list[list[ObservationPart]]:
        return [[part for part in parts if part.is_among(keys)] for parts in self.observations]

    @property
    def images(self) -> list[ObservationPart]:
        """The observation parts that are images or grids. Every agent has the same ones."""
        return [part for part in self.observations[0] if part.is_spatial]

    @cached_property
    def sets(self) -> list[EntitySet]:
        """The observation's sets of entities. Every agent has the same ones."""
        return entity_sets(self.observations[0])

    def refuse_variable_sets(self, user: str, remedy: str = "Give a table of fixed size, padded with zeros.") -> None:
        """Raise an error if the observation has a Sequence or a Graph, which this `user` cannot take."""
        for part in (entities.part for entities in self.sets if isinstance(entities.part, PaddedPart)):
            raise InputError(f"{part.name} is a {type(part.space).__name__}, which {user} cannot hold. {remedy}")

    @cached_property
    def picked(self) -> EntitySet | None:
        return next((entities for entities in self.sets if entities.part.name == self.picks), None)

    @property
    def other_actions(self) -> int:
        """The number of actions, after those that pick an entity, that pick none."""
        return self.action_shape[1] - self.picked.rows if self.picked else 0

    @cached_property
    def picked_padding(self) -> PaddedPart | None:
        """The picked set if it is one that rltrain pads, and whose padding it must therefore mask."""
        return self.picked.part if self.picked and isinstance(self.picked.part, PaddedPart) else None

    @cached_property
    def actions(self) -> list[ActionCodec]:
        """The action codec of each agent."""
        by_agent = [action_parts(space, self.scales_one_sided) for space in self.action_spaces]
        slots = action_slots(by_agent)
        return [ActionCodec(space, parts, slots) for space, parts in zip(self.action_spaces, by_agent)]

    @property
    def action_slots(self) -> list[ActionSlot]:
        return self.actions[0].slots

    @cached_property
    def continuous(self) -> bool:
        """Whether any part of the action is continuous. If so, the flat action holds floats."""
        return any(slot.continuous for slot in self.action_slots)

    @property
    def action_field(self) -> Field:
        return Field((self.action_size,), np.float32 if self.continuous else np.int64)

    @property
    def action_size(self) -> int:
        """The length of the flat action."""
        return self.action_slots[-1].columns.stop

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of a policy's output, for an action of one part."""
        (slot,) = self.action_slots
        return slot.shape

    @property
    def action_width(self) -> int:
        """The length of the flat action once each discrete choice is one-hot."""
        return sum(math.prod(slot.shape) for slot in self.action_slots)

    @cached_property
    def action_limits(self) -> np.ndarray:
        """The lowest and highest value of each continuous column that the env does not clip: [2, agents, size]."""
        limits = np.zeros((2, self.num_agents, self.action_size), np.float32)
        for agent, codec in enumerate(self.actions):
            for part, slot in zip(codec.parts, codec.slots):
                if isinstance(part, ContinuousPart):
                    limits[:, agent, slot.columns][:, : part.size] = part.encode(part.low), part.encode(part.high)
        return limits

    @cached_property
    def fields(self) -> dict[str, Field]:
        """The shape and type of each observation field, for one agent."""
        fields: dict[str, Field] = {}
        for parts in self.observations:
            for part in parts:
                if part.field not in fields or part.shape > fields[part.field].shape:
                    fields[part.field] = Field(part.shape, part.dtype)
        for name, size in (("state", self.state_size), ("extra", self.extra_size)):
            if size:
                fields[name] = Field((size,), np.float32)
        for slot in self.action_slots:
            if (self.masked and not slot.continuous) or self.picked_padding or not slot.usable.all():
                fields[slot.mask_field] = Field(slot.shape, np.bool_)
        if self.layout != "single":
            fields["alive"] = Field((), np.bool_)
        return fields

    def misfit(self, trained: "Spaces", only_weights: bool = False) -> str | None:
        """Return why a policy that was trained on the spaces `trained` does not fit these, or None if it fits.

        If `only_weights` are reused, the number of agents may differ, and so may the presence of action masks.
        """
        for subject, *values in self._compare_with(trained, only_weights):
            before, now = values
            if before != now:
                return f"{subject} was {before} in training, and is {now} here"
        return None

    def _compare_with(self, trained: "Spaces", only_weights: bool) -> Iterator[Comparison]:
        both = trained, self
        if not only_weights:
            yield "the number of agents", trained.num_agents, self.num_agents
            yield "the env", *("a single agent's" if side.layout == "single" else "a team's" for side in both)
        old_names, names = ([str(agent) for agent in side.agents] for side in both)
        # Agents are identified by their position, so they may be renamed but not reordered.
        if any(old != name and name in old_names for old, name in zip(old_names, names)):
            yield "the order of the agents", ", ".join(old_names), ", ".join(names)
        for agent, name in enumerate(names[: trained.num_agents]):
            for subject, *values in chain(
                compare_observations(trained.observations[agent], self.observations[agent]),
                compare_actions(trained.actions[agent].parts, self.actions[agent].parts),
            ):
                yield subject if self.layout == "single" else f"{subject} of {name}", *values
        yield "the set that the action picks from", trained.picks, self.picks
        if not only_weights:
            yield "the action mask", *("given" if side.masked else "absent" for side in both)
        # These are read only where an algorithm asks for them.
        if trained.state_size and self.state_size:
            yield "the size of state()", trained.state_size, self.state_size
        if trained.extra_size and self.extra_size:
            yield f"the size of {self.extra_key}", trained.extra_size, self.extra_size

    @cached_property
    def _defaults(self) -> Arrays:
        """The initial value [agents, ...] of each field that does not start as zeros."""
        defaults = {slot.mask_field: slot.usable for slot in self.action_slots if slot.mask_field in self.fields}
        for agent, parts in enumerate(self.observations):
            for part in parts:
                if part.kind == "categorical" and self.layout != "single":
                    zeros = np.zeros((self.num_agents, *self.fields[part.field].shape), np.float32)
                    defaults.setdefault(part.field, zeros)[agent, : part.shape[0]] = NO_CATEGORY
        return defaults

    def blank(self, num_envs: int) -> Arrays:
        """Return a batch of observations in which every agent is absent."""
        out: Arrays = {}
        for name, (shape, dtype) in self.fields.items():
            out[name] = np.zeros((num_envs, self.num_agents, *shape), dtype)
            if name in self._defaults:
                out[name][:] = self._defaults[name]
        return out

    def decode(self, actions: np.ndarray) -> Iterable[list[Any]]:
        """Convert an algorithm's actions [envs, agents, size] to each env's actions, by agent."""
        if self.num_agents == 1:
            return [[action] for action in self.actions[0].decode_rows(actions[:, 0])]
        return map(list, zip(*[codec.decode_rows(actions[:, agent]) for agent, codec in enumerate(self.actions)]))

    def write(
        self, observations: Sequence[Any], infos: Sequence[Any], out: Arrays, env: int, keys: Keys = None
    ) -> None:
        """Copy each agent's observation (None if it is absent) into row `env` of a blank batch."""
        parts = self.observations if keys is None else self.parts_among(keys)
        for agent, observation in enumerate(observations):
            if observation is None:
                if self.layout == "single":
                    raise InputError("the observation is None. Give a value of the observation space at every step.")
                continue
            for part in parts[agent]:
                part.write(observation, out[part.field], env, agent)
            if "alive" in out:
                out["alive"][env, agent] = True
            info = infos[agent]
            may_have_mask = type(observation) is not np.ndarray or type(info) is not dict or MASK_KEY in info
            if may_have_mask and (mask := find_entry(MASK_KEY, observation, info)) is not None:
                self._restrict(mask, out, env, agent)
            if self.picked_padding:
                self._mask_padding(self.picked_padding, out, env, agent)
            if self.extra_key and (extra := find_entry(self.extra_key, observation, info)) is not None:
                out["extra"][env, agent, : np.size(extra)] = np.ravel(extra)

    def _restrict(self, mask: Any, out: Arrays, env: int, agent: int) -> None:
        for part, slot in self.actions[agent].discrete_parts():
            if not self.masked:
                raise InputError(f"an {MASK_KEY} came that the env's first reset did not give. Give one there too.")
            part.restrict(out[slot.mask_field][env, agent], mask)

    def _mask_padding(self, part: PaddedPart, out: Arrays, env: int, agent: int) -> None:
        mask = out["mask"][env, agent, 0]
        allowed = mask.copy()
        allowed[: part.rows] &= part.present(out[part.field][env, agent])
        if allowed.any():  # a terminal observation often has no entity left
            mask[:] = allowed

    def allowed_action(self, observation: Arrays, draw: Callable[[tuple[int, ...]], np.ndarray]) -> np.ndarray:
        """Return an action [envs, agents, size] from `draw`'s numbers in [-1, 1]. The highest allowed option wins."""
        batch = next(iter(observation.values())).shape[:2]
        parts = []
        for slot in self.action_slots:
            numbers = draw((*batch, *slot.shape)).astype(np.float32)
            allowed = observation.get(slot.mask_field, True)
            parts.append(numbers if slot.continuous else np.where(allowed, numbers, -2).argmax(-1))
        return np.concatenate(parts, axis=-1).astype(self.action_field.dtype)

    def name_at(self, field: str, agent: int, column: int) -> str:
        """Return the name of the raw observation entry that a value in a batch came from."""
        for part in self.observations[agent]:
            if part.field == field:
                return f"{part.name}[{column}]" if part.joins_vector else part.name
        return field

    def split(self, value: Any) -> list[Any]:
        """Split an observation or action from the env's layout into one value per agent."""
        if self.layout == "single":
            return [value]
        if value is None:
            raise InputError("the team's observation or info is None. Give one for each agent.")
        if self.layout == "named":
            return [value.get(agent) for agent in self.agents]
        return [_unstack(value, agent) for agent in range(self.num_agents)]

    def split_info(self, info: dict[Any, Any]) -> list[Any]:
        """Split an env's info into one per agent. In a shared info, only the entries that rltrain reads are split."""
        if self.layout in ("single", "named"):
            return self.split(info)
        keys = [key for key in (MASK_KEY, self.extra_key) if key in info and _length(info[key]) == self.num_agents]
        if not keys:
            return [info] * self.num_agents
        return [info | {key: info[key][agent] for key in keys} for agent in range(self.num_agents)]

    def join(self, actions: Sequence[Any]) -> Any:
        """Join one action per agent (None if it is absent) into the env's layout."""
        if self.layout == "single":
            return actions[0]
        if self.layout == "named":
            return {agent: action for agent, action in zip(self.agents, actions) if action is not None}
        return tuple(actions) if self.layout == "tuple" else _stack(actions)

    def describe_kinds(self) -> str:
        """Say which kind was chosen for each observation array that has more than one axis."""
        chosen = {
            f"{part.name} is {'an' if part.kind == 'image' else 'a'} {part.kind}": None
            for parts in self.observations
            for part in parts
            if part.is_spatial or part.kind == "set" or (part.joins_vector and len(part.space.shape) > 1)
        }
        return ", ".join([*chosen, f"the action picks a row of {self.picks}"] if self.picks else chosen)

    def describe(self) -> str:
        pairs = dict.fromkeys(
            f"{describe_space(observation)} -> {describe_space(action)}"
            for observation, action in zip(self.observation_spaces, self.action_spaces)
        )
        if self.seats:
            return f"{len(self.seats)} players {'in turn' if self.takes_turns else 'at once'}, {next(iter(pairs))}"
        return ("" if self.layout == "single" else f"{self.num_agents} agents, ") + "; ".join(pairs)


def find_entry(key: str, observation: Any, info: Any) -> Any:
    for holder in (observation, info):
        if isinstance(holder, dict) and key in holder:
            return holder[key]
    return None


def _unstack(value: Any, agent: int) -> Any:
    return {key: _unstack(part, agent) for key, part in value.items()} if isinstance(value, dict) else value[agent]


def _stack(values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: _stack([value[key] for value in values]) for key in values[0]}
    return np.array(values)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | tuple) or np.ndim(value) else 0
