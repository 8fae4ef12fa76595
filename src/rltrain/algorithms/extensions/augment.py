"""Augments each minibatch with shifted images, or with a user's symmetry of the task (Mittal et al. 2024)."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.extensions.shift import RandomShift, picture_fields
from rltrain.algorithms.extensions.symmetry import Symmetry, why_no_symmetry
from rltrain.algorithms.extensions.teacher import TEACHER
from rltrain.algorithms.on_policy.base import OnPolicy, Samples
from rltrain.algorithms.settings import AlgorithmSettings, EpsilonGreedyKeys, ExtensionKeys
from rltrain.data.datasets.statistics import fit_observations
from rltrain.data.replay.samplers import Transitions
from rltrain.errors import InputError
from rltrain.maths.distributions import Gaussian, Joint
from rltrain.maths.trees import Tensors, collect_leaves, tree_map, with_leaves
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, NonNegative, key
from rltrain.spaces.agents import Spaces


class AugmentKeys(ExtensionKeys):
    shift_pixels: Annotated[Count, Field(le=256)] = key(
        4, "With augment=shift, an image moves by up to this many pixels in each direction."
    )
    mirror_coef: NonNegative = key(
        0.0, "With augment=module:function, the weight of the mirror loss, which makes the actor's actions symmetric."
    )

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        return None

    @property
    def augmentation(self) -> str:
        return str(vars(self)["augment"])

    def unused_keys(self) -> dict[str, str]:
        name = "mirror_coef" if self.augmentation == "shift" else "shift_pixels"
        return super().unused_keys() | {name: f"augment is {self.augmentation}"}

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        given = f"algo.augment={self.augmentation}"
        if self.augmentation == "shift":
            if not picture_fields(spaces):
                raise InputError(
                    f"{given} needs an image, but this env has {spaces.describe()}. "
                    "Leave it out, or say which array is one with env.observation_kind."
                )
        elif ":" not in self.augmentation:
            raise InputError(f"{given} is not allowed: it should be shift, or your own module:function.")
        elif network.memory:
            raise InputError(f"{given} cannot transform a hidden state. Use network=mlp, with wrappers.frame_stack.")
        elif reason := why_no_symmetry(spaces):
            raise InputError(f"{given} {reason}. Leave it out.")
        elif self.mirror_coef and isinstance(self, EpsilonGreedyKeys):
            raise InputError(f"algo.mirror_coef is a loss of an actor, and {self.name} has none. Leave it out.")
        super().check(spaces, network, num_envs)


class Augmentation:
    """Appends transformed copies to a minibatch, after the originals. A copy keeps its original's other columns.

    Shifted images replace their originals instead, except for an on-policy actor-critic, whose KL needs the originals.
    """

    def __init__(self, algorithm: Algorithm) -> None:
        settings: Any = algorithm.settings
        self.axis = 1 if isinstance(algorithm, OnPolicy) else 0  # of a minibatch's samples
        self.shift = self.symmetry = None
        if settings.augment == "shift":
            self.shift = RandomShift(algorithm, settings.shift_pixels)
        elif algorithm.context.training:  # a loaded policy imports none of the user's code
            self.symmetry = Symmetry(settings.augment, algorithm.spaces)
            algorithm.context.compiler.guard()
            # An input that only the symmetry varies would otherwise be 0 in both copies, beside opposite actions.
            normalizer = algorithm.normalize_observation
            normalizer.copies_of = self.symmetry.of_observations
            if settings.is_offline and algorithm.dataset:  # it has been fitted to the originals already
                normalizer.reset()
                fit_observations(algorithm.dataset, normalizer, algorithm.context.ranks)
            if settings.mirror_coef:
                algorithm.extensions.loss_terms.append(MirrorLoss(self.symmetry, settings.mirror_coef, self.axis))

    def __call__(self, batch: Any) -> Any:
        if self.shift and not isinstance(batch, Samples):
            return self.shift(batch)
        batches = [batch, *self.copies_of(batch)]
        if isinstance(batch, Samples):
            batches = [
                part._replace(is_copy=torch.full_like(batch.done, number > 0)) for number, part in enumerate(batches)
            ]
        columns = zip(*(collect_leaves(part, []) for part in batches))
        return with_leaves(batches[0], [torch.cat(tensors, self.axis) for tensors in columns])

    def copies_of(self, batch: Any) -> list[Any]:
        if self.shift:
            return [batch._replace(observation=self.shift.of_sequences(batch.observation))]
        assert self.symmetry is not None
        pairs = self.symmetry(batch.observation, batch.action)
        copies = [batch._replace(observation=observation, action=action) for observation, action in pairs]
        if TEACHER in batch.observation:  # a teacher's label is an action too
            labels = self.symmetry(batch.observation, batch.observation[TEACHER])
            for copy, (_, label) in zip(copies, labels):
                copy.observation[TEACHER] = label
        if isinstance(batch, Transitions):
            next_pairs = self.symmetry(batch.next_observation, batch.action)
            copies = [copy._replace(next_observation=pair[0]) for copy, pair in zip(copies, next_pairs)]
        return copies


class MirrorLoss:
    """Adds c · MSE(μ(Ms), sg Mμ(s)), where μ is the greedy action and M is each of the symmetry's transformations.

    For a discrete action it compares probabilities instead: π(Mμ(s) | Ms) with sg π(μ(s) | s).
    """

    def __init__(self, symmetry: Symmetry, coefficient: float, axis: int) -> None:
        self.symmetry = symmetry
        self.coefficient = coefficient
        self.axis = axis

    def __call__(self, actor: ActorOutput) -> tuple[Tensor, Tensors]:
        distributions = actor.policy.parts if isinstance(actor.policy, Joint) else (actor.policy,)
        originals = self.block(distributions, 0)
        greedy = [part.sample(None).detach() for part in originals]
        pairs = self.symmetry(self.block(actor.observation, 0), torch.cat(greedy, dim=-1))
        errors = []
        for number, (_, action) in enumerate(pairs, start=1):
            targets = action.split([part.size for part in originals], dim=-1)
            for original, copy, chosen, target in zip(originals, self.block(distributions, number), greedy, targets):
                if isinstance(copy, Gaussian):
                    errors.append(copy.mean - target)
                else:
                    errors.append((copy.log_prob(target).exp() - original.log_prob(chosen).exp().detach())[..., None])
        by_original = (torch.cat(errors, dim=-1) ** 2).mean(-1)
        loss = actor.mean(torch.cat([by_original] * (1 + len(pairs)), self.axis))
        return self.coefficient * loss, {"loss/mirror": loss}

    def block(self, tree: Any, number: int) -> Any:
        """Return the originals' share of a minibatch for number 0, and otherwise that of this copy."""
        return tree_map(lambda tensor: tensor.chunk(1 + self.symmetry.count, self.axis)[number], tree)
