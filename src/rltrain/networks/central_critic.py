"""A transformer encoder over one token per agent."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.maths.distributions import mask_out
from rltrain.networks.layers import Linear


class AgentAttention(nn.Module):
    """One pre-norm block. It has no positions, so permuting the agents permutes its output."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = Linear(width, 3 * width)
        self.mix = Linear(width, width)
        self.widen = Linear(width, 2 * width)
        self.narrow = Linear(2 * width, width)

    def forward(self, tokens: Tensor, alive: Tensor | None) -> Tensor:
        """Mix `tokens` [..., agents, width], attending only to the agents that are present."""
        parts = self.query_key_value(F.layer_norm(tokens, tokens.shape[-1:])).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.unbind(-3)
        scores = torch.einsum("...ihd,...jhd->...hij", query, key) * query.shape[-1] ** -0.5
        attention = mask_out(scores, None if alive is None else alive[..., None, None, :]).softmax(-1)
        tokens = tokens + self.mix(torch.einsum("...hij,...jhd->...ihd", attention, value).flatten(-2))
        return tokens + self.narrow(F.relu(self.widen(F.layer_norm(tokens, tokens.shape[-1:]))))
