"""Deep Q-learning (Mnih et al. 2015), with each extension in Rainbow (Hessel et al. 2018) as a switch of its own."""

from typing import Annotated, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from rltrain.algorithms.base import Context
from rltrain.algorithms.off_policy.base import OffPolicy, OffPolicySettings
from rltrain.algorithms.settings import EpsilonGreedyKeys
from rltrain.data.replay.return_range import return_range
from rltrain.data.replay.samplers import Transitions
from rltrain.data.rollout import Rollout
from rltrain.maths.branches import Branches
from rltrain.maths.distributions import Categorical, epsilon_greedy_distribution
from rltrain.maths.returns import mass_beyond_atoms, project_onto_atoms, rescale_value, unscale_value
from rltrain.maths.trees import Tensors
from rltrain.networks.q_networks import QNetwork
from rltrain.networks.replay_encoders import RecurrentEncoder, ReplayEncoder
from rltrain.networks.settings import NetworkSettings
from rltrain.runtime.randomness import Random
from rltrain.schema import Count, Fraction, Number, Positive, key

# Above this share of the targets' probability beyond the atoms, the user is warned.
MAX_CLIPPED_TARGETS = 0.1
# Fitted atoms extend beyond the returns so far by this factor, to fit a better policy. They are refitted this often.
ATOM_MARGIN = 1.25
STEPS_BETWEEN_FITS = 1024


class DQNSettings(EpsilonGreedyKeys, OffPolicySettings):
    max_grad_norm: Positive | None = 10.0
    horizon: Count = 4
    batch_size: Count = 64
    buffer_size: Count = 100_000
    updates_per_step: Positive = 0.25
    tau: Fraction = 1.0
    target_every: Count = key(500, "The env steps between updates of the target network. Lower it if tau is below 1.")
    loss: Literal["huber", "squared"] = key("huber", "The loss on the TD error: huber or squared.")
    double: bool = key(False, "Whether the online network chooses the target's next action (van Hasselt et al. 2016).")
    dueling: bool = key(False, "Whether the value and the advantages have separate streams (Wang et al. 2016).")
    noisy: bool = key(False, "Whether the policy explores with noisy layers (Fortunato et al. 2018).")
    noisy_sigma: Positive = key(0.5, "The initial scale of the noisy layers' noise.", needs="noisy")
    categorical: bool = key(False, "Whether the network learns the return's distribution over atoms, as in C51.")
    atoms: Annotated[Count, Field(ge=2, le=1024)] = key(51, "The number of atoms in C51.", needs="categorical")
    value_min: Number | None = key(
        -10.0, "The lowest discounted return that the atoms cover. null follows those in replay.", needs="categorical"
    )
    value_max: Number | None = key(
        10.0, "The highest discounted return that the atoms cover. null follows those in replay.", needs="categorical"
    )
    value_rescaling: bool = key(
        False,
        "Whether the network learns about the value's square root, for widely varying rewards (Pohlen et al. 2018).",
    )

    takes = "Discrete, MultiDiscrete or MultiBinary actions; one agent"
    takes_discrete = True
    takes_branches = True
    width_after_cnn = 512
    has_critic_keys = False

    @model_validator(mode="after")
    def _support_has_width(self) -> Self:
        if self.value_min is not None and self.value_max is not None and self.value_min >= self.value_max:
            raise ValueError("algo.value_min must be below algo.value_max.")
        if self.categorical and self.value_rescaling:
            raise ValueError("algo.value_rescaling cannot move the fixed atoms of algo.categorical. Use qrdqn.")
        return self

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.categorical:
            unused["loss"] = "categorical is on"
        if self.changes_reward:
            unused |= dict.fromkeys(("value_min", "value_max"), "the atoms are fitted to the reward that is learned")
        return unused

    def atom_bounds(self) -> tuple[float | None, float | None]:
        """Return the ends of the atoms, with None for one to fit. A preset's ends suit only the env's own reward."""
        return (None, None) if self.changes_reward else (self.value_min, self.value_max)

    def warnings(self, total_steps: int, network: NetworkSettings, num_envs: int) -> list[str]:
        warnings = super().warnings(total_steps, network, num_envs)
        if not (self.noisy or self.epsilon or (self.epsilon_final and self.epsilon_schedule != "constant")):
            warnings.append(
                "nothing explores after the warm-up. Set algo.epsilon and algo.epsilon_final, or algo.noisy."
            )
        if self.tau < 1 and (lag := self.target_every / self.tau) > total_steps / 20:
            warnings.append(
                f"the target network will lag by about {lag:,.0f} steps. With algo.tau, lower algo.target_every."
            )
        return warnings

    def extensions(self) -> list[str]:
        switched_on = [name for name in ("double", "dueling", "noisy", "categorical") if getattr(self, name)]
        return switched_on + super().extensions()

    def outputs_per_action(self) -> int:
        return self.atoms if self.categorical else 1


class DQN(OffPolicy):
    settings: DQNSettings
    atoms: Tensor
    return_range: Tensor  # the minimum and maximum return in replay so far, in the env's units

    def __init__(self, settings: DQNSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.branches = Branches(*self.spaces.action_shape)
        self.fits_atoms = settings.categorical and None in settings.atom_bounds()
        if self.fits_atoms:
            self.register_buffer("atoms", torch.linspace(-1, 1, settings.atoms))
            self.register_buffer("return_range", torch.zeros(2))
        elif settings.categorical:
            self.atoms = torch.linspace(settings.value_min or 0, settings.value_max or 0, settings.atoms)
        trained = nn.ModuleList(self.build_networks())
        self.weight_noise_size = sum(self.q.noise_sizes)
        self.epsilon = self.schedule("epsilon", settings.epsilon_span)
        self.step = self.gradient_step(self.loss, self.optimize(trained.parameters()))
        if settings.categorical and not self.fits_atoms:
            advice = (
                f"returns leave the atoms' range, {settings.value_min:g} to {settings.value_max:g}, and pile up at "
                "its edge. In a new run, make algo.value_min and algo.value_max cover the discounted returns."
            )
            self.step.warn_above("train/target_clip_fraction", MAX_CLIPPED_TARGETS, advice)

    def build_networks(self) -> list[nn.Module]:
        """Build the networks, and return those that are trained."""
        settings = self.settings
        sigma = settings.noisy_sigma if settings.noisy else None
        self.q = QNetwork(self.context.networks, settings.outputs_per_action(), settings.dueling, sigma)
        self.target_q = self.target_of(self.q)
        return [self.q]

    def expectation(self, output: Tensor) -> Tensor:
        """Return Q [..., actions], given the network's output [..., actions, atoms]."""
        return (output.softmax(-1) * self.atoms).sum(-1) if self.settings.categorical else output.squeeze(-1)

    def acting_encoder(self) -> ReplayEncoder:
        return self.q.encoder

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return random.normal(steps, num_envs, self.spaces.num_agents, self.branches.noise_size + self.weight_noise_size)

    def choose(
        self, features: Tensor, observation: Tensors, state: Tensors, noise: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        weight_noise = None
        if noise is not None:
            noise, weight_noise = noise.split([self.branches.noise_size, self.weight_noise_size], dim=-1)
        q = self.expectation(self.q.from_features(features, weight_noise))
        epsilon = torch.where(self.warming_up, torch.inf, self.epsilon)
        return self.branches.epsilon_greedy(q, observation.get("mask"), epsilon, noise), state

    def distribution(self, observation: Tensors, state: Tensors) -> Categorical | None:
        if self.settings.noisy:
            return None
        action, _ = self.act(observation, state, None)
        return epsilon_greedy_distribution(action, observation.get("mask"), self.spaces.action_shape[-1], self.epsilon)

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        value = self.best_value(observation, state)
        return unscale_value(value) if self.settings.value_rescaling else value

    def best_value(self, observation: Tensors, state: Tensors) -> Tensor:
        """Return maxₐ Q(s, a), as [envs, agents]."""
        encoder = self.q.encoder
        features = (
            encoder.step(observation, state)[0] if isinstance(encoder, RecurrentEncoder) else encoder(observation)
        )
        return self.branches.best_value(self.expectation(self.q.from_features(features, None)), observation.get("mask"))

    def update(self, rollout: Rollout) -> Tensors:
        metrics = super().update(rollout)
        every = self.settings.target_every
        for _ in range(self.steps // every, (self.steps + rollout.count_transitions()) // every):
            self.update_targets()
        if self.fits_atoms:
            self.fit_atoms(self.steps + rollout.count_transitions())
        return metrics

    def fit_atoms(self, steps: int) -> None:
        """Fit the atoms to the range of returns in replay, at whichever end the settings leave open."""
        has_doubled = steps.bit_length() > self.steps.bit_length()
        if not has_doubled and steps // STEPS_BETWEEN_FITS == self.steps // STEPS_BETWEEN_FITS:
            return
        for storage in () if self.extensions.reward_transforms else self.replay.storages():
            self.widen_return_range(*return_range(storage, self.settings.gamma))
        self.place_atoms()

    def place_atoms(self) -> None:
        settings = self.settings
        low, high = ATOM_MARGIN * self.normalize_reward(self.return_range)
        fixed_low, fixed_high = settings.atom_bounds()
        low = low if fixed_low is None else torch.full_like(low, fixed_low)
        high = high if fixed_high is None else torch.full_like(high, fixed_high)
        fitted = low + (high - low) * torch.linspace(0, 1, settings.atoms, device=low.device)
        self.atoms.copy_(torch.where(low < high, fitted, self.atoms))

    def widen_return_range(self, low: Tensor, high: Tensor) -> None:
        self.return_range[0].clamp_(max=low)
        self.return_range[1].clamp_(min=high)

    def update_noise(self, batch_size: int) -> Tensor | None:
        return self.random.normal(3, self.weight_noise_size) if self.settings.noisy else None

    def learn_with(self, batch: Transitions, noise: Tensor | None, trains_actor: bool) -> Tensor:
        # Relabelled and transformed rewards are not among the stored ones.
        if self.fits_atoms and (self.hindsight or self.extensions.reward_transforms):
            repeated_return = batch.reward / (1 - batch.discount).clamp(min=1e-3) / self.normalize_reward.scale()
            self.widen_return_range(*repeated_return.aminmax())
            self.place_atoms()  # now, or the first updates would have atoms in other units than the reward's
        return self.step(batch, noise)["error"]

    def loss(self, batch: Transitions, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        """Regress Q(s, a) toward r + γⁿ Q′(s′, a*), where a* is greedy under Q′, or under Q if `double`.

        `noise` is [3, size]: one draw of the noisy layers for each pass through a network.
        """
        online_noise, target_noise, choice_noise = [None] * 3 if noise is None else noise.unbind()
        with torch.no_grad():
            next_output = self.target_q(batch.next_observation, target_noise)
            selecting_output = self.q(batch.next_observation, choice_noise) if self.settings.double else next_output
            next_action = self.branches.greedy(self.expectation(selecting_output), batch.next_observation.get("mask"))
            next_output = self.of_action(next_output, next_action)
        output = self.of_action(self.q(batch.observation, online_noise), batch.action)
        return self.regression(output, next_output, batch)

    def regression(self, output: Tensor, next_output: Tensor, batch: Transitions) -> tuple[Tensor, Tensors]:
        """Return the importance-weighted loss, given the outputs for (s, a) and (s′, a*), both from `of_action`."""
        losses, outputs = self.losses(output, next_output, batch)
        loss = (batch.weight * losses).mean()
        return loss, {"loss/critic": loss, "train/mean_q": self.expectation(output)} | outputs

    def losses(self, output: Tensor, next_output: Tensor, batch: Transitions) -> tuple[Tensor, Tensors]:
        """Return each transition's Huber or squared TD error, [batch]."""
        if self.settings.categorical:
            return self.categorical_losses(output, next_output, batch)
        q = output.squeeze(-1)
        target = self.backup(next_output, batch).squeeze(-1)
        error = q - target
        losses = F.huber_loss(q, target, reduction="none") if self.settings.loss == "huber" else error**2
        return losses, {"error": error}

    def backup(self, next_values: Tensor, batch: Transitions) -> Tensor:
        """Return r + γⁿ Q′ for `next_values` [batch, count], or h(r + γⁿ h⁻¹(Q′)) with `value_rescaling`."""
        rescales = self.settings.value_rescaling
        next_values = unscale_value(next_values) if rescales else next_values
        returns = batch.reward[:, None] + batch.discount[:, None] * next_values
        return rescale_value(returns) if rescales else returns

    def categorical_losses(self, logits: Tensor, next_logits: Tensor, batch: Transitions) -> tuple[Tensor, Tensors]:
        """Return the cross-entropy [batch] of Z(s, a) under Φ(r + γⁿ Z′(s′, a*)), from logits [batch, branches, atoms].

        Distributions cannot be averaged as values are. So every branch learns the same target, their mixture at s′.
        """
        returns = batch.reward[:, None] + batch.discount[:, None] * self.atoms
        probabilities = self.branches.mean(next_logits.softmax(-1), -2)
        target = project_onto_atoms(probabilities, returns, self.atoms)
        cross_entropy = -(target * self.branches.mean(logits.log_softmax(-1), -2)).sum(-1)
        kl = cross_entropy + torch.xlogy(target, target).sum(-1)
        clipped = mass_beyond_atoms(probabilities, returns, self.atoms)
        return cross_entropy, {"error": kl, "train/target_clip_fraction": clipped}

    def of_action(self, output: Tensor, action: Tensor) -> Tensor:
        """Return the output [..., atoms] of `action`, as its branches' mean. C51's logits keep their branch axis."""
        by_branch = self.branches.select(output, action)
        return by_branch if self.settings.categorical else self.branches.mean(by_branch, -2)
