"""The network of every on-policy algorithm. It takes sequences [steps, batch, agents, ...]; acting is one step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rltrain.maths.distributions import Distribution
from rltrain.maths.trees import Tensors, take, zero_where
from rltrain.networks.attention import SelfAttention
from rltrain.networks.factory import Networks
from rltrain.networks.layers import HIDDEN_GAIN, Linear
from rltrain.networks.picks import split
from rltrain.networks.policy_heads import PolicyHead
from rltrain.networks.recurrent import RESTART, RecurrentCore, with_restarts
from rltrain.spaces.observations import Keys


class Torso(nn.Module):
    """Encodes the observation, and mixes in any embeddings of the previous action and of the agent's ID.

    With `reads_state`, it encodes the env's global state instead of the observation. One that `picks` packs the
    entities' features before its own.
    """

    def __init__(
        self, networks: Networks, copies: int, keys: Keys = None, reads_state: bool = False, picks: bool = False
    ) -> None:
        super().__init__()
        spaces = networks.spaces
        settings = networks.settings
        self.normalize = networks.normalizer.forward
        self.picks = picks
        self.encoder = None if reads_state else networks.encoder(copies, HIDDEN_GAIN, keys, picks)
        self.mlp = networks.mlp(self.encoder.size if self.encoder else spaces.state_size, None, copies, HIDDEN_GAIN)
        self.size = self.mlp.size
        action_width = networks.action_embedding
        agent_width = 0
        if copies == 1 and spaces.num_agents > 1:  # agents with their own weights need no agent-ID embedding
            agent_width = settings.agent_embedding or (16 if reads_state else 0)  # a global state is the same for all
        self.action = Linear(spaces.action_width, action_width, copies, 1.0) if action_width else None
        self.agent = nn.Embedding(spaces.num_agents, agent_width) if agent_width else None
        extra = action_width + agent_width
        self.mix = Linear(self.size + extra, self.size, copies, HIDDEN_GAIN) if extra else None

    def forward(self, observation: Tensors, previous_action: Tensor | None) -> Tensor:
        """Return features [..., agents, size]. `previous_action` is already embedded: [..., agents, action width]."""
        inputs = self.encoder(observation) if self.encoder else self.normalize(observation["state"], "state")
        if self.picks and self.encoder:
            entities, context = split(inputs, self.encoder.size)
            return torch.cat([entities, self._hidden_layers(context, previous_action)], dim=-1)
        return self._hidden_layers(inputs, previous_action)

    def _hidden_layers(self, inputs: Tensor, previous_action: Tensor | None) -> Tensor:
        features = self.mlp(inputs)
        if self.mix is None:
            return features
        parts = [features]
        if self.action:
            parts.append(self.action(previous_action))
        if self.agent:
            parts.append(self.agent.weight.expand(*features.shape[:-1], -1))
        return self.mlp.nonlinearity(self.mix(torch.cat(parts, dim=-1)))


class Prediction(NamedTuple):
    policy: Distribution
    value: Tensor
    hidden: Tensors  # the recurrent states after each step, before any reset
    features: Tensor  # what the policy's last layer reads


def feature_size(networks: Networks, torso: Torso) -> int:
    return networks.settings.memory.size if networks.settings.memory else torso.size


class ActorCritic(nn.Module):
    """An actor and a critic, which share a torso unless there is a `critic_torso`. Recurrent cores are never shared."""

    def __init__(
        self,
        networks: Networks,
        copies: int,
        actor_torso: Torso,
        head: PolicyHead,
        critic_torso: Torso | None,
        attention: Sequence[SelfAttention] = (),
        team_value: bool = False,
    ) -> None:
        super().__init__()
        self.spaces = networks.spaces
        self.team_value = team_value
        self.actor_torso = actor_torso
        self.head = head
        self.critic_torso = critic_torso
        self.memories = nn.ModuleDict()
        self.state_sizes: dict[str, int] = {}
        if settings := networks.settings.memory:
            for role, torso in (("actor", actor_torso), ("critic", critic_torso or actor_torso)):
                core = RecurrentCore(torso.size, settings, copies)
                self.memories[role] = core
                self.state_sizes[role] = core.state_size
            self.memory_size = settings.size
            self.state_sizes["previous_action"] = self.spaces.action_width
        self.attention = nn.ModuleList(attention)
        self.value_head = Linear(feature_size(networks, critic_torso or actor_torso), 1, copies, gain=1.0)

    def critic_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that the actor does not use."""
        prefixes = ("critic_torso", "memories.critic", "attention", "value_head")
        return [parameter for name, parameter in self.named_parameters() if name.startswith(prefixes)]

    def initial_state(self, num_envs: int) -> Tensors:
        zeros = self.value_head.weight.new_zeros
        return {name: zeros(num_envs, self.spaces.num_agents, size) for name, size in self.state_sizes.items()}

    def carry(self, hidden: Tensors, action: Tensor) -> Tensors:
        """Return the hidden state that follows a step, before any reset."""
        return hidden | {"previous_action": self.head.embed(action)} if hidden else {}

    def step(self, observation: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        """Return the actor's features and the new hidden states of actor and critic, for one step of acting."""
        if not state:
            return self.actor_torso(observation, None), {}
        features, _, hidden = self._features(take(observation, None), state)
        return features[0], take(hidden, 0)

    def forward(
        self, observation: Tensors, state: Tensors, action: Tensor | None = None, done: Tensor | None = None
    ) -> Prediction:
        """Unroll [steps, batch, agents, ...] from the `state` [batch, agents, ...] before its first step.

        A single step needs no `action` or `done`.
        """
        actor_features, critic_features, hidden = self._features(observation, state, action, done)
        alive = observation.get("alive")
        for block in self.attention:
            critic_features = block(critic_features, alive)
        value = self.value_head(critic_features).squeeze(-1)
        if self.team_value and alive is not None:
            value = ((value * alive).sum(-1, keepdim=True) / alive.sum(-1, keepdim=True).clamp(min=1)).expand_as(value)
        return Prediction(self.head(actor_features, observation), value, hidden, actor_features)

    def _features(
        self, observation: Tensors, state: Tensors, action: Tensor | None = None, done: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensors]:
        previous = state["previous_action"][None] if state else None
        if previous is not None and action is not None and done is not None:
            later = zero_where(done[:-1], self.head.embed(action[:-1]))
            previous = torch.cat([previous, with_restarts(later, observation, "previous_action")])
        actor = self.actor_torso(observation, previous)
        entities, context = split(actor, self.actor_torso.size) if self.actor_torso.picks else (None, actor)
        critic = self.critic_torso(observation, previous) if self.critic_torso else context
        if not state:
            return actor, critic, {}
        inputs = {"actor": context, "critic": critic}
        hidden = {
            role: core(inputs[role], state[role], done, observation.get(RESTART + role))
            for role, core in self.memories.items()
        }
        actor = hidden["actor"][..., : self.memory_size]
        actor = actor if entities is None else torch.cat([entities, actor], dim=-1)
        return actor, hidden["critic"][..., : self.memory_size], hidden
