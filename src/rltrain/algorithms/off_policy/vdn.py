"""Value decomposition networks: Sunehag et al. 2018. DQN for a team, whose value is the sum of its agents' values.

The sum rises with each agent's value, so the team acts greedily when every agent does.
"""

from typing import Literal, Self

from pydantic import model_validator
from torch import Tensor

from rltrain.algorithms.off_policy.dqn import DQN, DQNSettings
from rltrain.algorithms.settings import (
    action_incompatibility,
)
from rltrain.data.replay.samplers import Transitions
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors
from rltrain.schema import Count, Positive
from rltrain.spaces.agents import Spaces


class VDNSettings(DQNSettings):
    lr: Positive = 5e-4
    batch_size: Count = 256
    updates_per_step: Positive = 0.05
    target_every: Count = 2000
    loss: Literal["huber", "squared"] = "squared"
    double: bool = True

    takes = "Discrete, MultiDiscrete or MultiBinary actions; several agents"

    @model_validator(mode="after")
    def _values_can_be_mixed(self) -> Self:
        for key in ("categorical", "her"):
            if getattr(self, key):
                raise ValueError(f"algo.{key} is for one agent, and {self.name} is for a team. Leave it out.")
        return self

    def incompatibility(self, spaces: Spaces) -> str | None:
        if spaces.num_agents == 1:
            return "it takes several agents"
        return action_incompatibility(spaces, discrete=True, branches=True)


class VDN(DQN):
    settings: VDNSettings

    def team_value(self, q: Tensor, observation: Tensors, is_target: bool) -> Tensor:
        """Return the team's value Σᵢ Qᵢ as [batch], given `q` [batch, agents]."""
        return q.sum(-1)

    def best_value(self, observation: Tensors, state: Tensors) -> Tensor:
        """Return the team's greedy value, repeated for each agent."""
        if self.spaces.state_size:
            raise InputError("this mixer reads the env's global state, so an observation has no value.")
        q = super().best_value(observation, state) * observation["alive"]
        return self.team_value(q, observation, is_target=False)[:, None].expand_as(q)

    def regression(self, output: Tensor, next_output: Tensor, batch: Transitions) -> tuple[Tensor, Tensors]:
        """Return the team's TD loss, given each agent's Qᵢ(sᵢ, aᵢ) and Qᵢ′(sᵢ′, aᵢ*), both [batch, agents, 1].

        An absent agent's value counts as 0.
        """
        q = output.squeeze(-1) * batch.observation["alive"]
        next_q = next_output.squeeze(-1) * batch.next_observation["alive"]
        team_q = self.team_value(q, batch.observation, is_target=False)
        next_team_q = self.team_value(next_q, batch.next_observation, is_target=True)
        return super().regression(team_q[:, None], next_team_q[:, None], batch)
