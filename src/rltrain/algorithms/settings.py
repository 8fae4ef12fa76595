"""The keys that every algorithm has, and the checks that several share."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from rltrain.data.replay.ring import Columns
from rltrain.data.replay.storage import Layout
from rltrain.errors import InputError
from rltrain.networks.replay_encoders import carried_sizes
from rltrain.networks.settings import NetworkSettings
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
    changes_reward: ClassVar[bool] = False  # whether it learns from another reward than the env's
    learns_from_replay: ClassVar[bool] = False
    switched_on: ClassVar[tuple[str, ...]] = ()  # the extensions that keys such as `algo.gail=true` have added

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

    def replay_columns(self, spaces: Spaces) -> Columns:
        """Declare what replay keeps for each step besides the env's own data, for the algorithm to fill in."""
        return {}

    def reads_critic_keys(self, has_state: bool) -> bool:
        """`has_state` says whether the env's global state is read."""
        return self.has_critic_keys and not has_state

    def shares_layers(self, network: NetworkSettings, spaces: Spaces) -> bool:
        """Whether the actor's loss and the critic's train the same layers."""
        return False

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
        return list(self.switched_on)

    def default_layers(self, has_cnn: bool) -> tuple[list[int], str]:
        """`network.hidden` and `network.activation`, where nothing sets them."""
        raise NotImplementedError

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        """Roughly how many gradient steps a run takes, which decides `compile=auto`."""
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
                f"{self.name} needs algo.demonstrations: a Minari dataset's id or path. "
                "`rltrain eval RUN record=NAME` makes one."
            )

    def check_replay(self, size: int, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if size < (least := 2 * self.horizon * num_envs):
            raise InputError(f"algo.buffer_size={size} is too small: it must hold two rollouts, {least} steps.")
        Layout(spaces, size, num_envs, carried=carried_sizes(network.memory, spaces)).check_memory()


# At run time, the keys of an extension are mixed into an algorithm's settings, and must not repeat any of those.
_MixedIntoSettings: Any = AlgorithmSettings if TYPE_CHECKING else Schema


class ExtensionKeys(_MixedIntoSettings):
    """The keys of an extension. Its methods extend those of `AlgorithmSettings`, and call them through `super()`."""

    @classmethod
    def why_not_for(cls, schema: type[AlgorithmSettings]) -> str | None:
        """Return why an algorithm with these settings cannot take the extension, or None if it can."""
        raise NotImplementedError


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
