"""Edits a checkpoint that has been read, so that loading it does not undo the settings that a resume has changed."""

import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.callbacks.base import Callback
from rltrain.callbacks.hooks import build_callbacks, overrides
from rltrain.checkpoint.store import Checkpoints
from rltrain.config.keys import ABSENT
from rltrain.config.request import learning_differences
from rltrain.config.resume_rules import alters_episodes, alters_steps, outdates_replay, why_fixed
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import choose_source
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import first_mismatch
from rltrain.maths.schedules import is_learning_rate
from rltrain.optim.optimizer import parameters_in
from rltrain.resume.admission import admit_checkpoint
from rltrain.resume.variables import has_env_state, replaced_secrets, stand_ins
from rltrain.runs.folder import RunFolder
from rltrain.setup.env_setup import env_factory
from rltrain.setup.plan import Plan
from rltrain.state.attribute_values import leaves
from rltrain.state.attributes import Attributes
from rltrain.state.merge import KeyPath, StateMerge
from rltrain.trust.secret_state import with_secrets

log = logging.getLogger("rltrain")
# These keys give a checkpoint its structure, and are left out of a value's name in a message.
_STRUCTURE = ("weights", "counters", "tensors", "buffers", "attributes", "values", "state", "state_dict")


class ChangedSettings:
    """The differences between a checkpoint's `config` and the settings of the `plan`."""

    def __init__(self, config: dict[str, Any], plan: Plan, folder: RunFolder, rank: int) -> None:
        self.plan = plan
        self.new = plan.settings
        self.folder = folder
        self.rank = rank
        # A key that a user's settings class has gained or lost is an edit of the code, not a changed setting.
        self.config = config | {"algo": {key: config["algo"].get(key, now) for key, now in self.new.algo.items()}}
        self.found = learning_differences(self.new.model_dump(), self.config)
        self.env_keys = [key for key in self.found if alters_steps(key)]
        # These backends save their envs in one form, so each continues the others' episodes.
        same_form = {"env.backend"} if {*self.found.get("env.backend", ())} <= {"sync", "parallel", "async"} else set()
        self.restarts_episodes = any(map(alters_episodes, self.found.keys() - same_form))
        self.outdates_replay = any(outdates_replay(key, self.new) for key in self.found)
        self.env_merge: StateMerge | None = None
        self.restarts: dict[str, str] = {}  # by name, a message for each trained value that starts again

    def compare_envs(self) -> None:
        """Construct every copy of the env under both settings. Call it before the run's own copies take their ports."""
        tree = Checkpoints(self.folder.checkpoints).peek() if self.env_keys else None
        if tree is None or not has_env_state(tree):
            return
        admit_checkpoint(tree, self.new, self.folder.path)
        old = self._old_settings(self.env_keys)
        if self.new.env.backend == "batched" or not old.env.replay_actions:
            reason = "the env's saved state_dict may hold the old value, and only a second copy could tell"
            raise _refusal(self.env_keys, reason)
        self.env_merge = self._merge(self._initial_states_of_envs, old, self.env_keys)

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
        if self.env_keys and has_env_state(tree):
            self._edit_envs(tree)
        if self.outdates_replay:
            tree["learner"]["replay"] = None

    def restart_schedules(self, algorithm: Algorithm, set_by_removed: Mapping[str, str]) -> None:
        """After loading, reset the values that came from a replaced schedule or a removed callback.

        `set_by_removed` maps each value that a removed callback was the last to set to that callback's name.
        """
        # A rate that was still rising must not stay where a warm-up of another length has left it.
        had_warmup = self.config["algo"]["lr_warmup_steps"] and "lr_warmup_steps" not in algorithm.settings.own_keys
        moves_warmup = had_warmup and self._keys("algo.lr_warmup_steps", "algo.warmup_steps")
        for name, (value, _) in algorithm.schedules.items():
            if moves_warmup and is_learning_rate(name):
                value.fill_(getattr(algorithm.settings, name))
            start = getattr(algorithm.settings, name)
            if name in set_by_removed and not algorithm.is_moving(name):
                self.restarts[name] = (
                    f"The callback {set_by_removed[name]} had set {name} to {_text(value)}. "
                    f"Without it, {name} goes back to {_text(start)}."
                )
            elif not self._keys(f"algo.{name}_schedule", f"algo.{_curve_key(self.new.algo, name)}"):
                continue
            value.fill_(start)

    def announce(self, algorithm: Algorithm, steps: int) -> None:
        """Tell the user what the changed settings do at this step."""
        total = self.new.total_steps
        for key, (new, old) in self.found.items():
            change = f"is added, as {new}" if old is ABSENT else f"changes from {old} to {new}"
            line = f"{key} {'is removed' if new is ABSENT else change}."
            name = key.removeprefix("algo.").removesuffix("_schedule").removesuffix("_final").removesuffix("_span")
            if name in algorithm.schedules and algorithm.is_moving(name):
                line += f" Here, the schedule gives {name}={_scheduled_values(algorithm, steps, total)[name]:.3g}."
            log.info("%s", line)
        for line in self.restarts.values():
            log.info("%s", line)
        old_total: Any = self.config["total_steps"]
        if old_total != total:
            before = _scheduled_values(algorithm, steps, old_total)
            now = _scheduled_values(algorithm, steps, total)  # last, to leave the algorithm on the new budget
            moves = [f"{key} is {now[key]:.3g} instead of {old:.3g}" for key, old in before.items() if old != now[key]]
            effect = f"Schedules are spread over the whole budget, so at this step {' and '.join(moves)}."
            effect = effect if moves else "No schedule moves."
            log.info("The budget changes from %s to %s steps. %s", f"{old_total:,}", f"{total:,}", effect)

    def _refuse_fixed_keys(self) -> None:
        """Refuse keys that cannot change. That also stops a checkpoint from naming code that config.yaml does not."""
        for key, (now, before) in self.found.items():
            if reason := why_fixed(key, before, self.new):
                raise InputError(
                    f"{key} is {before} in the checkpoint, and {now} in config.yaml. It cannot change: {reason}. "
                    "Restore config.yaml, or start a new run."
                )

    def _old_settings(self, keys: list[str]) -> RunSettings:
        """Return the checkpoint's settings, to build the part that these changed keys belong to."""
        self._refuse_fixed_keys()
        replaced = stand_ins({key: self.found[key] for key in keys}, self.folder)
        return RunSettings.parse(self.config).changed(replaced | {"eval.kwargs": self.new.eval.kwargs})

    def _merge(self, build: Callable[[RunSettings], Any], old: RunSettings, keys: list[str]) -> StateMerge:
        def refusal(path: KeyPath) -> InputError:
            return _refusal(keys, f"it gives the first value of {_name(path)}, which training has changed since")

        return StateMerge(build, old, self.new, refusal)

    def _note_restarts(self, merge: StateMerge, keys: list[str], names: Mapping[str, str | None] = {}) -> None:
        """Note a message for each value that starts again. `names` renames values, or leaves them out with None."""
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
        if "algo.demonstrations" in keys and not has_attributes:  # the old dataset may be gone, and is not needed
            old = old.changed({"algo.demonstrations": self.new.algo["demonstrations"]})
        merge = self._merge(partial(self._initial_state_of_algorithm, algorithm, envs, has_attributes), old, keys)
        weights = merge.old["weights"], merge.new["weights"]
        if mismatch := first_mismatch({*weights[0], *weights[1]}, *weights):
            name, before, now = mismatch
            raise _refusal(keys, f"{name} is {before} in the checkpoint, and would be {now}")
        tree["weights"] = merge(tree["weights"], "weights")
        learner = tree["learner"]
        learner["counters"] = merge(learner["counters"], "counters")
        for optimizer in learner["optimizers"]:
            optimizer["lr"] = merge(optimizer["lr"], "rates", min(parameters_in(optimizer), default=""))
        for state in (tree, *(rank["learner"] for rank in tree["ranks"])):
            for part in filter(state.get, ("attributes", "tensors")):
                state[part] = merge(state[part], part)
        self._note_restarts(merge, keys, self._names_of_schedules(algorithm))
        initial = algorithm.initial_state(envs.num_envs)
        for rank in tree["ranks"]:  # the new settings may carry other acting state, such as OU noise
            acting_state = rank["collector"]["state"]
            rank["collector"]["state"] = {
                name: acting_state[name] if name in acting_state and acting_state[name].shape == zeros.shape else zeros
                for name, zeros in initial.items()
            }

    def _names_of_schedules(self, algorithm: Algorithm) -> dict[str, str | None]:
        """Map each attribute and learning rate that holds a schedule to its name, or to None if a curve sets it."""
        names: dict[Tensor, str | None] = {}
        for name, (value, _) in algorithm.schedules.items():
            curves = {algo.get(_curve_key(algo, name)) for algo in (self.config["algo"], self.new.algo)}
            names[value] = name if curves <= {None, "constant", "adaptive"} else None
        holders = vars(algorithm) | {f"the rate of {weight}": rate for weight, rate in _rates(algorithm).items()}
        holders |= {f"schedules.{name}": value for name, (value, _) in algorithm.schedules.items()}
        firsts = {name: leaf for name, value in holders.items() for leaf in leaves(value)[:1]}
        return {name: names[leaf] for name, leaf in firsts.items() if isinstance(leaf, Tensor) and leaf in names}

    def _initial_state_of_algorithm(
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

        def initial_state(settings: RunSettings) -> dict[str, Any]:
            (built,) = build_callbacks({name: settings.callbacks[name]}, ()).values()
            if overrides(built, "state_dict"):
                return {"state_dict": built.state_dict()}
            return {"attributes": Attributes(built, self.plan.device, algorithm).save()}

        merge = self._merge(initial_state, self._old_settings(keys), keys)
        for rank in tree["ranks"]:
            states = rank["callbacks"]["states"]
            states[name] = merge(states[name])
        self._note_restarts(merge, keys)

    def _edit_envs(self, tree: dict[str, Any]) -> None:
        if self.env_merge is None:
            reason = "the newest checkpoint is damaged, and the one before it was saved with another value"
            raise _refusal(self.env_keys, reason)
        for rank in tree["ranks"][self.rank : self.rank + 1]:
            for number, env in enumerate(rank["collector"]["envs"]):
                env["state"] = self.env_merge(env["state"], number)
        self._note_restarts(self.env_merge, self.env_keys)

    def _initial_states_of_envs(self, settings: RunSettings) -> list[dict[str, Any]]:
        """Build every copy, with the env_index and random stream that it has in training, and return their states."""
        plan = self.plan
        factory = env_factory(settings, plan.spaces, self.rank)
        source = choose_source(self.new.env.backend, factory, plan.num_envs, plan.threads, self.new.env.timeout_seconds)
        with closing(source), closing(source.build(plan.num_envs)) as envs:
            envs.reset(0)
            return [env["state_at_seed"] for env in envs.save()]


def _rates(algorithm: Algorithm) -> dict[str, Tensor]:
    """Return each optimiser's learning rate, under the first name among its weights."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in algorithm.named_parameters()}
    return {min(map(names.__getitem__, optim.parameters), default=""): optim.lr for optim in algorithm.optimizers}


def _curve_key(algo: dict[str, Any], name: str) -> str:
    """Return the key of a value's schedule. A value that has none follows the learning rate's."""
    return f"{name}_schedule" if algo.get(f"{name}_schedule") else "lr_schedule"


def _name(path: KeyPath) -> str:
    name = ".".join(key for key in path if isinstance(key, str) and not key.isdigit() and key not in _STRUCTURE)
    return f"the rate of {path[1]}" if path[:1] == ("rates",) else name or "the saved state"


def _text(value: Any) -> str:
    numbers = [leaf.item() if hasattr(leaf, "item") else leaf for leaf in leaves(value)]
    return ", ".join(f"{number:.3g}" if isinstance(number, float) else str(number) for number in numbers)


def _refusal(keys: list[str], reason: str) -> InputError:
    return InputError(
        f"{' and '.join(keys)} cannot change in this run: {reason}. Leave it out, or start a new run with init_from."
    )


def _scheduled_values(algorithm: Algorithm, steps: int, total_steps: int) -> dict[str, float]:
    algorithm.advance(steps, total_steps)
    return {name: value.item() for name, (value, _) in algorithm.schedules.items()}
