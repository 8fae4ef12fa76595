"""Keeps the batch norm layers of a user's encoder up to date.

Networks act and learn in eval mode, or an action would depend on the rest of its batch. So the running statistics
are updated between rollouts, as the observation normaliser's are.
"""

from torch import nn

from rltrain.maths.normalizers import Reducer
from rltrain.maths.trees import Tensors
from rltrain.networks.custom_encoder import CustomEncoder


class BatchStatistics:
    def __init__(self, network: nn.Module) -> None:
        encoders = [module for module in network.modules() if isinstance(module, CustomEncoder)]
        self.layers = {encoder: layers for encoder in encoders if (layers := _layers_of(encoder))}

    def update(self, observation: Tensors, ranks: Reducer) -> None:
        """Update the layers on `observation` [batch, agents, ...], except frozen ones such as a target network's."""
        if len(next(iter(observation.values()))) < 2:
            return
        for encoder, layers in self.layers.items():
            if not (learning := [layer for layer in layers if _learns(layer, encoder)]):
                continue
            for layer in learning:
                layer.train()
            encoder.run_each_copy(observation)
            for layer in learning:
                layer.eval()
                for statistic in (buffer for buffer in layer.buffers() if buffer.is_floating_point()):
                    ranks.sum(statistic).div_(ranks.sum(statistic.new_ones(())))


def _layers_of(encoder: CustomEncoder) -> list[nn.Module]:
    return [layer for layer in encoder.modules() if getattr(layer, "track_running_stats", False)]


def _learns(layer: nn.Module, encoder: CustomEncoder) -> bool:
    """Return whether the layer is trained. One without weights of its own is frozen if its whole encoder is."""
    return any(parameter.requires_grad for parameter in [*layer.parameters()] or encoder.parameters())
