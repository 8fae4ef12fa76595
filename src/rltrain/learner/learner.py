"""Runs an algorithm's updates, reports their metrics, and saves and loads the algorithm's state."""

from typing import Any

from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.data.replay.ring import Chunks
from rltrain.data.rollout import Rollout
from rltrain.errors import DivergedError, InputError, RunError
from rltrain.learner.input_statistics import InputStatistics
from rltrain.learner.scheduled_values import ScheduledValues
from rltrain.maths.trees import Tensors, copy_into
from rltrain.optim.optimizer import parameters_in
from rltrain.state.attributes import Attributes


def first_mismatch(names: set[str], saved: Tensors, current: Tensors) -> tuple[str, object, object] | None:
    """Return the first name whose shapes differ, with its saved shape and its present one."""
    for name in sorted(names):
        before, now = (list(tensors[name].shape) if name in tensors else "absent" for tensors in (saved, current))
        if before != now:
            return name, before, now
    return None


def load_weights(algorithm: Algorithm, weights: Tensors) -> None:
    current = algorithm.state_dict()
    if mismatch := first_mismatch({*current, *weights}, weights, current):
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
        self.context.compiler.may_be_guarded |= has_callbacks
        self.update_metrics: Tensors = {}
        # Without user code, the shipped algorithms keep all their state in buffers and counters.
        has_user_code = has_callbacks or ":" in algorithm.settings.kind or self.context.networks.settings.is_custom
        self.attributes = Attributes(algorithm, self.context.device) if has_user_code else None
        self.statistics = InputStatistics(algorithm)
        self.scheduled = ScheduledValues(algorithm, has_callbacks)
        self.may_be_infinite = {name for name, tensor in self.weights().items() if not tensor.isfinite().all()}
        trained = self.parameter_names()
        if any(parameter not in trained for optimizer in algorithm.optimizers for parameter in optimizer.parameters):
            raise InputError("optimize was given a tensor that is not a parameter. Keep it on self as an nn.Parameter.")

    def weights(self) -> Tensors:
        return dict(self.algorithm.state_dict())

    def learn(self, rollout: Rollout) -> None:
        self.statistics.before_update(rollout)
        self.scheduled.begin_update()
        self.update_metrics = self.algorithm.update(rollout)
        if awaited := self.algorithm.extensions.awaited:
            method, key = awaited.popitem()
            raise InputError(f"{key} would have no effect, because your class never calls its base's {method}.")
        self.scheduled.end_update()
        self.statistics.after_update(rollout)

    def report(self) -> dict[str, float]:
        algorithm = self.algorithm
        metrics = {tag: mean for step in algorithm.gradient_steps for tag, mean in step.report().items()}
        others = (self.update_metrics or {}) | algorithm.counters | self.scheduled.report()
        for tag, value in others.items():
            try:
                metrics[tag] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise RunError(f"update returned {value!r:.40} to log as {tag}. Return one number for each.") from None
        return metrics

    def check_finite(self) -> None:
        for step in self.algorithm.gradient_steps:
            step.check()
        for name, tensor in self.weights().items():
            if name not in self.may_be_infinite and not tensor.isfinite().all():
                raise DivergedError(
                    f"{name} is no longer finite. Lower algo.lr, or scale the observations and rewards."
                )

    def parameter_names(self) -> dict[Tensor, str]:
        """Return the name of each trained parameter."""
        return {parameter: name for name, parameter in self.algorithm.named_parameters() if parameter.requires_grad}

    def _optimizer_states(self) -> list[dict[str, Any]]:
        names = self.parameter_names()
        return [optimizer.state_by_name(names) for optimizer in self.algorithm.optimizers]

    def save(self, chunks: Chunks | None) -> dict[str, Any]:
        """Return the state that all ranks share, apart from the weights. Without `chunks`, leave out the replay."""
        replay = self.algorithm.replay
        return {
            "optimizers": self._optimizer_states(),
            "counters": self.algorithm.counters,
            "unreported": {step.norm_tag: step.save() for step in self.algorithm.gradient_steps},
            "replay": replay.save(chunks) if replay is not None and chunks else None,
        }

    def load(self, weights: Tensors, state: dict[str, Any], chunks: Chunks) -> None:
        load_weights(self.algorithm, weights)
        # Optimisers are matched by their parameters, so their order may change.
        saved = {parameters_in(entry): entry for entry in state["optimizers"]}
        names = self.parameter_names()
        for optimizer in self.algorithm.optimizers:
            if not (trained := frozenset(names[parameter] for parameter in optimizer.parameters)):
                continue  # its weights are all frozen, so it never steps
            if trained not in saved:
                raise InputError(
                    "the network trains other weights than it did when this run was saved. Restore its code, "
                    "or start a new run with init_from."
                )
            optimizer.load(names, saved[trained])
        copy_into(self.algorithm.counters, state["counters"])
        for step in self.algorithm.gradient_steps:
            if saved_sums := state["unreported"].get(step.norm_tag):
                step.load(saved_sums)
        if self.algorithm.replay is not None and state["replay"]:
            self.algorithm.replay.load(state["replay"], chunks)

    def save_rank_state(self) -> dict[str, Any]:
        """Return the state that differs between ranks."""
        running = self.algorithm.normalize_reward.running
        state = self.context.random.save() | {"running_return": running.cpu()}
        if self.attributes and not self.context.ranks.is_main:  # rank 0's attributes are saved with the policy
            return state | {"attributes": self.attributes.save(), "tensors": self._changing_tensors()}
        return state

    def _changing_tensors(self) -> dict[str, Tensors]:
        return {"buffers": dict(self.algorithm.named_buffers()), "counters": self.algorithm.counters}

    def load_attributes(self, saved: dict[str, Any] | None) -> str | None:
        """Restore the algorithm's saved attributes. Return the name of one that could not be restored, if any."""
        if saved is None:
            return None
        self.attributes = self.attributes or Attributes(self.algorithm, self.context.device)
        return self.attributes.load(saved)

    def load_rank_state(self, state: dict[str, Any]) -> None:
        if "tensors" in state:
            copy_into(self._changing_tensors(), state["tensors"])
        self.context.random.load(state)
        self.algorithm.normalize_reward.running.copy_(state["running_return"])

    def end_episodes(self) -> None:
        """Forget the running episodes, because the envs could not be restored and will start new ones."""
        self.algorithm.normalize_reward.running.zero_()
        for storage in self.algorithm.replay.storages() if self.algorithm.replay else ():
            storage.end_episodes()
