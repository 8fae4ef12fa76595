"""Runs a user's own encoder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rltrain.errors import InputError
from rltrain.maths.normalizers import Reducer
from rltrain.maths.trees import Tensors
from rltrain.networks.inputs import Inputs
from rltrain.networks.layers import MIN_BFLOAT16_BATCH
from rltrain.networks.settings import NetworkSettings
from rltrain.system.cudnn import cudnn_switches
from rltrain.system.imports import import_object
from rltrain.system.tracebacks import describe_error
from rltrain.trust.secrets import revealed


class CustomEncoder(nn.Module):
    """Wraps a module, built as `Class(shapes, **kwargs)`, from a dict of [batch, *shape] to [batch, features]."""

    in_bfloat16 = False

    def __init__(self, inputs: Inputs, settings: NetworkSettings, copies: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.copies = copies
        shapes = inputs.shapes
        constructor = import_object(settings.encoder)
        kwargs = revealed(settings.kwargs, "network.kwargs")
        try:
            # As with the built-in layers, a seed gives the same weights on every device.
            with torch.device("cpu"):
                modules = [constructor(dict(shapes), **kwargs).eval() for _ in range(copies)]
            for module in modules:
                _move(module, torch.get_default_device())
            _, self.size = modules[0]({name: torch.zeros(2, *shape) for name, shape in shapes.items()}).shape
        except Exception as error:
            raise InputError(
                f"network {settings.encoder} raised{describe_error(error)}\nIt must be an nn.Module built as "
                f"Class({shapes}, **kwargs) that maps a dict of such batches to [batch, features]."
            ) from error
        self.module = modules[0]
        if copies > 1:
            for parameter, *others in zip(*(module.parameters() for module in modules)):
                parameter.data = torch.stack([parameter, *others])

    def _read(self, observation: Tensors) -> tuple[Tensors, torch.Size]:
        """Return the module's inputs as [batch, copies, *shape], and the leading axes to give its features."""
        shapes = self.inputs.shapes
        inputs = {name: torch.mul(*self.inputs.image(observation, name)) for name in self.inputs.images}
        if "vector" in shapes:
            inputs["vector"] = self.inputs.vector(observation)
        name, shape = next(iter(shapes.items()))
        leading = inputs[name].shape[: -len(shape)]
        return {name: inputs[name].reshape(-1, self.copies, *shape) for name, shape in shapes.items()}, leading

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
            return self._encode(inputs).reshape(*leading, -1)
        with torch.autocast(next(iter(inputs.values())).device.type, torch.bfloat16, cache_enabled=False):
            return self._encode(inputs).float().reshape(*leading, -1)

    def _encode(self, inputs: Tensors) -> Tensor:
        if self.copies == 1:
            return self.module({name: value[:, 0] for name, value in inputs.items()})

        def run(weights: Tensors, batch: Tensors) -> Tensor:
            return torch.func.functional_call(self.module, weights, (batch,))

        return torch.vmap(run, in_dims=(0, 1), out_dims=1)(dict(self.module.named_parameters()), inputs)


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
