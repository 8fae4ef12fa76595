"""Edits a checkpoint that has been read, so that loading it does not undo the settings that a resume has changed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.callbacks.base import Callback
from rltrain.callbacks.building import build_callbacks, overrides
from rltrain.checkpoint.attribute_values import leaves
from rltrain.checkpoint.attributes import Attributes
from rltrain.checkpoint.store import Checkpoints
from rltrain.config.request import learning_differences
from rltrain.config.resume_rules import alters_episodes, alters_steps, outdates_replay, why_fixed
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import choose_source
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import first_mismatch
from rltrain.resume.admission import admit_checkpoint
from rltrain.resume.state_merge import LearnedError, Path, StateMerge
from rltrain.resume.variables import replaced_secrets, stand_ins
from rltrain.runs.folder import RunFolder
from rltrain.setup.env_setup import env_factory
from rltrain.setup.plan import Plan
from rltrain.trust.secret_state import with_secrets

# The entries of a checkpoint that lie around a value, and are no part of its name.
_LAYOUT = ("weights", "counters", "tensors", "buffers", "attributes", "values", "state", "state_dict")


class ChangedSettings:
    """The differences between the settings of a checkpoint, whose `config` is given, and those of the `plan`."""

    def __init__(self, config: dict[str, Any], plan: Plan, folder: RunFolder, rank: int) -> None:
        self.plan = plan
        self.new = plan.settings
        self.folder = folder
        self.rank = rank
        # A key that a user's settings class has gained or lost is an edit of the code, and no change of a setting.
        self.config = config | {"algo": {key: config["algo"].get(key, now) for key, now in self.new.algo.items()}}
        self.found = learning_differences(self.new.model_dump(), self.config)
        self.env_keys = [key for key in self.found if alters_steps(key)]
        self.env_merge: StateMerge | None = None
        self.restarts: dict[str, str] = {}  # a line for each value that training had moved, by its name

    @property
    def restarts_episodes(self) -> bool:
        # These backends save their envs in one form, so each continues the others' episodes.
        same_form = {*self.found.get("env.backend", ())} <= {"sync", "parallel", "async"}
        return any(alters_episodes(key) for key in self.found if not (key == "env.backend" and same_form))

    @property
    def outdates_replay(self) -> bool:
        return any(outdates_replay(key, self.new) for key in self.found)

    def compare_envs(self) -> None:
        """Construct every copy of the env under both settings. Call it before the run's own copies take their ports."""
        tree = Checkpoints(self.folder.checkpoints).peek() if self.env_keys else None
        if tree is None or not _has_env_state(tree):
            return
        admit_checkpoint(tree, self.new, self.folder.path)
        old = self._old_settings(self.env_keys)
        if self.new.env.backend == "batched" or not old.env.replay_actions:
            reason = "the env's saved state_dict may hold the old value, and only a second copy could tell"
            raise _refusal(self.env_keys, reason)
        self.env_merge = _merge_of(self._first_states_of_envs, old, self.new)
        self.env_merge.finish_building()

    def apply_to(
        self, tree: dict[str, Any], algorithm: Algorithm, envs: VectorEnv, callbacks: dict[str, Callback]
    ) -> None:
        if not self.found:
            return
        self._refuse_fixed_keys()
        tree |= with_secrets(tree, replaced_secrets(self.found))
        if keys := self._keys("algo", "network"):
            self._edit_algorithm(tree, keys, algorithm, envs)
        for name, callback in callbacks.items():
            if name in self.config["callbacks"] and (keys := self._keys(f"callbacks.{name}")):
                self._edit_callback(tree, keys, name, callback, algorithm)
        if self.env_keys and _has_env_state(tree):
            self._edit_envs(tree)
        if self.outdates_replay:
            tree["learner"]["replay"] = None

    def restart_schedules(self, algorithm: Algorithm, set_by_gone: Mapping[str, str]) -> None:
        """Once all is loaded, forget the values of a schedule that has been replaced, and of a callback that is gone.

        `set_by_gone` has the name of such a callback for each value that it was the last to set.
        """
        for name, (value, _) in algorithm.schedules.items():
            start = getattr(algorithm.settings, name)
            if name in set_by_gone and not algorithm.is_moving(name):
                self.restarts[name] = (
                    f"The callback {set_by_gone[name]} had set {name} to {_text(value)}. "
                    f"Without it, {name} goes back to {_text(start)}."
                )
            elif not self._keys(f"algo.{name}_schedule", f"algo.{_curve_key(self.new.algo, name)}"):
                continue
            value.fill_(start)

    def _refuse_fixed_keys(self) -> None:
        """This also keeps a checkpoint from naming other code than config.yaml does, which would then be built."""
        for key, (now, before) in self.found.items():
            if reason := why_fixed(key, self.new):
                raise InputError(
                    f"{key} is {before} in the checkpoint, and {now} in config.yaml. It cannot change: {reason}. "
                    "Restore config.yaml, or start a new run."
                )

    def _old_settings(self, keys: list[str]) -> RunSettings:
        """Return the checkpoint's settings, to build the part that these changed keys belong to."""
        self._refuse_fixed_keys()
        replaced = stand_ins({key: self.found[key] for key in keys}, self.folder)
        return RunSettings.parse(self.config).changed(replaced | {"eval.kwargs": self.new.eval.kwargs})

    def _note_restarts(self, merge: StateMerge, keys: list[str], names: Mapping[str, str | None] = {}) -> None:
        """`names` gives some values another name, or None to leave them out."""
        for path, saved, new in merge.restarted:
            is_bookkeeping = "attributes" in path[:1] and (path[1] != "values" or path[3:4] != ("state",))
            if not is_bookkeeping and (name := names.get(_name(path), _name(path))):
                line = f"Training had moved {name} to {_text(saved)}. With the new {' and '.join(keys)}, "
                self.restarts.setdefault(name, line + f"it starts again from {_text(new)}.")

    def _keys(self, *sections: str) -> list[str]:
        return [key for key in self.found if f"{key}.".startswith(tuple(f"{section}." for section in sections))]

    def _edit_algorithm(self, tree: dict[str, Any], keys: list[str], algorithm: Algorithm, envs: VectorEnv) -> None:
        old = self._old_settings(keys)
        has_attributes = bool(tree.get("attributes"))
        if "algo.demonstrations" in keys and not has_attributes:  # the old dataset may be gone, and left nothing behind
            old = old.changed({"algo.demonstrations": self.new.algo["demonstrations"]})
        merge = _merge_of(partial(self._first_state_of_algorithm, algorithm, envs, has_attributes), old, self.new)
        weights = merge.old["weights"], merge.new["weights"]
        if mismatch := first_mismatch({*weights[0], *weights[1]}, *weights):
            name, before, now = mismatch
            raise _refusal(keys, f"{name} is {before} in the checkpoint, and would be {now}")
        with _refusing(keys):
            tree["weights"] = merge(tree["weights"], "weights")
            learner = tree["learner"]
            learner["counters"] = merge(learner["counters"], "counters")
            for optimizer in learner["optimizers"]:
                optimizer["lr"] = merge(optimizer["lr"], "rates", min(optimizer["square"], default=""))
            for own in (tree, *(rank["learner"] for rank in tree["ranks"])):
                if own.get("attributes"):
                    own["attributes"] = merge(own["attributes"], "attributes")
                if "tensors" in own:
                    own["tensors"] = merge(own["tensors"], "tensors")
        self._note_restarts(merge, keys, self._names_of_schedules(algorithm))
        first = algorithm.initial_state(envs.num_envs)
        for rank in tree["ranks"]:  # the new settings may carry other things from step to step, such as OU noise
            carried = rank["collector"]["state"]
            rank["collector"]["state"] = {
                name: carried[name] if name in carried and carried[name].shape == zeros.shape else zeros
                for name, zeros in first.items()
            }

    def _names_of_schedules(self, algorithm: Algorithm) -> dict[str, str | None]:
        """Return the schedule behind each attribute and rate that holds one. None if a curve, not training, sets it."""
        by_tensor: dict[Tensor, str | None] = {}
        for name, (value, _) in algorithm.schedules.items():
            curves = {algo.get(_curve_key(algo, name)) for algo in (self.config["algo"], self.new.algo)}
            by_tensor[value] = name if curves <= {None, "constant", "adaptive"} else None
        held = vars(algorithm) | {f"the rate of {weight}": rate for weight, rate in _rates(algorithm).items()}
        held |= {f"schedules.{name}": value for name, (value, _) in algorithm.schedules.items()}
        tensors = {name: each for name, value in held.items() for each in leaves(value)[:1] if isinstance(each, Tensor)}
        return {name: by_tensor[each] for name, each in tensors.items() if each in by_tensor}

    def _first_state_of_algorithm(
        self, live: Algorithm, envs: VectorEnv, has_attributes: bool, settings: RunSettings
    ) -> dict[str, Any]:
        context = live.context
        # In main memory, a replay buffer that is never written takes no room.
        algorithm = build_algorithm(
            settings, self.plan.spaces, context.device, context.ranks, placement="host", envs=envs
        )
        return {
            "weights": dict(algorithm.state_dict()),
            "counters": algorithm.counters,
            "rates": _rates(algorithm),
            "attributes": Attributes(algorithm, context.device).save() if has_attributes else None,
            "tensors": {"buffers": dict(algorithm.named_buffers()), "counters": algorithm.counters},
        }

    def _edit_callback(
        self, tree: dict[str, Any], keys: list[str], name: str, callback: Callback, algorithm: Algorithm
    ) -> None:
        if overrides(callback, "on_start"):
            raise _refusal(keys, f"the checkpoint is loaded over whatever {type(callback).__name__}.on_start sets")

        def first_state(settings: RunSettings) -> dict[str, Any]:
            (built,) = build_callbacks({name: settings.callbacks[name]}, ()).values()
            if overrides(built, "state_dict"):
                return {"state_dict": built.state_dict()}
            return {"attributes": Attributes(built, self.plan.device, algorithm).save()}

        merge = _merge_of(first_state, self._old_settings(keys), self.new)
        with _refusing(keys):
            for rank in tree["ranks"]:
                states = rank["callbacks"]["states"]
                states[name] = merge(states[name])
        self._note_restarts(merge, keys)

    def _edit_envs(self, tree: dict[str, Any]) -> None:
        if self.env_merge is None:
            reason = "the newest checkpoint is damaged, and the one before it was saved with another value"
            raise _refusal(self.env_keys, reason)
        with _refusing(self.env_keys):
            for own in tree["ranks"][self.rank : self.rank + 1]:
                for number, env in enumerate(own["collector"]["envs"]):
                    env["state"] = self.env_merge(env["state"], number)
        self._note_restarts(self.env_merge, self.env_keys)

    def _first_states_of_envs(self, settings: RunSettings) -> list[dict[str, Any]]:
        """Each copy has the env_index and the random stream that it has in training."""
        plan = self.plan
        factory = env_factory(settings, plan.spaces, self.rank)
        source = choose_source(self.new.env.backend, factory, plan.num_envs, plan.threads, self.new.env.timeout_seconds)
        with closing(source), closing(source.build(plan.num_envs)) as envs:
            envs.reset(0)
            return [env["state_at_seed"] for env in envs.save()]


def _has_env_state(tree: dict[str, Any]) -> bool:
    envs = [env for rank in tree["ranks"] for env in rank["collector"]["envs"]]
    return any("state_dict" in layer for env in envs for layer in env.get("state", {}).values())


def _rates(algorithm: Algorithm) -> dict[str, Tensor]:
    """Return each optimiser's rate, by the first name among its weights."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in algorithm.named_parameters()}
    return {min((names[weight] for weight in each.parameters), default=""): each.lr for each in algorithm.optimizers}


def _curve_key(algo: dict[str, Any], name: str) -> str:
    """A value with no schedule of its own follows that of the rate."""
    return f"{name}_schedule" if algo.get(f"{name}_schedule") else "lr_schedule"


def _name(path: Path) -> str:
    name = ".".join(key for key in path if isinstance(key, str) and not key.isdigit() and key not in _LAYOUT)
    return f"the rate of {path[1]}" if path[:1] == ("rates",) else name or "the saved state"


def _text(value: Any) -> str:
    values = [each.item() if hasattr(each, "item") else each for each in leaves(value)]
    return ", ".join(f"{each:.3g}" if isinstance(each, float) else str(each) for each in values)


def _merge_of(first_state: Callable[[RunSettings], Any], old: RunSettings, new: RunSettings) -> StateMerge:
    return StateMerge(partial(first_state, old), partial(first_state, new))


def _refusal(keys: list[str], reason: str) -> InputError:
    return InputError(
        f"{' and '.join(keys)} cannot change in this run: {reason}. Leave it out, or start a new run with init_from."
    )


@contextmanager
def _refusing(keys: list[str]) -> Iterator[None]:
    try:
        yield
    except LearnedError as error:
        reason = f"it gives the first value of {_name(error.path)}, which training has changed since"
        raise _refusal(keys, reason) from None
