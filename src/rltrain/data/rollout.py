"""What the runner hands an algorithm."""

from typing import NamedTuple

from torch import Tensor

from rltrain.maths.trees import Tensors
from rltrain.runtime.transfers import host_copy


class Rollout(NamedTuple):
    """Tensors are [steps, envs, agents, ...] and live on the device."""

    observation: Tensors
    action: Tensor  # as `act` returned it: not clipped or scaled
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    next_observation: Tensors  # what each action led to, before any reset
    info: Tensors  # the entries that the algorithm asked for; NaN where the env gave none
    state: Tensors  # the carried state before the first step: [envs, agents, ...]
    # The (step, env) pairs whose next observation is needed for a bootstrap, and is not the following step's
    # observation: the last step, and truncations. They are found on the host, to spare the device a sync.
    bootstrap_indices: tuple[Tensor, Tensor]
    states: tuple[Tensors, ...] = ()  # the carried state before each step

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated

    def count_transitions(self) -> int:
        """A step counts once, however many agents act. An idle step, on which its env only resets, is none."""
        steps, envs, agents = self.reward.shape
        has_idle_steps = agents == 1 and "alive" in self.observation
        return int(host_copy(self.observation["alive"]).sum()) if has_idle_steps else steps * envs
