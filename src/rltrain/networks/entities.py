"""The encoder of `network=attention`, which reads sets of entities and graphs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.errors import InputError
from rltrain.maths.distributions import mask_out
from rltrain.maths.trees import Tensors
from rltrain.networks.attention import MessagePassing, RowLinear, SelfAttention
from rltrain.networks.encoders import Encoder
from rltrain.networks.inputs import Inputs
from rltrain.networks.layers import Linear
from rltrain.networks.picks import pack
from rltrain.networks.settings import NetworkSettings
from rltrain.spaces.agents import Spaces


def choose_entity_values(settings: NetworkSettings, spaces: Spaces) -> dict[str, Any]:
    """Resolve `picks` and `attention_layers`, by their dotted keys."""
    if settings.entity_width % settings.attention_heads:
        raise InputError(
            f"network.attention_heads={settings.attention_heads} must divide "
            f"network.entity_width={settings.entity_width}."
        )
    picks = "none"
    if spaces.picked:
        part = spaces.picked.part
        picks = part.name if part.key in ("auto", "none") else part.key
    layers = settings.attention_layers
    if layers is None:
        layers = 2 if spaces.max_edges else 1
    return {"network.picks": picks, "network.attention_layers": layers}


class AttentionEncoder(nn.Module):
    """Embeds each entity as a token, lets the tokens of all sets attend to each other, and pools each set.

    `rest` encodes the remainder of the observation. Its features enter every token, and the result. No weight depends
    on the number of rows. If the encoder `picks`, it packs the picked set's tokens before its `size` features.
    """

    def __init__(
        self, inputs: Inputs, settings: NetworkSettings, copies: int, rest: Encoder | None, picks: bool
    ) -> None:
        super().__init__()
        self.inputs = inputs
        self.copies = copies
        self.rest = rest
        self.picked = inputs.picked if picks else None
        width = settings.entity_width
        layers = range(settings.attention_layers or 0)
        self.from_rest = Linear(rest.size, width, copies) if rest else None
        self.embeddings = nn.ModuleDict({name: RowLinear(inputs.width(name), width, copies) for name in inputs.sets})
        self.projections = nn.ModuleDict({name: RowLinear(width, width, copies) for name in inputs.sets})
        self.messages: Any = nn.ModuleDict(
            {
                name: nn.ModuleList(MessagePassing(width, inputs.width(f"{name}_edges"), copies) for _ in layers)
                for name, entities in inputs.sets.items()
                if entities.edges
            }
        )
        self.blocks = nn.ModuleList(SelfAttention(width, settings.attention_heads, copies) for _ in layers)
        self.size: int = (rest.size if rest else 0) + len(inputs.sets) * (2 * width + 1)

    def forward(self, observation: Tensors) -> Tensor:
        context = [self.rest(observation)] if self.rest else []
        shared = self.from_rest(context[0])[..., None, :] if self.from_rest else 0
        rows = {name: self.inputs.rows(observation, name) for name in self.embeddings}
        edges = {name: self.inputs.rows(observation, f"{name}_edges") for name in self.messages}
        tokens = {
            name: self.projections[name](F.relu(embedding(rows[name].features) + shared))
            for name, embedding in self.embeddings.items()
        }
        present = torch.cat([each.present for each in rows.values()], dim=-1)
        counts = [each.present.shape[-1] for each in rows.values()]
        for layer, block in enumerate(self.blocks):
            tokens |= {name: rounds[layer](tokens[name], edges[name]) for name, rounds in self.messages.items()}
            tokens = dict(zip(tokens, block(torch.cat(list(tokens.values()), dim=-2), present).split(counts, dim=-2)))
        for name in tokens:
            context += _pooled(tokens[name], rows[name].present[..., None])
        features = torch.cat(context, dim=-1)
        return pack(tokens[self.picked], features, observation) if self.picked else features


def _pooled(tokens: Tensor, present: Tensor) -> list[Tensor]:
    """Return the mean and the maximum of the tokens that are `present` [..., rows, 1], and log(1 + their count)."""
    count = present.float().sum(-2)
    mean = (tokens * present).sum(-2) / count.clamp(min=1)
    return [mean, mask_out(tokens, present).amax(-2) * (count > 0), count.log1p()]
