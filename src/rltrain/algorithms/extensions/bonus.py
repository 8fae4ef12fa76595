"""The exploration bonus of random network distillation (Burda et al. 2019), for any algorithm that steps an env.

The bonus is added to the reward, so one critic learns both. With replay, it is computed as each batch is drawn.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.settings import AlgorithmSettings, ExtensionKeys, final_key, schedule_key
from rltrain.data.rollout import Steps
from rltrain.errors import InputError
from rltrain.maths.normalizers import Moments
from rltrain.maths.trees import Tensors, masked_mean, take
from rltrain.networks.factory import Networks
from rltrain.networks.layers import HIDDEN_GAIN, MLP, Nonlinearity
from rltrain.networks.settings import NetworkSettings
from rltrain.optim.rules import ADAM_BETAS
from rltrain.schema import Count, NonNegative, Positive, ScheduleKind, key
from rltrain.spaces.agents import Spaces

WIDTH = 64
BATCH_SIZE = 256
FEATURE_CLIP = 5.0  # in standard deviations
MAX_NOVELTY = 10.0  # in standard deviations


class BonusKeys(ExtensionKeys):
    bonus_coef: NonNegative = key(
        0.1, "The standard deviation of a step's bonus. It is added after normalize_reward has scaled the reward."
    )
    bonus_coef_schedule: ScheduleKind = schedule_key("bonus_coef", "linear")
    bonus_coef_final: NonNegative | None = final_key("bonus_coef", None)
    bonus_lr: Positive = key(1e-3, "The predictor's learning rate. The higher it is, the sooner a state is familiar.")
    bonus_updates: Count = key(16, "The predictor's gradient steps for each rollout, or with replay for 128 updates.")

    changes_reward: ClassVar = True

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        if schema.is_offline:
            return "rewards exploring, so it needs an algorithm that steps an env"
        return "changes the reward, and this actor learns from no reward" if schema.only_imitates else None

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if self.needs_goals():
            raise InputError("algo.her replaces each step's reward, and so would drop algo.bonus. Leave one out.")
        super().check(spaces, network, num_envs)


class Novelty(nn.Module):
    """Measures ‖f̂(s) − f(s)‖², where the target f stays random and the predictor f̂ learns to match it.

    Both read the standardised features of a fixed encoder, so that no observation's units matter.
    """

    # These standardise the errors on the steps that the predictor last trained on.
    error_mean: Tensor
    error_inverse_std: Tensor

    def __init__(self, networks: Networks) -> None:
        super().__init__()
        relu = Nonlinearity("relu", layer_norm=False)
        self.encoder = networks.encoder(gain=HIDDEN_GAIN).requires_grad_(False)
        self.moments = Moments(self.encoder.size, FEATURE_CLIP)
        self.target = MLP(self.encoder.size, [WIDTH, WIDTH], relu, WIDTH, gain=HIDDEN_GAIN).requires_grad_(False)
        self.predictor = MLP(self.encoder.size, [WIDTH, WIDTH], relu, WIDTH, gain=HIDDEN_GAIN)
        self.register_buffer("error_mean", torch.zeros(()))
        self.register_buffer("error_inverse_std", torch.zeros(()))

    def error(self, features: Tensor) -> Tensor:
        """Return the prediction error [...] for the encoder's `features` [..., size]."""
        standardised = ((features - self.moments.mean) * self.moments.inverse_std()).clamp(-FEATURE_CLIP, FEATURE_CLIP)
        return ((self.predictor(standardised) - self.target(standardised)) ** 2).mean(-1)

    def forward(self, observation: Tensors) -> Tensor:
        centred = self.error(self.encoder(observation)) - self.error_mean
        return (centred * self.error_inverse_std).clamp(-MAX_NOVELTY, MAX_NOVELTY)


class NoveltyBonus:
    """Adds c (e(s′) − mean e) / std e to the reward, where e is the predictor's error.

    Centring stands in for the paper's returns that ignore episode ends: a positive bonus would pay for avoiding a goal.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        settings: Any = algorithm.settings
        self.settings: BonusKeys = settings
        self.random = algorithm.random
        self.ranks = algorithm.context.ranks
        self.novelty = algorithm.keep("novelty", Novelty(algorithm.context.networks))
        self.coefficient = algorithm.schedule("bonus_coef")
        adam: dict[str, Any] = {"kind": "adam", "betas": ADAM_BETAS, "max_grad_norm": None}
        optimizer = algorithm.optimize(self.novelty.predictor.parameters(), torch.tensor(settings.bonus_lr), **adam)
        self.predictor_step = algorithm.gradient_step(self.predictor_loss, optimizer, "bonus")

    def __call__(self, steps: Steps, reward: Tensor) -> Tensor:
        bonus = self.coefficient * self.novelty(steps.next_observation)
        return reward + (bonus if steps.valid is None else bonus * steps.valid)

    def learn(self, steps: Steps) -> None:
        novelty = self.novelty
        features = novelty.encoder(steps.next_observation).flatten(0, 2)
        valid = None if steps.valid is None else steps.valid.flatten()
        novelty.moments.update(features, valid, self.ranks)
        for indices in self.random.integers(0, len(features), self.settings.bonus_updates, BATCH_SIZE):
            self.predictor_step(*take((features, valid), indices))
        with features.device:
            errors = Moments(1, MAX_NOVELTY)
        errors.update(novelty.error(features), valid, self.ranks)
        novelty.error_mean.copy_(errors.mean[0])
        novelty.error_inverse_std.copy_(errors.inverse_std()[0])

    def predictor_loss(self, features: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensors]:
        loss = masked_mean(self.novelty.error(features), valid)
        return loss, {"loss/bonus_predictor": loss}
