"""The reward of generative adversarial imitation learning (Ho and Ermon 2016), for any algorithm that steps an env.

With replay, the discriminator trains on the buffer, and relabels each batch as it is drawn (Kostrikov et al. 2019).
"""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.settings import (
    AlgorithmSettings,
    Demonstrations,
    ExtensionKeys,
    final_key,
)
from rltrain.data.datasets.loading import ExpertEndings, find_endings, has_masks, load_dataset
from rltrain.data.replay.samplers import uniform_indices
from rltrain.data.replay.storage import Storage
from rltrain.data.rollout import Steps
from rltrain.errors import InputError
from rltrain.maths.distributions import one_hot
from rltrain.maths.trees import Tensors, masked_mean, take, tree_map
from rltrain.networks.layers import MLP, Nonlinearity
from rltrain.networks.settings import NetworkSettings, Widths
from rltrain.optim.rules import ADAM_BETAS
from rltrain.runtime.transfers import host_copy, send
from rltrain.schema import Count, Fraction, NonNegative, Positive, ScheduleKind, key
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces

# This is softplus(0), the reward of a step that the discriminator cannot tell from the expert's.
NEUTRAL_REWARD = math.log(2)


class GAILKeys(ExtensionKeys):
    demonstrations: Demonstrations = key(None, "The expert's Minari dataset, as a local id, a path or a list of them.")
    use_actions: bool = key(
        True, "Whether the discriminator judges (s, a). If false, it judges (s, s'), and the expert needs no actions."
    )
    use_masks: bool = key(True, "Whether the discriminator also sees which actions were legal.", needs="use_actions")
    absorbing_states: bool = key(
        True, "Whether the discriminator judges where and how often episodes terminate. false favours staying alive."
    )
    observation_key: str | None = key(None, "An entry of the observation or info that the discriminator reads as s.")
    task_reward_share: Fraction = key(
        0.0, "The env's share of the reward, from 0 (imitation only) to 1. normalize_reward scales only that share."
    )
    discriminator_hidden: Widths = key([100, 100], "The widths of the discriminator's layers.")
    discriminator_lr: Positive = key(3e-4, "The discriminator's learning rate, for plain Adam with no gradient clip.")
    discriminator_lr_schedule: ScheduleKind | None = key(
        None,
        "How discriminator_lr moves to discriminator_lr_final: constant, linear, cosine or exponential. "
        "With null, it is constant, or adapts with lr if lr_schedule=adaptive.",
    )
    discriminator_lr_final: NonNegative | None = final_key("discriminator_lr", None, needs="discriminator_lr_schedule")
    discriminator_updates: Count = key(
        10, "The discriminator's gradient steps for each rollout, or with replay for every 128 updates."
    )
    discriminator_batch_size: Count = key(64, "The discriminator's batch has this many steps from each side.")
    gradient_penalty_coef: NonNegative = key(
        0.0, "The weight of a penalty on the discriminator's squared gradient at the expert's steps."
    )

    data_parallel: ClassVar = False
    changes_reward: ClassVar = True

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        if schema.is_offline:
            return "compares the learner's steps with the expert's, so it needs an env"
        return "replaces the reward, and this actor learns from no reward" if schema.only_imitates else None

    def env_requests(self) -> dict[str, Any]:
        return super().env_requests() | {"extra_key": self.observation_key}

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.require_demonstrations(self.demonstrations)
        if self.needs_goals():
            raise InputError("algo.her relabels the env's rewards, which GAIL replaces. Leave one of them out.")
        if spaces.picks and self.use_actions:
            raise InputError("GAIL cannot judge the number of a picked row. Set algo.use_actions=false, or use bc.")
        if getattr(self, "policy_checkpoints", False):
            raise InputError("TD7 judges checkpoints by the env's reward, so set algo.policy_checkpoints=false.")
        super().check(spaces, network, num_envs)


class Pairs(NamedTuple):
    """The steps that the discriminator judges. Every tensor is [..., agents, ...]."""

    observation: Tensors
    outcome: Any  # the action that the env took there, or else the next observation
    valid: Tensor | None


class GAILReward:
    """Rewards softplus(f) = −log(1 − D), where the discriminator's logit f says how expert-like a step looks."""

    def __init__(self, algorithm: Algorithm) -> None:
        settings: Any = algorithm.settings
        spaces = algorithm.spaces
        self.algorithm = algorithm
        self.settings: GAILKeys = settings
        self.encoder = None
        if not settings.observation_key:
            self.encoder = algorithm.keep("encoder", algorithm.context.networks.encoder())
        observation_width = self.encoder.size if self.encoder else spaces.extra_size
        judges_masks = spaces.masked and settings.use_actions and settings.use_masks
        self.masked_slots = [slot for slot in spaces.action_slots if judges_masks and not slot.continuous]
        inputs = observation_width + (spaces.action_width if settings.use_actions else observation_width)
        inputs += sum(math.prod(slot.shape) for slot in self.masked_slots)
        self.discriminator = algorithm.keep("discriminator", self.build_discriminator(inputs))

        lr = algorithm.schedule("discriminator_lr")
        if settings.discriminator_lr_schedule is None:
            algorithm.adaptive_rates.append(lr)
        adam: dict[str, Any] = {"kind": "adam", "betas": ADAM_BETAS, "max_grad_norm": None}
        parameters = [*self.discriminator.parameters(), *(self.encoder.parameters() if self.encoder else ())]
        optimizer = algorithm.optimize(parameters, lr, **adam)
        self.discriminate = algorithm.gradient_step(self.discriminator_loss, optimizer, "discriminator")
        if settings.absorbing_states:
            network = self.build_discriminator(observation_width)
            self.ending_discriminator = algorithm.keep("ending_discriminator", network)
            optimizer = algorithm.optimize(network.parameters(), lr, **adam)
            self.discriminate_endings = algorithm.gradient_step(self.ending_loss, optimizer, "ending_discriminator")
            self.steps_since_ending = algorithm.keep("steps_since_ending", torch.zeros(()))
            # This is log(ρ_expert / ρ_learner). It needs saving only with replay, where it outlasts an update.
            self.ending_log_ratio = torch.zeros(())
            if settings.learns_from_replay:
                algorithm.keep("ending_log_ratio", self.ending_log_ratio)

        self.mean_reward = algorithm.counters["train/imitation_reward"] = torch.zeros(())
        self.action_limits = torch.tensor(spaces.action_limits)
        self.integer_grid = _integer_grid(spaces)
        self.expert_has_masks = False
        self.expert_endings: ExpertEndings | None = None
        if algorithm.context.training and settings.demonstrations:
            device = algorithm.context.device
            self.use_dataset(load_dataset(settings.demonstrations, spaces, settings.use_actions, device))

    def build_discriminator(self, inputs: int) -> MLP:
        return MLP(inputs, self.settings.discriminator_hidden, Nonlinearity("tanh", layer_norm=False), outputs=1)

    def use_dataset(self, dataset: Storage) -> None:
        self.dataset = self.algorithm.dataset = dataset
        self.expert_has_masks = has_masks(dataset, self.algorithm.spaces)
        self.expert_endings = find_endings(dataset) if self.settings.absorbing_states else None

    def __call__(self, steps: Steps, reward: Tensor) -> Tensor:
        valid = 1 if steps.valid is None else steps.valid
        imitation = F.softplus(self.discriminator(self.features(self.pairs_of(steps))))[..., 0] * valid
        self.mean_reward.copy_(imitation.mean())
        if self.expert_endings:
            # Subtracting a constant reward changes no policy, and makes a termination like the expert's worth 0.
            imitation = imitation - NEUTRAL_REWARD * valid
            imitation = imitation + self.absorbing_return(steps, self.expert_endings) * valid
        return imitation.lerp(reward, self.settings.task_reward_share)

    def learn(self, steps: Steps) -> None:
        pairs = tree_map(lambda tensor: tensor.flatten(0, 1), self.pairs_of(steps))
        count = steps.reward.shape[:2].numel()
        for _ in range(self.settings.discriminator_updates):
            expert = self.sample_expert()
            indices = self.algorithm.random.integers(0, count, self.settings.discriminator_batch_size)
            self.discriminate(expert, take(pairs, indices))
        if self.expert_endings:
            self.learn_endings(steps, self.expert_endings)

    def discriminator_loss(self, expert: Pairs, learner: Pairs) -> tuple[Tensor, Tensors]:
        """Return the discriminator's loss: −E_expert log σ(f) − E_learner log(1 − σ(f)) + c E_expert ‖∇f‖²."""
        expert_features = self.features(expert).requires_grad_()
        expert_logit = self.discriminator(expert_features)[..., 0]
        learner_logit = self.discriminator(self.features(learner))[..., 0]
        expert_loss = masked_mean(F.softplus(-expert_logit), expert.valid)
        loss = expert_loss + masked_mean(F.softplus(learner_logit), learner.valid)
        expert_accuracy = masked_mean((expert_logit > 0).float(), expert.valid)
        learner_accuracy = masked_mean((learner_logit < 0).float(), learner.valid)
        logs = {"loss/discriminator": loss, "train/discriminator_accuracy": (expert_accuracy + learner_accuracy) / 2}
        if self.settings.gradient_penalty_coef:
            logs["loss/gradient_penalty"] = masked_mean(_squared_gradient(expert_logit, expert_features), expert.valid)
            loss = loss + self.settings.gradient_penalty_coef * logs["loss/gradient_penalty"]
        return loss, logs

    def absorbing_return(self, steps: Steps, expert: ExpertEndings) -> Tensor:
        """Return what each termination earns in its absorbing state (Kostrikov et al. 2019): [..., agents].

        That state is the last observation s′, and its logit is g(s′) + log(ρ_expert / ρ_learner). Here ρ is the share
        of steps that terminate, and g learns to tell the expert's last observations from the learner's.
        The state is judged for the length of an expert's episode, and is neutral from then on.
        """
        logit = self.ending_discriminator(self.encode(steps.next_observation))[..., 0] + self.ending_log_ratio
        duration = expert.discounted_length(self.algorithm.settings.gamma)
        return torch.where(steps.terminated, duration * (F.softplus(logit) - NEUTRAL_REWARD), 0)

    def learn_endings(self, steps: Steps, expert: ExpertEndings) -> None:
        """Train g on the terminations among `steps`, and measure how often the learner terminates."""
        random = self.algorithm.random
        device = self.algorithm.context.device
        terminated = host_copy(steps.terminated).cpu()
        valid = torch.ones_like(terminated) if steps.valid is None else host_copy(steps.valid).cpu()
        rows, columns, agents = send((terminated & valid).nonzero(), device).unbind(1)
        self.steps_since_ending += int(valid.sum())
        if not len(agents):
            return
        learner_endings = self.ending_features(take(steps.next_observation, (rows, columns)), agents)
        size = self.settings.discriminator_batch_size
        for _ in range(self.settings.discriminator_updates):
            drawn = random.integers(0, len(expert.indices), size, device=self.dataset.device)
            last_observation = self.dataset.next_observations(expert.indices[drawn])
            expert_endings = self.ending_features(last_observation, send(expert.agents[drawn], device))
            self.discriminate_endings(expert_endings, learner_endings[random.integers(0, len(agents), size)])
        self.ending_log_ratio.copy_((expert.share * self.steps_since_ending / len(agents)).log())
        self.steps_since_ending.zero_()

    def ending_loss(self, expert: Tensor, learner: Tensor) -> tuple[Tensor, Tensors]:
        """Return −E_expert log σ(g) − E_learner log(1 − σ(g)) + c E_expert ‖∇g‖², for features [batch, width]."""
        expert = expert.detach().requires_grad_()
        expert_logit = self.ending_discriminator(expert)
        loss = F.softplus(-expert_logit).mean() + F.softplus(self.ending_discriminator(learner)).mean()
        logs = {"loss/ending_discriminator": loss}
        if self.settings.gradient_penalty_coef:
            loss = loss + self.settings.gradient_penalty_coef * _squared_gradient(expert_logit, expert).mean()
        return loss, logs

    def ending_features(self, last_observation: Tensors, agents: Tensor) -> Tensor:
        """Encode [endings, agents, ...], and return the features [endings, width] of the agent that ended in each."""
        return self.encode(last_observation).take_along_dim(agents[:, None, None], 1)[:, 0]

    def pairs_of(self, steps: Steps) -> Pairs:
        outcome = self.algorithm.env_action(steps.action) if self.settings.use_actions else steps.next_observation
        return Pairs(steps.observation, outcome, steps.valid)

    def sample_expert(self) -> Pairs:
        dataset = self.dataset
        indices = uniform_indices(dataset, self.settings.discriminator_batch_size, self.algorithm.random)
        outcome = dataset.read("action", indices) if self.settings.use_actions else dataset.next_observations(indices)
        return Pairs(dataset.observations(indices), outcome, dataset.valid(indices))

    def features(self, pairs: Pairs) -> Tensor:
        """Return the discriminator's input, [..., agents, width]."""
        encode_outcome = self.embed if self.settings.use_actions else self.encode
        # If the expert has no masks, the learner's are hidden too, or the discriminator could tell the two apart.
        masks = [(pairs.observation[slot.mask_field] & self.expert_has_masks).flatten(-2) for slot in self.masked_slots]
        return torch.cat([self.encode(pairs.observation), encode_outcome(pairs.outcome), *masks], -1)

    def encode(self, observation: Tensors) -> Tensor:
        if self.encoder:
            return self.encoder(observation)
        return self.algorithm.normalize_observation(observation["extra"], "extra")

    def embed(self, env_action: Tensor) -> Tensor:
        """Return an action as the env took it. A Box is clipped, integers are rounded, and choices are one-hot."""
        clipped = env_action.clamp(*self.action_limits)
        if self.integer_grid is not None:
            origin, spacing = self.integer_grid
            rounded = ((clipped - origin) / spacing).round() * spacing + origin
            clipped = torch.where(spacing > 0, rounded, clipped)
        parts = [
            clipped[..., slot.columns]
            if slot.continuous
            else one_hot(env_action[..., slot.columns], slot.shape[1]).flatten(-2)
            for slot in self.algorithm.spaces.action_slots
        ]
        return torch.cat(parts, dim=-1)


def _squared_gradient(logit: Tensor, features: Tensor) -> Tensor:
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
