"""Converts a checkpoint from format 1 to format 2.

It describes both formats itself and imports nothing from rltrain, so that later changes cannot affect it.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

# For each kind of algorithm, this lists the modules that each optimiser trained, in order.
_OPTIMIZED = {
    "dqn": [["q"]],
    "td3": [["critics"], ["actor"]],
    "sac": [["critics"], ["actor", "log_alpha"]],
    "gail": [["network"], ["discriminator", "encoder"]],
}
_ON_POLICY = [["network"]]


def convert_policy(checkpoint: dict[str, Any]) -> None:
    """Add the fields that every checkpoint has."""
    spaces = checkpoint["spaces"]
    spaces["kinds"] = [
        {name: "image" if _is_image(leaf) else "vector" for name, leaf in _leaves(space, "observation")}
        for space in spaces["observation_spaces"]
    ]
    checkpoint["inexact_resumes"] = []
    checkpoint["unevaluated_row"] = None
    checkpoint["score"] = checkpoint["eval_return"]
    checkpoint["metric"] = "return"
    checkpoint["gives_success"] = False
    checkpoint["unscored"] = [0.0, 0.0]
    if replay := checkpoint.get("learner", {}).get("replay"):  # a launch reads this before it resumes
        replay["storage"] = {"placement": None}


def convert_training_state(checkpoint: dict[str, Any], trained: Collection[str], chunks: Any) -> None:
    learner = checkpoint["learner"]
    checkpoint["code"] = None
    observations = _Observations(checkpoint["spaces"])
    roots = _OPTIMIZED.get(checkpoint["config"]["algo"]["kind"], _ON_POLICY)
    for optimizer, optimizer_roots in zip(learner["optimizers"], roots, strict=True):
        _name_moments(optimizer, optimizer_roots, checkpoint["weights"], trained)
    for rank in checkpoint["ranks"]:
        collector = rank["collector"]
        collector["global_streams"] = None
        collector["log"] = {}
        for env in collector["envs"]:
            if "actions" in env:  # the env is restored by replaying its actions
                env |= {"progress": {}, "progress_at_seed": None, "state": {}, "state_at_seed": {}}
                env |= {"fingerprint": None, "outcomes": None}
        fields = {name: torch.from_numpy(array) for name, array in collector["observation"].items()}
        collector["observation"] = {name: tensor.numpy() for name, tensor in observations.convert(fields).items()}
        if "drift" in collector["state"]:
            collector["state"]["ou_noise"] = collector["state"].pop("drift")
    if learner["replay"]:
        learner["replay"] = _convert_replay(learner["replay"], observations, chunks)


def _name_moments(
    optimizer: dict[str, Any], roots: list[str], weights: dict[str, Tensor], trained: Collection[str]
) -> None:
    """Split the moments by parameter. They were flat, [copies, size], in the order of the stored weights."""
    names = [name for root in roots for name in weights if name.partition(".")[0] == root]
    names = [name for name in names if name in trained or "encoder.module." not in name]  # skip a user's buffers
    for kind in {"mean", "square"} & set(optimizer):
        flat = optimizer[kind]
        pieces = flat.split([weights[name].numel() // len(flat) for name in names], dim=1)
        optimizer[kind] = {name: piece.reshape(weights[name].shape) for name, piece in zip(names, pieces)}


def _convert_replay(replay: dict[str, Any], observations: "_Observations", chunks: Any) -> dict[str, Any]:
    """Write a converted copy of each chunk of steps. The old chunk is deleted with the last old checkpoint."""
    for chunk in replay["rings"]["steps"]["chunks"]:
        rows = {name: column if name == "follows" else column[:, None] for name, column in chunks.get(chunk[2]).items()}
        following = {name.removeprefix("next_"): rows.pop(name) for name in list(rows) if name.startswith("next_")}
        following = {f"next_{name}": column for name, column in observations.convert(following).items()}
        chunk[2] = chunks.put(observations.convert(rows) | following)
    changing = replay["changing"]
    storage = replay["storage"] | {
        "rings": observations.rename_images(replay["rings"]),
        "oldest": replay["oldest"],
        "continuing": changing["continuing"],
        "oldest_frame": observations.rename_images(changing["oldest_frame"]),
        "latest": observations.rename_images(changing["latest"]),
    }
    priorities = {"levels": changing["priorities"], "highest": changing["top_priority"]}
    return {"storage": storage, "labels": changing["notes"], "priorities": priorities}


class _Observations:
    """Format 1 had "vector", with categories one-hot and bytes scaled, and "image0", "image1" and so on."""

    def __init__(self, spaces: dict[str, Any]) -> None:
        fields: dict[tuple[bool, int], str] = {}
        self.flat_parts: list[list[tuple[str, dict[str, Any]]]] = []  # for each agent: the field and the space
        for space in spaces["observation_spaces"]:
            self.flat_parts.append([])
            counts = {False: 0, True: 0}
            for name, leaf in _leaves(space, "observation"):
                is_image = _is_image(leaf)
                unique = f"{name}#{len(fields)}" if name in fields.values() else name
                field = fields.setdefault((is_image, counts[is_image]), unique)
                counts[is_image] += 1
                if not is_image:
                    self.flat_parts[-1].append((field, leaf))
        self.images = {f"image{number}": field for (is_image, number), field in fields.items() if is_image}

    def rename_images(self, by_field: dict[str, Any]) -> dict[str, Any]:
        return {self.images.get(name, name): value for name, value in by_field.items()}

    def convert(self, fields: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert fields of the shape [batch, agents, ...]."""
        fields = self.rename_images(fields)
        if (vector := fields.pop("vector", None)) is None:
            return fields
        by_field: dict[str, dict[int, Tensor]] = {}
        for agent, parts in enumerate(self.flat_parts):
            rest = vector[:, agent]
            for field, leaf in parts:
                by_field.setdefault(field, {})[agent], rest = _take_part(rest, leaf)
        for field, by_agent in by_field.items():
            fields[field] = vector.new_zeros(*vector.shape[:2], max(part.shape[1] for part in by_agent.values()))
            for agent, values in by_agent.items():
                fields[field][:, agent, : values.shape[1]] = values
        return fields


def _take_part(vector: Tensor, leaf: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the part at the front of `vector` [batch, width], and what follows it."""
    if leaf["type"] in ("Discrete", "MultiDiscrete"):
        sizes = np.ravel(leaf["n"]).tolist()
        one_hots = vector[:, : sum(sizes)].split(sizes, dim=1)
        # An absent agent's one-hot vector is all zeros.
        indices = [torch.where(one_hot.any(1), one_hot.argmax(1), -1) for one_hot in one_hots]
        return torch.stack(indices, dim=1).float(), vector[:, sum(sizes) :]
    size = math.prod(leaf["shape"] if leaf["type"] == "Box" else np.ravel(leaf["n"]))
    was_scaled = leaf.get("dtype") == "uint8" and np.max(leaf["high"]) == 255
    return (vector[:, :size] * 255).round() if was_scaled else vector[:, :size], vector[:, size:]


def _leaves(space: dict[str, Any], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if space["type"] == "Dict":
        for key, part in sorted(space["parts"], key=lambda pair: str(pair[0])):
            if (name, key) != ("observation", "action_mask"):
                yield from _leaves(part, f"{name}.{key}")
    elif space["type"] == "Tuple":
        for index, part in enumerate(space["parts"]):
            yield from _leaves(part, f"{name}.{index}")
    else:
        yield name, space


def _is_image(leaf: dict[str, Any]) -> bool:
    shape = leaf.get("shape", [])
    is_bytes = leaf.get("dtype") == "uint8"
    if len(shape) == 2:
        return is_bytes and min(shape) >= 16
    if len(shape) not in (3, 4):
        return False
    sides = shape[-3:-1] if shape[-1] < shape[-3] else shape[-2:]
    return min(sides) >= (5 if is_bytes else 16)
