"""Rebuilds a trained algorithm to act on sets of other sizes."""

from dataclasses import replace

import torch

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.lookup import construct
from rltrain.compile.compiler import Compiler
from rltrain.errors import InputError
from rltrain.learner.learner import first_mismatch
from rltrain.runtime.randomness import Random
from rltrain.runtime.ranks import Ranks
from rltrain.spaces.agents import Spaces
from rltrain.spaces.resizing import sized_like
from rltrain.state.attributes import Attributes


def resized(algorithm: Algorithm, sizes: Spaces) -> Algorithm:
    """Return the algorithm, or if the sets of `sizes` have other numbers of rows, a copy that can only act on those."""
    spaces = sized_like(algorithm.spaces, sizes)
    if spaces is algorithm.spaces:
        return algorithm
    copy = _untrained(algorithm, spaces)
    weights, needed = algorithm.state_dict(), copy.state_dict()
    if mismatch := first_mismatch({*weights, *needed}, weights, needed):
        name, before, now = mismatch
        raise InputError(f"this policy fits only the number of entities that it had: {name} was {before}, not {now}.")
    copy.load_state_dict(weights)
    if ":" in algorithm.settings.kind or algorithm.context.networks.settings.is_custom:
        device = algorithm.context.device
        changes = Attributes(_untrained(algorithm, algorithm.spaces), device).save_other(algorithm)
        if lost := Attributes(copy, device).load_to_act(changes):
            raise InputError(f"{lost} changed in training, and cannot be carried over to another number of entities.")
    vars(copy)["steps"] = algorithm.steps
    for name, (value, _) in algorithm.schedules.items():
        copy.schedules[name][0].copy_(value)
    return copy


def _untrained(algorithm: Algorithm, spaces: Spaces) -> Algorithm:
    """Construct the algorithm again, with the same normalisers, and leave every random stream as it is."""
    device = algorithm.context.device
    context = replace(
        algorithm.context,
        spaces=spaces,
        networks=replace(algorithm.context.networks, spaces=spaces),
        random=Random(0, device),
        compiler=Compiler(False),
        ranks=Ranks(),
        training=False,
        frozen=[],
    )
    with torch.random.fork_rng(devices=[device.index or 0] if device.type == "cuda" else []), device:
        return construct(algorithm.settings, context).eval()
