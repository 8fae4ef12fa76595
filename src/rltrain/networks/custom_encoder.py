"""Runs a user's own encoder."""

import torch
from torch import Tensor, nn

from rltrain.errors import InputError
from rltrain.maths.trees import Tensors
from rltrain.networks.inputs import Inputs
from rltrain.networks.settings import NetworkSettings
from rltrain.system.imports import import_object


class CustomEncoder(nn.Module):
    """A user's module: built as `Class(shapes, **kwargs)`, it maps a dict of [batch, *shape] to [batch, features]."""

    def __init__(self, inputs: Inputs, settings: NetworkSettings, copies: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.copies = copies
        shapes = inputs.shapes
        constructor = import_object(settings.encoder)
        try:
            modules = [constructor(dict(shapes), **settings.kwargs).eval() for _ in range(copies)]
            _, self.size = modules[0]({name: torch.zeros(2, *shape) for name, shape in shapes.items()}).shape
        except Exception as error:
            raise InputError(
                f"network {settings.encoder} raised {type(error).__name__}: {error}. It must be an nn.Module built as "
                f"Class({shapes}, **kwargs) that maps a dict of such batches to [batch, features]."
            ) from error
        self.module = modules[0]
        if copies > 1:
            for parameter, *others in zip(*(module.parameters() for module in modules)):
                parameter.data = torch.stack([parameter, *others])

    def forward(self, observation: Tensors) -> Tensor:
        shapes = self.inputs.shapes
        inputs = {name: torch.mul(*self.inputs.image(observation, name)) for name in self.inputs.images}
        if "vector" in shapes:
            inputs["vector"] = self.inputs.vector(observation)
        name, shape = next(iter(shapes.items()))
        leading = inputs[name].shape[: -len(shape)]
        inputs = {name: inputs[name].reshape(-1, self.copies, *shape) for name, shape in shapes.items()}
        if self.copies == 1:
            return self.module({name: value[:, 0] for name, value in inputs.items()}).reshape(*leading, -1)

        def run(weights: Tensors, batch: Tensors) -> Tensor:
            return torch.func.functional_call(self.module, weights, (batch,))

        features = torch.vmap(run, in_dims=(0, 1), out_dims=1)(dict(self.module.named_parameters()), inputs)
        return features.reshape(*leading, -1)
