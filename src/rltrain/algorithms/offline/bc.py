"""Behaviour cloning: Pomerleau 1989. It maximises the likelihood of the dataset's actions."""

from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.offline.base import Offline, OfflineSettings
from rltrain.algorithms.settings import sequence_batch_warnings
from rltrain.data.datasets.windows import Windows, some_episodes
from rltrain.data.rollout import Rollout
from rltrain.maths.distributions import Distribution
from rltrain.maths.trees import Tensors, masked_mean, take, zero_where
from rltrain.networks.actor_critic import Torso, feature_size
from rltrain.networks.actor_weights import ActorWeights
from rltrain.networks.picks import split
from rltrain.networks.policy_heads import GaussianHead, JointHead, discrete_head
from rltrain.networks.recurrent import RecurrentCore
from rltrain.networks.replay_encoders import HISTORY, SequenceBatch, hidden_state_sizes
from rltrain.networks.settings import NetworkSettings
from rltrain.runtime.randomness import Random
from rltrain.schema import Fraction, Positive, ScheduleKind, key


class BCSettings(OfflineSettings):
    lr: Positive = 1e-3
    lr_schedule: ScheduleKind = "cosine"
    validation_share: Annotated[Fraction, Field(lt=1)] = key(
        0.1, "The share of the episodes, rounded down, that is held out from training and gives loss/validation."
    )
    reads_previous_action: bool = key(
        False, "Whether a recurrent network reads the previous action. It may then learn only to repeat that action."
    )

    takes = "any actions; one agent or several; needs demonstrations"
    takes_any_spaces = True
    has_critic_keys = False
    trains_sequences = True
    only_imitates = True

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | {"gamma": "no reward is read"}

    def warnings(self, total_steps: int, network: NetworkSettings, num_envs: int) -> list[str]:
        if network.memory:
            return sequence_batch_warnings(self.batch_size, network.memory.sequence_length)
        return ["algo.reads_previous_action has no effect without network=gru."] if self.reads_previous_action else []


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
        memory = context.networks.settings.memory
        self.memory = RecurrentCore(self.torso.size, memory, 1) if memory else None
        if self.torso.action and not settings.reads_previous_action:
            self.torso.action.weight.requires_grad_(False).zero_()  # it stays, so that the actor fits PPO's
        width = feature_size(context.networks, self.torso)
        heads = [
            GaussianHead(width, slot, 1, log_std=0.0, squash=False)
            if slot.continuous
            else discrete_head(context.networks, width, slot, 1)
            for slot in self.spaces.action_slots
        ]
        self.head = heads[0] if len(heads) == 1 else JointHead(heads)
        actor = nn.ModuleList(module for module in (self.torso, self.head, self.memory) if module)
        self.step = self.gradient_step(self.loss, self.optimize(actor.parameters()))
        self.windows: Windows | None = None  # what a recurrent network learns from, during one update
        if context.training:
            self.trained_on, self.held_out = self.split_episodes()

    def split_episodes(self) -> tuple[Tensor, Tensor]:
        """Return training and validation indices. Whole episodes are held out, as neighbouring steps are so alike."""
        episode = self.episode_of_each_step()
        count = int(episode[-1]) + 1
        rank = self.random.permutation(count).to(episode.device)
        is_held_out = rank[episode] < int(self.settings.validation_share * count + 1e-6)
        return (~is_held_out).nonzero()[:, 0], is_held_out.nonzero()[:, 0]

    def initial_state(self, num_envs: int) -> Tensors:
        sizes = hidden_state_sizes(self.context.networks.settings.memory, self.spaces)
        return {name: self.lr.new_zeros(num_envs, self.spaces.num_agents, size) for name, size in sizes.items()}

    def actor_weights(self) -> ActorWeights:
        assert self.torso.encoder is not None
        return ActorWeights.of(self.torso.encoder, self.torso, self.memory, self.head, squashes=False)

    def features(self, observation: Tensors, state: Tensors) -> tuple[Tensor, Tensor | None]:
        """Return what the head reads for one step of acting, and the recurrent layer's new state."""
        if self.memory is None:
            return self.torso(observation, None), None
        features, hidden = self._recur(take(observation, None), state["previous_action"][None], state["actor"], None)
        return features[0], hidden[0]

    def unroll(self, history: SequenceBatch) -> tuple[Tensor, Tensors]:
        """Return the features of the sequences' steps, and the hidden state after each: [steps, sequences, ...]."""
        action = zero_where(history.done, self.head.embed(history.action))
        previous = torch.cat([history.state["previous_action"][None], action[:-1]])
        features, hidden = self._recur(history.observation, previous, history.state["actor"], history.done)
        return features, {"actor": zero_where(history.done, hidden), "previous_action": action}

    def _recur(
        self, observation: Tensors, previous: Tensor, state: Tensor, done: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert self.memory is not None
        entities, context = split(self.torso(observation, previous), self.torso.size)  # only picks have entities
        hidden = self.memory(context, state, done)
        features = hidden[..., : self.memory.size]
        return torch.cat([entities, features], dim=-1) if self.torso.picks else features, hidden

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return self.head.noise(random, steps, num_envs, self.spaces.num_agents)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        features, hidden = self.features(observation, state)
        action = self.head.sample(features, observation, noise)
        return action, state if hidden is None else {"actor": hidden, "previous_action": self.head.embed(action)}

    def distribution(self, observation: Tensors, state: Tensors) -> Distribution:
        return self.head(self.features(observation, state)[0], observation)

    def windows_of(self, among: Tensor, batches: int) -> Windows | None:
        """Choose enough episodes for these batches, and compute their hidden states. That needs a recurrent network."""
        if (memory := self.context.networks.settings.memory) is None:
            return None
        steps = some_episodes(self.dataset, among, batches * self.settings.batch_size, self.random)
        zeros = self.initial_state(1)
        return Windows(self.dataset, steps, memory.sequence_length, zeros, lambda history: self.unroll(history)[1])

    def sample(self, among: Tensor | Windows) -> Examples:
        if isinstance(among, Windows):
            count = max(1, self.settings.batch_size // among.length)
            return self.extensions.transform_batch(Examples(*among.sample(count, self.random)))
        indices = among[self.random.integers(0, len(among), self.settings.batch_size).to(among.device)]
        examples = Examples(self.dataset.observations(indices), self.dataset.read("action", indices))
        return self.extensions.transform_batch(examples)

    def update(self, rollout: Rollout) -> Tensors:
        self.windows = self.windows_of(self.trained_on, len(rollout.reward))
        super().update(rollout)
        self.windows = None
        if not len(self.held_out):
            return {}
        return {"loss/validation": self.loss(*self.sample(self.windows_of(self.held_out, 1) or self.held_out))[0]}

    def learn(self) -> None:
        self.step(*self.sample(self.windows or self.trained_on))

    def loss(self, observation: Tensors, action: Tensor) -> tuple[Tensor, Tensors]:
        """Return −log π(a|s), averaged over the agents that are present. Both inputs are [batch, agents, ...]."""
        history: Any = observation.get(HISTORY)
        valid = observation.get("alive")
        if history is None:
            features = self.torso(observation, None)
        else:
            features = self.unroll(history)[0].flatten(0, 1)
            valid = history.valid[:, None] if valid is None else history.valid[:, None] & valid
        policy = self.head(features, observation)
        mean = partial(masked_mean, valid=valid)
        loss = -mean(policy.log_prob(action))
        return self.extensions.add_loss_terms(loss, {"loss/actor": loss}, ActorOutput(observation, policy, mean))
