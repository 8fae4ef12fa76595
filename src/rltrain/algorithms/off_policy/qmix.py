"""QMIX: Rashid et al. 2018. VDN, with a learned monotonic mixture in place of the sum."""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.algorithms.off_policy.vdn import VDN, VDNSettings
from rltrain.maths.trees import Tensors
from rltrain.networks.factory import Networks
from rltrain.networks.layers import MLP, Linear, Nonlinearity
from rltrain.networks.settings import Widths
from rltrain.schema import Count, key


class QMIXSettings(VDNSettings):
    mixing_width: Annotated[Count, Field(le=8192)] = key(32, "The width of the mixer's hidden layer.")
    hypernetwork_hidden: Widths = key([64], "The layer widths of the hypernetworks, which give the mixer its weights.")

    has_critic_keys = True

    def env_requests(self) -> dict[str, Any]:
        return {"wants_state": True}


class Mixer(nn.Module):
    """Computes |w₂|ᵀ ELU(|W₁| q + b) + V, where hypernetworks make W₁, b, w₂ and V from the global state.

    If the env has no global state, the agents' concatenated observations are used instead.
    """

    def __init__(self, networks: Networks, width: int, hidden: list[int]) -> None:
        super().__init__()
        spaces = networks.spaces
        self.normalize = networks.normalizer.forward
        self.encoder = None if spaces.state_size else networks.encoder(keys=networks.critic_keys)
        inputs = spaces.num_agents * self.encoder.size if self.encoder else spaces.state_size
        relu = Nonlinearity("relu", layer_norm=False)
        self.first_weights = MLP(inputs, hidden, relu, spaces.num_agents * width)
        self.bias = Linear(inputs, width)
        self.second_weights = MLP(inputs, hidden, relu, width)
        self.value = MLP(inputs, [width], relu, 1)

    def forward(self, q: Tensor, observation: Tensors) -> Tensor:
        """Mix the agents' values [batch, agents] into the team's value [batch]."""
        if self.encoder:
            state = self.encoder(observation).flatten(1)
        else:
            state = self.normalize(observation["state"][:, 0], "state")
        first = self.first_weights(state).abs().unflatten(-1, (q.shape[-1], -1))
        mixed = F.elu((q[..., None] * first).sum(-2) + self.bias(state))
        return (mixed * self.second_weights(state).abs()).sum(-1) + self.value(state).squeeze(-1)


class QMIX(VDN):
    settings: QMIXSettings

    def build_networks(self) -> list[nn.Module]:
        trained = super().build_networks()
        self.mixer = Mixer(self.context.networks, self.settings.mixing_width, self.settings.hypernetwork_hidden)
        self.target_mixer = self.target_of(self.mixer)
        return [*trained, self.mixer]

    def team_value(self, q: Tensor, observation: Tensors, is_target: bool) -> Tensor:
        return (self.target_mixer if is_target else self.mixer)(q, observation)
