"""Recurrent cells over sequences. They are written out because nn.GRU breaks a compiled graph and has no copies."""

import torch
from torch import Tensor, nn

from rltrain.maths.trees import zero_where
from rltrain.networks.layers import Linear
from rltrain.networks.settings import MemorySettings


class RecurrentCore(nn.Module):
    """A GRU or an LSTM. An LSTM's state is its output followed by its cell."""

    def __init__(self, inputs: int, settings: MemorySettings, copies: int) -> None:
        super().__init__()
        self.size, self.is_lstm = settings.size, settings.cell == "lstm"
        self.state_size = self.size * (2 if self.is_lstm else 1)
        gates = self.size * (4 if self.is_lstm else 3)
        self.from_input = Linear(inputs, gates, copies, gain=1.0)
        self.from_state = Linear(self.size, gates, copies, gain=1.0)

    def forward(self, inputs: Tensor, state: Tensor, done: Tensor | None) -> Tensor:
        """The state after each step of `inputs` [steps, ...], before the reset that follows where `done`."""
        states = []
        for step, drive in enumerate(self.from_input(inputs).unbind()):
            if step and done is not None:
                state = zero_where(done[step - 1], state)
            state = self._lstm(drive, state) if self.is_lstm else self._gru(drive, state)
            states.append(state)
        return torch.stack(states)

    def _gru(self, drive: Tensor, state: Tensor) -> Tensor:
        driven, recalled = drive.chunk(3, -1), self.from_state(state).chunk(3, -1)
        reset, keep = torch.sigmoid(driven[0] + recalled[0]), torch.sigmoid(driven[1] + recalled[1])
        return keep * state + (1 - keep) * torch.tanh(driven[2] + reset * recalled[2])

    def _lstm(self, drive: Tensor, state: Tensor) -> Tensor:
        output, cell = state.chunk(2, -1)
        write, keep, candidate, read = (drive + self.from_state(output)).chunk(4, -1)
        cell = torch.sigmoid(keep) * cell + torch.sigmoid(write) * torch.tanh(candidate)
        return torch.cat([torch.sigmoid(read) * torch.tanh(cell), cell], dim=-1)
