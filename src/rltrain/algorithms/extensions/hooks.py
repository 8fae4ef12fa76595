"""The places where a feature joins any algorithm, without a subclass and without a flag in the algorithm's code."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from rltrain.data.rollout import Rollout, Steps
from rltrain.maths.distributions import Distribution
from rltrain.maths.trees import Tensors

Batch = TypeVar("Batch")


class RewardTransform(Protocol):
    """Changes the reward that the algorithm learns from. Logged returns stay the env's own."""

    def learn(self, steps: Steps) -> None:
        """Train on steps like those that the algorithm learns from: a fresh rollout, or a sample of replay."""

    def __call__(self, steps: Steps, reward: Tensor) -> Tensor:
        """Return the new reward [..., agents], given the normalised one. With replay, this is compiled."""


class ActorOutput(NamedTuple):
    """The actor's output on a minibatch, which every loss term receives."""

    observation: Tensors
    # The actor's distribution. That of a deterministic actor is a Gaussian around its output before the tanh.
    policy: Distribution
    mean: Callable[[Tensor], Tensor]  # averages one value for each sample, over the samples that are valid
    loss: Tensor | None = None  # with replay, the actor's own loss


# A loss term returns its weighted loss, and the numbers to log.
LossTerm = Callable[[ActorOutput], tuple[Tensor, Tensors]]


class ExtraUpdate(Protocol):
    """Takes gradient steps of its own beside those of an on-policy algorithm."""

    def before_update(self, rollout: Rollout) -> None: ...

    def after_update(self) -> Tensors:
        """Return the numbers to log."""


class Extensions:
    """The features that one algorithm has. Fill the lists before the first update, since compiling fixes them."""

    def __init__(self) -> None:
        self.reward_transforms: list[RewardTransform] = []
        # Each maps a minibatch to another: on-policy `Samples`, `Transitions` from replay or a dataset, PQN's
        # `QSamples` or BC's `Examples`. All of them have the fields `observation` and `action`.
        self.batch_transforms: list[Callable[[Any], Any]] = []
        self.loss_terms: list[LossTerm] = []  # they are added to the actor's loss
        self.extra_updates: list[ExtraUpdate] = []
        # In a run with a teacher, this says whether the next rollout needs the teacher's actions.
        self.wants_teacher: Callable[[], bool] | None = None
        # A user's subclass could skip the method that applies a feature. This maps each such method to the
        # feature's key, until the method has been seen to run.
        self.awaited: dict[str, str] = {}

    def train_reward_transforms(self, steps: Steps) -> None:
        self.awaited.pop("learning_reward", None)
        for transform in self.reward_transforms:
            transform.learn(steps)

    def transform_batch(self, batch: Batch) -> Batch:
        for transform in self.batch_transforms:
            batch = transform(batch)
        return batch

    def add_loss_terms(self, loss: Tensor, logs: Tensors, actor: ActorOutput) -> tuple[Tensor, Tensors]:
        for term in self.loss_terms:
            extra_loss, extra_logs = term(actor)
            loss = loss + extra_loss
            logs = logs | extra_logs
        return loss, logs

    def before_update(self, rollout: Rollout) -> None:
        self.awaited.pop("update", None)
        for extra in self.extra_updates:
            extra.before_update(rollout)

    def after_update(self) -> Tensors:
        return {tag: value for extra in self.extra_updates for tag, value in extra.after_update().items()}
