"""Behaviour cloning: Pomerleau 1989. It maximises the likelihood of the dataset's actions."""

from functools import partial
from typing import Annotated, NamedTuple

from pydantic import Field
from torch import Tensor

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.offline.base import Offline, OfflineSettings
from rltrain.data.rollout import Rollout
from rltrain.maths.distributions import Distribution
from rltrain.maths.trees import Tensors, masked_mean
from rltrain.networks.actor_critic import Torso
from rltrain.networks.policy_heads import GaussianHead, JointHead, discrete_head
from rltrain.runtime.randomness import Random
from rltrain.schema import Fraction, Positive, ScheduleKind, key


class BCSettings(OfflineSettings):
    lr: Positive = 1e-3
    lr_schedule: ScheduleKind = "cosine"
    validation_share: Annotated[Fraction, Field(lt=1)] = key(
        0.1, "The share of the episodes, rounded down, that is held out from training and gives loss/validation."
    )

    takes = "any actions; one agent or several; needs demonstrations"
    takes_any_spaces = True
    has_critic_keys = False

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | {"gamma": "no reward is read"}


class Examples(NamedTuple):
    observation: Tensors
    action: Tensor


class BC(Offline):
    settings: BCSettings
    trained_on: Tensor
    held_out: Tensor

    def __init__(self, settings: BCSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.torso = Torso(context.networks.for_actor, 1, context.networks.actor_keys, picks=context.networks.picks)
        heads = [
            GaussianHead(self.torso.size, slot, 1, log_std=0.0, squash=False)
            if slot.continuous
            else discrete_head(context.networks, self.torso.size, slot, 1)
            for slot in self.spaces.action_slots
        ]
        self.head = heads[0] if len(heads) == 1 else JointHead(heads)
        self.step = self.gradient_step(self.loss, self.optimize([*self.torso.parameters(), *self.head.parameters()]))
        if context.training:
            self.trained_on, self.held_out = self.split_episodes()

    def split_episodes(self) -> tuple[Tensor, Tensor]:
        """Return training and validation indices. Whole episodes are held out, as neighbouring steps are so alike."""
        episode = self.episode_of_each_step()
        count = int(episode[-1]) + 1
        rank = self.random.permutation(count).to(episode.device)
        is_held_out = rank[episode] < int(self.settings.validation_share * count + 1e-6)
        return (~is_held_out).nonzero()[:, 0], is_held_out.nonzero()[:, 0]

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return self.head.noise(random, steps, num_envs, self.spaces.num_agents)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        return self.head.sample(self.torso(observation, None), observation, noise), state

    def distribution(self, observation: Tensors, state: Tensors) -> Distribution:
        return self.head(self.torso(observation, None), observation)

    def sample(self, among: Tensor) -> Examples:
        indices = among[self.random.integers(0, len(among), self.settings.batch_size).to(among.device)]
        examples = Examples(self.dataset.observations(indices), self.dataset.read("action", indices))
        return self.extensions.transform_batch(examples)

    def update(self, rollout: Rollout) -> Tensors:
        super().update(rollout)
        return {"loss/validation": self.loss(*self.sample(self.held_out))[0]} if len(self.held_out) else {}

    def learn(self) -> None:
        self.step(*self.sample(self.trained_on))

    def loss(self, observation: Tensors, action: Tensor) -> tuple[Tensor, Tensors]:
        """Return −log π(a|s), averaged over the agents that are present. Both inputs are [batch, agents, ...]."""
        policy = self.head(self.torso(observation, None), observation)
        mean = partial(masked_mean, valid=observation.get("alive"))
        loss = -mean(policy.log_prob(action))
        return self.extensions.add_loss_terms(loss, {"loss/actor": loss}, ActorOutput(observation, policy, mean))
