"""The rollout that the runner hands to an algorithm's `update`."""

from typing import NamedTuple

from torch import Tensor

from rltrain.maths.trees import Tensors
from rltrain.runtime.transfers import host_copy


class Steps(NamedTuple):
    """Transitions with two leading axes, and then one of agents. They come from a rollout or from replay."""

    observation: Tensors
    action: Tensor
    reward: Tensor  # the env's, not normalised
    terminated: Tensor
    next_observation: Tensors
    info: Tensors
    valid: Tensor | None


class Rollout(NamedTuple):
    """Tensors are [steps, envs, agents, ...] and live on the device."""

    observation: Tensors
    action: Tensor  # as `act` returned it: not clipped or scaled
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    next_observation: Tensors  # what each action led to, before any reset
    info: Tensors  # the entries that the algorithm asked for; NaN where the env gave none
    state: Tensors  # the hidden state before the first step: [envs, agents, ...]
    # The (step, env) pairs whose next observation is needed for a bootstrap, and is not the following step's
    # observation: the last step, and truncations. They are found on the host, to spare the device a sync.
    bootstrap_indices: tuple[Tensor, Tensor]
    states: tuple[Tensors, ...] = ()  # the hidden state before each step
    # Whether each step is a transition to learn from. It is false for an absent agent, and for an idle step, on which
    # a simulator only resets that env. None means that all are.
    valid: Tensor | None = None
    # Whether each step took the greedy action, to measure a cost. Such a step gives no policy gradient.
    greedy: Tensor | None = None

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated

    def as_steps(self) -> Steps:
        return Steps._make(getattr(self, name) for name in Steps._fields)

    def count_transitions(self) -> int:
        """Count each env step once, however many agents act in it. Idle steps do not count."""
        steps, envs, agents = self.reward.shape
        return steps * envs if self.valid is None or agents > 1 else int(host_copy(self.valid).sum())
