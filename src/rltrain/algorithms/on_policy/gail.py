"""Generative adversarial imitation learning: Ho and Ermon 2016. PPO, on a reward for resembling demonstrations."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.base import Context
from rltrain.algorithms.on_policy.ppo import PPO, PPOSettings
from rltrain.algorithms.settings import Demonstrations
from rltrain.data.datasets.endings import ExpertEndings, find_endings
from rltrain.data.datasets.loading import has_masks, load_dataset
from rltrain.data.replay.samplers import uniform_indices
from rltrain.data.replay.storage import Storage
from rltrain.data.rollout import Rollout
from rltrain.maths.distributions import one_hot
from rltrain.maths.trees import Tensors, take, tree_map
from rltrain.networks.layers import MLP, Nonlinearity
from rltrain.networks.settings import NetworkSettings, Widths
from rltrain.optim.optimizer import ADAM_BETAS
from rltrain.runtime.transfers import host_copy, send
from rltrain.schema import Count, Fraction, NonNegative, Positive, ScheduleKind
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces

# An observation, with the action taken there or with the next observation: [batch, agents, ...].
Pairs = tuple[Tensors, Any]
# The reward, softplus(0), of a step that the discriminator cannot tell from the expert's.
NEUTRAL_REWARD = math.log(2)


class GAILSettings(PPOSettings):
    demonstrations: Demonstrations
    use_actions: bool
    use_masks: bool
    absorbing_states: bool
    observation_key: str | None
    task_reward_share: Fraction
    discriminator_hidden: Widths
    discriminator_lr: Positive
    discriminator_lr_schedule: ScheduleKind | None
    discriminator_lr_final: NonNegative | None
    discriminator_updates: Count
    discriminator_batch_size: Count
    gradient_penalty_coef: NonNegative

    takes = "any actions; one agent or several; needs demonstrations"
    data_parallel = False
    switches: ClassVar = {"discriminator_lr_schedule": ("discriminator_lr_final",), "use_actions": ("use_masks",)}

    def env_requests(self) -> dict[str, Any]:
        return super().env_requests() | {"extra_key": self.observation_key}

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.require_demonstrations(self.demonstrations)
        super().check(spaces, network, num_envs)


class GAIL(PPO):
    settings: GAILSettings
    dataset: Storage
    steps_since_ending: Tensor
    action_limits: Tensor
    integer_grid: Tensor | None

    def __init__(self, settings: GAILSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.encoder = None if settings.observation_key else context.networks.encoder()
        observation_width = self.encoder.size if self.encoder else self.spaces.extra_size
        inputs = observation_width + (self.spaces.action_width if settings.use_actions else observation_width)
        judges_masks = self.spaces.masked and settings.use_actions and settings.use_masks
        self.masked_slots = [slot for slot in self.spaces.action_slots if judges_masks and not slot.continuous]
        inputs += sum(math.prod(slot.shape) for slot in self.masked_slots)
        tanh = Nonlinearity("tanh", False)
        self.discriminator = MLP(inputs, settings.discriminator_hidden, tanh, outputs=1)
        parameters = [*self.discriminator.parameters(), *(self.encoder.parameters() if self.encoder else ())]
        lr = self.schedule("discriminator_lr")
        if settings.discriminator_lr_schedule is None:
            self.adaptive_rates.append(lr)
        adam: dict[str, Any] = {"kind": "adam", "betas": ADAM_BETAS, "max_grad_norm": None}
        optimizer = self.optimize(parameters, lr, **adam)
        self.discriminate = self.gradient_step(self.discriminator_loss, optimizer, "discriminator")
        if settings.absorbing_states:
            self.ending_discriminator = MLP(observation_width, settings.discriminator_hidden, tanh, outputs=1)
            optimizer = self.optimize(self.ending_discriminator.parameters(), lr, **adam)
            self.discriminate_endings = self.gradient_step(self.ending_loss, optimizer, "ending_discriminator")
            self.register_buffer("steps_since_ending", torch.zeros(()))
        self.counters = {"train/imitation_reward": torch.zeros(())}
        self.action_limits = torch.tensor(self.spaces.action_limits)
        self.integer_grid = _integer_grid(self.spaces)
        self.expert_has_masks = False
        self.expert_endings: ExpertEndings | None = None
        if context.training and settings.demonstrations:
            self.use_dataset(load_dataset(settings.demonstrations, self.spaces, settings.use_actions, context.device))

    def use_dataset(self, dataset: Storage) -> None:
        self.dataset = dataset
        self.expert_has_masks = has_masks(dataset, self.spaces)
        self.expert_endings = find_endings(dataset) if self.settings.absorbing_states else None

    def embed(self, env_action: Tensor) -> Tensor:
        """[..., agents, size] as the env took it: a Box clipped, and rounded if it holds integers; choices one-hot."""
        clipped = env_action.clamp(*self.action_limits)
        if self.integer_grid is not None:
            origin, spacing = self.integer_grid
            rounded = ((clipped - origin) / spacing).round() * spacing + origin
            clipped = torch.where(spacing > 0, rounded, clipped)
        parts = [
            clipped[..., slot.columns]
            if slot.continuous
            else one_hot(env_action[..., slot.columns], slot.shape[1]).flatten(-2)
            for slot in self.spaces.action_slots
        ]
        return torch.cat(parts, dim=-1)

    def encode(self, observation: Tensors) -> Tensor:
        if self.encoder:
            return self.encoder(observation)
        return self.normalize_observation(observation["extra"], "extra")

    def features(self, pairs: Pairs) -> Tensor:
        """The discriminator's input, [batch, agents, width]."""
        observation, second = pairs
        encode_second = self.embed if self.settings.use_actions else self.encode
        # Masks that only the learner has would give it away.
        masks = [(observation[slot.mask_field] & self.expert_has_masks).flatten(-2) for slot in self.masked_slots]
        return torch.cat([self.encode(observation), encode_second(second), *masks], -1)

    def learning_reward(self, rollout: Rollout) -> Tensor:
        """Train the discriminator f on the rollout. The reward [steps, envs, agents] is softplus(f) = −log(1 − D)."""
        settings = self.settings
        second = self.env_action(rollout.action) if settings.use_actions else rollout.next_observation
        pairs = tree_map(lambda tensor: tensor.flatten(0, 1), (rollout.observation, second))
        count = rollout.reward.shape[:2].numel()
        for _ in range(settings.discriminator_updates):
            expert = self.sample_expert()
            indices = self.random.integers(0, count, settings.discriminator_batch_size)
            self.discriminate(expert, take(pairs, indices))

        imitation = F.softplus(self.discriminator(self.features(pairs))).view_as(rollout.reward)
        imitation = imitation * rollout.observation.get("alive", 1)
        self.counters["train/imitation_reward"].copy_(imitation.mean())
        if self.expert_endings:
            # A constant that every state pays changes no policy. Without it, an ending like the expert's is worth 0.
            imitation -= NEUTRAL_REWARD * rollout.observation.get("alive", 1)
            imitation += self.absorbing_return(rollout, self.expert_endings)
        return imitation.lerp(super().learning_reward(rollout), settings.task_reward_share)

    def absorbing_return(self, rollout: Rollout, expert: ExpertEndings) -> Tensor:
        """Return what each termination earns in its absorbing state (Kostrikov et al. 2019): [steps, envs, agents].

        That state is the last observation s′, and its logit is g(s′) + log(ρ_expert / ρ_learner). Here ρ is the share
        of steps that terminate, and g learns to tell the expert's last observations from the learner's.
        It is judged for the length of an expert's episode, and is neutral from then on.
        """
        settings = self.settings
        terminated = host_copy(rollout.terminated).cpu()
        alive = host_copy(rollout.observation["alive"]).cpu() if "alive" in rollout.observation else terminated | True
        steps, envs, agents = send((terminated & alive).nonzero(), self.context.device).unbind(1)
        total = torch.zeros_like(rollout.reward)
        self.steps_since_ending += int(alive.sum())
        if not len(steps):
            return total
        learner = self.ending_features(take(rollout.next_observation, (steps, envs)), agents)
        size = settings.discriminator_batch_size
        for _ in range(settings.discriminator_updates):
            drawn = self.random.integers(0, len(expert.indices), size, device=self.dataset.device)
            last = self.dataset.next_observations(expert.indices[drawn])
            theirs = self.ending_features(last, send(expert.agents[drawn], self.context.device))
            self.discriminate_endings(theirs, learner[self.random.integers(0, len(learner), size)])
        logit = self.ending_discriminator(learner)[:, 0] + (expert.share * self.steps_since_ending / len(steps)).log()
        self.steps_since_ending.zero_()
        stay = sum(settings.gamma**step for step in range(1, expert.episode_length + 1))
        total[steps, envs, agents] = stay * (F.softplus(logit) - NEUTRAL_REWARD)
        return total

    def ending_features(self, last_observation: Tensors, agents: Tensor) -> Tensor:
        """From [endings, agents, ...] to [endings, width], for the agent that ended in each."""
        if "alive" in last_observation:
            last_observation = last_observation | {"alive": torch.ones_like(last_observation["alive"])}
        return self.encode(last_observation).take_along_dim(agents[:, None, None], 1)[:, 0]

    def ending_loss(self, expert: Tensor, learner: Tensor) -> tuple[Tensor, Tensors]:
        """−E_expert log σ(g) − E_learner log(1 − σ(g)) + c E_expert ‖∇g‖², for features [batch, width]."""
        expert = expert.detach().requires_grad_()
        expert_logit = self.ending_discriminator(expert)
        loss = F.softplus(-expert_logit).mean() + F.softplus(self.ending_discriminator(learner)).mean()
        metrics = {"loss/ending_discriminator": loss}
        if self.settings.gradient_penalty_coef:
            loss = loss + self.settings.gradient_penalty_coef * _squared_slope(expert_logit, expert).mean()
        return loss, metrics

    def sample_expert(self) -> Pairs:
        storage = self.dataset
        indices = uniform_indices(storage, self.settings.discriminator_batch_size, self.random)
        second = storage.read("action", indices) if self.settings.use_actions else storage.next_observations(indices)
        return storage.observations(indices), second

    def discriminator_loss(self, expert: Pairs, learner: Pairs) -> tuple[Tensor, Tensors]:
        """−E_expert log σ(f) − E_learner log(1 − σ(f)) + c E_expert ‖∇f‖²"""
        expert_features = self.features(expert).requires_grad_()
        expert_logit = self.discriminator(expert_features)[..., 0]
        learner_logit = self.discriminator(self.features(learner))[..., 0]
        loss = _mean(F.softplus(-expert_logit), expert) + _mean(F.softplus(learner_logit), learner)
        expert_accuracy = _mean((expert_logit > 0).float(), expert)
        learner_accuracy = _mean((learner_logit < 0).float(), learner)
        metrics = {"loss/discriminator": loss, "train/discriminator_accuracy": (expert_accuracy + learner_accuracy) / 2}
        if self.settings.gradient_penalty_coef:
            metrics["loss/gradient_penalty"] = _mean(_squared_slope(expert_logit, expert_features), expert)
            loss = loss + self.settings.gradient_penalty_coef * metrics["loss/gradient_penalty"]
        return loss, metrics


def _squared_slope(logit: Tensor, features: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(logit.sum(), features, create_graph=True)
    return (gradient**2).sum(-1)


def _integer_grid(spaces: Spaces) -> Tensor | None:
    """Return [2, agents, action size]: where 0 lies, and how far apart integers are. A column of floats has zeros."""
    grid = np.zeros((2, spaces.num_agents, spaces.action_size), np.float32)
    for agent, codec in enumerate(spaces.actions):
        for part, slot in zip(codec.parts, codec.slots):
            if isinstance(part, ContinuousPart) and part.is_integer:
                zero, one = (part.encode(np.full(part.size, value)) for value in (0, 1))
                grid[:, agent, slot.columns][:, : part.size] = zero, one - zero
    return torch.tensor(grid) if grid.any() else None


def _mean(values: Tensor, pairs: Pairs) -> Tensor:
    """Of `values` [batch, agents], over the agents that are present."""
    observation, _ = pairs
    alive = observation.get("alive")
    return values.mean() if alive is None else (values * alive).sum() / alive.sum().clamp(min=1)
