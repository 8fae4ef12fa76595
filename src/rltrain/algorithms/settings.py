"""The keys that every algorithm has, and the checks that several share."""

import re
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from rltrain.data.replay.ring import Columns
from rltrain.data.replay.storage import StorageLayout
from rltrain.errors import InputError
from rltrain.networks.replay_encoders import hidden_state_sizes
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, Fraction, NonNegative, Positive, ScheduleKind, Schema, Text, Whole, key
from rltrain.spaces.actions import ContinuousPart
from rltrain.spaces.agents import Spaces

Decay = Annotated[Fraction, Field(lt=1)]
Demonstrations = Text | list[Text] | None
Betas = Annotated[list[Decay], Field(min_length=2, max_length=2)]
Rule = Literal["adam", "adamw", "radam", "rmsprop"]
# A user's algorithm may have implemented these keys itself, before rltrain had them. Each is off at this value.
LATER_KEYS: dict[str, Any] = {"weight_decay": None, "lr_warmup_steps": 0, "optimizer_kwargs": {}}


def _check_optimizer(name: str) -> str:
    if name not in get_args(Rule) and not re.fullmatch(r"[\w./-]+:\w+", name):
        raise ValueError(f"should be {', '.join(get_args(Rule))} or a torch optimiser, as in torch.optim:SGD")
    return name


Optimizer = Annotated[Rule | str, AfterValidator(_check_optimizer)]


def schedule_key(name: str, default: ScheduleKind, needs: str | tuple[str, ...] = ()) -> Any:
    """Declare the key `NAME_schedule`."""
    return key(default, f"How {name} moves to {name}_final: constant, linear, cosine or exponential.", needs=needs)


def final_key(name: str, default: float | None, needs: str | tuple[str, ...] = ()) -> Any:
    """Declare the key `NAME_final`."""
    meaning = f"The value that {name}'s schedule ends at. null is 0, or a hundredth of {name} if it is exponential."
    return key(default, meaning, needs=needs)


class AlgorithmSettings(Schema):
    """An algorithm's keys, and the checks and estimates that need only those, before any network is built."""

    name: str = key(..., "The algorithm's label, which algo= sets.")
    kind: str = key(..., "The class that trains: a shipped one by its name, or your own as module:Class.")
    lr: Positive = key(3e-4, "The learning rate.")
    lr_schedule: ScheduleKind = schedule_key("lr", "constant")
    lr_final: NonNegative | None = final_key("lr", None)
    lr_warmup_steps: Whole = key(
        0, "Learning rates rise linearly over this many steps from the first update. Their schedules begin after that."
    )
    optimizer: Optimizer = key(
        "adam", "The optimiser: adam, adamw, radam, rmsprop, or any torch optimiser as module:Class."
    )
    optimizer_kwargs: dict[str, Any] = key({}, "The arguments of an optimiser that is given as module:Class.")
    weight_decay: NonNegative | None = key(
        None,
        "Each gradient step shrinks weights, but no bias or gain, by this times the learning rate. "
        "null is 0.01 for adamw, the class's own for module:Class, and otherwise 0.",
    )
    optimizer_eps: Positive = key(1e-8, "The optimiser adds this to the gradient's root mean square before dividing.")
    adam_betas: Betas = key([0.9, 0.999], "The decay rates of Adam's averages of the gradient and of its square.")
    rmsprop_alpha: Decay = key(0.99, "The decay rate of RMSprop's average of the squared gradient.")
    max_grad_norm: Positive | None = key(None, "The gradient's norm is clipped to this. With null, it is not clipped.")
    gamma: Fraction = key(0.99, "The discount factor. Rewards count for about 1 / (1 - gamma) steps.")
    horizon: Count = key(1, "The steps of each env between updates. With auto, it follows total_steps and num_envs.")
    batch_size: Count = key(
        256, "The env steps in a minibatch, each with all its agents. auto is a 16th of the rollout, but at least 128."
    )

    takes: ClassVar[str]  # the envs that it fits, in words
    takes_any_spaces: ClassVar[bool] = False  # otherwise it takes one agent, with the actions that the next two allow
    takes_box: ClassVar[bool] = False
    takes_discrete: ClassVar[bool] = False
    takes_branches: ClassVar[bool] = False  # whether its discrete actions may have several dimensions
    default_num_envs: ClassVar[int]
    width_after_cnn: ClassVar[int | None] = 512  # with None, a CNN is followed by the same layers as any other encoder
    default_layer_norm: ClassVar[bool] = False
    has_batch_norm: ClassVar[bool] = False
    data_parallel: ClassVar[bool] = False
    has_critic_keys: ClassVar[bool] = True  # whether a network beside the acting one reads the observation
    is_offline: ClassVar[bool] = False  # whether it learns from a dataset alone, so that its steps are gradient steps
    changes_reward: ClassVar[bool] = False  # whether it learns from another reward than the env's
    only_imitates: ClassVar[bool] = False  # whether its actor learns from given actions, and from no reward
    learns_from_replay: ClassVar[bool] = False
    learns_probabilities: ClassVar[bool] = False  # whether its randomness is learned, and is not only for exploring
    switched_on: ClassVar[tuple[str, ...]] = ()  # the extensions that keys such as `algo.gail=true` have added
    own_keys: ClassVar[tuple[str, ...]] = ()  # those of the `LATER_KEYS` that a user's algorithm declares and reads

    @model_validator(mode="after")
    def _exponential_stays_positive(self) -> Self:
        for name, curve in self._schedules().items():
            if curve == "exponential" and 0 in (getattr(self, name, None), getattr(self, f"{name}_final", None)):
                raise ValueError(f"algo.{name}_schedule=exponential needs algo.{name} and algo.{name}_final above 0.")
        return self

    @model_validator(mode="after")
    def _optimizer_takes_its_arguments(self) -> Self:
        arguments = self.applied("optimizer_kwargs")
        if arguments and not self.has_torch_optimizer:
            raise ValueError(
                f"algo.optimizer_kwargs is for an optimiser such as torch.optim:SGD, and this one is {self.optimizer}. "
                "Use algo.weight_decay, algo.adam_betas or algo.optimizer_eps."
            )
        if "lr" in arguments:
            raise ValueError("algo.optimizer_kwargs.lr would not follow the schedule. Set algo.lr instead.")
        if "weight_decay" in arguments and self.applied("weight_decay") is not None:
            raise ValueError("algo.weight_decay replaces algo.optimizer_kwargs.weight_decay. Give only one of them.")
        return self

    def applied(self, name: str) -> Any:
        """Return the value that rltrain applies for one of the `LATER_KEYS`. It leaves a user's own key alone."""
        return LATER_KEYS[name] if name in self.own_keys else getattr(self, name)

    @property
    def has_torch_optimizer(self) -> bool:
        return ":" in self.optimizer

    def steps_before_learning(self) -> int:
        """Return the steps that pass before the first update is due, apart from those of its own rollout."""
        return 0

    def _schedules(self) -> dict[str, Any]:
        """Return the kind of each schedule, by the name of the value that follows it."""
        return {name.removesuffix("_schedule"): curve for name, curve in self if name.endswith("_schedule")}

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        unused["adam_betas" if self.optimizer == "rmsprop" else "rmsprop_alpha"] = f"optimizer is {self.optimizer}"
        if self.has_torch_optimizer:
            reason = f"{self.optimizer} takes its arguments from algo.optimizer_kwargs"
            unused |= dict.fromkeys(("optimizer_eps", "adam_betas", "rmsprop_alpha"), reason)
        for name, curve in self._schedules().items():
            if curve in ("constant", "adaptive"):
                unused[f"{name}_final"] = f"{name}_schedule is {curve}"
            elif curve in ("linear", "cosine", "exponential") and self.stays_constant(name):
                unused[f"{name}_schedule"] = f"{name} starts and ends at {getattr(self, name):g}"
        return unused

    def stays_constant(self, name: str) -> bool:
        """Return whether the scheduled value `name` ends where it starts."""
        return getattr(self, name) == (getattr(self, f"{name}_final") or 0)

    def env_requests(self) -> dict[str, Any]:
        """Return what the algorithm reads from the env besides observations, as fields of an `EnvFactory`."""
        return {}

    def replay_columns(self, spaces: Spaces) -> Columns:
        """Declare what replay keeps for each step besides the env's own data, for the algorithm to fill in."""
        return {}

    def reads_critic_keys(self, has_state: bool) -> bool:
        """Return whether `network.critic_keys` has an effect. A critic that reads the global state ignores it."""
        return self.has_critic_keys and not has_state

    def shares_layers(self, network: NetworkSettings, spaces: Spaces) -> bool:
        """Return whether the actor's loss and the critic's train the same layers."""
        return False

    def teacher_name(self) -> str | None:
        """Return the `POLICY` that the algorithm learns from, if it has one."""
        return None

    def needs_goals(self) -> bool:
        """Return whether the algorithm asks the env what a step would have earned with another goal."""
        return False

    def incompatibility(self, spaces: Spaces) -> str | None:
        """Return why the algorithm cannot learn in these spaces, or None if it can."""
        if self.takes_any_spaces:
            return None
        if spaces.num_agents > 1:
            return "it takes one agent"
        return action_incompatibility(spaces, self.takes_box, self.takes_discrete, self.takes_branches)

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        """Raise an InputError if the values do not suit this env and network."""

    def warnings(self, total_steps: int, network: NetworkSettings, num_envs: int) -> list[str]:
        """Return warnings about values that are allowed, but are unlikely to be meant."""
        return []

    def extensions(self) -> list[str]:
        """Return, for the banner, the options that are on and that change the algorithm from what its name says."""
        return list(self.switched_on)

    def uses_layer_norm(self) -> bool:
        """Return the value that `network.layer_norm` takes when it is null."""
        return self.default_layer_norm

    def default_layers(self, has_cnn: bool) -> tuple[list[int], str]:
        """Return the values that `network.hidden` and `network.activation` take when they are null."""
        return [self.width_after_cnn] if has_cnn and self.width_after_cnn else [256, 256], "relu"

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        """Estimate how many gradient steps a run takes, which decides `compile=auto`."""
        raise NotImplementedError

    def refuse_recurrence(self, network: NetworkSettings) -> None:
        if network.memory:
            raise InputError(
                f"{self.name} learns from single steps, so it cannot train network={network.name}. "
                "Use ppo, dqn, sac or td3, or add wrappers.frame_stack."
            )

    def require_demonstrations(self, demonstrations: str | list[str] | None) -> None:
        if not demonstrations:
            raise InputError(
                f"{self.name} needs algo.demonstrations: a Minari dataset's id or path, or an .npz file. "
                "`rltrain eval RUN record=NAME` makes one, except in a game."
            )

    def check_replay(self, size: int, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if size < (least := 2 * self.horizon * num_envs):
            raise InputError(f"algo.buffer_size={size} is too small: it must hold two rollouts, {least} steps.")
        StorageLayout(spaces, size, num_envs, state_sizes=hidden_state_sizes(network.memory, spaces)).check_memory()


# A mixin is type-checked as an algorithm's settings. At run time it has none of their keys, so it resets no default.
_MixedIntoSettings: Any = AlgorithmSettings if TYPE_CHECKING else Schema


class EpsilonGreedyKeys(_MixedIntoSettings):
    epsilon: Fraction = key(1.0, "The probability of a random action, at the start of its schedule.")
    epsilon_schedule: ScheduleKind = schedule_key("epsilon", "linear")
    epsilon_final: Fraction | None = final_key("epsilon", 0.05)
    epsilon_span: Positive = key(0.1, "The share of total_steps that epsilon's schedule takes.")

    def unused_keys(self) -> dict[str, str]:
        unused = super().unused_keys()
        if self.epsilon_schedule == "constant":
            unused["epsilon_span"] = "epsilon_schedule is constant"
        elif self.stays_constant("epsilon"):
            unused["epsilon_span"] = f"epsilon starts and ends at {self.epsilon:g}"
        return unused


class ExtensionKeys(_MixedIntoSettings):
    """The keys of an extension. Its methods extend those of `AlgorithmSettings`, and call them through `super()`."""

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        """Return why an algorithm with these settings cannot take the extension, or None if it can."""
        raise NotImplementedError


def action_incompatibility(
    spaces: Spaces, box: bool = False, discrete: bool = False, branches: bool = False
) -> str | None:
    """Return why an algorithm that takes a bounded Box, a discrete space or either cannot take these actions."""
    discrete_kinds = "Discrete, MultiDiscrete or MultiBinary" if branches else "Discrete"
    kinds = " or ".join(kind for kind, is_taken in (("bounded Box", box), (discrete_kinds, discrete)) if is_taken)
    for codec in spaces.actions:
        part, *others = codec.parts
        if others or not (box if spaces.continuous else discrete and (branches or part.size == 1)):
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
