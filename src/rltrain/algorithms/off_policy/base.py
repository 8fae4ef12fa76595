"""The base of the DQN, TD3 and SAC families: a replay buffer, a warm-up, an update ratio and target networks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from rltrain.algorithms.base import Algorithm, Context
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.settings import (
    AlgorithmSettings,
    final_key,
    schedule_key,
    sequence_batch_warnings,
)
from rltrain.data.hindsight.sampler import HindsightSampler, check_goals
from rltrain.data.replay.buffer import ReplayBuffer
from rltrain.data.replay.samplers import NStepSampler, Transitions
from rltrain.data.replay.sequences import SequenceSampler
from rltrain.data.replay.storage import Storage
from rltrain.data.rollout import Rollout
from rltrain.errors import InputError
from rltrain.maths.distributions import Distribution, Gaussian
from rltrain.maths.trees import Tensors, masked_mean, take
from rltrain.networks.replay_encoders import (
    HISTORY,
    RecurrentEncoder,
    ReplayEncoder,
    hidden_state_sizes,
    replay_encoder,
)
from rltrain.networks.settings import NetworkSettings
from rltrain.networks.targets import Network, Targets
from rltrain.optim.optimizer import Optimizer
from rltrain.schema import Count, Fraction, Positive, ScheduleKind, Whole, key
from rltrain.spaces.agents import Spaces

# A reward transform, such as GAIL's discriminator, trains at this interval, on a sample of this many stored steps.
UPDATES_PER_REWARD_FIT = 128
STEPS_PER_REWARD_FIT = 1024

_PRIORITIES = ("prioritized", "priority_alpha")


class OffPolicySettings(AlgorithmSettings):
    buffer_size: Count = key(1_000_000, "The number of env steps that the replay buffer keeps.")
    warmup_steps: Whole = key(1000, "The env steps before the first update.")
    random_steps: Whole | None = key(None, "The first env steps, which take random actions. null is warmup_steps.")
    updates_per_step: Positive = key(1.0, "The gradient steps for each env step, whatever env.num_envs is.")
    tau: Fraction = key(0.005, "How far a target network moves at each of its updates. With 1, it is copied.")
    n_step: Count = key(1, "The number of rewards that a target sums before it bootstraps.")
    her: bool = key(
        False, "Whether steps are relabelled with goals that were reached later (Andrychowicz et al. 2017)."
    )
    her_goals: Count = key(4, "The relabelled transitions for each real one (HER's k).", needs="her")
    prioritized: bool = key(False, "Whether steps with large errors are replayed more often (Schaul et al. 2016).")
    priority_alpha: Fraction = key(0.6, "The exponent of priorities. With 0, sampling is uniform.", needs="prioritized")
    priority_beta: Fraction = key(0.4, "The exponent of importance weights. 1 removes all bias.", needs=_PRIORITIES)
    priority_beta_schedule: ScheduleKind = schedule_key("priority_beta", "linear", needs=_PRIORITIES)
    priority_beta_final: Fraction | None = final_key("priority_beta", 1.0, needs=_PRIORITIES)

    default_num_envs = 1
    learns_from_replay = True
    width_after_cnn: ClassVar[int | None] = None
    replays_sequences: ClassVar[bool] = True

    def env_requests(self) -> dict[str, Any]:
        return {"info_keys": ("is_success",), "records_goals": True} if self.her else {}

    def needs_goals(self) -> bool:
        return self.her

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        self.check_replay(self.buffer_size, spaces, network, num_envs)
        if not self.replays_sequences:
            self.refuse_recurrence(network)
        if memory := network.memory:
            if self.her:
                raise InputError(f"algo.her relabels single steps, so it cannot train network={network.name}.")
            if self.buffer_size < (least := 2 * (memory.burn_in + memory.sequence_length + self.n_step) * num_envs):
                raise InputError(
                    f"algo.buffer_size={self.buffer_size} is too small: it must hold two sequences of each env, "
                    f"{least} steps."
                )
        if self.tau == 0:
            raise InputError("algo.tau=0 would never move the target network. Use a value above 0; 1 copies it.")
        if self.her:
            check_goals(spaces)

    def warnings(self, total_steps: int, network: NetworkSettings, num_envs: int) -> list[str]:
        warnings = sequence_batch_warnings(self.batch_size, network.memory.sequence_length if network.memory else 1)
        if total_steps <= self.warmup_steps:
            warnings.append(
                f"nothing is learned within algo.warmup_steps={self.warmup_steps}. Lower it, or raise total_steps."
            )
        return warnings

    def extensions(self) -> list[str]:
        switches = {"hindsight": self.her, "prioritized": self.prioritized, f"{self.n_step}-step": self.n_step > 1}
        return [name for name, is_on in switches.items() if is_on] + super().extensions()

    def steps_before_learning(self) -> int:
        return self.warmup_steps

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return max(0, total_steps - self.warmup_steps) * self.updates_per_step


class OffPolicy(Algorithm):
    settings: OffPolicySettings
    replay: ReplayBuffer
    warming_up: Tensor

    def __init__(self, settings: OffPolicySettings, context: Context) -> None:
        super().__init__(settings, context)
        if context.networks.settings.memory and type(self).acting_encoder is OffPolicy.acting_encoder:
            raise InputError(f"{type(self).__name__} is not recurrent. Use network=mlp, or build on DQN, SAC or TD3.")
        self.beta = self.schedule("priority_beta") if settings.prioritized else 1.0
        self.warming_up = torch.tensor(False)  # while true, exploring actions are uniformly random
        self.targets = Targets()
        self.hindsight: HindsightSampler | None = None
        self.sequences: SequenceSampler | None = None
        # For updates without and with the actor: sampling, the losses and the targets, as one compiled call.
        self.whole_updates: dict[bool, Callable[..., Tensor]] = {}
        if context.training:
            self.build_replay(settings.buffer_size, settings.priority_alpha if settings.prioritized else None)
            self.gather = self._build_sampler()

    def _build_sampler(self) -> Callable[[Tensor, Tensor], Transitions]:
        """Return the function from indices and importance weights to a batch."""
        settings = self.settings
        context = self.context
        storage = self.replay.storage
        transforms = self.extensions.reward_transforms
        if context.goals:
            options = settings.her_goals, settings.gamma, settings.n_step, self.normalize_relabelled, self.random
            self.hindsight = HindsightSampler(storage, context.goals, *options, transforms)
            self.replay.sampler_state = self.hindsight.state
            return self.hindsight
        sampler = self.sampler_of(storage)
        compiles_updates = context.compiler.enabled and not settings.has_torch_optimizer
        if isinstance(sampler, SequenceSampler):
            self.sequences = sampler
        elif self._compiles_gathering(storage) and compiles_updates and type(self).learn is OffPolicy.learn:
            for trains_actor in (False, True):
                update = partial(self._gather_and_learn, trains_actor=trains_actor)
                self.whole_updates[trains_actor] = context.compiler(update, "A whole update")
        return sampler

    def sampler_of(self, storage: Storage) -> Callable[[Tensor, Tensor], Transitions]:
        """Return a sampler of n-step transitions from this storage, or of their sequences for a recurrent network."""
        settings = self.settings
        transforms = self.extensions.reward_transforms
        sampler = NStepSampler(storage, settings.gamma, settings.n_step, self.normalize_reward, transforms)
        if memory := self.context.networks.settings.memory:
            return SequenceSampler(sampler, memory.burn_in, memory.sequence_length)
        return self.context.compiler(sampler) if self._compiles_gathering(storage) else sampler

    def _compiles_gathering(self, storage: Storage) -> bool:
        """Gathering vectors is many small operations. Images are a few large ones, and gain nothing from compiling."""
        return not storage.frames and storage.device == self.context.device

    def _gather_and_learn(self, indices: Tensor, weight: Tensor, noise: Tensor | None, trains_actor: bool) -> Tensor:
        return self.learn_with(self.extensions.transform_batch(self.gather(indices, weight)), noise, trains_actor)

    def advance(self, steps: int, total_steps: int) -> None:
        super().advance(steps, total_steps)
        settings = self.settings
        random_steps = settings.warmup_steps if settings.random_steps is None else settings.random_steps
        self.warming_up.fill_(self.context.training and steps < random_steps)

    def normalize_relabelled(self, reward: Tensor) -> Tensor:
        """Normalise relabelled rewards. They can appear long before real ones, so they adjust the scale too."""
        self.normalize_reward.make_room_for(reward.abs().amax())
        return self.normalize_reward(reward)

    def target_of(self, network: Network, buffers: Literal["copy", "average"] = "copy") -> Network:
        """Return a frozen copy, which `update_targets` moves toward `network`."""
        return self.targets.add(network, buffers)

    def update_targets(self) -> None:
        """Move every target network toward its online network by `algo.tau`."""
        self.targets.update(self.settings.tau)

    def optimize_critic(self, critics: nn.Module, lr: float | None, max_grad_norm: float | None) -> Optimizer:
        """Build the critics' optimiser, with their own `lr` and clip if set. The rate follows `algo.lr`'s schedule."""
        factors = dict.fromkeys(critics.parameters(), lr / self.settings.lr) if lr else None
        max_grad_norm = max_grad_norm or self.settings.max_grad_norm
        return self.optimize(critics.parameters(), rate_factors=factors, max_grad_norm=max_grad_norm)

    def own_actor_encoder(self) -> ReplayEncoder | None:
        """Build an encoder for an actor that is recurrent or has its own keys. Any other actor shares the critics'."""
        networks = self.context.networks
        needs_its_own = networks.is_asymmetric or networks.settings.memory
        return replay_encoder(networks.for_actor, networks.actor_keys, acts=True) if needs_its_own else None

    def initial_state(self, num_envs: int) -> Tensors:
        sizes = hidden_state_sizes(self.context.networks.settings.memory, self.spaces)
        return {name: self.lr.new_zeros(num_envs, self.spaces.num_agents, size) for name, size in sizes.items()}

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        encoder = self.acting_encoder()
        if not isinstance(encoder, RecurrentEncoder):
            return self.choose(encoder(observation), observation, state, noise)
        features, hidden = encoder.step(observation, state)
        action, state = self.choose(features, observation, state, noise)
        return action, state | encoder.carry(hidden, action)

    def acting_features(self, observation: Tensors, state: Tensors) -> Tensor:
        """Return the features [envs, agents, size] that `act` gives to `choose`."""
        encoder = self.acting_encoder()
        return encoder.step(observation, state)[0] if isinstance(encoder, RecurrentEncoder) else encoder(observation)

    def with_gaussian_noise(self, observation: Tensors, state: Tensors, sigma: float) -> Gaussian:
        """Return the distribution of an actor that explores by adding noise with the standard deviation `sigma`."""
        greedy, _ = self.act(observation, state, None)
        mean, _ = self.act(observation, state, torch.zeros_like(greedy))
        return Gaussian(mean, torch.full_like(mean, sigma).log())

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        """Return the value of the policy's greedy action."""
        if self.context.networks.settings.memory:
            raise InputError(f"{self.settings.name}'s critics are recurrent, and do not run while the policy acts.")
        action, _ = self.act(observation, state, None)
        return self.action_value(take(observation, (slice(None), 0)), action[:, 0])[:, None]

    def action_value(self, observation: Tensors, action: Tensor) -> Tensor:
        """Return Q(s, a), as [batch]."""
        raise InputError(f"{type(self).__name__} has no action_value, so its policy has no value.")

    def acting_encoder(self) -> ReplayEncoder:
        raise NotImplementedError

    def choose(
        self, features: Tensor, observation: Tensors, state: Tensors, noise: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        """Return what `act` does, given the acting encoder's features [envs, agents, size]."""
        raise NotImplementedError

    def unless_warming_up(self, action: Tensor, normal: Tensor) -> Tensor:
        """Return the continuous `action`, or during the warm-up a uniform one that is made from the same noise."""
        return torch.where(self.warming_up, torch.erf(normal / math.sqrt(2)), action)

    def update(self, rollout: Rollout) -> Tensors:
        settings = self.settings
        replay = self.replay
        sequences = self.sequences
        replay.add(rollout)
        self.extensions.awaited.pop("learning_reward", None)  # the sampler applies the reward transforms
        if self.hindsight:
            self.hindsight.add(rollout)
        # A run resumed without its replay refills it before it learns again.
        if replay.storage.written < min(settings.warmup_steps, replay.storage.capacity):
            return {}
        if sequences and len(replay.storage) < sequences.span * replay.storage.num_envs:
            return {}
        count = max(1, settings.batch_size // sequences.length) if sequences else settings.batch_size
        for number in self.due_updates(rollout):
            if self.extensions.reward_transforms and number % UPDATES_PER_REWARD_FIT == 0:
                self.extensions.train_reward_transforms(replay.uniform_steps(STEPS_PER_REWARD_FIT, self.random))
            indices, weight = replay.sample(count, self.random, self.beta)
            # A user's code is guarded one function at a time, so that only the function at fault falls back.
            if self.whole_updates and not self.context.compiler.may_be_guarded:
                error = self.whole_updates[self.trains_actor(number)](indices, weight, self.update_noise(count))
            else:
                batch = self.extensions.transform_batch(self.gather(indices, weight))
                error = self.learn(batch, number)
                error = sequences.priorities(error, batch) if sequences and settings.prioritized else error
            if settings.prioritized:
                replay.update_priorities(indices, error[: len(indices)])  # any augmented copies come last
        return {}

    def due_updates(self, rollout: Rollout) -> range:
        """Return the numbers of the updates to take after this rollout."""
        return range(self._updates_by(self.steps), self._updates_by(self.steps + rollout.count_transitions()))

    def _updates_by(self, steps: int) -> int:
        """Return how many updates are due by this env step. Neither `num_envs` nor a resume can change the count."""
        return math.floor(max(0, steps - self.settings.warmup_steps) * self.settings.updates_per_step + 1e-6)

    def learn(self, batch: Transitions, number: int) -> Tensor:
        """Take the update with this number, counted from 0. Return the errors `[batch]`, which set the priorities."""
        return self.learn_with(batch, self.update_noise(len(batch.reward)), self.trains_actor(number))

    def trains_actor(self, number: int) -> bool:
        return True

    def update_noise(self, batch_size: int) -> Tensor | None:
        """Draw all the randomness of one update."""
        return None

    def learn_with(self, batch: Transitions, noise: Any, trains_actor: bool) -> Tensor:
        """Do what `learn` does, given its noise. This follows the rules of a loss, since it is compiled whole."""
        raise NotImplementedError

    def with_loss_terms(
        self, loss: Tensor, logs: Tensors, observation: Tensors, policy: Distribution | Tensor
    ) -> tuple[Tensor, Tensors]:
        """Add the loss terms to an actor's loss. A deterministic actor gives its output before the tanh."""
        if not self.extensions.loss_terms:
            return loss, logs
        if isinstance(policy, Tensor):
            policy = Gaussian(policy, torch.zeros_like(policy))
        actor = ActorOutput(observation, policy, partial(mean_of_valid_steps, observation=observation), loss)
        return self.extensions.add_loss_terms(loss, logs, actor)


def mean_of_valid_steps(values: Tensor, observation: dict[str, Any]) -> Tensor:
    """Average `values` [batch]. Only a batch of sequences can hold idle steps, which are left out."""
    return masked_mean(values, observation[HISTORY].valid if HISTORY in observation else None)


def critic_regression(q: Tensor, target: Tensor, batch: Transitions) -> tuple[Tensor, Tensors]:
    """Return the importance-weighted squared error of `q` [batch, critics] from `target`, summed over the critics."""
    error = q - target[:, None]
    loss = (batch.weight * (error**2).sum(1)).mean()
    return loss, {"loss/critic": loss, "train/mean_q": q, "error": error.abs().mean(1)}
