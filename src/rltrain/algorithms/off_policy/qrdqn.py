"""Quantile regression DQN: Dabney et al. 2018. The network gives N quantiles of each action's return."""

from typing import Annotated, Self

from pydantic import Field, model_validator
from torch import Tensor

from rltrain.algorithms.off_policy.dqn import DQN, DQNSettings
from rltrain.data.replay.samplers import Transitions
from rltrain.maths.returns import quantile_huber_loss, rescale_value, unscale_value
from rltrain.maths.trees import Tensors
from rltrain.schema import Count, Positive, key


class QRDQNSettings(DQNSettings):
    optimizer_eps: Positive = 3.125e-4
    max_grad_norm: Positive | None = None
    quantiles: Annotated[Count, Field(le=1024)] = key(200, "The number of quantiles of each action's return.")

    @model_validator(mode="after")
    def _has_one_kind_of_distribution(self) -> Self:
        if self.categorical:
            raise ValueError("algo.categorical and quantiles are two forms of one distribution. For atoms, use c51.")
        return self

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | {"loss": "quantiles are learned, by the Huber loss"}

    def outputs_per_action(self) -> int:
        return self.quantiles


class QRDQN(DQN):
    settings: QRDQNSettings

    def expectation(self, output: Tensor) -> Tensor:
        """Return meanᵢ θᵢ. For rescaled quantiles return h(meanᵢ h⁻¹(θᵢ)), or risky actions would be undervalued."""
        return rescale_value(unscale_value(output).mean(-1)) if self.settings.value_rescaling else output.mean(-1)

    def losses(self, output: Tensor, next_output: Tensor, batch: Transitions) -> tuple[Tensor, Tensors]:
        """Return Σᵢ meanⱼ ρ_τᵢ(r + γⁿ θ′ⱼ(s′, a*) − θᵢ(s, a)), given the quantiles θ and θ′, both [batch, N]."""
        targets = self.backup(next_output, batch)
        return quantile_huber_loss(output, targets).sum(-1), {"error": (output - targets).mean(-1)}
