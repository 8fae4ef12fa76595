"""Returns, advantages, value targets and the losses toward them, as pure functions. Time is the first axis."""

import torch
from torch import Tensor

RESCALING_SLOPE = 1e-3


def discounted_sum(values: Tensor, decay: Tensor) -> Tensor:
    """Return yₜ = valuesₜ + decayₜ · yₜ₊₁. It takes log₂(T) vector operations, each doubling the steps summed."""
    assert values.shape == decay.shape
    total = values.clone()
    decay = decay.clone()
    reach = 1
    while reach < len(values):
        total[:-reach] += decay[:-reach] * total[reach:]
        decay[:-reach] = decay[:-reach] * decay[reach:]
        reach *= 2
    return total


def generalized_advantage(
    reward: Tensor, value: Tensor, next_value: Tensor, terminated: Tensor, done: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """Return GAE (Schulman et al. 2016). A truncation bootstraps from the last observation, and a termination does not.

    δ = r + γ(1 − terminated)V(s′) − V(s),  Â = δ + γλ(1 − done)Â′
    """
    assert reward.shape == value.shape == next_value.shape == terminated.shape == done.shape
    delta = reward + gamma * ~terminated * next_value - value
    return discounted_sum(delta, gamma * lambda_ * ~done)


def q_lambda_returns(
    reward: Tensor, next_max_q: Tensor, terminated: Tensor, done: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """Return Peng's Q(λ): G = r + γ[(1 − λ) max Q(s′) + λG′]. Where no G′ follows, max Q(s′) has the full weight."""
    assert reward.shape == next_max_q.shape == terminated.shape == done.shape
    trace = torch.cat([lambda_ * ~done[:-1], torch.zeros_like(reward[-1:])])
    return discounted_sum(reward + gamma * ~terminated * (1 - trace) * next_max_q, gamma * trace)


def rescale_value(x: Tensor) -> Tensor:
    """Return h(x) = sign(x)(√(|x| + 1) − 1) + εx (Pohlen et al. 2018)."""
    return x.sign() * ((x.abs() + 1).sqrt() - 1) + RESCALING_SLOPE * x


def unscale_value(y: Tensor) -> Tensor:
    """Return h⁻¹(y). √(|x| + 1) is the root of εz² + z = 1 + ε + |y|, written so as to avoid cancellation."""
    constant = 1 + RESCALING_SLOPE + y.abs()
    root = 2 * constant / (1 + (1 + 4 * RESCALING_SLOPE * constant).sqrt())
    return y.sign() * (root**2 - 1)


def project_onto_atoms(probabilities: Tensor, positions: Tensor, atoms: Tensor) -> Tensor:
    """Apply the categorical projection Φ (Bellemare et al. 2017, eq. 7).

    The mass at each of `positions` [batch, atoms] goes to its two nearest `atoms`, in proportion to their nearness.
    """
    assert probabilities.shape == positions.shape
    distance = (positions.clamp(atoms[0], atoms[-1])[..., None] - atoms).abs() / (atoms[1] - atoms[0])
    return (probabilities[..., None] * (1 - distance).clamp(min=0)).sum(-2)


def mass_beyond_atoms(probabilities: Tensor, positions: Tensor, atoms: Tensor) -> Tensor:
    """Return the probability [batch] that the projection clips, given `probabilities` at `positions` [batch, atoms]."""
    # A range that is exactly r / (1 − γ) fits, whichever way its edge is rounded.
    rounding = 1e-3 * (atoms[1] - atoms[0])
    is_beyond = (positions < atoms[0] - rounding) | (positions > atoms[-1] + rounding)
    return (probabilities * is_beyond).sum(-1)


def explained_variance(value: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """Return 1 − Var[target − value] / Var[target] over the samples of weight 1, or 0 if the targets are constant."""

    def variance(x: Tensor) -> Tensor:
        return (weight * (x - (weight * x).sum() / weight.sum()) ** 2).sum()

    target_variance = variance(target)
    return torch.where(target_variance > 0, 1 - variance(target - value) / target_variance, 0)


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
