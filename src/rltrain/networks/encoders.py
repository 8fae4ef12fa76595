"""From an encoded observation to one feature vector."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.errors import InputError
from rltrain.maths.normalizers import ObservationNormalizer
from rltrain.maths.trees import Tensors
from rltrain.networks.layers import Conv
from rltrain.networks.settings import NetworkSettings
from rltrain.spaces.agents import Spaces
from rltrain.system.imports import import_object

NATURE_MIN_SIDE = 36
# Without gradients, a whole rollout's images go through in slices of this many, which bounds the memory.
IMAGES_AT_ONCE = 256


class NatureCNN(nn.Module):
    """The convolutions of Mnih et al. 2015."""

    def __init__(self, shape: tuple[int, int, int], copies: int, gain: float | None) -> None:
        super().__init__()
        channels, height, width = shape
        self.layers = nn.ModuleList()
        for outputs, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            self.layers.append(Conv(channels, outputs, kernel, stride, copies, gain))
            channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.size = channels * height * width

    def forward(self, x: Tensor, scale: float) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = layer(x, scale=1.0 if index else scale).relu_()
        return x


class ImpalaCNN(nn.Module):
    """The residual network of Espeholt et al. 2018: three stages of a convolution, pooling and two blocks."""

    def __init__(self, shape: tuple[int, int, int], copies: int) -> None:
        super().__init__()
        channels, height, width = shape
        self.stages = nn.ModuleList()
        for outputs in (16, 32, 32):
            sizes = (channels, outputs, outputs, outputs, outputs)
            self.stages.append(nn.ModuleList(Conv(inputs, outputs, 3, 1, copies, None) for inputs in sizes))
            channels, height, width = outputs, (height + 1) // 2, (width + 1) // 2
        self.size = channels * height * width

    def forward(self, x: Tensor, scale: float) -> Tensor:
        stage: Any
        for index, stage in enumerate(self.stages):
            entry, *blocks = stage
            x = F.max_pool2d(entry(x, padding=1, scale=1.0 if index else scale), 3, stride=2, padding=1)
            for first, second in zip(blocks[::2], blocks[1::2]):
                x = x + second(F.relu(first(F.relu(x), padding=1)), padding=1)
        return F.relu(x)


class Encoder(nn.Module):
    """The normalised vector, joined with each image's features. `size` is the width of the result."""

    def __init__(
        self,
        spaces: Spaces,
        settings: NetworkSettings,
        normalizer: ObservationNormalizer,
        copies: int,
        gain: float | None,
    ) -> None:
        super().__init__()
        self.normalize, self.copies = normalizer.forward, copies
        self.scales = {name: leaf.scale for name, leaf in spaces.observations[0].images.items()}
        self.has_vector = "vector" in spaces.fields
        self.cnns = nn.ModuleDict()
        self.size = spaces.fields["vector"][0][0] if self.has_vector else 0
        for name, shape in spaces.image_shapes.items():
            if settings.encoder in ("nature_cnn", "impala_cnn"):
                cnn = NatureCNN(shape, copies, gain) if settings.encoder == "nature_cnn" else ImpalaCNN(shape, copies)
                self.cnns[name] = cnn
                self.size += cnn.size
            else:
                self.size += shape[0] * shape[1] * shape[2]

    def forward(self, observation: Tensors) -> Tensor:
        parts = [self.normalize(observation, "vector")] if self.has_vector else []
        parts += [self._see(name, observation[name]) for name in self.scales]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _see(self, name: str, images: Tensor) -> Tensor:
        if name not in self.cnns:
            return images.flatten(-3) * self.scales[name]
        batch = images.reshape(-1, self.copies * images.shape[-3], *images.shape[-2:])
        whole = torch.is_grad_enabled() or torch.compiler.is_exporting()
        parts = [batch] if whole else batch.split(IMAGES_AT_ONCE)
        features = [self.cnns[name](part, self.scales[name]).flatten(1) for part in parts]
        return (features[0] if len(features) == 1 else torch.cat(features)).reshape(*images.shape[:-3], -1)


class CustomEncoder(nn.Module):
    """A user's module: built as `Class(shapes, **kwargs)`, it maps a dict of [batch, *shape] to [batch, features]."""

    def __init__(
        self, spaces: Spaces, settings: NetworkSettings, normalizer: ObservationNormalizer, copies: int
    ) -> None:
        super().__init__()
        self.normalize, self.copies = normalizer.forward, copies
        self.scales = {name: leaf.scale for name, leaf in spaces.observations[0].images.items()}
        self.shapes = {name: spaces.fields[name][0] for name in ("vector", *self.scales) if name in spaces.fields}
        factory = import_object(settings.encoder)
        try:
            modules = [factory(dict(self.shapes), **settings.kwargs).eval() for _ in range(copies)]
            _, self.size = modules[0]({name: torch.zeros(2, *shape) for name, shape in self.shapes.items()}).shape
        except Exception as error:
            raise InputError(
                f"network {settings.encoder} raised {type(error).__name__}: {error}. It must be an nn.Module built as "
                f"Class({self.shapes}, **kwargs) that maps a dict of such batches to [batch, features]."
            ) from error
        self.module = modules[0]
        if copies > 1:
            for parameter, *others in zip(*(module.parameters() for module in modules)):
                parameter.data = torch.stack([parameter, *others])

    def forward(self, observation: Tensors) -> Tensor:
        inputs = {name: observation[name] * scale for name, scale in self.scales.items()}
        if "vector" in self.shapes:
            inputs["vector"] = self.normalize(observation, "vector")
        name, shape = next(iter(self.shapes.items()))
        leading = inputs[name].shape[: -len(shape)]
        inputs = {name: inputs[name].reshape(-1, self.copies, *shape) for name, shape in self.shapes.items()}
        if self.copies == 1:
            return self.module({name: value[:, 0] for name, value in inputs.items()}).reshape(*leading, -1)

        def run(weights: Tensors, batch: Tensors) -> Tensor:
            return torch.func.functional_call(self.module, weights, (batch,))

        features = torch.vmap(run, in_dims=(0, 1), out_dims=1)(dict(self.module.named_parameters()), inputs)
        return features.reshape(*leading, -1)
