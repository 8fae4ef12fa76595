"""Encodes a network's inputs as one feature vector."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.maths.trees import Tensors
from rltrain.networks.inputs import Inputs
from rltrain.networks.layers import Conv, Linear
from rltrain.networks.settings import CNNS, NetworkSettings
from rltrain.spaces.agents import Spaces
from rltrain.spaces.kinds import MIN_MAP_SIDE, PICTURE_SIDE
from rltrain.spaces.observations import ObservationPart

NATURE_MIN_SIDE = 36
# Each layer is (channels, kernel, stride). The first list is from Mnih et al. 2015, and the second is for small grids.
NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
SMALL_LAYERS = ((16, 3, 1), (32, 3, 1))
# Without gradients, a rollout's images are encoded this many at a time, which bounds memory use.
IMAGES_AT_ONCE = 256
IMAGE_FEATURES = 50  # as in DrQ-v2


def is_small_grid(part: ObservationPart) -> bool:
    return part.kind == "grid" and MIN_MAP_SIDE <= min(part.shape[1:]) < PICTURE_SIDE


class PlainCNN(nn.Module):
    """Convolutions with no pooling. They have `NATURE_LAYERS`, or if `small`, `SMALL_LAYERS` that pad tiny grids."""

    def __init__(self, shape: tuple[int, ...], copies: int, gain: float | None, small: bool) -> None:
        super().__init__()
        channels, height, width = shape
        self.layers = nn.ModuleList()
        self.paddings = []
        for outputs, kernel, stride in SMALL_LAYERS if small else NATURE_LAYERS:
            padding = 1 if small and min(height, width) < 5 else 0
            self.layers.append(Conv(channels, outputs, kernel, stride, copies, gain))
            self.paddings.append(padding)
            channels = outputs
            height = (height + 2 * padding - kernel) // stride + 1
            width = (width + 2 * padding - kernel) // stride + 1
        self.size = channels * height * width

    def forward(self, x: Tensor, scale: float) -> Tensor:
        """Encode `x` · `scale`, where `x` is [batch, copies × channels, height, width]."""
        for index, (layer, padding) in enumerate(zip(self.layers, self.paddings)):
            x = layer(x, padding, scale=1.0 if index else scale).relu_()
        return x


class ImpalaCNN(nn.Module):
    """The residual network of Espeholt et al. 2018: three stages of a convolution, pooling and two blocks."""

    def __init__(self, shape: tuple[int, ...], copies: int) -> None:
        super().__init__()
        channels, height, width = shape
        self.stages = nn.ModuleList()
        for outputs in (16, 32, 32):
            sizes = (channels, outputs, outputs, outputs, outputs)
            self.stages.append(nn.ModuleList(Conv(inputs, outputs, 3, 1, copies, None) for inputs in sizes))
            channels = outputs
            height = (height + 1) // 2
            width = (width + 1) // 2
        self.size = channels * height * width

    def forward(self, x: Tensor, scale: float) -> Tensor:
        """Encode `x` · `scale`, where `x` is [batch, copies × channels, height, width]."""
        stage: Any
        for index, stage in enumerate(self.stages):
            entry, *blocks = stage
            x = F.max_pool2d(entry(x, padding=1, scale=1.0 if index else scale), 3, stride=2, padding=1)
            for first, second in zip(blocks[::2], blocks[1::2]):
                x = x + second(F.relu(first(F.relu(x), padding=1)), padding=1)
        return F.relu(x)


class ProjectedCNN(nn.Module):
    """Follows a CNN with a linear layer, layer norm and tanh (Yarats et al. 2021).

    A CNN's thousands of features would drown a vector of a few numbers beside them. These few have the vector's scale.
    """

    def __init__(self, cnn: PlainCNN | ImpalaCNN, size: int, copies: int, gain: float | None) -> None:
        super().__init__()
        self.cnn = cnn
        self.projection = Linear(cnn.size, size, copies, gain)
        self.size = size

    def forward(self, x: Tensor, scale: float) -> Tensor:
        features = self.cnn(x, scale).flatten(1).unflatten(1, (self.projection.copies, -1))
        return F.layer_norm(self.projection(features), (self.size,)).tanh()


def default_image_features(encoder: str, spaces: Spaces) -> int:
    """Return the value that `network.image_features` takes when it is null."""
    kinds = {part.kind for part in spaces.observations[0]}
    return IMAGE_FEATURES if encoder in (*CNNS, "attention") and "image" in kinds and kinds & {"vector", "set"} else 0


class Encoder(nn.Module):
    """Joins the vector with each image's features, to give [..., agents, size]."""

    def __init__(self, inputs: Inputs, settings: NetworkSettings, copies: int, gain: float | None) -> None:
        super().__init__()
        self.inputs = inputs
        self.copies = copies
        self.cnns = nn.ModuleDict()
        self.size = 0
        has_picture = not all(map(is_small_grid, inputs.spaces.images))
        for name, shape in inputs.shapes.items():
            if name not in inputs.images or settings.encoder not in CNNS:
                self.size += math.prod(shape)
                continue
            # Beside a picture, a small grid gets the small CNN, whichever CNN was chosen for the picture.
            small = settings.encoder == "small_cnn" or (is_small_grid(inputs.images[name]) and has_picture)
            is_plain = small or settings.encoder == "nature_cnn"
            cnn: Any = PlainCNN(shape, copies, gain, small) if is_plain else ImpalaCNN(shape, copies)
            if settings.image_features and inputs.images[name].kind == "image":
                cnn = ProjectedCNN(cnn, settings.image_features, copies, gain)
            self.cnns[name] = cnn
            self.size += cnn.size

    def forward(self, observation: Tensors) -> Tensor:
        parts = [self.inputs.vector(observation)] if "vector" in self.inputs.shapes else []
        parts += [self._encode_image(name, *self.inputs.image(observation, name)) for name in self.inputs.images]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _encode_image(self, name: str, images: Tensor, scale: float) -> Tensor:
        """Encode [..., channels, height, width] as [..., features]."""
        if name not in self.cnns:
            return images.flatten(-3) * scale
        batch = images.reshape(-1, self.copies * images.shape[-3], *images.shape[-2:])
        all_at_once = torch.is_grad_enabled() or torch.compiler.is_exporting()
        slices = [batch] if all_at_once else batch.split(IMAGES_AT_ONCE)
        features = [self.cnns[name](chunk, scale).flatten(1) for chunk in slices]
        return (features[0] if len(features) == 1 else torch.cat(features)).reshape(*images.shape[:-3], -1)
