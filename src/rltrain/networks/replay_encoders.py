"""The encoders of algorithms that learn from replay, which add agent-ID embeddings and recurrence."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rltrain.maths.distributions import one_hot
from rltrain.maths.trees import Tensors, take, zero_where
from rltrain.networks.factory import AnyEncoder, Networks
from rltrain.networks.layers import MLP, Linear
from rltrain.networks.picks import split
from rltrain.networks.recurrent import RecurrentCore
from rltrain.networks.settings import MemorySettings
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Keys

HISTORY = "history"
# Agents that share a Q-network must be able to act differently, so they get an agent-ID embedding by default.
AGENT_EMBEDDING = 16


class SequenceBatch(NamedTuple):
    """Sequences of consecutive steps, [steps, sequences, ...]. A team's have an agent axis after those two."""

    observation: Tensors
    action: Tensor
    done: Tensor  # whether the hidden state is reset after the step
    state: Tensors  # the actor's hidden state before the first step: [sequences, ...]
    # For next observations, this is the step that led to each, counted from the burn-in's end: [length, sequences].
    last: Tensor | None = None
    valid: Tensor | None = None  # false for an idle step among those to learn from: [length × sequences]


class AgentIdEncoder(nn.Module):
    """Appends a learned agent-ID embedding to an encoder's features [..., agents, size]."""

    def __init__(self, networks: Networks, encoder: AnyEncoder) -> None:
        super().__init__()
        self.encoder = encoder
        width = networks.settings.agent_embedding or AGENT_EMBEDDING
        self.names = Linear(networks.spaces.num_agents, width)
        self.size: int = encoder.size + width

    def forward(self, observation: Tensors) -> Tensor:
        features = self.encoder(observation)
        embeddings = self.names(torch.eye(features.shape[-2], device=features.device))
        return torch.cat([features, embeddings.expand(*features.shape[:-1], -1)], dim=-1)


def hidden_state_sizes(memory: MemorySettings | None, spaces: Spaces) -> dict[str, int]:
    """Return the width of each part of a `RecurrentEncoder`'s hidden state."""
    if memory is None:
        return {}
    return {"actor": memory.size * (2 if memory.cell == "lstm" else 1), "previous_action": spaces.action_width}


class RecurrentEncoder(nn.Module):
    """Runs a recurrent core over observations and previous actions, and joins its output to the latest embedding.

    An encoder that `acts` starts a replayed sequence from the stored hidden state (Kapturowski et al. 2019). A critic's
    encoder does not run while acting, so it starts from zeros.
    """

    def __init__(self, networks: Networks, encoder: AnyEncoder | AgentIdEncoder, acts: bool) -> None:
        super().__init__()
        memory = networks.settings.memory
        assert memory is not None
        self.spaces = networks.spaces
        self.acts = acts
        self.burn_in = memory.burn_in
        self.length = memory.sequence_length
        self.encoder = encoder
        self.embedding = MLP(encoder.size, networks.hidden[:1], networks.nonlinearity())
        self.picks = networks.picks
        action_width = networks.action_embedding
        self.action = Linear(self.spaces.action_width, action_width) if action_width else None
        self.core = RecurrentCore(self.embedding.size + action_width, memory, copies=1)
        self.size: int = memory.size + self.embedding.size

    def step(self, observation: Tensors, state: Tensors) -> tuple[Tensor, Tensor]:
        """Return the features, and the hidden state after this step."""
        features, hidden = self._unroll(take(observation, None), state["previous_action"][None], state["actor"], None)
        return features[0], hidden[0]

    def carry(self, hidden: Tensor, action: Tensor) -> Tensors:
        """Return the hidden state that follows a step, before any reset."""
        return {"actor": hidden, "previous_action": self._embed(action)}

    def forward(self, observation: dict[str, Any]) -> Tensor:
        """Encode a `SequenceSampler`'s observations or next observations, as [length × sequences, ..., size]."""
        history: SequenceBatch = observation[HISTORY]
        if history.last is None:
            features, _ = self._unroll_sequences(history, self.burn_in + self.length)
            return features.flatten(0, 1)
        # The next observation may be an episode's last, which no sequence holds, so it takes a step of its own.
        _, hidden = self._unroll_sequences(history, len(history.action))
        where = history.last, torch.arange(hidden.shape[1], device=hidden.device)
        state = self.carry(hidden[where].flatten(0, 1), history.action[self.burn_in :][where].flatten(0, 1))
        features, _ = self.step({name: field for name, field in observation.items() if name != HISTORY}, state)
        return features

    def _unroll_sequences(self, history: SequenceBatch, stop: int) -> tuple[Tensor, Tensor]:
        """Return the features and hidden states of the steps from the end of the burn-in to `stop`."""
        done = history.done
        previous = zero_where(done[:-1], self._embed(history.action[:-1]))
        previous = torch.cat([history.state["previous_action"][None], previous])
        state = history.state["actor"] if self.acts else torch.zeros_like(history.state["actor"])
        if self.burn_in:
            steps = slice(self.burn_in)
            with torch.no_grad():
                _, hidden = self._unroll(take(history.observation, steps), previous[steps], state, done[steps])
                state = zero_where(done[self.burn_in - 1], hidden[-1])
        steps = slice(self.burn_in, stop)
        return self._unroll(take(history.observation, steps), previous[steps], state, done[steps])

    def _unroll(
        self, observation: Tensors, previous_action: Tensor, state: Tensor, done: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return features and hidden states for inputs [steps, ...], starting from the hidden `state`."""
        encoded = self.encoder(observation)
        *entities, context = split(encoded, self.encoder.size) if self.picks else [encoded]
        embedded = self.embedding(context)
        inputs = torch.cat([embedded, self.action(previous_action)], dim=-1) if self.action else embedded
        hidden = self.core(inputs, state, done)
        return torch.cat([*entities, hidden[..., : self.core.size], embedded], dim=-1), hidden

    def _embed(self, action: Tensor) -> Tensor:
        return action if self.spaces.continuous else one_hot(action, self.spaces.action_shape[1]).flatten(-2)


ReplayEncoder = AnyEncoder | AgentIdEncoder | RecurrentEncoder


def replay_encoder(networks: Networks, keys: Keys, acts: bool) -> ReplayEncoder:
    plain = networks.encoder(keys=keys, picks=networks.picks)
    encoder = AgentIdEncoder(networks, plain) if networks.spaces.num_agents > 1 else plain
    return RecurrentEncoder(networks, encoder, acts) if networks.settings.memory else encoder
