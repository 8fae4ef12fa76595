"""Splits each agent's observation space into named parts, and gives each part the field that stores it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from gymnasium import spaces

from rltrain.errors import InputError
from rltrain.spaces.nested import SUPPORTED, SUPPORTED_IN_WORDS, dotted, leaves
from rltrain.spaces.observations import MASK_KEY, ObservationPart, is_categorical
from rltrain.spaces.sets import VARIABLE, EdgePart, PaddedPart, PresencePart, presence_path


def _parts_of(space: spaces.Space, kinds: Mapping[str, str], entities: int, edges: int) -> Iterator[ObservationPart]:
    tables = {
        presence_path(path): (path, leaf.shape[:1])
        for path, leaf in leaves(space)
        if kinds.get(dotted("observation", path)) == "set"
    }
    for path, leaf in leaves(space):
        if path[:1] == (MASK_KEY,):
            continue
        name = dotted("observation", path)
        if isinstance(leaf, VARIABLE):
            yield PaddedPart(path, leaf, "set", "", entities)
            if isinstance(leaf, spaces.Graph) and edges:
                yield EdgePart(path, leaf, "edges", "", edges)
        elif not isinstance(leaf, SUPPORTED):
            ignore = shlex.quote(f"env.ignore_keys=[{name.partition('.')[2]}]")
            remedy = f"Drop it with {ignore}, or wrap" if path else "Wrap"
            raise InputError(
                f"{name} is a {type(leaf).__name__}, which is not supported. "
                f"{remedy} the env so that it gives Sequence, Graph, {SUPPORTED_IN_WORDS}."
            )
        elif path in tables and leaf.shape == tables[path][1]:
            yield PresencePart(path, leaf, "presence", "", tables[path][0])
        else:
            kind: Any = "categorical" if is_categorical(leaf) else kinds.get(name, "vector")
            yield ObservationPart(path, leaf, kind, field="")


def observation_parts(
    agent_spaces: Sequence[spaces.Space], kinds: Sequence[Mapping[str, str]], entities: int, edges: int
) -> list[list[ObservationPart]]:
    """Return each agent's parts, with the field that stores each. A Sequence or a Graph is padded to these sizes.

    A field is named after its part. If agents have different parts, each agent's nth image or grid shares one field,
    as does its nth part of a set, and its nth other part.
    """
    fields: dict[tuple[str, int], str] = {}
    by_agent = []
    for space, agent_kinds in zip(agent_spaces, kinds):
        placed: list[ObservationPart] = []
        for part in _parts_of(space, agent_kinds, entities, edges):
            position = _group(part), sum(_group(earlier) == _group(part) for earlier in placed)
            if position not in fields:
                is_taken = part.name in fields.values()
                fields[position] = f"{part.name}#{len(fields)}" if is_taken else part.name
            placed.append(replace(part, field=fields[position]))
        by_agent.append(placed)
    if len({tuple((part.kind, part.shape) for part in parts if part.is_spatial) for parts in by_agent}) > 1:
        raise InputError("the agents see images of different shapes. Resize them to one shape with a wrapper.")
    sets = [[(part.name, part.shape) for part in parts if _group(part) == "sets"] for parts in by_agent]
    if any(of_agent != sets[0] for of_agent in sets):
        raise InputError("the agents see different sets of entities. Give them the same keys and shapes.")
    return by_agent


def _group(part: ObservationPart) -> str:
    return "images" if part.is_spatial else "vectors" if part.joins_vector else "sets"
