"""Chooses the layers that `precision=bfloat16` applies to. Weights, biases, activations and losses stay float32."""

from torch import nn

from rltrain.networks.custom_encoder import CustomEncoder
from rltrain.networks.layers import Conv, Linear

# A thinner layer gains nothing. This also spares most first and last layers, whose rounding would matter most.
MIN_BFLOAT16_WIDTH = 128


def layers_for_bfloat16(network: nn.Module) -> list[Conv | Linear | CustomEncoder]:
    return [
        module
        for module in network.modules()
        if isinstance(module, Conv | CustomEncoder)
        or (isinstance(module, Linear) and min(module.weight.shape[1:]) >= MIN_BFLOAT16_WIDTH)
    ]
