"""The networks of TD7, built around learned state-action embeddings (SALE; Fujimoto et al. 2023)."""

import torch
from torch import Tensor, nn

from rltrain.maths.trees import Tensors
from rltrain.networks.factory import Networks
from rltrain.networks.layers import MLP, Linear, Nonlinearity


def avg_l1_norm(x: Tensor) -> Tensor:
    """Return x / mean|x|, which keeps an embedding from growing or collapsing."""
    return x / x.abs().mean(-1, keepdim=True).clamp(min=1e-8)


def _elu_mlp(networks: Networks, inputs: int, outputs: int, copies: int = 1) -> MLP:
    return MLP(inputs, networks.hidden, Nonlinearity("elu", bool(networks.settings.layer_norm)), outputs, copies)


class Embeddings(nn.Module):
    """Computes zˢ = AvgL1Norm(f(s)) and zˢᵃ = g(zˢ, a). The actor reads zˢ, so f and g see only `actor_keys`."""

    def __init__(self, networks: Networks, size: int) -> None:
        super().__init__()
        self.encoder = networks.encoder(keys=networks.actor_keys)
        self.f = _elu_mlp(networks, self.encoder.size, size)
        self.g = _elu_mlp(networks, size + networks.spaces.action_size, size)

    def state(self, observation: Tensors) -> Tensor:
        return avg_l1_norm(self.f(self.encoder(observation)))

    def state_action(self, zs: Tensor, action: Tensor) -> Tensor:
        return self.g(torch.cat([zs, action], dim=-1))


class Actor(nn.Module):
    """Computes the action π(AvgL1Norm(Linear(s)), zˢ), in [-1, 1]."""

    def __init__(self, networks: Networks, size: int) -> None:
        super().__init__()
        self.encoder = networks.encoder(keys=networks.actor_keys)
        self.linear = Linear(self.encoder.size, size)
        self.mlp = networks.for_actor.mlp(2 * size, networks.spaces.action_size)

    def forward(self, observation: Tensors, zs: Tensor) -> Tensor:
        return self.before_tanh(observation, zs).tanh()

    def before_tanh(self, observation: Tensors, zs: Tensor) -> Tensor:
        features = avg_l1_norm(self.linear(self.encoder(observation)))
        return self.mlp(torch.cat([features, zs], dim=-1))


class TwinCritics(nn.Module):
    """Computes Qᵢ(AvgL1Norm(Linearᵢ(s, a)), zˢᵃ, zˢ), as [batch, 2]."""

    def __init__(self, networks: Networks, size: int) -> None:
        super().__init__()
        self.encoder = networks.encoder(keys=networks.critic_keys)
        self.linear = Linear(self.encoder.size + networks.spaces.action_size, size, copies=2)
        self.mlp = _elu_mlp(networks.for_critic, 3 * size, 1, copies=2)

    def forward(self, observation: Tensors, action: Tensor, zs: Tensor, zsa: Tensor) -> Tensor:
        def for_both_critics(*parts: Tensor) -> Tensor:
            return torch.cat(parts, dim=-1)[:, None].expand(-1, 2, -1)

        features = avg_l1_norm(self.linear(for_both_critics(self.encoder(observation), action)))
        return self.mlp(torch.cat([features, for_both_critics(zsa, zs)], dim=-1)).squeeze(-1)
