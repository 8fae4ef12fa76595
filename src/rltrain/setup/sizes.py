"""Refuses settings that cannot fit in memory, before anything is built.

The estimates are lower bounds, so a run that could fit is never refused. `Algorithm.optimize` checks the true number
of weights, and an allocation that fails all the same is reported in one line.
"""

import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import flatdim

from rltrain.algorithms.settings import AlgorithmSettings
from rltrain.config.settings import RunSettings
from rltrain.errors import InputError
from rltrain.runtime.memory import BYTES_PER_TRAINED_WEIGHT, check_memory
from rltrain.spaces.agents import Spaces

MAX_LAYER_WEIGHTS = 10**9
BYTES_PER_FLOAT = 4
# Each step that an n-step return looks ahead needs its index, its reward and their temporary copies.
BYTES_PER_LOOKAHEAD = 24
HOST = torch.device("cpu")


def check_sizes(settings: RunSettings, spaces: Spaces, num_envs: int, device: torch.device) -> None:
    _check_weights(settings, settings.algorithm(), spaces, device)
    _check_batches(settings, spaces, num_envs, device)


def _input_width(spaces: Spaces) -> int:
    """Return the width of the observation apart from its images and sets, with each category as a one-hot column."""
    return max(sum(flatdim(part.space) for part in parts if part.joins_vector) for parts in spaces.observations)


def _hidden_layers(settings: RunSettings, algo: AlgorithmSettings) -> dict[str, list[int]]:
    widths = {f"algo.{key}": value for key, value in algo if key.endswith("_hidden") and key not in algo.unused_keys()}
    widths |= {f"network.{key}": value for key, value in settings.network if key.endswith("hidden")}
    return {key: hidden or [] for key, hidden in widths.items()}


def largest_network(settings: RunSettings, spaces: Spaces) -> int:
    """Estimate the weights in the hidden layers of the largest network, which must have no convolutions."""
    memory = settings.network.memory
    recurrent = (8 if memory.cell == "lstm" else 6) * memory.size**2 if memory else 0
    return recurrent + max(
        sum(inputs * outputs for inputs, outputs in pairwise([_input_width(spaces), *hidden]))
        for hidden in _hidden_layers(settings, settings.algorithm()).values()
    )


def _check_weights(settings: RunSettings, algo: AlgorithmSettings, spaces: Spaces, device: torch.device) -> None:
    layers = _hidden_layers(settings, algo)
    critics = getattr(algo, "num_critics", 1)
    critics_key = next(filter(layers.get, ("network.critic_hidden", "algo.critic_hidden")), "network.hidden")
    for key, hidden in layers.items():
        copies = critics if key == critics_key else 1
        weights = sum(inputs * outputs for inputs, outputs in pairwise(hidden))
        if weights > MAX_LAYER_WEIGHTS:
            raise InputError(f"{key}={hidden} has more than {MAX_LAYER_WEIGHTS:,} weights, the limit.")
        remedy = "Use narrower layers" + (", or lower algo.num_critics." if copies > 2 else ".")
        check_memory(copies * weights * BYTES_PER_TRAINED_WEIGHT, f"training {key}={hidden}", remedy, device)
    if settings.network.is_custom:
        return
    widths = settings.network.hidden_of("actor") or [1]
    inputs = _input_width(spaces)
    remedy = "Each category of an observation is one input: give a large number as a Box, or split it into parts."
    check_memory(inputs * widths[0] * BYTES_PER_TRAINED_WEIGHT, f"a network with {inputs:,} inputs", remedy, device)
    outputs = sum(flatdim(part.space) for part in spaces.actions[0].parts)
    remedy = "Split the action into smaller parts, as a MultiDiscrete does."
    check_memory(outputs * widths[-1] * BYTES_PER_TRAINED_WEIGHT, f"a network with {outputs:,} outputs", remedy, device)


def _check_batches(settings: RunSettings, spaces: Spaces, num_envs: int, device: torch.device) -> None:
    algo = settings.algorithm()
    values: dict[str, Any] = dict(algo)
    step_bytes = sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in spaces.fields.values())
    # A step stores its observation and the next one, an update's copies of both, and a few computed values.
    stored = spaces.num_agents * (4 * step_bytes + 200)
    # A forward pass holds the encoded input, and the widest layer before and after the activation.
    widest = max(settings.network.hidden_of("actor") or [0])
    forward = spaces.num_agents * BYTES_PER_FLOAT * (_input_width(spaces) + 2 * widest)
    if settings.network.encoder == "attention" and settings.network.attention_layers:
        # Attention holds a score for each head and pair of entities, and a graph a flag for each edge and node.
        rows = sum(entities.rows for entities in spaces.sets)
        pairs = settings.network.attention_heads * rows**2 + 2 * spaces.max_edges * spaces.max_entities
        check_memory(
            spaces.num_agents * BYTES_PER_FLOAT * pairs * (algo.batch_size or algo.horizon * num_envs),
            f"attention between {rows:,} entities",
            "Lower algo.batch_size, or set network.attention_layers=0.",
            device,
        )
    # An algorithm with no replay runs its network on a whole rollout at once.
    per_step = stored if "buffer_size" in values else stored + forward
    rollout = algo.horizon * num_envs
    on_host = rollout * stored + algo.horizon * 2000
    check_memory(on_host, "a rollout", "Lower algo.horizon or env.num_envs.", HOST)
    if not algo.is_offline:
        check_memory(rollout * per_step, "a rollout", "Lower algo.horizon, env.num_envs or network.hidden.", device)
    for key, size in values.items():
        if key.endswith("batch_size") and size:
            check_memory(size * stored, "a batch", f"Lower algo.{key}.", device)
            if "buffer_size" in values or algo.is_offline or key != "batch_size":  # otherwise it is at most a rollout
                check_memory(size * forward, "a batch", f"Lower algo.{key} or network.hidden.", device)
    batch = algo.batch_size or 0
    lookahead = batch * values.get("n_step", 0) * BYTES_PER_LOOKAHEAD
    check_memory(lookahead, "a batch of n-step returns", "Lower algo.n_step.", device)
    # The quantile loss compares every quantile with every target.
    pairs = batch * (values.get("num_critics", 1) * values.get("quantiles", 0)) ** 2
    check_memory(pairs * BYTES_PER_FLOAT, "the quantile loss", "Lower algo.quantiles or algo.batch_size.", device)
