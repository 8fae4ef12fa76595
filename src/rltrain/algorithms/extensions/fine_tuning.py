"""Keeps a trained actor from being destroyed by a new critic, whose first estimates are noise.

An on-policy actor waits for its critic. An actor that learns from replay is anchored to a copy of its first weights.
In both cases the observation normaliser stands still, since new statistics would change what the actor does.
"""

from typing import Any

import torch
from torch import Tensor, nn

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.off_policy.sac import SAC, SACSettings
from rltrain.algorithms.off_policy.td3 import TD3, TD3Settings
from rltrain.algorithms.on_policy.base import OnPolicy, OnPolicySettings
from rltrain.algorithms.settings import AlgorithmSettings, ExtensionKeys, final_key, schedule_key
from rltrain.data.rollout import Rollout
from rltrain.maths.distributions import Categorical
from rltrain.maths.trees import Tensors
from rltrain.networks.targets import copy_weights, frozen_copy
from rltrain.schema import Positive, ScheduleKind, key

# The anchor's radius takes at least this many updates to grow, since a critic cannot be trusted any sooner.
LEAST_ANCHOR_UPDATES = 10_000


def _hold_normalizer(algorithm: Algorithm) -> None:
    for moments in algorithm.normalize_observation.by_name.values():
        moments.final_count = 1


class CriticWarmupKeys(ExtensionKeys):
    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        return None if issubclass(schema, OnPolicySettings) else "is for an on-policy actor-critic, such as ppo"


class CriticWarmup:
    """Only the critic learns for `critic_warmup` env steps. The actor's rate then rises from 0 over as many again.

    Each step of the optimiser is taken and then scaled, so its moments are ready by the time that the actor moves.
    """

    def __init__(self, algorithm: OnPolicy) -> None:
        self.algorithm = algorithm
        self.duration: int = vars(algorithm.settings)["critic_warmup"]
        self.optimizer = optimizer = algorithm.optimizer
        critic = set(algorithm.network.critic_parameters())
        self.is_critic = optimizer.flatten(
            [torch.full_like(weight, weight in critic) for weight in optimizer.parameters]
        )
        self.actor_share = torch.zeros(())
        self.previous = optimizer.weights.clone()
        optimizer.after_step.insert(0, self.scale_step)
        _hold_normalizer(algorithm)

    def before_update(self, rollout: Rollout) -> None:
        self.actor_share.fill_(min(max(self.algorithm.steps / self.duration - 1, 0), 1))
        self.previous.copy_(self.optimizer.weights)

    def scale_step(self) -> None:
        self.previous.lerp_(self.optimizer.weights, self.is_critic.maximum(self.actor_share))
        self.optimizer.weights.copy_(self.previous)

    def after_update(self) -> Tensors:
        return {"train/actor_lr_share": self.actor_share}


class AnchorKeys(ExtensionKeys):
    anchor_radius: Positive = key(
        0.02, "About how far actions may move from the first actor's, in half-widths of the action space."
    )
    anchor_radius_schedule: ScheduleKind = schedule_key("anchor_radius", "exponential")
    anchor_radius_final: Positive | None = final_key("anchor_radius", 0.2)

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        return None if issubclass(schema, SACSettings | TD3Settings) else "is for the SAC and TD3 families"


def radius_of_short_run(algo: dict[str, Any], updates: float) -> dict[str, float]:
    """Return a smaller `anchor_radius_final` for a run with too few updates to reach the default one."""
    if updates >= LEAST_ANCHOR_UPDATES:
        return {}
    first, last = (AnchorKeys.defaults()[name] for name in ("anchor_radius", "anchor_radius_final"))
    growth = (last / first) ** (updates / LEAST_ANCHOR_UPDATES)
    return {"anchor_radius_final": round(algo.get("anchor_radius", first) * growth, 4)}


class FirstActor(nn.Module):
    """A frozen copy of the actor. Where it came from an actor that clips its output, `squashes` is false."""

    squashes: Tensor

    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        self.network = frozen_copy(actor)
        self.register_buffer("squashes", torch.tensor(True))


class Anchor:
    """The loss term (‖g‖ / r) · ½‖a − a₀‖², where g is the gradient of the actor's own loss and a₀ the first actor.

    The two gradients balance where a is about the radius r from a₀, whatever the scale and offset of the values.
    For discrete actions the distance is KL(π₀ ‖ π), whose gradient for the logits is π − π₀.
    """

    def __init__(self, algorithm: SAC | TD3) -> None:
        self.actor = nn.Sequential(algorithm.acting_encoder(), algorithm.actor)
        self.first = algorithm.keep("first_actor", FirstActor(self.actor))
        self.radius = algorithm.schedule("anchor_radius")
        _hold_normalizer(algorithm)

    def start_here(self, squashes: bool) -> None:
        """Anchor the actor to its present weights, which `init_from` has just given it."""
        copy_weights(self.first.network, self.actor)
        self.first.squashes.fill_(squashes)

    def __call__(self, actor: ActorOutput) -> tuple[Tensor, Tensors]:
        assert actor.loss is not None
        policy: Any = actor.policy
        if not policy[0].requires_grad:  # the whole actor is frozen
            return torch.zeros_like(actor.loss), {}
        with torch.no_grad():
            output = self.first.network(actor.observation)
        if isinstance(policy, Categorical):
            first = Categorical.from_logits(output[..., None, :], actor.observation.get("mask"))
            (gradient,) = torch.autograd.grad(actor.loss, policy.log_probs, retain_graph=True)
            gradient = gradient - policy.log_probs.exp() * gradient.sum(-1, keepdim=True)  # that for the logits
            difference = (policy.log_probs.exp() - first.log_probs.exp())[:, 0]
            distance = first.kl(policy)
        else:
            output = output[:, : policy.size]
            (gradient,) = torch.autograd.grad(actor.loss, policy.mean, retain_graph=True)
            difference = policy.mean.tanh() - torch.where(self.first.squashes, output.tanh(), output.clamp(-1, 1))
            distance = 0.5 * (difference**2).sum(-1)
        pull = len(gradient) * gradient.detach().square().mean().sqrt()  # for one sample, since the loss is a mean
        logs = {"train/anchor_distance": actor.mean((difference**2).mean(-1)).sqrt()}
        return pull / self.radius * actor.mean(distance), logs
