"""Recurrent cells over sequences. They are written out because nn.GRU breaks a compiled graph and has no copies."""

import torch
from torch import Tensor, nn

from rltrain.maths.trees import Tensors, zero_where
from rltrain.networks.layers import Linear
from rltrain.networks.settings import MemorySettings

# An episode that begins within a sequence starts from zeros. A game's rollout can also take up a seat in mid-game.
# Its observations then hold each part of the hidden state under this prefix: as it was at such a step, and else zeros.
RESTART = "restart."


def with_restarts(later_states: Tensor, observation: Tensors, name: str) -> Tensor:
    """Complete the hidden states before each step but the first, which are zeros wherever an episode has just ended."""
    return later_states + observation[RESTART + name][1:] if RESTART + name in observation else later_states


class RecurrentCore(nn.Module):
    """A GRU or an LSTM. An LSTM's state is its output followed by its cell."""

    def __init__(self, inputs: int, settings: MemorySettings, copies: int) -> None:
        super().__init__()
        self.size = settings.size
        self.is_lstm = settings.cell == "lstm"
        self.state_size = self.size * (2 if self.is_lstm else 1)
        gates = self.size * (4 if self.is_lstm else 3)
        self.from_input = Linear(inputs, gates, copies, gain=1.0)
        self.from_state = Linear(self.size, gates, copies, gain=1.0)

    def forward(self, inputs: Tensor, state: Tensor, done: Tensor | None, restart: Tensor | None = None) -> Tensor:
        """Return the hidden state after each step of `inputs` [steps, ...], before it is reset where `done`."""
        states = []
        for step, projected in enumerate(self.from_input(inputs).unbind()):
            if step and done is not None:
                state = zero_where(done[step - 1], state)
                state = state if restart is None else state + restart[step]
            state = self._lstm(projected, state) if self.is_lstm else self._gru(projected, state)
            states.append(state)
        return torch.stack(states)

    def _gru(self, projected: Tensor, state: Tensor) -> Tensor:
        from_input = projected.chunk(3, -1)
        from_state = self.from_state(state).chunk(3, -1)
        reset = torch.sigmoid(from_input[0] + from_state[0])
        update = torch.sigmoid(from_input[1] + from_state[1])
        return update * state + (1 - update) * torch.tanh(from_input[2] + reset * from_state[2])

    def _lstm(self, projected: Tensor, state: Tensor) -> Tensor:
        output, cell = state.chunk(2, -1)
        input_gate, forget_gate, candidate, output_gate = (projected + self.from_state(output)).chunk(4, -1)
        cell = torch.sigmoid(forget_gate) * cell + torch.sigmoid(input_gate) * torch.tanh(candidate)
        return torch.cat([torch.sigmoid(output_gate) * torch.tanh(cell), cell], dim=-1)
