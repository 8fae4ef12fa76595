"""The base of A2C and PPO: an actor-critic, advantages for a rollout, and minibatches of sequences."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from rltrain.algorithms.base import Algorithm, Context
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.algorithms.settings import (
    AlgorithmSettings,
    action_incompatibility,
    final_key,
    schedule_key,
    sequence_batch_warnings,
)
from rltrain.data.rollout import Rollout
from rltrain.errors import InputError
from rltrain.maths.distributions import Distribution
from rltrain.maths.returns import explained_variance, generalized_advantage
from rltrain.maths.trees import Tensors, Tree, take, tree_map, zero_where
from rltrain.networks.actor_critic import ActorCritic, Prediction, Torso, feature_size
from rltrain.networks.actor_weights import ActorWeights
from rltrain.networks.attention import SelfAttention
from rltrain.networks.custom_encoder import is_pretrained
from rltrain.networks.factory import is_asymmetric
from rltrain.networks.policy_heads import CategoricalHead, GaussianHead, JointHead, StateDependentHead, discrete_head
from rltrain.networks.recurrent import with_restarts
from rltrain.networks.settings import NetworkSettings
from rltrain.optim.optimizer import SeparateClip
from rltrain.runtime.randomness import Random
from rltrain.schema import Count, Fraction, NonNegative, Number, Positive, ScheduleKind, key
from rltrain.spaces.actions import ActionSlot
from rltrain.spaces.agents import Spaces


class OnPolicySettings(AlgorithmSettings):
    optimizer_eps: Positive = 1e-5
    max_grad_norm: Positive | None = 0.5
    horizon: Count = 128
    batch_size: Count | None = key(  # type: ignore[assignment]
        None,
        "The env steps in a minibatch, each with all its agents. "
        "null is the whole rollout, and auto a 16th of it, but at least 128.",
    )
    gae_lambda: Fraction = key(0.95, "GAE's λ. With 0 it bootstraps after one step, and with 1 it uses whole returns.")
    normalize_advantage: bool = key(
        True, "Whether advantages are standardised in each minibatch. auto does so if actor and critic share layers."
    )
    value_coef: NonNegative = key(
        0.5, "The weight of the critic's loss. auto is 0.5, or 0.1 if actor and critic share layers."
    )
    entropy_coef: NonNegative = key(0.0, "The weight of the entropy bonus, which keeps the policy exploring.")
    entropy_coef_schedule: ScheduleKind = schedule_key("entropy_coef", "constant")
    entropy_coef_final: NonNegative | None = final_key("entropy_coef", None)
    critic_lr: Positive | None = key(
        None, "The critic's learning rate, on lr's schedule. With null, it is lr.", needs="value_coef"
    )
    critic_max_grad_norm: Positive | None = key(
        None,
        "A separate gradient clip for the critic. max_grad_norm then covers only the actor and any shared layers.",
        needs="value_coef",
    )
    initial_log_std: Number | None = key(
        None,
        "The initial log standard deviation of continuous actions. null is 0, or -2 with gsde. "
        "{gaussian: x} or {gsde: x} sets it for that kind of noise only.",
    )
    squash: bool = key(False, "Whether continuous actions pass through tanh, instead of being clipped.")
    gsde: bool = key(False, "Whether continuous actions explore with state-dependent noise (Raffin et al. 2021).")
    gsde_every: Count | None = key(
        None, "The steps of each env between draws of gSDE's noise. With null, it draws once a rollout.", needs="gsde"
    )
    share_torso: bool | None = key(None, "Whether actor and critic share their layers. With null, only CNNs do.")
    share_weights: bool = key(True, "Whether agents share weights. If false, each has its own network, loss and clip.")
    critic: Literal["own", "transformer", "state"] = key(
        "own",
        "What the critic reads: its agent's observation (own), all agents' observations (transformer), "
        "or the env's state() (state).",
    )
    critic_layers: Count = key(1, "The number of layers in the transformer critic.", needs="critic=transformer")
    critic_heads: Count = key(2, "The number of attention heads in the transformer critic.", needs="critic=transformer")
    team_value: bool = key(False, "Whether a central critic learns one value, of the team's mean reward.")

    takes = "any actions; one agent or several"
    takes_any_spaces = True
    default_num_envs = 16
    data_parallel = True
    learns_probabilities = True
    continuous_keys: ClassVar[tuple[str, ...]] = ("squash", "gsde")

    @model_validator(mode="before")
    @classmethod
    def _log_std_of_this_noise(cls, values: Any) -> Any:
        """Pick this run's value from {gaussian: x, gsde: y}. A scale tuned for one noise is wrong for the other."""
        by_noise = values.get("initial_log_std")
        if not isinstance(by_noise, dict):
            return values
        if by_noise.keys() - {"gaussian", "gsde"}:
            raise ValueError("algo.initial_log_std should be a number, or one for each of gaussian and gsde.")
        return values | {"initial_log_std": by_noise.get("gsde" if values.get("gsde") else "gaussian")}

    @model_validator(mode="after")
    def _critic_is_consistent(self) -> Self:
        if self.critic != "own" and not self.share_weights:
            raise ValueError(f"algo.critic={self.critic} is one network for all agents: set algo.share_weights=true.")
        if self.team_value and self.critic == "own":
            raise ValueError("algo.team_value needs a central critic: set algo.critic to transformer or state.")
        if self.share_torso and self.critic == "state":
            raise ValueError("algo.critic=state reads other inputs than the actor: set algo.share_torso=false.")
        return self

    def env_requests(self) -> dict[str, Any]:
        return {"needs_state": self.critic == "state"}

    def shares_layers(self, network: NetworkSettings, spaces: Spaces) -> bool:
        if self.share_torso is not None:
            return self.share_torso
        if network.hidden_of("actor") != network.hidden_of("critic"):
            return False
        is_costly = network.encoder.endswith("_cnn") or is_pretrained(network)
        return is_costly and self.critic != "state" and not is_asymmetric(network, spaces)

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        for name in self.continuous_keys:
            if getattr(self, name) and not spaces.continuous:
                raise InputError(f"algo.{name} is for continuous actions, and this env's are discrete. Leave it out.")
        if self.share_torso and is_asymmetric(network, spaces):
            raise InputError("actor and critic read different keys, so they can share no layer: drop algo.share_torso.")
        if self.share_torso and network.hidden_of("actor") != network.hidden_of("critic"):
            raise InputError("actor and critic have different widths, so they share no layer: drop algo.share_torso.")
        if self.sequence_length(network) == 1 < self.longest_sequence(network):
            raise InputError(f"algo.horizon={self.horizon} should be a multiple of network.memory.sequence_length.")
        width = network.memory.size if network.memory else (network.hidden_of("critic") or [1])[-1]
        if self.critic == "transformer" and width % self.critic_heads:
            raise InputError(f"algo.critic_heads={self.critic_heads} must divide the network's last width, {width}.")

    def warnings(self, total_steps: int, network: NetworkSettings, num_envs: int) -> list[str]:
        warnings = []
        if self.gsde and (self.gsde_every or 0) > self.horizon:
            warnings.append(f"gSDE draws noise for every rollout, so algo.gsde_every acts as {self.horizon}.")
        length = self.sequence_length(network)
        if 2 * length <= self.longest_sequence(network):
            warnings.append(
                f"gradients flow back {length} steps, because sequences must divide algo.horizon={self.horizon}. "
                f"For longer ones, set network.memory.sequence_length={self.horizon}."
            )
        if self.batch_size and self.batch_size < self.horizon * num_envs:
            warnings += sequence_batch_warnings(self.batch_size, length)
        return warnings

    def longest_sequence(self, network: NetworkSettings) -> int:
        return min(network.memory.sequence_length, self.horizon) if network.memory else 1

    def sequence_length(self, network: NetworkSettings) -> int:
        """Return the longest sequence length that divides the horizon, up to `network.memory.sequence_length`."""
        return max(length for length in range(1, self.longest_sequence(network) + 1) if self.horizon % length == 0)

    def default_layers(self, has_cnn: bool) -> tuple[list[int], str]:
        return ([512], "relu") if has_cnn else ([64, 64], "tanh")

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        rollout = self.horizon * num_envs
        minibatches = math.ceil(rollout / (self.batch_size or rollout))
        return total_steps / rollout * minibatches


class Samples(NamedTuple):
    """A rollout with the network's outputs and the advantages. Tensors are [steps, envs or sequences, agents, ...]."""

    observation: Tensors
    state: Tensors  # the hidden state before each step
    action: Tensor
    done: Tensor
    weight: Tensor  # 1 where the step is valid, and 0 elsewhere
    policy: Any
    log_prob: Tensor
    value: Tensor
    advantage: Tensor
    target: Tensor
    is_copy: Tensor | None = None  # true for a transformed copy that `algo.augment` has added to a minibatch

    def originals(self) -> "Samples":
        """Return the samples with no weight on the copies, whose stored `policy` is that of another observation."""
        return self if self.is_copy is None else self._replace(weight=self.weight * ~self.is_copy)


class OnPolicy(Algorithm):
    settings: OnPolicySettings
    training_state = ("critic",)

    def __init__(self, settings: OnPolicySettings, context: Context) -> None:
        super().__init__(settings, context)
        self.copies = 1 if settings.share_weights else self.spaces.num_agents
        trained = nn.ModuleList(self.build_networks())
        if self.copies > 1 and any(weight.shape[:1] != (self.copies,) for weight in trained.parameters()):
            raise InputError("a network of your own is shared by all agents. Set algo.share_weights=true.")
        self.sequence_length = settings.sequence_length(context.networks.settings)
        self.entropy_coef = self.schedule("entropy_coef")
        self.clips_actions = not settings.squash and not action_incompatibility(self.spaces, box=True)
        critic = self.network.critic_parameters()
        factors = dict.fromkeys(critic, settings.critic_lr / settings.lr) if settings.critic_lr else None
        clip = SeparateClip(critic, settings.critic_max_grad_norm) if settings.critic_max_grad_norm else None
        self.optimizer = self.optimize(
            trained.parameters(), copies=self.copies, rate_factors=factors, separate_clip=clip
        )
        # A recurrent network would be unrolled over the whole horizon, and convolutions gain nothing from compiling.
        self.evaluate_rollout: Callable[..., Any] = self._evaluate_rollout
        if not (context.networks.settings.memory or self.spaces.images):
            self.evaluate_rollout = context.compiler(self._evaluate_rollout, f"{type(self).__name__}'s network")
        if settings.normalize_advantage:
            self.extensions.batch_transforms.append(self.normalize_advantage)

    def build_networks(self) -> list[nn.Module]:
        """Build the networks, and return the modules that `optimizer` trains."""
        self.network = self._build_network()
        return [self.network]

    def _build_network(self) -> ActorCritic:
        settings = self.settings
        networks = self.context.networks
        copies = self.copies
        torso = Torso(networks.for_actor, copies, networks.actor_keys, picks=networks.picks)
        width = self.feature_size = feature_size(networks, torso)
        heads = [self._build_head(width, slot) for slot in self.spaces.action_slots]
        head = heads[0] if len(heads) == 1 else JointHead(heads)
        reads_state = settings.critic == "state"
        shared = settings.shares_layers(networks.settings, self.spaces)
        critic_torso = None if shared else Torso(networks.for_critic, copies, networks.critic_keys, reads_state)
        layers = settings.critic_layers if settings.critic == "transformer" else 0
        critic_width = feature_size(networks, critic_torso or torso)
        attention = [SelfAttention(critic_width, settings.critic_heads) for _ in range(layers)]
        return ActorCritic(networks, copies, torso, head, critic_torso, attention, settings.team_value)

    def _build_head(self, width: int, slot: ActionSlot) -> CategoricalHead | GaussianHead:
        settings = self.settings
        if not slot.continuous:
            return discrete_head(self.context.networks, width, slot, self.copies)
        log_std = settings.initial_log_std
        if log_std is None:
            log_std = -2.0 if settings.gsde else 0.0
        if settings.gsde:
            return StateDependentHead(width, slot, self.copies, log_std, settings.squash, settings.gsde_every)
        return GaussianHead(width, slot, self.copies, log_std, settings.squash)

    def initial_state(self, num_envs: int) -> Tensors:
        return self.network.initial_state(num_envs)

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        return self.network.head.noise(random, steps, num_envs, self.spaces.num_agents)

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        features, hidden = self.network.step(observation, state)
        action = self.network.head.sample(features, observation, noise)
        return action, self.network.carry(hidden, action)

    def distribution(self, observation: Tensors, state: Tensors) -> Distribution:
        return self.network.head(self.network.step(observation, state)[0], observation)

    def actor_weights(self) -> ActorWeights:
        network = self.network
        torso = network.actor_torso
        assert torso.encoder is not None
        core = network.memories["actor"] if network.memories else None
        return ActorWeights.of(torso.encoder, torso, core, network.head, squashes=self.settings.squash)

    def env_action(self, action: Tensor) -> Tensor:
        return self.network.head.env_action(action)

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        if self.settings.critic == "state":
            raise InputError("this critic reads the env's global state, so an observation has no value.")
        return self.network(take(observation, None), state).value[0]

    def learning_reward(self, rollout: Rollout) -> Tensor:
        """Return the reward to learn from: `[steps, envs, agents]`."""
        return self.transformed_reward(rollout)

    def compute_advantages(self, rollout: Rollout, reward: Tensor) -> Samples:
        """Return the rollout as samples, with GAE under the present weights. `reward` is `[steps, envs, agents]`."""
        observation = rollout.observation
        action = rollout.action
        done = rollout.done
        policy, log_prob, value, hidden = self.evaluate_rollout(observation, rollout.state, action, done)
        next_state = self.network.carry(hidden, action)
        later_states = zero_where(done[:-1], take(next_state, slice(-1)))
        state = {
            name: torch.cat([rollout.state[name][None], with_restarts(later, observation, name)])
            for name, later in later_states.items()
        }

        # Except where it bootstraps, the next observation is the following step's, whose value is known.
        next_value = value.roll(-1, 0)
        bootstraps = rollout.bootstrap_indices
        last_observation = take(rollout.next_observation, bootstraps)
        last = self.network(take(last_observation, None), take(next_state, bootstraps))
        next_value[bootstraps] = last.value[0]

        terminated = rollout.terminated
        ended = done
        if self.settings.team_value:
            reward = reward.mean(-1, keepdim=True).expand_as(reward)
            terminated = terminated.all(-1, keepdim=True).expand_as(terminated)
            ended = done.all(-1, keepdim=True).expand_as(done)
        gamma = self.settings.gamma
        lambda_ = self.settings.gae_lambda
        advantage = generalized_advantage(reward, value, next_value, terminated, ended, gamma, lambda_)
        weight = torch.ones_like(value) if rollout.valid is None else rollout.valid.float()
        if rollout.greedy is not None:
            weight = weight * ~rollout.greedy
        target = value + advantage
        return Samples(observation, state, action, done, weight, policy, log_prob, value, advantage, target)

    def _evaluate_rollout(
        self, observation: Tensors, state: Tensors, action: Tensor, done: Tensor
    ) -> tuple[Distribution, Tensor, Tensor, Tensors]:
        policy, value, hidden, _ = self.network(observation, state, action, done)
        return policy, policy.log_prob(action), value, hidden

    def sequences(self, samples: Tree) -> Tree:
        """Cut `[steps, envs]` into `[length, sequences]`. The length is 1 unless the network is recurrent."""
        length = self.sequence_length
        return tree_map(lambda x: x.unflatten(0, (-1, length)).transpose(0, 1).flatten(1, 2).contiguous(), samples)

    def minibatches(self, sequences: Samples) -> tuple[Tensor, ...]:
        """Return shuffled indices into the sequences, for one pass over them."""
        count = sequences.value.shape[1]
        size = max(1, self.settings.batch_size // self.sequence_length) if self.settings.batch_size else count
        return self.random.minibatches(count, size)

    def evaluate_minibatch(self, sequences: Samples, indices: Tensor) -> tuple[Samples, Prediction]:
        """Return the samples at `indices`, with Â ← (Â − mean) / std if that is on, and the network's prediction."""
        batch = tree_map(lambda tensor: tensor.index_select(1, indices), sequences)
        batch = self.extensions.transform_batch(batch)
        return batch, self.predict(batch)

    def normalize_advantage(self, batch: Samples) -> Samples:
        centred = batch.advantage - self.mean(batch.advantage, batch)
        std = self.mean(centred**2, batch).sqrt()
        return batch._replace(advantage=centred / (std + 1e-8))

    def predict(self, sequences: Samples) -> Prediction:
        """Run the present network over the sequences, each from its stored hidden state."""
        return self.network(sequences.observation, take(sequences.state, 0), sequences.action, sequences.done)

    def mean(self, values: Tensor, batch: Samples) -> Tensor:
        """Average `values` `[steps, batch, agents]` over the valid steps of the agents that are present.

        It returns one mean for each copy of the weights, so that no loss mixes the copies.
        """
        axes = (0, 1) if self.copies > 1 else (0, 1, 2)
        return (values * batch.weight).sum(axes) / batch.weight.sum(axes).clamp(min=1)

    def diagnostics(self, samples: Samples) -> Tensors:
        metrics = {"train/explained_variance": explained_variance(samples.value, samples.target, samples.weight)}
        if self.clips_actions:
            is_clipped = (samples.action.abs() > 1).float().mean(-1)
            metrics["train/action_clip_fraction"] = self.mean(is_clipped, samples).mean()
        return metrics

    def combine(
        self, policy_loss: Tensor, value_loss: Tensor, policy: Distribution, batch: Samples
    ) -> tuple[Tensor, Tensors]:
        """Return the actor-critic objective, with the entropy bonus and any loss terms, and its parts for the log."""
        batch = batch.originals()
        entropy = self.mean(policy.entropy(), batch)
        loss = policy_loss + self.settings.value_coef * value_loss - self.entropy_coef * entropy
        logs = {"loss/actor": policy_loss, "loss/critic": value_loss, "train/entropy": entropy}
        actor = ActorOutput(batch.observation, policy, partial(self.mean, batch=batch))
        return self.extensions.add_loss_terms(loss, logs, actor)
