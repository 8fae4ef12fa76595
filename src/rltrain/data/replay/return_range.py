"""Estimates how large the discounted returns of the stored steps are."""

import torch
from torch import Tensor

from rltrain.data.replay.samplers import following_steps
from rltrain.data.replay.storage import Storage

STARTS = 256
LONGEST_WINDOW = 1000


def return_range(storage: Storage, gamma: float) -> Tensor:
    """Return the minimum and maximum [2] of the stored rewards and of the returns from evenly spaced steps.

    The return of an unfinished episode continues at the mean reward, as a bootstrapped value would.
    """
    columns = storage.steps.columns
    device = storage.learning_device  # where the sums are taken, so that the storage's place cannot change them
    rewards = columns["reward"][: storage.written, 0].to(device)
    horizon = 1 / max(1 - gamma, 1 / LONGEST_WINDOW)
    first = storage.indices(storage.oldest, storage.written, len(storage) // STARTS + 1)
    later, is_stored = following_steps(storage, first, min(int(3 * horizon), LONGEST_WINDOW))
    window = torch.cat([first[:, None], later], dim=1)
    length = 1 + is_stored.sum(1, keepdim=True)
    continues = ~columns["terminated"][window.gather(1, length - 1), 0].to(device)
    length = length.to(device)
    steps = torch.arange(window.shape[1], device=device)
    known = torch.where(steps < length, gamma**steps * columns["reward"][window, 0].to(device), 0).sum(1, keepdim=True)
    returns = known + continues * gamma**length * horizon * rewards.mean()
    return torch.stack(torch.cat([returns.flatten(), rewards]).aminmax())
