"""Runs a user's own encoder."""

import math
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.errors import InputError
from rltrain.maths.normalizers import Reducer
from rltrain.maths.trees import Tensors
from rltrain.networks.attention import RowLinear
from rltrain.networks.inputs import Inputs
from rltrain.networks.keyed_inputs import KeyedInputs
from rltrain.networks.layers import MIN_BFLOAT16_BATCH
from rltrain.networks.picks import pack
from rltrain.networks.settings import NetworkSettings
from rltrain.system.cudnn import cudnn_switches
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error
from rltrain.trust.secrets import revealed


def is_pretrained(settings: NetworkSettings) -> bool:
    return settings.is_custom and bool(getattr(import_object(settings.encoder), "pretrained", False))


class CustomEncoder(nn.Module):
    """Wraps a module, built as `Class(shapes, **kwargs)`, from a dict of [batch, *shape] to [batch, features].

    If the action picks an entity, the module also returns [batch, rows, features]. A class with `by_key = True` gets
    the observation's own keys. One with `pretrained = True` is built once, and is kept in `built` for other networks.
    """

    in_bfloat16 = False

    def __init__(
        self, inputs: Inputs, settings: NetworkSettings, copies: int, picks: bool, built: dict[str, nn.Module]
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.copies = copies
        self.picked = inputs.picked if picks else None
        constructor = import_object(settings.encoder)
        self.keyed = KeyedInputs(inputs) if getattr(constructor, "by_key", False) else None
        if inputs.sets and not self.keyed:
            name = next(iter(inputs.sets.values())).part.name
            raise InputError(f"{name} is a set, which an encoder reads by key. Give {settings.encoder} by_key = True.")
        examples = self._examples()
        shapes = self.shapes = {name: tuple(value.shape[1:]) for name, value in examples.items()}
        construct = partial(constructor, **revealed(settings.kwargs, "network.kwargs"))
        try:
            # As with the built-in layers, a seed gives the same weights on every device.
            with torch.device("cpu"):
                if is_pretrained(settings):
                    modules = _copies_of_pretrained(construct, shapes, copies, built)
                else:
                    modules = [construct(dict(shapes)).eval() for _ in range(copies)]
            for module in modules:
                _move(module, torch.get_default_device())
            output = modules[0](examples)
            features, entities = output if isinstance(output, tuple) else (output, None)
            _, self.size = features.shape
        except Exception as error:
            raise InputError(
                f"network {settings.encoder} raised{describe_error(error)}\nIt must be an nn.Module built as "
                f"Class({shapes}, **kwargs) that maps a dict of such batches to [batch, features]."
            ) from error
        _check_entities(entities, inputs, settings.encoder)
        self.module = modules[0]
        if picks:
            self.projection = RowLinear(entities.shape[-1], settings.entity_width, copies)
        if copies > 1:
            for parameter, *others in zip(*(module.parameters() for module in modules)):
                parameter.data = torch.stack([parameter, *others])

    def _examples(self) -> Tensors:
        """Return a batch of two of the module's inputs, in which every mask is true."""
        if not self.keyed:
            return {name: torch.zeros(2, *shape) for name, shape in self.inputs.shapes.items()}
        blank = {name: torch.as_tensor(field) for name, field in self.inputs.spaces.blank(2).items()}
        examples = {name: value[:, 0] for name, value in self.keyed(blank).items()}
        return {name: value | True if value.dtype == torch.bool else value for name, value in examples.items()}

    def _read(self, observation: Tensors) -> tuple[Tensors, torch.Size]:
        """Return the module's inputs as [batch, copies, *shape], and the leading axes to give its features."""
        if self.keyed:
            inputs = self.keyed(observation)
        else:
            inputs = {name: torch.mul(*self.inputs.image(observation, name)) for name in self.inputs.images}
            if "vector" in self.shapes:
                inputs["vector"] = self.inputs.vector(observation)
        name, shape = next(iter(self.shapes.items()))
        leading = inputs[name].shape[: inputs[name].dim() - len(shape)]
        # An edge may have no features, and an empty tensor has no size to infer.
        batch = math.prod(leading) // self.copies
        return {name: inputs[name].reshape(batch, self.copies, *shape) for name, shape in self.shapes.items()}, leading

    def update_batch_norm(self, observation: Tensors, ranks: Reducer) -> None:
        """Update the running statistics on `observation` [batch, agents, ...], except in frozen layers.

        Networks act and learn in eval mode, or an action would depend on the rest of its batch.
        """
        # A layer without weights of its own is frozen if its whole encoder is, as in a target network.
        learning = [
            layer
            for layer in self.batch_norm_layers()
            if any(parameter.requires_grad for parameter in [*layer.parameters()] or self.parameters())
            and not getattr(layer, "keeps_statistics", False)
        ]
        if not learning or len(next(iter(observation.values()))) < 2:
            return
        for layer in learning:
            layer.train()
        inputs, _ = self._read(observation)
        for copy in range(self.copies):  # one after another, so that each can update the buffers that they share
            weights = {name: value[copy] for name, value in self.module.named_parameters() if self.copies > 1}
            batch = {name: value[:, copy] for name, value in inputs.items()}
            torch.func.functional_call(self.module, weights, (batch,))
        for layer in learning:
            layer.eval()
            for statistic in (buffer for buffer in layer.buffers() if buffer.is_floating_point()):
                ranks.sum(statistic).div_(ranks.sum(statistic.new_ones(())))

    def batch_norm_layers(self) -> list[nn.Module]:
        return [layer for layer in self.modules() if getattr(layer, "track_running_stats", False)]

    def forward(self, observation: Tensors) -> Tensor:
        inputs, leading = self._read(observation)
        if not (self.in_bfloat16 and leading.numel() >= MIN_BFLOAT16_BATCH):
            output = self._encode(inputs)
        else:
            with torch.autocast(next(iter(inputs.values())).device.type, torch.bfloat16, cache_enabled=False):
                output = self._encode(inputs)
        features, entities = output if isinstance(output, tuple) else (output, None)
        features = features.float().reshape(*leading, -1)
        if not self.picked:
            return features
        entities = self.projection(entities.float().reshape(*leading, *entities.shape[-2:]))
        return pack(entities, features, observation)

    def _encode(self, inputs: Tensors) -> Any:
        if self.copies == 1:
            return self.module({name: value[:, 0] for name, value in inputs.items()})

        def run(weights: Tensors, batch: Tensors) -> Tensor:
            return torch.func.functional_call(self.module, weights, (batch,))

        return torch.vmap(run, in_dims=(0, 1), out_dims=1)(dict(self.module.named_parameters()), inputs)


def _check_entities(entities: Any, inputs: Inputs, name: str) -> None:
    """Check the second value that the module returned for a batch of two, if there was one."""
    if not inputs.spaces.picks and entities is not None:
        raise InputError(f"network {name} returns features for each entity. Name their key with network.picks.")
    if inputs.picked:
        rows = inputs.sets[inputs.picked].rows
        if not isinstance(entities, Tensor) or entities.shape[:-1] != (2, rows):
            raise InputError(
                f"the action picks a row of {inputs.spaces.picks}, so network {name} must return a pair: "
                f"[batch, features] for the whole observation, and [batch, {rows}, features] for the rows."
            )


def _copies_of_pretrained(
    construct: Callable[..., nn.Module], shapes: dict[str, Any], copies: int, built: dict[str, nn.Module]
) -> list[nn.Module]:
    """Construct a module at most once for these `shapes`. Networks share its frozen weights, and copy the others."""
    if (key := str(shapes)) not in built:
        built[key] = construct(dict(shapes)).eval()
    # Agents with their own weights stack every one of them.
    shared = [weight for weight in built[key].parameters() if not weight.requires_grad and copies == 1]
    return [deepcopy(built[key], {id(weight): weight for weight in shared}) for _ in range(copies)]


def _move(module: nn.Module, device: torch.device) -> None:
    """Move a module to the device, including tensors in plain attributes, which `Module.to` leaves behind."""
    if device.type == "cpu":
        return
    module.to(device)
    for layer in module.modules():
        for name in vars(layer).keys() - vars(nn.Module()).keys():
            vars(layer)[name] = _moved(vars(layer)[name], device)
        if isinstance(layer, nn.RNNBase):
            _keep_from_cudnn(layer)


def _moved(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device) for key, item in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


def _keep_from_cudnn(layer: nn.RNNBase) -> None:
    """Turn cuDNN off for a layer: it has no backward pass in eval mode, and moves weights out of the flat vector.

    Partials are used because, unlike closures, they are rebound when the layer is copied into a target network.
    """
    layer.forward = partial(_without_cudnn, type(layer).forward, layer)
    layer.flatten_parameters = partial(_without_cudnn, type(layer).flatten_parameters, layer)  # type: ignore[method-assign]


def _without_cudnn(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with cudnn_switches(enabled=False):
        return method(*arguments, **keywords)
