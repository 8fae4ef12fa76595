"""Decides which observation parts are sets of entities, how far to pad them, and whether the action picks from one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from gymnasium.spaces import Discrete, Graph

from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError
from rltrain.spaces.agents import Spaces
from rltrain.spaces.kinds import MOST_OBSERVATIONS, chosen_kind
from rltrain.spaces.nested import describe_space
from rltrain.spaces.observations import Arrays, ObservationPart
from rltrain.spaces.sets import MAX_EDGES, MAX_ENTITIES, EdgePart, PaddedPart, presence_path

# It takes the spaces in which to store observations, and yields batches of them under random actions, forever.
Play = Callable[[Spaces], Iterator[Arrays]]

LEAST_EDGES_PER_NODE = 8


def with_padded_sets(factory: EnvFactory, spaces: Spaces, observations: list[Any], play: Play | None) -> Spaces:
    """Size the padding of every Sequence and Graph, and find out whether the action picks from one."""
    padded = [entities.part for entities in spaces.sets]
    stored = factory.stored_spaces
    if not padded:
        if given := [key for key in ("max_entities", "max_edges") if getattr(factory, key) is not None]:
            raise InputError(
                f"env.{given[0]} is for a Sequence or a Graph, and {factory.id} has neither. Leave it out."
            )
        return spaces

    def sized(rows: int, picks: str | None = None) -> Spaces:
        return replace(
            spaces, max_entities=rows, max_edges=_max_edges(factory, spaces, observations, rows), picks=picks
        )

    actions = _number_of_actions(spaces)
    if picked := next((part for part in padded if factory.picks in (part.key, part.name)), None):
        # A stored policy may meet another number of actions, of which as many as before pick no entity.
        rows = factory.max_entities or actions
        if stored and stored.picks and factory.max_entities in (None, stored.max_entities):
            rows = actions - stored.other_actions
        return sized(max(1, min(rows, MAX_ENTITIES)), picked.name)
    if factory.picks == "auto" and play and len(padded) == 1 and 0 < actions <= MAX_ENTITIES:
        candidate = sized(actions, padded[0].name)
        if factory.max_entities in (None, actions) and _actions_name_rows(candidate, play):
            return candidate
    if factory.max_entities is None:
        remedy = f", or network.picks={padded[0].key} if the action chooses one of them" if actions else ""
        raise InputError(
            f"{padded[0].name} is a {type(padded[0].space).__name__}, which must be padded. "
            f"Set env.max_entities to the most entities that it can have{remedy}."
        )
    return sized(factory.max_entities)


def _max_edges(factory: EnvFactory, spaces: Spaces, observations: list[Any], rows: int) -> int:
    graphs = [entities.part for entities in spaces.sets if isinstance(entities.part.space, Graph)]
    if not graphs:
        if factory.max_edges is not None:
            raise InputError(f"env.max_edges is for a Graph, and {factory.id} has none. Leave it out.")
        return 0
    stored = factory.stored_spaces
    if stored and stored.max_entities == rows and not factory.evaluating:
        return stored.max_edges
    if factory.max_edges is not None:
        return factory.max_edges
    per_node = 0.0
    for graph in graphs:
        assert isinstance(graph, PaddedPart)
        edges = EdgePart(graph.path, graph.space, "edges", "", 0)
        for observation in (each for each in observations if each is not None):
            nodes, links = (len(part.arrays(observation)[0]) for part in (graph, edges))
            per_node = max(per_node, 2 * links / max(nodes, 1), min(LEAST_EDGES_PER_NODE, rows))
    if stored and stored.max_edges:
        per_node = max(per_node, stored.max_edges / stored.max_entities)
    return min(math.ceil(per_node * rows), MAX_EDGES)


def _actions_name_rows(candidate: Spaces, play: Play) -> bool:
    """Return whether the env's mask allows only actions that name an entity, or the env raises an error for others.

    If so, nothing but picking can be meant. A number of actions that merely equals the number of entities is no proof.
    """

    def batches(spaces: Spaces) -> list[Arrays]:
        try:
            return list(islice(play(spaces), MOST_OBSERVATIONS))
        except (Exception, SystemExit):
            return []

    part = candidate.picked_padding
    assert part is not None
    unrestricted = batches(replace(candidate, picks=None))
    if not candidate.masked:
        return not unrestricted and bool(batches(candidate))
    pairs = [(batch["mask"][..., 0, :], part.present(batch[part.field])) for batch in unrestricted]
    return bool(pairs) and not any((allowed & ~present)[present.any(-1)].any() for allowed, present in pairs)


def with_tables_as_sets(factory: EnvFactory, spaces: Spaces) -> Spaces:
    """Make sets of the tables that attention reads or that the action picks from, and check `network.picks`."""
    is_stacked = spaces.frame_stack > 1  # a first axis then holds frames, whose order a set would lose
    if is_stacked and not spaces.sets and (factory.encoder == "attention" or factory.picks not in ("auto", "none")):
        raise InputError(
            "a table cannot be read as a set under wrappers.frame_stack. "
            "For memory, use network=gru network.encoder=attention in its place."
        )
    tables = [
        part
        for part in spaces.observations[0]
        if part.kind == "vector"
        and len(part.space.shape) == 2
        and not is_stacked
        and chosen_kind(part, factory.observation_kind) == "auto"
    ]
    picked = spaces.picked.part if spaces.picked else _picked_table(factory, spaces, tables)
    attends = factory.encoder == "attention" or (factory.encoder == "auto" and bool(picked or spaces.sets))
    names = [part.name for part in tables if attends or part is picked]
    if names:
        spaces = replace(spaces, kinds=tuple(kinds | dict.fromkeys(names, "set") for kinds in spaces.kinds))
    spaces = replace(spaces, picks=picked.name) if picked else spaces
    if spaces.picked and (actions := _number_of_actions(spaces)) < spaces.picked.rows:
        has = f"{actions} actions" if actions else f"the actions {describe_space(spaces.action_spaces[0])}"
        raise InputError(
            f"network.picks needs a Discrete action for each of the {spaces.picked.rows} rows of {spaces.picks}, "
            f"but {factory.id} has {has}."
        )
    return spaces


def _picked_table(factory: EnvFactory, spaces: Spaces, tables: list[ObservationPart]) -> ObservationPart | None:
    candidates = [*tables, *(entities.part for entities in spaces.sets)]
    if factory.picks == "none":
        return None
    if factory.picks != "auto":
        if named := next((part for part in candidates if factory.picks in (part.key, part.name)), None):
            return named
        known = ", ".join(part.key for part in candidates)
        detail = f"These are: {known}." if known else f"This env has {spaces.describe()}."
        raise InputError(f"network.picks={factory.picks} is no table, Sequence or Graph of the observation. {detail}")
    if not spaces.masked or spaces.frame_stack > 1 or factory.encoder not in ("auto", "attention"):
        return None
    actions = _number_of_actions(spaces)
    matching = [part for part in candidates if (part.space.shape or ())[:1] == (actions,)]
    if len(matching) != 1:
        return None
    return matching[0] if factory.encoder == "attention" or _stands_alone(matching[0], spaces) else None


def _stands_alone(table: ObservationPart, spaces: Spaces) -> bool:
    """Return whether nothing is likely to be lost if the order of a table's rows is ignored.

    A table of bytes or flags is usually a board. Another array with an entry for each row would lose its link to them.
    """
    others = [
        part.space.shape
        for part in spaces.observations[0]
        if part.joins_vector and part.path not in (table.path, presence_path(table.path))
    ]
    has_kin = any(len(shape) > 1 or shape == table.space.shape[:1] for shape in others)
    are_alike = all(space == spaces.observation_spaces[0] for space in spaces.observation_spaces)
    return table.kind == "set" or (table.space.dtype.itemsize > 1 and are_alike and not has_kin)


def _number_of_actions(spaces: Spaces) -> int:
    """Return the size of the Discrete action space that every agent has, or else 0."""
    first = spaces.action_spaces[0]
    return int(first.n) if isinstance(first, Discrete) and all(each == first for each in spaces.action_spaces) else 0
