"""An algorithm with its normalisers, built from settings, and all of its state."""

from typing import Any

import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm, Context
from rltrain.algorithms.lookup import construct
from rltrain.algorithms.settings import AlgorithmSettings
from rltrain.checkpoint.attributes import Attributes
from rltrain.compile.compiler import Compiler
from rltrain.config.settings import RunSettings
from rltrain.data.replay.ring import Chunks
from rltrain.data.replay.storage import Placement
from rltrain.data.rollout import Rollout
from rltrain.envs.vector import VectorEnv
from rltrain.errors import DivergedError, InputError, RunError
from rltrain.learner.goals import EnvGoals
from rltrain.learner.input_statistics import InputStatistics
from rltrain.learner.scheduled_values import ScheduledValues
from rltrain.maths.normalizers import RewardNormalizer
from rltrain.maths.trees import Tensors, copy_into
from rltrain.networks.factory import Networks
from rltrain.networks.inputs import ObservationNormalizer
from rltrain.optim.optimizer import parameters_in
from rltrain.runtime.randomness import Random
from rltrain.runtime.ranks import Ranks
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import Spaces
from rltrain.system.tracebacks import describe_error


def build_algorithm(
    settings: RunSettings,
    spaces: Spaces,
    device: torch.device,
    ranks: Ranks,
    training: bool = True,
    placement: Placement | None = None,
    envs: VectorEnv | None = None,
) -> Algorithm:
    algo = settings.algorithm()
    num_envs = envs.num_envs if envs else settings.env.num_envs or 1
    goals = EnvGoals(envs) if envs and algo.needs_goals() else None
    built_in = {name: options for name, options in settings.wrappers.items() if "_target_" not in options}
    for_observations = built_in.get("normalize_observation", {})
    for_rewards = built_in.get("normalize_reward", {})
    compiles = training and settings.compile is True
    threads = torch.get_num_threads()
    # Orthogonal weights depend on the thread count. Every rank starts from the same ones.
    torch.set_num_threads(1)
    try:
        gpus = [device.index or 0] if device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus), device:
            # torch.manual_seed would also reseed every other GPU of the caller's.
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(derive_seed(settings.seed, "weights"))
            context = Context(
                spaces,
                Networks(spaces, settings.network, ObservationNormalizer(spaces, **for_observations)),
                RewardNormalizer(num_envs, spaces.num_agents, algo.gamma, **for_rewards),
                num_envs,
                device,
                Random(derive_seed(settings.seed, "sampling", ranks.rank), device),
                Compiler(compiles, captures=compiles and settings.cuda_graphs is not False and device.type == "cuda"),
                ranks,
                training,
                placement,
                goals,
            )
            algorithm = _construct(algo, context).eval()
    finally:
        torch.set_num_threads(threads)
    if training and gpus:  # dropout draws from this generator, and each rank needs a stream of its own
        torch.cuda.default_generators[gpus[0]].manual_seed(derive_seed(settings.seed, "gpu", ranks.rank))
    if settings.has_own_algorithm or settings.network.is_custom:
        context.compiler.guard()
    return algorithm


def _construct(algo: AlgorithmSettings, context: Context) -> Algorithm:
    try:
        return construct(algo, context)
    except Exception as error:
        if ":" not in algo.kind or isinstance(error, InputError | RunError):
            raise
        raise InputError(f"building {algo.kind} raised{describe_error(error)}") from error


def first_mismatch(names: set[str], saved: Tensors, own: Tensors) -> tuple[str, object, object] | None:
    """A name whose shape differs, with the saved shape and the present one."""
    for name in sorted(names):
        before, now = (list(each[name].shape) if name in each else "absent" for each in (saved, own))
        if before != now:
            return name, before, now
    return None


def load_weights(algorithm: Algorithm, weights: Tensors) -> None:
    own = algorithm.state_dict()
    if mismatch := first_mismatch({*own, *weights}, weights, own):
        name, before, now = mismatch
        raise InputError(
            f"{name} was {before} when this run was saved, and is {now} now. Build every network in "
            "__init__ as it was then, or start a new run with init_from."
        )
    algorithm.load_state_dict(weights)


class Learner:
    def __init__(self, algorithm: Algorithm, has_callbacks: bool = False) -> None:
        self.algorithm = algorithm
        self.context = algorithm.context
        self.latest: Tensors = {}
        # Left to themselves, the shipped algorithms keep all their state in buffers and counters.
        is_open = has_callbacks or ":" in algorithm.settings.kind or self.context.networks.settings.is_custom
        self.attributes = Attributes(algorithm, self.context.device) if is_open else None
        self.statistics = InputStatistics(algorithm)
        self.scheduled = ScheduledValues(algorithm, has_callbacks)
        self.may_be_infinite = {name for name, tensor in self.weights().items() if not tensor.isfinite().all()}
        named = self.parameter_names()
        if any(each not in named for optimizer in algorithm.optimizers for each in optimizer.parameters):
            raise InputError("optimize was given a tensor that is no parameter. Keep it on self, as an nn.Parameter.")

    def weights(self) -> Tensors:
        return dict(self.algorithm.state_dict())

    def learn(self, rollout: Rollout) -> None:
        self.statistics.before_update(rollout)
        self.scheduled.begin_update()
        self.latest = self.algorithm.update(rollout)
        if awaited := self.algorithm.extensions.awaited:
            method, key = awaited.popitem()
            raise InputError(f"{key} would have no effect, because your class never calls its base's {method}.")
        self.scheduled.end_update()
        self.statistics.after_update(rollout)

    def _check_losses(self) -> None:
        try:
            for step in self.algorithm.gradient_steps:
                step.check()
        except RunError as error:
            raise DivergedError(str(error)) from None

    def report(self) -> dict[str, float]:
        self._check_losses()
        algorithm = self.algorithm
        metrics = {tag: mean for step in algorithm.gradient_steps for tag, mean in step.report().items()}
        others = (self.latest or {}) | algorithm.counters | self.scheduled.report()
        for tag, value in others.items():
            try:
                metrics[tag] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise RunError(f"update returned {value!r:.40} to log as {tag}. Return one number for each.") from None
        return metrics

    def check_finite(self) -> None:
        self._check_losses()
        for name, tensor in self.weights().items():
            if name not in self.may_be_infinite and not tensor.isfinite().all():
                raise DivergedError(
                    f"{name} is no longer finite. Lower algo.lr, or scale the observations and rewards."
                )

    def parameter_names(self) -> dict[Tensor, str]:
        """Of those that are trained."""
        return {parameter: name for name, parameter in self.algorithm.named_parameters() if parameter.requires_grad}

    def _optimizer_states(self) -> list[dict[str, Any]]:
        names = self.parameter_names()
        return [optimizer.state_by_name(names) for optimizer in self.algorithm.optimizers]

    def save(self, chunks: Chunks | None) -> dict[str, Any]:
        """What every rank has in common, besides the weights. Without `chunks`, the replay is left out."""
        replay = self.algorithm.replay
        return {
            "optimizers": self._optimizer_states(),
            "counters": self.algorithm.counters,
            "unreported": {step.norm_tag: step.save() for step in self.algorithm.gradient_steps},
            "replay": replay.save(chunks) if replay is not None and chunks else None,
        }

    def load(self, weights: Tensors, state: dict[str, Any], chunks: Chunks) -> None:
        load_weights(self.algorithm, weights)
        # An optimiser is known by its parameters, not by its place.
        saved = {parameters_in(each): each for each in state["optimizers"]}
        for own in self._optimizer_states():
            if parameters_in(own) not in saved:
                raise InputError(
                    "the network trains other weights than it did when this run was saved. Restore its code, "
                    "or start a new run with init_from."
                )
            copy_into(own, saved[parameters_in(own)])
        copy_into(self.algorithm.counters, state["counters"])
        for step in self.algorithm.gradient_steps:
            if saved_sums := state["unreported"].get(step.norm_tag):
                step.load(saved_sums)
        if self.algorithm.replay is not None and state["replay"]:
            self.algorithm.replay.load(state["replay"], chunks)

    def save_own(self) -> dict[str, Any]:
        """What differs between ranks."""
        running = self.algorithm.normalize_reward.running
        state = self.context.random.save() | {"running_return": running.cpu()}
        if self.attributes and not self.context.ranks.is_main:  # the first rank's are part of the policy
            return state | {"attributes": self.attributes.save(), "tensors": self._changing_tensors()}
        return state

    def _changing_tensors(self) -> dict[str, Tensors]:
        return {"buffers": dict(self.algorithm.named_buffers()), "counters": self.algorithm.counters}

    def load_attributes(self, saved: dict[str, Any] | None) -> str | None:
        """Returns the name of something that is not as it was saved."""
        if saved is None:
            return None
        self.attributes = self.attributes or Attributes(self.algorithm, self.context.device)
        return self.attributes.load(saved)

    def load_own(self, state: dict[str, Any]) -> None:
        if "tensors" in state:
            copy_into(self._changing_tensors(), state["tensors"])
        self.context.random.load(state)
        self.algorithm.normalize_reward.running.copy_(state["running_return"])

    def end_episodes(self) -> None:
        """The envs could not be restored, so the next steps start new episodes."""
        self.algorithm.normalize_reward.running.zero_()
        if self.algorithm.replay is not None:
            self.algorithm.replay.storage.end_episodes()
