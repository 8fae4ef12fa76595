"""Regression toward a distribution's quantiles and expectiles."""

import torch
from torch import Tensor


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Return the loss [..., N] of `quantiles` θ [..., N] against `targets` [..., M] (Dabney et al. 2018, eq. 10).

    meanⱼ |τᵢ − 1[u < 0]| Huber(u), with u = targetⱼ − θᵢ and τᵢ = (i + ½)/N
    """
    count = quantiles.shape[-1]
    levels = ((torch.arange(count, device=quantiles.device) + 0.5) / count)[:, None]
    error = targets[..., None, :] - quantiles[..., None]
    # The Huber slope is the clipped error. In this form, the backward pass does not recompute the signs.
    slope = error.detach().clamp(-1, 1)
    huber = slope * (error - slope / 2)
    return (torch.where(error < 0, 1 - levels, levels) * huber).mean(-1)


def expectile_loss(error: Tensor, expectile: float) -> Tensor:
    """Return |τ − 1[u < 0]| u², for u = target − prediction (Kostrikov et al. 2022, eq. 5)."""
    return torch.where(error < 0, 1 - expectile, expectile) * error**2
