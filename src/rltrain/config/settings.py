"""The schema behind conf/train.yaml. An algorithm's keys are checked by the schema in its own file."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from rltrain.config.keys import assign, flatten, lay_over
from rltrain.envs.wrappers import check_stack
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, Number, Positive, Schema, Whole

if TYPE_CHECKING:
    from rltrain.algorithms.base import AlgorithmSettings

MAX_ENVS = 65_536
MAX_EPISODES = 1_000_000

Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | float) else value)]
Kind = Literal["auto", "vector", "image", "grid"]


class EnvSettings(Schema):
    id: str
    name: str
    family: str | None
    kwargs: dict[str, Any]
    num_envs: Annotated[Count, Field(le=MAX_ENVS)] | None
    num_agents: Annotated[Count, Field(le=MAX_ENVS)] | None
    ignore_keys: list[Text]
    observation_kind: Kind | dict[Text, Kind]
    backend: Literal["auto", "sync", "async", "native"]
    max_episode_steps: Count | None
    replay_actions: bool
    reseed_every: Count
    timeout_seconds: Positive

    @field_validator("observation_kind", mode="before")
    @classmethod
    def _dot_nested_keys(cls, kind: Any) -> Any:
        return flatten(kind) if isinstance(kind, dict) else kind


class EvalSettings(Schema):
    every: Count | None
    episodes: Annotated[Whole, Field(le=MAX_EPISODES)]
    max_steps: Count | None
    deterministic: bool
    video: bool


class CheckpointSettings(Schema):
    every: Count | None
    every_minutes: Positive | None
    keep: Count
    replay: bool


class LogSettings(Schema):
    every: Count


class SearchSettings(Schema):
    trials: Count | None
    seeds: Count
    prune: bool
    space: dict[str, str]


class RunSettings(Schema):
    seed: Whole
    total_steps: Count
    run_dir: Text | None
    device: str
    compile: bool | Literal["auto"]
    threads: Annotated[Count, Field(le=4096)] | Literal["auto"]
    jobs: Count
    max_minutes: Positive | None
    stop_at_step: Count | None
    stop_at_return: Number | None
    init_from: Text | None
    preset: str
    algo: dict[str, Any]
    env: EnvSettings
    network: NetworkSettings
    wrappers: dict[str, Any]
    eval: EvalSettings
    checkpoint: CheckpointSettings
    log: LogSettings
    search: SearchSettings

    @field_validator("wrappers")
    @classmethod
    def _check_wrappers(cls, stack: dict[str, Any]) -> dict[str, Any]:
        return check_stack(stack)

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
        return device

    @model_validator(mode="after")
    def _evaluates_if_that_is_needed(self) -> Self:
        needs = {
            "stop_at_return": self.stop_at_return is not None,
            "eval.video": self.eval.video,
            "a search": bool(self.search.trials or self.search.space),
        }
        for name, is_asked in needs.items():
            if is_asked and not self.eval.episodes:
                raise ValueError(
                    f"{name} needs evaluations, and eval.episodes=0 turns them off. Leave one of them out."
                )
        return self

    def algorithm(self) -> "AlgorithmSettings":
        # Imported late because it brings torch, which --help and --cfg do without.
        from rltrain.algorithms.base import find_algorithm

        return find_algorithm(self.algo.get("kind")).parse_settings(self.algo)

    def with_algo_checked(self) -> "RunSettings":
        return self.model_copy(update={"algo": self.algorithm().model_dump()})

    def changed(self, changes: dict[str, Any]) -> "RunSettings":
        """A checked copy with new values at these dotted keys."""
        values = self.model_dump()
        for key, value in changes.items():
            assign(values, key, value)
        return RunSettings.parse(values)

    def overridden(self, options: dict[str, Any]) -> "RunSettings":
        """As `changed`, for what was typed: a mapping is merged into the one that is there."""
        values = self.model_dump()
        for key, value in options.items():
            lay_over(values, key, value)
        return RunSettings.parse(values)
