"""Converts `Spaces` to and from the JSON that a checkpoint holds."""

from dataclasses import fields
from typing import Any

import numpy as np
from gymnasium import spaces

from rltrain.spaces.agents import Spaces

_SPACE_KEYS = ("observation_spaces", "action_spaces")


def spaces_to_json(described: Spaces) -> dict[str, Any]:
    plain = {field.name: getattr(described, field.name) for field in fields(described)}
    return plain | {key: [_space_to_json(space) for space in plain[key]] for key in _SPACE_KEYS}


def spaces_from_json(plain: dict[str, Any]) -> Spaces:
    restored: dict[str, Any] = {key: tuple(_space_from_json(space) for space in plain[key]) for key in _SPACE_KEYS}
    restored["agents"] = tuple(plain["agents"])
    restored["seats"] = tuple(plain.get("seats", ()))
    restored["kinds"] = tuple(plain["kinds"])
    return Spaces(**plain | restored)


def _space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[key, _space_to_json(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [_space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {"type": "Sequence", "element": _space_to_json(space.feature_space), "stack": space.stack}
    if isinstance(space, spaces.Graph):
        edges = None if space.edge_space is None else _space_to_json(space.edge_space)
        return {"type": "Graph", "nodes": _space_to_json(space.node_space), "edges": edges}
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
        case "Sequence":
            return spaces.Sequence(_space_from_json(plain["element"]), stack=plain["stack"])
        case "Graph":
            nodes: Any = _space_from_json(plain["nodes"])
            return spaces.Graph(nodes, plain["edges"] and _space_from_json(plain["edges"]))
        case "Box":
            low, high = (np.full(plain["shape"], plain[bound], plain["dtype"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=plain["dtype"])
        case "MultiBinary":
            return spaces.MultiBinary(plain["n"])
        case "Discrete":
            return spaces.Discrete(plain["n"], start=plain["start"])
    return spaces.MultiDiscrete(plain["n"], dtype=plain["dtype"], start=plain["start"])
