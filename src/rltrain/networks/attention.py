"""Layers over tokens [..., rows, width] that treat every row alike, so that permuting the rows permutes the result."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.maths.distributions import mask_out, one_hot
from rltrain.networks.inputs import Rows
from rltrain.networks.layers import Linear


class RowLinear(Linear):
    """A linear layer for [..., copies, rows, features]."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.copies == 1 else super().forward(x.transpose(-2, -3)).transpose(-2, -3)


def normalized(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:])


class SelfAttention(nn.Module):
    """A pre-norm transformer block (Xiong et al. 2020), without positions."""

    def __init__(self, width: int, heads: int, copies: int = 1) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = RowLinear(width, 3 * width, copies)
        self.mix = RowLinear(width, width, copies)
        self.widen = RowLinear(width, 2 * width, copies)
        self.narrow = RowLinear(2 * width, width, copies)

    def forward(self, tokens: Tensor, present: Tensor | None) -> Tensor:
        """Mix the `tokens`, attending only to those that are `present` [..., rows]."""
        parts = self.query_key_value(normalized(tokens)).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.unbind(-3)
        scores = torch.einsum("...ihd,...jhd->...hij", query, key) * query.shape[-1] ** -0.5
        attention = mask_out(scores, None if present is None else present[..., None, None, :]).softmax(-1)
        tokens = tokens + self.mix(torch.einsum("...hij,...jhd->...ihd", attention, value).flatten(-2))
        return tokens + self.narrow(F.relu(self.widen(normalized(tokens))))


class MessagePassing(nn.Module):
    """One round of a graph network (Gilmer et al. 2017), in which both ends of an edge hear from it.

    The edge e from i to j has the message m = relu(A hᵢ + B hⱼ + C e). Then hₖ ← hₖ + W [Σ m into k, Σ m out of k].
    Products with one-hot matrices gather and sum, since scattering sums in no fixed order on a GPU.
    """

    def __init__(self, width: int, edge_features: int, copies: int) -> None:
        super().__init__()
        self.from_ends = RowLinear(width, 2 * width, copies)
        self.from_edge = RowLinear(edge_features, width, copies) if edge_features else None
        self.mix = RowLinear(2 * width, width, copies)

    def forward(self, tokens: Tensor, edges: Rows) -> Tensor:
        assert edges.links is not None
        sources, targets = (one_hot(end, tokens.shape[-2]) * edges.present[..., None] for end in edges.links.unbind(-1))
        as_source, as_target = self.from_ends(normalized(tokens)).chunk(2, dim=-1)
        messages = sources @ as_source + targets @ as_target
        messages = F.relu(messages + self.from_edge(edges.features) if self.from_edge else messages)
        return tokens + self.mix(torch.cat([targets.mT @ messages, sources.mT @ messages], dim=-1))
