"""The schema behind conf/train.yaml. An algorithm's keys are checked by the schema in its own file."""

import re
import shlex
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, Field, field_validator, model_validator

from rltrain.config.automatic import AUTOMATIC_KEYS, with_values
from rltrain.config.keys import assign, flatten, lay_over
from rltrain.config.secret_names import name_secrets
from rltrain.config.variables import ordinary_values
from rltrain.envs.episode_info import SUCCESS_MEASURES, Reduction
from rltrain.envs.wrappers.stack import check_stack
from rltrain.errors import suggest
from rltrain.networks.settings import NetworkSettings
from rltrain.runs.migrations.upgrade import without_foreign_keys
from rltrain.schema import Count, Number, Positive, Schema, Text, Whole
from rltrain.trust.secrets import is_interpolation

if TYPE_CHECKING:
    from rltrain.algorithms.settings import AlgorithmSettings

MAX_ENVS = 65_536
MAX_EPISODES = 1_000_000
TRAINING_SCORE = "episode/score"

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
    action_bound: Positive | None
    backend: Literal["auto", "sync", "async", "native", "batched"]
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
    deterministic: bool | Literal["auto"]
    video: bool
    metric: Annotated[str, AfterValidator(lambda tag: tag.removeprefix("eval/"))]
    goal: Literal["max", "min"]
    kwargs: dict[str, Any]

    def is_deterministic(self, chosen: bool) -> bool:
        """Whether the run's policy is greedy. `chosen` is what its latest evaluation found, which `auto` goes by."""
        return chosen if self.deterministic == "auto" else self.deterministic

    def reaches(self, score: float | None, level: float | None) -> bool:
        """Whether `score` is at least as good as `level`."""
        return score is not None and level is not None and (score >= level if self.goal == "max" else score <= level)


class CheckpointSettings(Schema):
    every: Count | None
    every_minutes: Positive | None
    keep: Count
    replay: bool


class LogSettings(Schema):
    every: Count
    info: dict[Text, Reduction] | list[Text] | None
    trackers: list[Literal["wandb", "mlflow"]]

    @field_validator("trackers", mode="before")
    @classmethod
    def _one_or_several(cls, trackers: Any) -> Any:
        return [trackers] if isinstance(trackers, str) else trackers or []

    @field_validator("info", mode="before")
    @classmethod
    def _keys_or_reductions(cls, info: Any) -> Any:
        if not isinstance(info, dict):
            return [info] if isinstance(info, str) else info
        for key, reduction in (flat := flatten(info)).items():
            if reduction not in get_args(Reduction):
                raise ValueError(
                    f"log.info.{key}={reduction} is not allowed: it should be last, sum, mean, max or min."
                )
        return flat

    @property
    def reductions(self) -> dict[str, Reduction]:
        return self.info if isinstance(self.info, dict) else dict.fromkeys(self.info or (), "last")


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
    cuda_graphs: bool | Literal["auto"]
    threads: Annotated[Count, Field(le=4096)] | Literal["auto"]
    jobs: Count
    max_minutes: Positive | None
    stop_at_step: Count | None
    stop_at_return: Number | None
    stop_at: Number | None
    init_from: Text | None
    preset: str
    algo: dict[str, Any]
    env: EnvSettings
    network: NetworkSettings
    wrappers: dict[str, Any]
    callbacks: dict[str, Any]
    eval: EvalSettings
    checkpoint: CheckpointSettings
    log: LogSettings
    search: SearchSettings

    @field_validator("wrappers")
    @classmethod
    def _check_wrappers(cls, stack: dict[str, Any]) -> dict[str, Any]:
        return check_stack(stack)

    @field_validator("callbacks")
    @classmethod
    def _check_callbacks(cls, callbacks: dict[str, Any]) -> dict[str, Any]:
        kept = {name: options for name, options in callbacks.items() if options is not None and options is not False}
        for name, options in kept.items():
            if not isinstance(options, dict) or not isinstance(options.get("_target_"), str):
                raise ValueError(f"callbacks.{name} needs a class. Give callbacks.{name}._target_=module:Class.")
        return kept

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
        return device

    @model_validator(mode="after")
    def _evaluates_if_that_is_needed(self) -> Self:
        for name, is_asked in (("stop_at_return", self.stop_at_return is not None), ("eval.video", self.eval.video)):
            if is_asked and not self.eval.episodes:
                raise ValueError(
                    f"{name} needs evaluations, and eval.episodes=0 turns them off. Leave one of them out."
                )
        return self

    @model_validator(mode="after")
    def _only_arguments_read_variables(self) -> Self:
        """The others were resolved when the run was composed, so a stored run cannot bring one back in."""
        if text := next(filter(is_interpolation, ordinary_values(self.model_dump())), None):
            raise ValueError(f"{text:.60} is not resolved here. Let the shell fill in the value.")
        return self

    @model_validator(mode="after")
    def _metric_can_be_logged(self) -> Self:
        metric = self.eval.metric
        known = ["return", "return_std", "length", "team_return", *SUCCESS_MEASURES]
        known += [f"info/{key}" for key in self.log.reductions]
        if metric not in known and not metric.startswith("return/"):
            key = metric.removeprefix("info/")
            example = shlex.join([f"log.info=[{key}]", f"eval.metric=info/{key}"])
            raise ValueError(
                f"eval.metric={metric} is never logged. {suggest(metric, known)} For an entry of the info: {example}"
            )
        return self

    @property
    def score_tag(self) -> str:
        """What scores the run: its metric in evaluation or, with none, over the training episodes of each period."""
        return f"eval/{self.eval.metric}" if self.eval.episodes else TRAINING_SCORE

    def is_solved(self, eval_return: float | None, score: float | None) -> bool:
        has_return = eval_return is not None and self.stop_at_return is not None and eval_return >= self.stop_at_return
        return has_return or self.eval.reaches(score, self.stop_at)

    @property
    def has_own_algorithm(self) -> bool:
        return ":" in str(self.algo.get("kind"))

    @property
    def algorithm_name(self) -> str:
        return self.algo["kind" if self.has_own_algorithm else "name"]

    def algorithm(self, num_envs: int | None = None, shares_layers: bool = False) -> "AlgorithmSettings":
        """The arguments settle the keys that are `auto`, and are known only once the env has been built."""
        # Imported late because it brings torch, which --help and --cfg do without.
        from rltrain.algorithms.lookup import parse_settings, settings_class

        schema = settings_class(self.algo)
        num_envs = num_envs or self.env.num_envs or getattr(schema, "default_num_envs", 1)
        algo = without_foreign_keys(self.algo, schema.model_fields) if self.has_own_algorithm else self.algo
        return parse_settings(with_values(algo, self.total_steps, num_envs, shares_layers))

    def with_algo_checked(self) -> "RunSettings":
        left_open = {key: "auto" for key in AUTOMATIC_KEYS if self.algo.get(key) == "auto"}
        return self.model_copy(update={"algo": self.algorithm().model_dump(mode="json") | left_open})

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
        name_secrets(values)
        return RunSettings.parse(values)
