"""Names an actor's weights in one way for all algorithms, so that `init_from` can copy them from one to another."""

import re
from typing import NamedTuple

from torch import nn

from rltrain.maths.trees import Tensors

_LAST_LAYER = re.compile(r"\b(mean|logits)\.")


class ActorWeights(NamedTuple):
    """Views of an actor's weights. Two actors fit if their weights have the same names and shapes."""

    encoder: nn.Module
    layers: Tensors  # all that follows the encoder and decides the greedy action
    squashes: bool  # whether a continuous action is the tanh of the output. Otherwise it is the output, clipped.
    log_std_layer: Tensors | None = None  # the "weight" and "bias" of a standard deviation that depends on the state

    @classmethod
    def of(cls, encoder: nn.Module, *modules: nn.Module | None, squashes: bool) -> "ActorWeights":
        """Name the weights of the `modules` that follow the encoder: a torso or an MLP, a recurrent core, a head."""
        layers = {
            _LAST_LAYER.sub("output.", name.removeprefix("mlp.")): weight
            for module in modules
            for name, weight in (module.state_dict() if module else {}).items()
            if not name.startswith("encoder.") and not name.endswith("log_std")
        }
        return cls(encoder, layers, squashes)

    def by_name(self) -> Tensors:
        return self.encoder.state_dict(prefix="encoder.") | self.layers
