"""Writes a policy as ONNX, and checks the file against the policy."""

import contextlib
import copy
import io
import json
import logging
import os
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym_spaces

from rltrain.errors import RunError
from rltrain.export import padded_inputs
from rltrain.export.raw_policy import RawPolicy
from rltrain.export.tracing import tracing
from rltrain.policies.action_distribution import action_distribution
from rltrain.runtime.transfers import to_device
from rltrain.spaces.actions import ActionPart, ContinuousPart, DiscretePart
from rltrain.spaces.agents import Spaces
from rltrain.spaces.nested import assemble, dotted, pick
from rltrain.spaces.observations import MASK_KEY, Arrays
from rltrain.spaces.sets import VARIABLE, PaddedPart
from rltrain.system.imports import import_extra

CHECKED_OBSERVATIONS = 100
CHECKED_STEPS = 3
# This is a share of an action's half-range. Extreme observations cause the largest rounding errors.
TOLERANCE = 1e-4


def to_onnx(policy: RawPolicy, notes: dict[str, Any]) -> bytes:
    import_extra("onnxscript", "export")
    from onnx_ir.passes.common import NameFixPass

    examples = tuple(policy.examples(2).values())
    batch = torch.export.Dim.DYNAMIC
    logging.disable(logging.WARNING)
    try:
        with tracing(policy), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                policy.eval(),
                examples,
                input_names=policy.input_names,
                output_names=policy.output_names,
                dynamic_shapes=(tuple({0: batch} for _ in examples),),
                dynamo=True,
                verbose=False,
            )
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    NameFixPass()(program.model)  # the result of an operation such as `mean` may have the name of an output
    model = program.model_proto
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    # The exporter records each node's source file, which would leak local paths.
    for part in (model.graph, *model.graph.node, *model.graph.value_info, *model.graph.input, *model.graph.output):
        del part.metadata_props[:]
    model.metadata_props.add(key="rltrain", value=json.dumps(notes))
    return model.SerializeToString()


def verify(data: bytes, policy: RawPolicy) -> float:
    """Compare the file with the trained policy over a few steps. Return the largest difference in an action."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = import_extra("onnxruntime", "export")
    runtime.set_default_logger_severity(3)
    session = runtime.InferenceSession(data, providers=["CPUExecutionProvider"])
    algorithm = policy.algorithm
    spaces = policy.spaces
    worst = 0.0
    state = algorithm.initial_state(CHECKED_OBSERVATIONS)
    generator = np.random.default_rng(0)
    for _ in range(CHECKED_STEPS):
        feeds, batch = _draw_inputs(policy, generator)
        feeds |= {f"state.{name}": state[name].numpy() for name in policy.state_names}
        used = {value.name: feeds[value.name] for value in session.get_inputs()}
        outputs = dict(zip(policy.output_names, session.run(policy.output_names, used)))
        fields = to_device(batch, torch.device("cpu"))
        agrees = np.ones(CHECKED_OBSERVATIONS, bool)
        for name, tensor in policy.distribution_outputs(action_distribution(algorithm, fields, state)).items():
            expected = tensor.numpy().reshape(len(tensor), -1)
            gap = np.abs(outputs[name].reshape(expected.shape) - expected)
            agrees &= (gap <= 10 * TOLERANCE * np.abs(expected).max(axis=0).clip(min=1)).all(axis=1)
        action, state = algorithm.act(fields, state, None)
        env_action = algorithm.env_action(action).numpy()
        for agent, (prefix, codec) in enumerate(zip(policy.prefixes, spaces.actions)):
            for part, slot in zip(codec.parts, codec.slots):
                rows = env_action[:, agent, slot.columns]
                expected = np.array([part.decode(row) for row in rows], float).reshape(len(rows), -1)
                gap = np.abs(outputs[prefix + dotted("action", part.path)].reshape(expected.shape) - expected)
                scale = np.maximum(part.radius, np.abs(expected)) if isinstance(part, ContinuousPart) else 1
                agrees &= (gap <= TOLERANCE * scale).all(axis=1)
                worst = max(worst, float(gap.max()))
        if spaces.picked:
            chosen = np.stack([outputs[f"{prefix}action"] for prefix in policy.prefixes], axis=1)
            agrees |= _are_twins(spaces, batch, spaces.actions[0].parts[0].encode(chosen), env_action[..., 0])
        for name in policy.state_names:
            gap = np.abs(outputs[f"next_state.{name}"] - state[name].numpy())
            agrees &= gap.reshape(len(gap), -1).max(axis=1) <= 10 * TOLERANCE
        # Rounding may occasionally flip a near tie between two discrete actions.
        if (~agrees).sum() > sum(not slot.continuous for slot in spaces.action_slots):
            raise RunError(
                f"the exported file disagrees with the checkpoint on {(~agrees).sum()} of {len(agrees)} observations "
                f"(by up to {worst:.2g}), so it was not written."
            )
    return worst


def _are_twins(spaces: Spaces, batch: Arrays, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return where two picks [envs, agents] are different rows with equal values, which only rounding ranks."""
    assert spaces.picked
    rows = spaces.picked.rows
    first = first.reshape(second.shape)
    table = batch[spaces.picked.part.field].reshape(*first.shape, rows, -1)
    one, other = (np.take_along_axis(table, each.clip(max=rows - 1)[..., None, None], 2) for each in (first, second))
    return ((one == other).all((2, 3)) & (first != second) & (first < rows) & (second < rows)).any(1)


def _draw_inputs(policy: RawPolicy, generator: np.random.Generator) -> tuple[Arrays, Arrays]:
    """Draw random inputs for the file, and the same values as a training batch. Every tenth row is extreme."""
    spaces = policy.spaces
    columns = dict[str, list[Any]]()
    batch = spaces.blank(CHECKED_OBSERVATIONS)
    for row in range(CHECKED_OBSERVATIONS):
        observations = []
        infos = []
        for agent, (prefix, codec) in enumerate(zip(policy.prefixes, spaces.actions)):
            observation = _draw(spaces.observation_spaces[agent], generator, row % 10 == 0, spaces)
            info = {}
            if spaces.masked:
                masks = [_draw_mask(part, generator) for part in codec.parts]
                info[MASK_KEY] = assemble(codec.space, iter(masks))
                for choices, mask in zip(codec.parts, masks):
                    if mask is not None:
                        columns.setdefault(prefix + dotted(MASK_KEY, choices.path), []).append(mask)
            for part in spaces.observations[agent]:
                if isinstance(part, PaddedPart):
                    values = padded_inputs.feeds(part, observation)
                else:
                    values = {part.name: np.asarray(pick(observation, part.path), part.space.dtype)}
                for name, value in values.items():
                    columns.setdefault(prefix + name, []).append(value)
            observations.append(observation)
            infos.append(info)
        spaces.write(observations, infos, batch, row)
    return {name: np.array(values) for name, values in columns.items()}, batch


def _draw_mask(part: ActionPart, generator: np.random.Generator) -> np.ndarray | None:
    return generator.integers(2, size=part.choices.sum(), dtype=np.int8) if isinstance(part, DiscretePart) else None


def _draw(space: gym_spaces.Space, generator: np.random.Generator, extreme: bool, sizes: Spaces) -> Any:
    if isinstance(space, gym_spaces.Dict):
        return {key: _draw(part, generator, extreme, sizes) for key, part in space.spaces.items() if key != MASK_KEY}
    if isinstance(space, gym_spaces.Tuple):
        return tuple(_draw(part, generator, extreme, sizes) for part in space.spaces)
    if isinstance(space, gym_spaces.Box) and np.issubdtype(space.dtype, np.floating):
        values = generator.normal(size=space.shape) * (100 if extreme else 1)
        return np.clip(values, space.low, space.high).astype(space.dtype)
    seeded = copy.copy(space)
    seeded.seed(int(generator.integers(2**31)))
    if isinstance(seeded, VARIABLE):
        return padded_inputs.draw(seeded, sizes.max_entities, sizes.max_edges, generator)
    return seeded.sample()
