"""The last layer of a network whose action picks an entity: each entity gets its own logit or Q-value.

The features of such a network begin with those of each entity, flattened. They end with a context of `size` features,
which is all that hidden and recurrent layers read.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.maths.trees import Tensors
from rltrain.networks.attention import RowLinear, normalized
from rltrain.networks.layers import MLP, Linear, NoisyLinear


def pack(entities: Tensor, context: Tensor, observation: Tensors) -> Tensor:
    """Join `entities` [..., rows, width], whether the action mask allows each, and the `context` [..., size]."""
    allowed = torch.ones_like(entities[..., :1])
    if "mask" in observation:
        allowed = observation["mask"][..., : entities.shape[-2]].mT.to(entities.dtype)
    return torch.cat([torch.cat([entities, allowed], dim=-1).flatten(-2), context], dim=-1)


def split(features: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the entities' part of packed features, and their context."""
    return features[..., :-size], features[..., -size:]


class EntityScores(nn.Module):
    """Scores the entity e in the context c as wᵀ relu(A e + B c), with the same weights for every entity.

    B reads c after a layer norm, so that a context that grows with the set does not drown the entity.
    The network's usual last layer gives a value that all actions share, and then the scores of any that pick no entity.
    """

    def __init__(
        self,
        inputs: int,
        width: int,
        outputs: int = 1,
        copies: int = 1,
        gain: float | None = None,
        noisy_sigma: float | None = None,
    ) -> None:
        super().__init__()
        self.width = width
        self.from_entity = RowLinear(width, width, copies)
        self.from_context = Linear(inputs, width, copies)
        self.score = (
            NoisyLinear(width, outputs, noisy_sigma) if noisy_sigma else RowLinear(width, outputs, copies, gain)
        )

    def forward(self, entities: Tensor, context: Tensor, usual: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return [..., actions, outputs], given the `usual` last layer's [..., 1 + other actions, outputs].

        The shared value is left for the caller to add.
        """
        tokens = entities.unflatten(-1, (-1, self.width + 1))[..., :-1]
        hidden = F.relu(self.from_entity(tokens) + self.from_context(normalized(context))[..., None, :])
        scores = self.score(hidden) if noise is None else self.score(hidden, noise[..., None, :])
        return torch.cat([scores, usual[..., 1:, :]], dim=-2)

    def centred(self, entities: Tensor, scores: Tensor) -> Tensor:
        """Subtract from `scores` [..., actions, outputs] their mean, leaving out the entities that are not allowed."""
        allowed = entities.unflatten(-1, (-1, self.width + 1))[..., -1:]
        allowed = F.pad(allowed, (0, 0, 0, scores.shape[-2] - allowed.shape[-2]), value=1.0)
        return scores - (allowed * scores).sum(-2, keepdim=True) / allowed.sum(-2, keepdim=True)


class PickingMLP(nn.Module):
    """Maps packed features to a score for each action. `mlp` reads the context, and has 1 + other actions outputs."""

    def __init__(self, mlp: MLP, width: int) -> None:
        super().__init__()
        assert mlp.output is not None
        self.mlp = mlp
        self.inputs = next(mlp.parameters()).shape[-1]
        self.scores = EntityScores(mlp.output.weight.shape[-1], width, copies=mlp.output.copies)

    def forward(self, features: Tensor) -> Tensor:
        entities, context = split(features, self.inputs)
        for layer in self.mlp.layers:
            context = self.mlp.nonlinearity(layer(context))
        assert self.mlp.output is not None
        usual = self.mlp.output(context)
        return usual[..., :1] + self.scores(entities, context, usual[..., None]).squeeze(-1)
