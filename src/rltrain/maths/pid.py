"""The PID controller of a Lagrange multiplier (Stooke et al. 2020)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

DERIVATIVE_DELAY = 10  # in updates


class Gains(NamedTuple):
    proportional: float
    integral: float
    derivative: float
    smoothing: float  # the weight of a new measurement in the running averages


class PIDController(nn.Module):
    """Raises its output while a cost J is above its target d, and lowers it toward 0 while J is below.

    With e = (J − d) / unit, and P and C the running averages of e and J:
    I ← max(0, I + kᵢe),  D = max(0, C − C ten updates ago) / unit,  output = max(0, kₚP + I + k_d D)
    """

    integral: Tensor
    error: Tensor  # P
    costs: Tensor  # C after each of the latest updates, the oldest first

    def __init__(self, ceiling: float = math.inf) -> None:
        super().__init__()
        self.ceiling = ceiling  # of the output, and of I, which would otherwise wind up under an impossible target
        self.register_buffer("integral", torch.tensor(0.001))
        self.register_buffer("error", torch.zeros(()))
        self.register_buffer("costs", torch.zeros(DERIVATIVE_DELAY))

    def update(self, cost: float, target: float, unit: float, gains: Gains) -> float:
        error = (cost - target) / unit
        self.integral.add_(gains.integral * error).clamp_(0, self.ceiling)
        self.error.add_(gains.smoothing * (error - self.error))
        smoothed = self.costs[-1:] + gains.smoothing * (cost - self.costs[-1:])
        rise = max(0.0, float(smoothed - self.costs[0])) / unit
        self.costs.copy_(torch.cat([self.costs[1:], smoothed]))
        output = gains.proportional * float(self.error) + float(self.integral) + gains.derivative * rise
        return min(max(0.0, output), self.ceiling)
