"""Returns, advantages and value targets, as pure functions. Time is the first axis."""

import torch
from torch import Tensor


def discounted_sum(values: Tensor, decay: Tensor) -> Tensor:
    """yₜ = valuesₜ + decayₜ · yₜ₊₁, in log₂(T) vector operations: each doubles the steps that an entry has summed."""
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
    """GAE (Schulman et al. 2016). A time limit bootstraps from the true last observation; a termination does not.

    δ = r + γ(1 − terminated)V(s′) − V(s),  Â = δ + γλ(1 − done)Â′
    """
    assert reward.shape == value.shape == next_value.shape == terminated.shape == done.shape
    delta = reward + gamma * ~terminated * next_value - value
    return discounted_sum(delta, gamma * lambda_ * ~done)


def project_onto_atoms(probabilities: Tensor, positions: Tensor, atoms: Tensor) -> Tensor:
    """The categorical projection Φ (Bellemare et al. 2017, eq. 7).

    The mass at each of `positions` [batch, atoms] goes to its two nearest `atoms`, in proportion to their nearness.
    """
    assert probabilities.shape == positions.shape
    distance = (positions.clamp(atoms[0], atoms[-1])[..., None] - atoms).abs() / (atoms[1] - atoms[0])
    return (probabilities[..., None] * (1 - distance).clamp(min=0)).sum(-2)


def mass_beyond_atoms(probabilities: Tensor, positions: Tensor, atoms: Tensor) -> Tensor:
    """The probability [batch] that the projection has to clip, from `probabilities` at `positions` [batch, atoms]."""
    # A range that is exactly r / (1 − γ) fits, whichever way its edge is rounded.
    rounding = 1e-3 * (atoms[1] - atoms[0])
    is_beyond = (positions < atoms[0] - rounding) | (positions > atoms[-1] + rounding)
    return (probabilities * is_beyond).sum(-1)


def explained_variance(value: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """1 − Var[target − value] / Var[target] over the samples of weight 1; 0 when the targets do not vary."""

    def variance(x: Tensor) -> Tensor:
        return (weight * (x - (weight * x).sum() / weight.sum()) ** 2).sum()

    spread = variance(target)
    return torch.where(spread > 0, 1 - variance(target - value) / spread, 0)
