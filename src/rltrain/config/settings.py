"""The keys of a run. Those under `algo` are declared in each algorithm's own file."""

import re
import shlex
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from rltrain.config.automatic import AUTOMATIC_KEYS, with_values
from rltrain.config.keys import assign, flatten, lay_over
from rltrain.config.scenarios import read_scenarios
from rltrain.config.variables import name_secrets, ordinary_values
from rltrain.envs.episode_info import SUCCESS_MEASURES, Reduction
from rltrain.envs.wrappers.stack import check_stack
from rltrain.errors import suggest
from rltrain.networks.settings import MemorySettings, NetworkSettings
from rltrain.runs.limits import Costs, broken_limits, costs_in
from rltrain.runs.migrations.upgrade import without_foreign_keys
from rltrain.schema import Count, Number, Positive, Schema, Text, Whole, key
from rltrain.spaces.sets import MAX_EDGES, MAX_ENTITIES
from rltrain.trust.secrets import is_interpolation

if TYPE_CHECKING:
    from rltrain.algorithms.settings import AlgorithmSettings

MAX_ENVS = 65_536
MAX_EPISODES = 1_000_000
TRAINING_SCORE = "episode/score"
RATING = "rating"
# In a list of opponents, these stand for the policy itself and for its earlier versions.
SELF = "self"
PAST = "past"

Kind = Literal["auto", "vector", "image", "grid", "set"]
Trackers = Annotated[
    list[Literal["wandb", "mlflow"]], BeforeValidator(lambda names: [names] if isinstance(names, str) else names or [])
]
Policies = Annotated[list[Text], BeforeValidator(lambda names: [names] if isinstance(names, str) else names or [])]
Opponents = Annotated[Policies, AfterValidator(lambda names: list(dict.fromkeys(names)))]
Stack = Annotated[dict[str, Any], AfterValidator(check_stack)]


class EnvSettings(Schema):
    id: str = key(..., "A Gymnasium or PettingZoo id, or module:ClassOrFactory. env= sets it.")
    name: str = key(None, "The name that presets are first looked up by. With null, it follows from the id.")
    family: str | None = key(
        None,
        "The family, such as mujoco or atari, which picks the wrapper stack and a preset. "
        "With null, it follows from the id.",
    )
    kwargs: dict[str, Any] = key({}, "The arguments of the env's constructor.")
    num_envs: Annotated[Count, Field(le=MAX_ENVS)] | None = key(
        None, "How many copies of the env each rank steps together. With null, 16 on-policy, 32 for PQN, and else 1."
    )
    num_agents: Annotated[Count, Field(le=MAX_ENVS)] | None = key(
        None,
        "The number of agents in a Gymnasium env whose arrays are stacked by agent. "
        "It is not needed if the env has n_agents or num_agents.",
    )
    ignore_keys: list[Text] = key([], "The keys to drop from the observation, such as [mission].")
    observation_kind: Kind | dict[Text, Kind] = key(
        "auto",
        "How the observation is read: auto, vector, image (pixels, which are scaled), grid (codes or numbers, "
        "which are not) or set (a row for each entity). Give {KEY: KIND} to choose for each key.",
    )
    max_entities: Annotated[Count, Field(le=MAX_ENTITIES)] | None = key(
        None,
        "The most elements of a Sequence, or nodes of a Graph. An observation with more is an error. "
        "With null, it is the number of actions, if those pick an entity.",
    )
    max_edges: Annotated[Whole, Field(le=MAX_EDGES)] | None = key(
        None, "The most edges of a Graph. With null, there is room for twice the first graph's edges per node, or 8."
    )
    opponents: Opponents = key(
        [],
        "Who fills a game's other seats in training, drawn for each game: self, past (a pool of snapshots), runs, "
        "random or module:name. A turn-based env has self by default. Setting it makes a parallel env a game.",
    )
    action_bound: Positive | None = key(None, "Dimensions of a Box action that have no bounds get ± this value.")
    backend: Literal["auto", "sync", "parallel", "async", "native", "batched"] = key(
        "auto",
        "How the copies are stepped: sync, parallel, async, native or batched. auto takes the fastest exact one.",
    )
    max_episode_steps: Count | None = key(
        None, "A time limit in place of Gymnasium's. One that is built into the env, such as max_cycles, still holds."
    )
    replay_actions: bool = key(
        True, "Whether a resume repeats recent actions to restore the env. Set it to false for real hardware."
    )
    reseed_every: Count = key(
        2000, "The steps of one env between seeded resets. This bounds how many actions a resume has to repeat."
    )
    timeout_seconds: Positive = key(300, "Under parallel or async, an env that is silent this long has hung.")

    @field_validator("observation_kind", mode="before")
    @classmethod
    def _dot_nested_keys(cls, kind: Any) -> Any:
        return flatten(kind) if isinstance(kind, dict) else kind


class EvalSettings(Schema):
    every: Count | None = key(
        None, "The steps between evaluations, or with null a tenth of total_steps. A final evaluation always runs."
    )
    episodes: Annotated[Whole, Field(le=MAX_EPISODES)] = key(
        10, "The episodes in each evaluation. With 0, no second env is built, and training episodes give the score."
    )
    max_steps: Count | None = key(
        None,
        "The most steps in an evaluation episode. "
        "With null, it plays to its end, and one that never ends is scored on 10,000 steps.",
    )
    deterministic: bool | Literal["auto"] = key(
        "auto", "Evaluation takes greedy actions if true, and samples if false. auto samples if that is clearly better."
    )
    video: bool = key(False, "Whether each evaluation films one episode, into the run's videos/ folder.")
    metric: Annotated[str, AfterValidator(lambda tag: tag.removeprefix("eval/"))] = key(
        "return",
        "The score that picks the best checkpoint and ranks runs: "
        "return, success_rate, success_once, length or info/KEY, and in a game also rating or win_rate.",
    )
    goal: Literal["max", "min"] = key("max", "Whether a higher eval.metric is better (max) or a lower one (min).")
    kwargs: dict[str, Any] = key({}, "Arguments that replace those of env.kwargs in evaluation.")
    seed: Whole = key(0, "The seed that picks the episodes. They are the same at every evaluation, and in every run.")
    options: Annotated[list[dict[Any, Any]], Field(min_length=1)] | None = key(
        None,
        "A list of scenarios, or a YAML file of them. Each is played once, through reset(options=...), "
        "in place of eval.episodes.",
    )
    baselines: Policies = key(
        [], "Policies to score once on the same episodes: runs, random or module:name. random is scored in any case."
    )
    opponents: Opponents = key(
        [],
        "Whom a game's evaluation plays, in every seat: self, past (earlier evaluations' policies), runs, random or "
        "module:name. By default they are random and past, unless random play shows that the game is not zero-sum.",
    )

    @property
    def count(self) -> int:
        """The number of episodes in an evaluation."""
        return len(self.options) if self.options and self.episodes else self.episodes

    def is_deterministic(self, chosen: bool) -> bool:
        """Return whether the policy acts greedily. `auto` follows `chosen`, the latest evaluation's choice."""
        return chosen if self.deterministic == "auto" else self.deterministic

    def reaches(self, score: float | None, level: float | None) -> bool:
        """Return whether `score` is at least as good as `level`."""
        return score is not None and level is not None and (score >= level if self.goal == "max" else score <= level)


class CheckpointSettings(Schema):
    every: Count | None = key(None, "The steps between checkpoints. With null, only every_minutes applies.")
    every_minutes: Positive | None = key(2, "The minutes between checkpoints, and so the most that a kill can lose.")
    keep: Count = key(2, "How many of the newest checkpoints are kept, besides the best one.")
    replay: bool = key(True, "Whether the replay buffer is saved. false saves disk space, but a resume is not exact.")


class LogSettings(Schema):
    every: Count = key(2000, "The steps between rows of metrics.")
    info: dict[Text, Reduction] | list[Text] | None = key(
        None,
        "The keys of the env's info to log for each episode. "
        "[KEY] logs the last value, and {KEY: REDUCTION} the last, sum, mean, max or min.",
    )
    trackers: Trackers = key([], "Where logs go besides TensorBoard: wandb, mlflow or both.")

    @field_validator("info", mode="before")
    @classmethod
    def _keys_or_reductions(cls, info: Any) -> Any:
        if not isinstance(info, dict):
            return [info] if isinstance(info, str) else info
        for name, reduction in (flat := flatten(info)).items():
            if reduction not in get_args(Reduction):
                raise ValueError(
                    f"log.info.{name}={reduction} is not allowed: it should be last, sum, mean, max or min."
                )
        return flat

    @property
    def reductions(self) -> dict[str, Reduction]:
        return self.info if isinstance(self.info, dict) else dict.fromkeys(self.info or (), "last")


class SearchSettings(Schema):
    trials: Count | None = key(
        None, "The number of trials in a search, which needs -m. With null, an interval or a space gets 20."
    )
    seeds: Count = key(3, "The number of seeds that each trial's score is averaged over.")
    prune: bool = key(True, "Whether a trial ends once an evaluation is below the median of the finished trials.")
    space: dict[str, str] = key({}, "The keys to search, each with a sweep as the command line would write it.")


class RunSettings(Schema):
    seed: Whole = key(0, "The seed that every random stream is split from.")
    total_steps: Count = key(1_000_000, "The budget, in env steps summed over all envs. Schedules span it.")
    run_dir: Text | None = key(
        None,
        "The run's folder, or with null a new one under runs/. The same command with the same run_dir continues a run.",
    )
    device: str = key(
        "auto",
        "Where to train: cpu, cuda, cuda:N or mps. "
        "auto is cuda if there is a GPU, unless the network is small and the envs are on the host.",
    )
    compile: bool | Literal["auto"] = key(
        "auto", "Whether to compile: true, false or auto, which compiles a run that is long enough to repay it."
    )
    cuda_graphs: bool | Literal["auto"] = key(
        "auto",
        "Whether a CUDA GPU replays steps as CUDA graphs: true, false or auto, which does so if they are compiled. "
        "true also turns compile=auto on.",
    )
    precision: Literal["auto", "float32", "tf32", "bfloat16"] = key(
        "auto",
        "The precision of large matrix products and convolutions in training: float32, bfloat16, or on a GPU tf32. "
        "auto is at present float32 everywhere.",
    )
    threads: Annotated[Count, Field(le=4096)] | Literal["auto"] = key(
        "auto", "The threads for torch and the envs. auto takes every allowed core up to 16, or a sweep job's share."
    )
    jobs: Count = key(1, "How many runs of a sweep train at once.")
    max_minutes: Positive | None = key(None, "The run saves and stops after this many minutes, with exit code 75.")
    stop_at_step: Count | None = key(
        None, "The run saves and stops at this step, with exit code 75. Schedules still span total_steps."
    )
    stop_at_return: Number | None = key(None, "The run finishes once an evaluation's mean return reaches this.")
    stop_at: Number | None = key(None, "The run finishes once eval.metric reaches this.")
    constraints: dict[Text, Number] = key(
        {}, "Limits, as {KEY: LIMIT}. The mean over episodes of the sum of info[KEY] must stay at or under LIMIT."
    )
    init_from: Text | None = key(None, "The run starts from the weights and normalisers of RUN, RUN@best or RUN@STEP.")
    preset: str
    algo: dict[str, Any]
    env: EnvSettings
    network: NetworkSettings
    wrappers: Stack = key({}, "The wrapper stack, innermost first. wrappers= chooses a whole stack.")
    callbacks: dict[str, Any] = key({}, "Your callbacks, each as NAME: {_target_: module:Class} with its arguments.")
    eval: EvalSettings
    checkpoint: CheckpointSettings
    log: LogSettings
    search: SearchSettings

    @field_validator("callbacks")
    @classmethod
    def _check_callbacks(cls, callbacks: dict[str, Any]) -> dict[str, Any]:
        kept = {name: options for name, options in callbacks.items() if options is not None and options is not False}
        for name, options in kept.items():
            if not isinstance(options, dict) or not isinstance(options.get("_target_"), str):
                raise ValueError(f"callbacks.{name} needs a class. Give callbacks.{name}._target_=module:Class.")
        return kept

    @field_validator("constraints", mode="before")
    @classmethod
    def _dot_nested_limits(cls, limits: Any) -> Any:
        if not isinstance(limits, dict | None):
            raise ValueError("should name an entry of the env's info, as in constraints.cost=25")
        return {name: limit for name, limit in flatten(limits or {}).items() if limit not in (None, {})}

    @model_validator(mode="after")
    def _costs_can_be_summed(self) -> Self:
        if self.constraints and "life_loss" in self.wrappers:
            raise ValueError("constraints sum over whole episodes, which wrappers.life_loss cuts up. Set it to null.")
        for name in self.constraints:
            if isinstance(self.log.info, dict) and self.log.info.get(name, "sum") != "sum":
                raise ValueError(f"constraints.{name} logs the sum of that entry, so leave out log.info.{name}.")
        return self

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
        return device

    @model_validator(mode="after")
    def _evaluates_if_that_is_needed(self) -> Self:
        needs = {"stop_at_return": self.stop_at_return is not None, "eval.baselines": self.eval.baselines}
        for name, is_set in (needs | {"eval.options": self.eval.options}).items():
            if is_set and not self.eval.episodes:
                raise ValueError(
                    f"{name} needs evaluations, and eval.episodes=0 turns them off. Leave one of them out."
                )
        if "random" in self.eval.baselines and not self.env.replay_actions:
            raise ValueError("env.replay_actions=false marks real hardware, so eval.baselines cannot include random.")
        return self

    @model_validator(mode="after")
    def _only_arguments_read_variables(self) -> Self:
        """Composing resolves the variables in all other keys. This keeps a stored run from bringing one back in."""
        if text := next(filter(is_interpolation, ordinary_values(self.model_dump())), None):
            raise ValueError(f"{text:.60} is not resolved here. Let the shell fill in the value.")
        return self

    @model_validator(mode="after")
    def _metric_can_be_logged(self) -> Self:
        metric = self.eval.metric
        known = ["return", "return_std", "length", "team_return", RATING, "win_rate", *SUCCESS_MEASURES]
        known += [f"info/{name}" for name in self.reductions]
        if metric not in known and not metric.startswith(("return/", "vs/")):
            name = metric.removeprefix("info/")
            logging = [] if name in self.log.reductions else [f"log.info=[{name}]"]
            example = shlex.join([*logging, f"eval.metric=info/{name}"])
            raise ValueError(
                f"eval.metric={metric} is never logged. {suggest(metric, known)} For an entry of the info: {example}"
            )
        return self

    @property
    def reductions(self) -> dict[str, Reduction]:
        """How each logged entry of the info is reduced over an episode."""
        return self.log.reductions | dict.fromkeys(self.constraints, "sum")

    @property
    def score_tag(self) -> str:
        """The log tag that scores the run. With no evaluations, the score comes from training episodes."""
        return f"eval/{self.eval.metric}" if self.eval.episodes else TRAINING_SCORE

    def costs_in(self, row: dict[str, float]) -> dict[str, float]:
        """Return the costs that go with a row's score. With no evaluations, training's greedy episodes give them."""
        return costs_in(row, self.constraints, "eval/info/{}" if self.eval.episodes else "constraint/{}/greedy_cost")

    def is_solved(self, eval_return: float | None, score: float | None, costs: Costs) -> bool:
        if broken_limits(costs, self.constraints):
            return False
        has_return = eval_return is not None and self.stop_at_return is not None and eval_return >= self.stop_at_return
        return has_return or self.eval.reaches(score, self.stop_at)

    @property
    def has_general_defaults(self) -> bool:
        """Whether no preset that was tuned for this env has given the run its values."""
        return self.preset == "none" or self.preset.endswith("/default")

    @property
    def has_training_score(self) -> bool:
        """Whether training's returns say how good the policy is. Against itself, it always breaks even."""
        return not self.env.opponents or not {SELF, PAST} & set(self.env.opponents) or self.eval.opponents == [SELF]

    @property
    def has_own_algorithm(self) -> bool:
        return ":" in str(self.algo.get("kind"))

    @property
    def algorithm_name(self) -> str:
        return self.algo["kind" if self.has_own_algorithm else "name"]

    def algorithm(self, num_envs: int | None = None, shares_layers: bool = False) -> "AlgorithmSettings":
        """Return the algorithm's settings. The arguments, known once the env is built, settle keys that are `auto`."""
        from rltrain.algorithms.lookup import parse_settings, settings_class  # imported late, because it imports torch

        schema = settings_class(self.algo)
        num_envs = num_envs or self.env.num_envs or getattr(schema, "default_num_envs", 1)
        algo = without_foreign_keys(self.algo, schema.model_fields) if self.has_own_algorithm else self.algo
        return parse_settings(with_values(algo, self.total_steps, num_envs, shares_layers), self.constraints)

    def with_algo_checked(self) -> "RunSettings":
        left_open = {name: "auto" for name in AUTOMATIC_KEYS if self.algo.get(name) == "auto"}
        return self.model_copy(update={"algo": self.algorithm().model_dump(mode="json") | left_open})

    def changed(self, changes: dict[str, Any]) -> "RunSettings":
        """Return a checked copy with new values at these dotted keys."""
        values = self.model_dump()
        for name, value in changes.items():
            assign(values, name, value)
        return RunSettings.parse(values)

    def overridden(self, options: dict[str, Any]) -> "RunSettings":
        """Return a checked copy with these overrides. Unlike in `changed`, a mapping merges into the present one."""
        values = self.model_dump()
        for name, value in options.items():
            lay_over(values, name, read_scenarios(value) if name == "eval.options" else value)
        name_secrets(values)
        return RunSettings.parse(values)


# The classes that declare a run's keys, by the heading that the keys are under.
SECTIONS: dict[str, type[Schema]] = {
    "": RunSettings,
    "env": EnvSettings,
    "network": NetworkSettings,
    "network.memory": MemorySettings,
    "eval": EvalSettings,
    "checkpoint": CheckpointSettings,
    "log": LogSettings,
    "search": SearchSettings,
}
