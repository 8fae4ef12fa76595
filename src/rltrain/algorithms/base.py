"""The base class of every algorithm: the methods that the runner calls, and the helpers that subclasses use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from rltrain.algorithms.extensions.hooks import Extensions
from rltrain.algorithms.settings import AlgorithmSettings
from rltrain.compile.compiler import Compiler
from rltrain.data.hindsight.goal_steps import GoalTask
from rltrain.data.replay.buffer import ReplayBuffer
from rltrain.data.replay.storage import Placement, Storage, StorageLayout
from rltrain.data.rollout import Rollout
from rltrain.errors import InputError
from rltrain.maths.distributions import Distribution
from rltrain.maths.normalizers import RewardNormalizer
from rltrain.maths.schedules import is_learning_rate, scheduled_value
from rltrain.maths.trees import Tensors
from rltrain.networks.actor_weights import ActorWeights
from rltrain.networks.factory import Networks
from rltrain.networks.frozen import freeze_weights
from rltrain.networks.replay_encoders import hidden_state_sizes
from rltrain.optim.gradient_step import GradientStep, Loss
from rltrain.optim.optimizer import Optimizer
from rltrain.optim.rules import build_optimizer
from rltrain.runtime.memory import BYTES_PER_TRAINED_WEIGHT, check_memory
from rltrain.runtime.randomness import Random
from rltrain.runtime.ranks import Ranks
from rltrain.spaces.agents import Spaces

State = TypeVar("State", bound=nn.Module | Tensor)

# These attributes cannot be reassigned. Each maps to the remedy that the error message gives.
_FIXED = {
    "settings": "Set the keys in the config, or pass other settings to super().__init__.",
    "spaces": "Change the env's spaces with a wrapper.",
    "random": "Keep a generator of your own under another name.",
    "steps": "Keep a count of your own under another name.",
}


@dataclass(frozen=True)
class Context:
    spaces: Spaces
    networks: Networks
    normalize_reward: RewardNormalizer
    num_envs: int
    device: torch.device
    random: Random  # for sampling batches
    compiler: Compiler
    ranks: Ranks
    training: bool  # false for a policy that only acts, which needs no replay or demonstrations
    replay_placement: Placement | None = None  # where a resumed run kept its replay
    goals: GoalTask | None = None  # set during training, if the settings' `needs_goals` is true
    frozen: list[Tensor] = field(default_factory=list)  # the weights that would learn but for `network.freeze`
    reward_limit: float | None = None  # where wrappers.clip_reward clips the env's rewards in training


class Algorithm(nn.Module):
    """Acts on observations [envs, agents, ...], and learns from rollouts. It never sees the env or the logger.

    Its networks are in eval mode, except within `training_mode`.
    """

    settings: AlgorithmSettings  # a subclass narrows this, and so names the schema of its YAML
    # These parts of the hidden state do not affect the greedy action, so an export leaves them out.
    training_state: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any, context: Context) -> None:
        """Build networks here, and they land on the run's device. Pass both arguments on to `super()`."""
        super().__init__()
        self.settings = settings
        self.context = context
        self.spaces = context.spaces
        self.random = context.random
        self.normalize_observation = context.networks.normalizer
        self.normalize_reward = context.normalize_reward
        self.steps = 0  # the env steps before the current rollout
        self.schedules: dict[str, tuple[Tensor, float]] = {}
        self.optimizers: list[Optimizer] = []
        self.gradient_steps: list[GradientStep] = []
        self.counters: Tensors = {}  # logged under their names, and saved
        self.replay: ReplayBuffer | None = None
        self.dataset: Storage | None = None  # a resume checks that it is still the same
        self.extensions = Extensions()
        self.lr = self.schedule("lr")
        self.adaptive_rates = [self.lr]  # the learning rates that lr_schedule=adaptive moves

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to replace an attribute that training holds a reference to, since the new value would be ignored."""
        old = getattr(self, name, None) if "gradient_steps" in vars(self) else None
        if old is not None and old is not value and (remedy := self._remedy_for_replacing(name, old, value)):
            raise InputError(f"{type(self).__name__}.{name} cannot be assigned: training would ignore it. {remedy}")
        super().__setattr__(name, value)

    def _remedy_for_replacing(self, name: str, old: Any, new: Any) -> str | None:
        """Return what to do instead of this assignment, or None if the assignment would take effect."""
        if any(old is value for value, _ in self.schedules.values()):
            return f"Change it in place: {name}.fill_(value)."
        if any(old is step.optimizer for step in self.gradient_steps):
            return (
                "Choose the rule with algo.optimizer, or keep a torch optimiser under another name "
                "and step it in an update of your own."
            )
        if callable(old) and any(old == step.loss for step in self.gradient_steps):
            return f"Override {name} in a subclass."
        if isinstance(old, nn.Module | nn.Parameter):
            trained = {parameter for optimizer in self.optimizers for parameter in optimizer.parameters}
            if (_parameters_of(old) & trained) - _parameters_of(new):
                return "Its optimiser has been built already. Build yours before that, as in build_networks."
        return _FIXED.get(name)

    @property
    def acting_device(self) -> torch.device:
        return self.context.device

    @property
    def noise_steps(self) -> int:
        return self.settings.horizon

    def initial_state(self, num_envs: int) -> Tensors:
        """Return the hidden state as zeros [envs, agents, ...]. It is zeroed again whenever an episode ends."""
        return {}

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        """Draw all the randomness for `steps` calls of `act`: `[steps, envs, agents, ...]`."""
        raise NotImplementedError

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        """Return the action `[envs, agents, size]` and the next hidden state. With no `noise`, act greedily."""
        raise NotImplementedError

    def env_action(self, action: Tensor) -> Tensor:
        """Return what to send the env for an action that `act` returned."""
        return action

    def distribution(self, observation: Tensors, state: Tensors) -> Distribution | None:
        """Return the distribution [envs, agents, ...] that `act` samples, or None if it has no closed form."""
        return None

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        """Return the critic's estimate [envs, agents] of the discounted sum of the rewards that it learns from."""
        raise InputError(f"{self.settings.name} has no critic, so its policy has no value.")

    def update(self, rollout: Rollout) -> Tensors:
        """Learn from a rollout. Return a dict of numbers to log, besides those that losses report."""
        raise NotImplementedError

    def actor_weights(self) -> ActorWeights:
        """Return the actor's weights. An algorithm that overrides this can start from another's, with `init_from`."""
        raise NotImplementedError

    def build_encoder(self) -> nn.Module:
        """Build a module from an observation to `size` features, of the kind `network` chose, with no hidden layers."""
        networks = self.context.networks
        return networks.encoder(keys=networks.actor_keys)

    def keep(self, name: str, state: State) -> State:
        """Make an extension's network or tensor part of the algorithm's weights, so that checkpoints hold it."""
        while hasattr(self, name):  # a user's subclass has taken the name
            name += "_"
        if isinstance(state, Tensor):
            self.register_buffer(name, state)
        else:
            self.add_module(name, state)
        return state

    def transformed_reward(self, rollout: Rollout) -> Tensor:
        """Train the reward transforms on a fresh rollout, and return its normalised and transformed reward."""
        reward = self.normalize_reward(rollout.reward)
        self.extensions.train_reward_transforms(steps := rollout.as_steps())
        for transform in self.extensions.reward_transforms:
            reward = transform(steps, reward)
        return reward

    def schedule(self, name: str, span: float = 1.0) -> Tensor:
        """Return a tensor that follows the keys `name`, `name_schedule` and `name_final` over this share of the run."""
        if missing := [key for key in (name, f"{name}_schedule", f"{name}_final") if not hasattr(self.settings, key)]:
            raise InputError(f"schedule({name!r}) needs {' and '.join(missing)} among the settings.")
        # A second call changes only the span, since an optimiser may hold the tensor.
        value = self.schedules[name][0] if name in self.schedules else torch.tensor(float(getattr(self.settings, name)))
        self.schedules[name] = value, span
        return value

    def is_moving(self, name: str) -> bool:
        """Return whether `advance` changes this schedule's tensor."""
        return getattr(self.settings, f"{name}_schedule") not in (None, "constant", "adaptive")

    def advance(self, steps: int, total_steps: int) -> None:
        """Set the step count and the scheduled values. The runner calls this before each rollout and evaluation."""
        vars(self)["steps"] = steps
        for name, (value, span) in self.schedules.items():
            begins = self.end_of_lr_warmup() if is_learning_rate(name) else 0
            if steps < begins:
                value.fill_(getattr(self.settings, name) * self._share_of_lr_warmup())
            elif self.is_moving(name):
                curve = getattr(self.settings, f"{name}_schedule")
                start = getattr(self.settings, name)
                final = getattr(self.settings, f"{name}_final")
                length = total_steps * span - begins
                progress = (steps - begins) / length if length > 0 else 1.0
                value.fill_(scheduled_value(curve, start, final, progress))

    def end_of_lr_warmup(self) -> int:
        """Return the step at which the learning rates have finished rising, or 0 if they have no warm-up."""
        rise = self.settings.applied("lr_warmup_steps")
        return self.settings.steps_before_learning() + rise if rise else 0

    def _share_of_lr_warmup(self) -> float:
        """Return how much of the warm-up has passed by the end of this rollout. So no update has a rate of 0."""
        settings = self.settings
        envs = 1 if settings.is_offline else self.context.num_envs * self.context.ranks.count
        passed = self.steps + settings.horizon * envs - settings.steps_before_learning()
        return min(max(passed / settings.lr_warmup_steps, 0.0), 1.0)

    def optimize(self, parameters: Iterable[Tensor], lr: Tensor | None = None, **options: Any) -> Optimizer:
        """Build an optimiser like the run's. `lr` is a tensor.

        `options` include `eps`, `betas`, `max_grad_norm` and `weight_decay`.
        """
        settings = self.settings
        defaults: dict[str, Any] = {
            "kind": settings.optimizer,
            "eps": settings.optimizer_eps,
            "betas": settings.adam_betas,
            "rmsprop_alpha": settings.rmsprop_alpha,
            "max_grad_norm": settings.max_grad_norm,
        }
        # An optimiser of another kind than the run's, such as a discriminator's, has none of these.
        is_like_the_runs = "kind" not in options
        defaults["kwargs"] = settings.applied("optimizer_kwargs") if is_like_the_runs else {}
        defaults["weight_decay"] = settings.applied("weight_decay") if is_like_the_runs else None
        parameters = list(parameters)
        self.context.frozen.extend(freeze_weights(self, self.context.networks.settings.freeze))
        if set(parameters) & {taken for optimizer in self.optimizers for taken in optimizer.parameters}:
            raise ValueError("a weight can have only one optimiser. Give that one to both gradient steps.")
        if self.context.training:
            earlier = sum(optimizer.weights.numel() for optimizer in self.optimizers)
            weights = earlier + sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
            needed = weights * BYTES_PER_TRAINED_WEIGHT
            check_memory(needed, f"training {weights:,} weights", "Use a smaller network.", self.context.device)
        optimizer = build_optimizer(parameters, self.lr if lr is None else lr, network=self, **defaults | options)
        if self.context.training:
            optimizer.allocate()
        self.optimizers.append(optimizer)
        return optimizer

    def build_storage(self, size: int) -> Storage:
        """Build a storage for this many of the run's env steps."""
        context = self.context
        state_sizes = hidden_state_sizes(context.networks.settings.memory, self.spaces)
        layout = StorageLayout(self.spaces, size, context.num_envs, state_sizes=state_sizes)
        return Storage(layout, context.device, context.replay_placement)

    def build_replay(self, size: int, priority_alpha: float | None) -> ReplayBuffer:
        """Give the algorithm a replay buffer, which checkpoints then hold."""
        storage = self.build_storage(size)
        columns = self.settings.replay_columns(self.spaces)
        self.replay = ReplayBuffer(storage, priority_alpha, columns, self.spaces.has_idle_steps)
        return self.replay

    def gradient_step(self, loss: Loss, optimizer: Optimizer, name: str = "") -> GradientStep:
        """Return a function that takes one gradient step on `loss(*arguments)`.

        A loss returns a tensor and a dict of tensors, which the step returns. Up to 63 named with a `/` are logged.
        """
        if not isinstance(optimizer, Optimizer):
            raise InputError("gradient_step takes an optimiser from self.optimize. Step one of torch's yourself.")
        norm_tag = f"train/{name}_grad_norm" if name else "train/grad_norm"
        if any(step.norm_tag == norm_tag for step in self.gradient_steps):
            norm_tag += f"_{len(self.gradient_steps) + 1}"
        self.gradient_steps.append(GradientStep(loss, optimizer, norm_tag, self.context.compiler, self.context.ranks))
        return self.gradient_steps[-1]


def _parameters_of(value: Any) -> set[Tensor]:
    if isinstance(value, nn.Module):
        return set(value.parameters())
    return {value} if isinstance(value, Tensor) else set()


@contextmanager
def training_mode(network: nn.Module) -> Iterator[None]:
    """Put `network` in training mode within the block, so that it uses and updates batch statistics.

    The layers that `network.freeze` names stay in eval mode.
    """
    modes = {module: module.training for module in network.modules()}
    network.train()
    for module in modes:
        if getattr(module, "keeps_statistics", False):
            module.training = False
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
