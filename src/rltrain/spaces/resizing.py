"""Gives a policy's spaces other numbers of entities. No weight of a network for sets depends on those."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces, find_entry
from rltrain.spaces.nested import Path, pick
from rltrain.spaces.observations import MASK_KEY
from rltrain.spaces.sets import PaddedPart


def with_rows(spaces: Spaces, rows: Mapping[str, int], max_edges: int | None = None) -> Spaces:
    """Return the spaces with these numbers of `rows`, by the set's name. Edges keep their ratio to nodes by default."""
    lengths: dict[Path, int] = {}
    padded = [rows.get(each.part.name, each.rows) for each in spaces.sets if isinstance(each.part, PaddedPart)]
    max_entities = max(padded, default=0)  # every Sequence and Graph has this one size
    actions = spaces.action_spaces
    for entities in spaces.sets:
        count = max_entities
        if not isinstance(entities.part, PaddedPart):
            count = rows.get(entities.part.name, entities.rows)
            lengths |= {part.path: count for part in (entities.part, entities.presence) if part}
        if entities is spaces.picked:
            start = int(spaces.actions[0].parts[0].space.start)  # type: ignore[union-attr]
            actions = (gym_spaces.Discrete(count + spaces.other_actions, start=start),) * spaces.num_agents
            lengths[MASK_KEY,] = count + spaces.other_actions
    if max_edges is None or not spaces.max_edges:
        max_edges = -(-spaces.max_edges * max_entities // max(1, spaces.max_entities))
    observations = tuple(_with_lengths(space, lengths, ()) for space in spaces.observation_spaces)
    return replace(
        spaces, observation_spaces=observations, action_spaces=actions, max_entities=max_entities, max_edges=max_edges
    )


def sized_for(spaces: Spaces, observations: Sequence[Any], infos: Sequence[Any]) -> Spaces:
    """Return spaces with the sizes that these raw observations need. Each is one agent's, and has its info.

    Padding only ever grows. An observation that fits no size is left for `Spaces.write` to refuse.
    """
    rows = {}
    edges = spaces.max_edges
    for entities in spaces.sets:
        part = entities.part
        with suppress(InputError, KeyError, IndexError, TypeError, ValueError):
            if not isinstance(part, PaddedPart):
                rows[part.name], _ = np.shape(pick(observations[0], part.path))
                continue
            if entities.edges:
                edges = max(edges, *(len(entities.edges.arrays(each)[0]) for each in observations))
            if entities is spaces.picked and spaces.masked:
                rows[part.name] = len(find_entry(MASK_KEY, observations[0], infos[0])) - spaces.other_actions
            elif not (entities is spaces.picked and spaces.other_actions):  # more rows would renumber those actions
                rows[part.name] = max(part.rows, *(len(part.arrays(each)[0]) for each in observations))
    rows = {name: count for name, count in rows.items() if count > 0}
    return spaces if _has_sizes(spaces, rows, edges) else with_rows(spaces, rows, edges)


def _has_sizes(spaces: Spaces, rows: Mapping[str, int], edges: int) -> bool:
    has_rows = all(rows.get(entities.part.name, entities.rows) == entities.rows for entities in spaces.sets)
    return has_rows and (edges == spaces.max_edges or not edges or not spaces.max_edges)


def sized_like(trained: Spaces, other: Spaces) -> Spaces:
    """Return the spaces `trained` with the sizes that the same sets have in `other`, or as they are if those match."""
    rows = {entities.part.name: entities.rows for entities in other.sets}
    return trained if _has_sizes(trained, rows, other.max_edges) else with_rows(trained, rows, other.max_edges or None)


def _with_lengths(space: Any, lengths: Mapping[Path, int], path: Path) -> gym_spaces.Space:
    """Return the space in which the array at each of these paths has that length."""
    if isinstance(space, gym_spaces.Dict):
        return gym_spaces.Dict([(key, _with_lengths(part, lengths, (*path, key))) for key, part in space.items()])
    if isinstance(space, gym_spaces.Tuple):
        return gym_spaces.Tuple(_with_lengths(part, lengths, (*path, index)) for index, part in enumerate(space))
    if path not in lengths or not space.shape or space.shape[0] == lengths[path]:
        return space
    shape = (lengths[path], *space.shape[1:])
    if not isinstance(space, gym_spaces.Box):
        return gym_spaces.MultiBinary(shape)
    low, high = (bound[None].repeat(shape[0], axis=0) for bound in (space.low.min(0), space.high.max(0)))
    return gym_spaces.Box(low, high, shape, space.dtype.type)
