"""What the runner asks of every algorithm, and the services that it gives them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, get_type_hints

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from rltrain.engine.compiler import Compiler
from rltrain.engine.gradient_step import GradientStep, Loss
from rltrain.engine.optimizer import Optimizer
from rltrain.engine.randomness import Random
from rltrain.engine.ranks import Ranks
from rltrain.errors import InputError
from rltrain.maths.normalizers import RewardNormalizer
from rltrain.maths.schedules import scheduled_value
from rltrain.maths.trees import Tensors
from rltrain.networks.factory import Networks
from rltrain.networks.replay_encoders import carried_sizes
from rltrain.networks.settings import NetworkSettings
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.hindsight import GoalTask
from rltrain.replay.rollout import Rollout
from rltrain.replay.storage import Layout, Placement, Storage
from rltrain.schema import Count, Fraction, NonNegative, Positive, ScheduleKind, Schema, Text
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces

Decay = Annotated[Fraction, Field(lt=1)]
Demonstrations = Text | list[Text] | None
# Of the exponent of importance weights, in every algorithm that has priorities.
BETA_KEYS = ("priority_beta", "priority_beta_schedule", "priority_beta_final")


class AlgorithmSettings(Schema):
    """An algorithm's keys, and what can be said about it before it is built."""

    name: str
    kind: str
    lr: Positive
    lr_schedule: ScheduleKind
    lr_final: NonNegative | None
    optimizer: Literal["adam", "radam", "rmsprop"]
    optimizer_eps: Positive
    adam_betas: Annotated[list[Decay], Field(min_length=2, max_length=2)]
    rmsprop_alpha: Decay
    max_grad_norm: Positive | None
    gamma: Fraction
    horizon: Count
    batch_size: Count | None

    takes: ClassVar[str]  # the envs that it fits, in words
    default_num_envs: ClassVar[int]
    default_layer_norm: ClassVar[bool] = False
    data_parallel: ClassVar[bool] = False
    has_critic_keys: ClassVar[bool] = True  # whether a network beside the acting one reads the observation
    is_offline: ClassVar[bool] = False  # whether it learns from a dataset alone, so that its steps are gradient steps

    @model_validator(mode="after")
    def _exponential_stays_positive(self) -> Self:
        for key, curve in self:
            name = key.removesuffix("_schedule")
            if curve == "exponential" and 0 in (getattr(self, name, None), getattr(self, f"{name}_final", None)):
                raise ValueError(f"algo.{key}=exponential needs algo.{name} and algo.{name}_final above 0.")
        return self

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        unused["adam_betas" if self.optimizer == "rmsprop" else "rmsprop_alpha"] = f"optimizer is {self.optimizer}"
        for key, curve in self:
            name = key.removesuffix("_schedule")
            if name != key and curve in ("linear", "cosine", "exponential") and self.stays_constant(name):
                unused[key] = f"{name} starts and ends at {getattr(self, name):g}"
        return unused

    def stays_constant(self, name: str) -> bool:
        """Whether the scheduled value `name` ends where it starts."""
        return getattr(self, name) == (getattr(self, f"{name}_final") or 0)

    def env_requests(self) -> dict[str, Any]:
        """What the algorithm reads from the env besides its observations, as fields of an `EnvFactory`."""
        return {}

    def reads_critic_keys(self, has_state: bool) -> bool:
        """`has_state` says whether the env's global state is read."""
        return self.has_critic_keys and not has_state

    def needs_goals(self) -> bool:
        """Whether it asks what a step would have earned with another goal."""
        return False

    def incompatibility(self, spaces: Spaces) -> str | None:
        """Why the algorithm cannot learn in these spaces, or None."""
        return None

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        """Raise an InputError if the values do not suit this env and network."""

    def warnings(self, total_steps: int, network: NetworkSettings, num_envs: int) -> list[str]:
        """Warnings about values that are allowed, but are unlikely to be meant."""
        return []

    def extensions(self) -> list[str]:
        """The switches that are on and make it another algorithm than its name says, for the banner."""
        return []

    def default_layers(self, has_cnn: bool) -> tuple[list[int], str]:
        """`network.hidden` and `network.activation`, where nothing sets them."""
        raise NotImplementedError

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        """Roughly how many gradient steps a run takes, which decides `compile=auto`."""
        raise NotImplementedError

    def refuse_memory(self, network: NetworkSettings) -> None:
        if network.memory:
            raise InputError(
                f"{self.name} learns from single steps, so it cannot train network={network.name}. "
                "Use ppo, dqn, sac or td3, or add wrappers.frame_stack."
            )

    def require_demonstrations(self, demonstrations: str | list[str] | None) -> None:
        if not demonstrations:
            raise InputError(
                f"{self.name} needs algo.demonstrations: a Minari dataset's id or path. "
                "`rltrain eval RUN record=NAME` makes one."
            )

    def check_replay(self, size: int, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if size < (least := 2 * self.horizon * num_envs):
            raise InputError(f"algo.buffer_size={size} is too small: it must hold two rollouts, {least} steps.")
        Layout(spaces, size, num_envs, carried=carried_sizes(network.memory, spaces)).check_memory()


def action_incompatibility(spaces: Spaces, box: bool = False, discrete: bool = False) -> str | None:
    """For an algorithm that takes a bounded Box, a Discrete space, or either."""
    kinds = " or ".join(["bounded Box"] * box + ["Discrete"] * discrete)
    for codec in spaces.actions:
        part, *others = codec.parts
        if others or not (box if spaces.continuous else discrete and part.size == 1):
            return f"it takes {kinds} actions"
        if isinstance(part, ContinuousPart) and not part.bounded.all():
            index = np.argmin(part.bounded)
            return (
                f"it scales actions to their bounds, and dimension {index} has none ({part.low[index]:g} to "
                f"{part.high[index]:g}). Give the action space finite bounds, or set env.action_bound"
            )
    return None


def sequence_batch_warnings(batch_size: int, length: int) -> list[str]:
    if batch_size % length == 0:
        return []
    return [
        f"a minibatch holds whole sequences of {length} steps, so algo.batch_size={batch_size} "
        f"acts as {max(1, batch_size // length) * length}."
    ]


def unused_epsilon_keys(settings: Any) -> dict[str, str]:
    if settings.epsilon_schedule == "constant":
        return {"epsilon_span": "epsilon_schedule is constant"}
    if settings.stays_constant("epsilon"):
        return {"epsilon_span": f"epsilon starts and ends at {settings.epsilon:g}"}
    return {}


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
    goals: GoalTask | None = None  # for one that `needs_goals`, while it trains


class Algorithm(nn.Module):
    """Acts on observations [envs, agents, ...], and learns from rollouts. It never sees the env or the logger.

    Its networks are in eval mode, except within `training_mode`.
    """

    settings: AlgorithmSettings  # a subclass narrows this, and so names the schema of its YAML
    # The parts of the carried state that the best action does not depend on. An export leaves them out.
    training_state: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parse_settings(cls, values: dict[str, Any]) -> AlgorithmSettings:
        schema = get_type_hints(cls)["settings"]
        if not (isinstance(schema, type) and issubclass(schema, AlgorithmSettings)):
            raise InputError(f"{cls.__name__}.settings should be annotated with a subclass of its base's settings.")
        try:
            return schema.parse(values, "algo")
        except InputError as error:
            raise InputError(f"{error}{cls._advice_on_keys(values, schema)}") from None

    @classmethod
    def _advice_on_keys(cls, values: dict[str, Any], schema: type[AlgorithmSettings]) -> str:
        """For a user's own class, whose keys come partly from the YAML of the one that it builds on."""
        base = next(each for each in cls.__mro__ if each.__module__.startswith("rltrain."))
        shipped = get_type_hints(base)["settings"].model_fields.keys()
        if base is cls:
            return ""
        if shipped - values.keys():
            return f" {cls.__name__} builds on {base.__name__}, so choose an algo= that has that one's keys."
        if values.keys() - schema.model_fields.keys() and schema.model_fields.keys() == shipped:
            return f" A key of your own goes in a settings class, which {cls.__name__} names as `settings: MySettings`."
        return ""

    def __init__(self, settings: Any, context: Context) -> None:
        super().__init__()
        self.settings = settings
        self.context = context
        self.spaces = context.spaces
        self.random = context.random
        self.normalize_observation = context.networks.normalizer
        self.normalize_reward = context.normalize_reward
        self.steps = 0  # env steps before the rollout in hand
        self.schedules: dict[str, tuple[Tensor, float]] = {}
        self.optimizers: list[Optimizer] = []
        self.gradient_steps: list[GradientStep] = []
        self.counters: Tensors = {}  # logged under their names, and saved
        self.replay: ReplayBuffer | None = None
        self.dataset: Storage | None = None  # a resume checks that it is still the same
        self.lr = self.schedule("lr")

    def initial_state(self, num_envs: int) -> Tensors:
        """What acting carries from step to step: zeros [envs, agents, ...], zeroed again when an episode ends."""
        return {}

    def noise(self, random: Random, steps: int, num_envs: int) -> Tensor:
        """All the randomness for `steps` calls of `act`: [steps, envs, agents, ...]."""
        raise NotImplementedError

    def act(self, observation: Tensors, state: Tensors, noise: Tensor | None) -> tuple[Tensor, Tensors]:
        """The action to store, and the next state. No `noise` asks for the best action. A loss's rules apply."""
        raise NotImplementedError

    def env_action(self, action: Tensor) -> Tensor:
        """What to send the env for an action that `act` returned."""
        return action

    def state_value(self, observation: Tensors, state: Tensors) -> Tensor:
        """The critic's estimate [envs, agents] of the discounted sum of the rewards that it learns from."""
        raise InputError(f"{self.settings.name} has no critic, so its policy has no value.")

    def update(self, rollout: Rollout) -> Tensors:
        """Learn from a rollout. Returns anything to log that no loss reports."""
        raise NotImplementedError

    def build_encoder(self) -> nn.Module:
        """A new one, of the kind that `network` chose. It maps an observation to [..., `size`] features."""
        networks = self.context.networks
        return networks.encoder(keys=networks.actor_keys)

    def schedule(self, name: str, span: float = 1.0) -> Tensor:
        """A tensor that follows the keys `name`, `name_schedule` and `name_final` over this share of the run."""
        if missing := [key for key in (name, f"{name}_schedule", f"{name}_final") if not hasattr(self.settings, key)]:
            raise InputError(f"schedule({name!r}) needs {' and '.join(missing)} among the settings.")
        value = torch.tensor(float(getattr(self.settings, name)))
        self.schedules[name] = value, span
        return value

    def advance(self, steps: int, total_steps: int) -> None:
        """Called before each rollout."""
        self.steps = steps
        for name, (value, span) in self.schedules.items():
            curve = getattr(self.settings, f"{name}_schedule")
            if curve not in (None, "constant", "adaptive"):
                start = getattr(self.settings, name)
                final = getattr(self.settings, f"{name}_final")
                value.fill_(scheduled_value(curve, start, final, steps / (total_steps * span)))

    def optimize(self, parameters: Iterable[Tensor], lr: Tensor | None = None, **options: Any) -> Optimizer:
        """An optimiser for some of its parameters. `options` are `Optimizer`'s, and overrule the settings."""
        settings = self.settings
        defaults: dict[str, Any] = {
            "kind": settings.optimizer,
            "eps": settings.optimizer_eps,
            "betas": settings.adam_betas,
            "rmsprop_alpha": settings.rmsprop_alpha,
            "max_grad_norm": settings.max_grad_norm,
        }
        parameters = list(parameters)
        if set(parameters) & {taken for optimizer in self.optimizers for taken in optimizer.parameters}:
            raise ValueError("a weight can have only one optimiser. Give that one to both gradient steps.")
        self.optimizers.append(Optimizer(parameters, self.lr if lr is None else lr, **defaults | options))
        return self.optimizers[-1]

    def replay_buffer(self, size: int, priority_alpha: float | None, labels: tuple[str, ...] = ()) -> ReplayBuffer:
        """A policy that only acts gets the smallest there is."""
        context = self.context
        carried = carried_sizes(context.networks.settings.memory, self.spaces)
        layout = Layout(self.spaces, size if context.training else context.num_envs, context.num_envs, carried=carried)
        return ReplayBuffer(
            Storage(layout, context.device, context.replay_placement),
            priority_alpha,
            labels,
            self.spaces.has_idle_steps,
        )

    def gradient_step(self, loss: Loss, optimizer: Optimizer, name: str = "") -> GradientStep:
        norm_tag = f"train/{name}_grad_norm" if name else "train/grad_norm"
        if any(step.norm_tag == norm_tag for step in self.gradient_steps):
            norm_tag += f"_{len(self.gradient_steps) + 1}"
        self.gradient_steps.append(GradientStep(loss, optimizer, norm_tag, self.context.compiler, self.context.ranks))
        return self.gradient_steps[-1]


@contextmanager
def training_mode(network: nn.Module) -> Iterator[None]:
    """For the part of a loss in which `network` is to use, and update, batch statistics."""
    modes = {module: module.training for module in network.modules()}
    network.train()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
