"""Gives a policy's distribution over actions in the env's own terms, for `policy.distribution` and for export."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.maths.distributions import Categorical, Distribution, Gaussian, Joint, TanhGaussian
from rltrain.maths.trees import Tensors
from rltrain.spaces.actions import ActionPart, ContinuousPart
from rltrain.spaces.agents import Spaces


class Normal(NamedTuple):
    """A Gaussian in the env's units, from which an action is drawn before it is brought within its bounds."""

    mean: Any
    std: Any


def action_distribution(algorithm: Algorithm, observation: Tensors, state: Tensors) -> Distribution | None:
    """Return None if there is no closed form, or if a user's subclass acts in its own way and does not give one."""
    for kind in type(algorithm).__mro__:
        if "distribution" in vars(kind):
            break
        if vars(kind).keys() & {"act", "choose", "noise", "env_action"} and not kind.__module__.startswith("rltrain."):
            return None
    distribution = algorithm.distribution(observation, state)
    is_known = distribution and all(
        type(part) in (Categorical, Gaussian, TanhGaussian) for part in _slots(distribution)
    )
    return distribution if is_known else None


def _slots(distribution: Distribution) -> tuple[Any, ...]:
    return distribution.parts if isinstance(distribution, Joint) else (distribution,)


def is_squashed(distribution: Distribution) -> bool:
    return any(isinstance(part, TanhGaussian) for part in _slots(distribution))


def in_env_terms(distribution: Distribution, spaces: Spaces, agent: int) -> list[Tensor | Normal]:
    """Return each part of an agent's action as a Gaussian, or as probabilities [envs, options], flat as a mask is."""
    return [_part(slot, part, agent) for slot, part in zip(_slots(distribution), spaces.actions[agent].parts)]


def _part(distribution: Any, part: ActionPart, agent: int) -> Tensor | Normal:
    if not isinstance(part, ContinuousPart):
        assert isinstance(distribution, Categorical)
        probabilities = distribution.log_probs[:, agent].exp()
        return torch.cat([probabilities[:, row, :count] for row, count in enumerate(part.choices.tolist())], dim=1)
    mean, log_std = (tensor[:, agent, : part.size] for tensor in (distribution.mean, distribution.log_std))
    centre, radius = (mean.new_tensor(values.tolist()) for values in (part.centre, part.radius))
    shape = mean.shape[0], *part.space.shape
    return Normal((centre + radius * mean).reshape(shape), (radius * log_std.exp()).reshape(shape))
