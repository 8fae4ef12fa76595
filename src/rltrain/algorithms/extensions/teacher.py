"""Learning from a teacher, and then beyond it.

An on-policy actor-critic adds an imitation loss whose weight falls to 0 (kickstarting, Schmitt et al. 2018).
With replay, the teacher plays the first steps, which then serve as demonstrations.
"""

from typing import Any

import torch
from torch import Tensor

from rltrain.algorithms.extensions.demonstrations import DemonstrationKeys, replay_first_steps
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.off_policy.base import OffPolicy
from rltrain.algorithms.on_policy.base import OnPolicy, OnPolicySettings
from rltrain.algorithms.settings import AlgorithmSettings, final_key, schedule_key
from rltrain.errors import InputError
from rltrain.maths.distributions import IMPOSSIBLE, Categorical, Distribution, Joint, TanhGaussian, one_hot
from rltrain.maths.trees import Tensors
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, NonNegative, Positive, ScheduleKind, key
from rltrain.spaces.agents import Spaces

# An on-policy rollout's observation has the teacher's action in this field.
TEACHER = "teacher"
# This share of a discrete label is spread over the legal actions. A policy that was sure of it would stop exploring.
SMOOTHING = 0.1


class TeacherKeys(DemonstrationKeys):
    teacher_coef: NonNegative = key(2.0, "On-policy, the weight of the loss for differing from the teacher.")
    teacher_coef_schedule: ScheduleKind = schedule_key("teacher_coef", "linear")
    teacher_coef_final: NonNegative | None = final_key("teacher_coef", None)
    teacher_span: Positive = key(0.2, "The share of total_steps that teacher_coef's schedule takes.")
    teacher_steps: Count = key(5000, "With replay, the first env steps, which the teacher plays.")

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        if schema.learns_from_replay or issubclass(schema, OnPolicySettings):
            return None
        return "is for ppo, a2c and the algorithms with replay"

    def teacher_name(self) -> str | None:
        return vars(self)["teacher"]

    def unused_keys(self) -> dict[str, str]:
        if self.learns_from_replay:
            unused = ("teacher_coef", "teacher_coef_schedule", "teacher_coef_final", "teacher_span")
            return super().unused_keys() | dict.fromkeys(unused, "with replay, the teacher's steps are demonstrations")
        return super().unused_keys() | dict.fromkeys(("teacher_steps", "demonstration_share"), "there is no replay")

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if "demonstrations" in self.switched_on:
            raise InputError("the teacher's steps are the demonstrations. Drop algo.teacher or algo.demonstrations.")
        super().check(spaces, network, num_envs)


def imitation_loss(policy: Distribution, action: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return how far the policy is from the teacher's `action` [..., size], summed over the action's parts.

    That is the squared error of a continuous part's greedy action, and the cross-entropy of a discrete part.
    The standard deviation is left out, since it would shrink to the error and end exploration.
    """
    parts = policy.parts if isinstance(policy, Joint) else (policy,)
    losses = []
    for part, label in zip(parts, action.split([part.size for part in parts], dim=-1)):
        if isinstance(part, Categorical):
            is_legal = part.log_probs > IMPOSSIBLE / 2
            uniform = is_legal / is_legal.sum(-1, keepdim=True)
            target = (1 - smoothing) * one_hot(label, is_legal.shape[-1]) * is_legal + smoothing * uniform
            losses.append(-(target * part.log_probs).sum((-2, -1)))
        else:
            greedy = part.mean.tanh() if isinstance(part, TanhGaussian) else part.mean
            losses.append(part.total((greedy - label) ** 2))
    return torch.stack(losses).sum(0)


class Kickstart:
    """Adds c · imitation_loss, where c follows the schedule of `teacher_coef`."""

    def __init__(self, algorithm: OnPolicy, span: float) -> None:
        self.coefficient = algorithm.schedule("teacher_coef", span)

    def is_active(self) -> bool:
        return bool(self.coefficient > 0)

    def __call__(self, actor: ActorOutput) -> tuple[Tensor, Tensors]:
        loss = actor.mean(imitation_loss(actor.policy, actor.observation[TEACHER], SMOOTHING))
        return self.coefficient * loss, {"loss/teacher": loss * (self.coefficient > 0)}


def add_teacher(algorithm: OnPolicy | OffPolicy) -> None:
    settings: Any = algorithm.settings
    if isinstance(algorithm, OnPolicy):
        algorithm.extensions.loss_terms.append(kickstart := Kickstart(algorithm, settings.teacher_span))
        algorithm.extensions.wants_teacher = kickstart.is_active
    elif algorithm.context.training:
        replay_first_steps(algorithm, settings.teacher_steps)
        algorithm.extensions.wants_teacher = lambda: algorithm.replay.wants_demonstrations
