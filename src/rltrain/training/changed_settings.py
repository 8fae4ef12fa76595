"""Edits a checkpoint that has been read, so that loading it does not undo the settings that a resume has changed."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.config.request import learning_differences
from rltrain.config.resume_rules import alters_episodes, alters_steps, outdates_replay, why_fixed
from rltrain.config.settings import RunSettings
from rltrain.envs.backends.choice import choose_source
from rltrain.envs.vector import VectorEnv
from rltrain.errors import InputError
from rltrain.training.attributes import Attributes
from rltrain.training.callback import Callback
from rltrain.training.callback_setup import build_callbacks, overrides
from rltrain.training.env_setup import env_factory
from rltrain.training.learner import build_algorithm, first_mismatch
from rltrain.training.plan import Plan
from rltrain.training.state_merge import LearnedError, StateMerge


class ChangedSettings:
    """The differences between the settings of a checkpoint, whose `config` is given, and those of the `plan`."""

    def __init__(self, config: dict[str, Any], plan: Plan, algorithm: Algorithm, envs: VectorEnv) -> None:
        self.plan = plan
        self.new = plan.settings
        self.algorithm = algorithm
        self.envs = envs
        # A key that a user's settings class has gained or lost is an edit of the code, and no change of a setting.
        self.config = config | {"algo": {key: config["algo"].get(key, now) for key, now in self.new.algo.items()}}
        self.found = learning_differences(self.new.model_dump(), self.config)

    @property
    def restarts_episodes(self) -> bool:
        return any(map(alters_episodes, self.found))

    @property
    def outdates_replay(self) -> bool:
        return any(outdates_replay(key, self.new) for key in self.found)

    def apply_to(self, tree: dict[str, Any], callbacks: dict[str, Callback]) -> None:
        if not self.found:
            return
        # This also keeps a checkpoint from naming other code than config.yaml does, which would be built below.
        for key, (now, before) in self.found.items():
            if reason := why_fixed(key, self.new):
                raise InputError(
                    f"{key} is {before} in the checkpoint, and {now} in config.yaml. It cannot change: {reason}. "
                    "Restore config.yaml, or start a new run."
                )
        old = RunSettings.parse(self.config)
        if keys := self._keys("algo", "network"):
            self._edit_algorithm(tree, old, keys)
        for name, callback in callbacks.items():
            if name in old.callbacks and (keys := self._keys(f"callbacks.{name}")):
                self._edit_callback(tree, old, keys, name, callback)
        if keys := [key for key in self.found if alters_steps(key)]:
            self._edit_envs(tree, old, keys)
        if self.outdates_replay:
            tree["learner"]["replay"] = None

    def restart_schedules(self) -> None:
        """Once all is loaded, forget where a schedule that has been replaced had taken its value."""
        settings = self.algorithm.settings
        for name, (value, _) in self.algorithm.schedules.items():
            follows = name if getattr(settings, f"{name}_schedule") else "lr"
            if self._keys(f"algo.{name}_schedule", f"algo.{follows}_schedule"):
                value.fill_(getattr(settings, name))

    def _keys(self, *sections: str) -> list[str]:
        return [key for key in self.found if f"{key}.".startswith(tuple(f"{section}." for section in sections))]

    def _edit_algorithm(self, tree: dict[str, Any], old: RunSettings, keys: list[str]) -> None:
        has_attributes = bool(tree.get("attributes"))
        if "algo.demonstrations" in keys and not has_attributes:  # the old dataset may be gone, and left nothing behind
            old = old.changed({"algo.demonstrations": self.new.algo["demonstrations"]})
        merge = _merge_of(partial(self._first_state_of_algorithm, has_attributes), old, self.new)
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
        first = self.algorithm.initial_state(self.envs.num_envs)
        for rank in tree["ranks"]:  # the new settings may carry other things from step to step, such as OU noise
            carried = rank["collector"]["state"]
            rank["collector"]["state"] = {
                name: carried[name] if name in carried and carried[name].shape == zeros.shape else zeros
                for name, zeros in first.items()
            }

    def _first_state_of_algorithm(self, has_attributes: bool, settings: RunSettings) -> dict[str, Any]:
        context = self.algorithm.context
        # In main memory, a replay buffer that is never written takes no room.
        algorithm = build_algorithm(
            settings, self.plan.spaces, context.device, context.ranks, placement="host", envs=self.envs
        )
        names: dict[Tensor, str] = {parameter: name for name, parameter in algorithm.named_parameters()}
        return {
            "weights": dict(algorithm.state_dict()),
            "counters": algorithm.counters,
            "rates": {
                min((names[weight] for weight in each.parameters), default=""): each.lr for each in algorithm.optimizers
            },
            "attributes": Attributes(algorithm, context.device).save() if has_attributes else None,
            "tensors": {"buffers": dict(algorithm.named_buffers()), "counters": algorithm.counters},
        }

    def _edit_callback(
        self, tree: dict[str, Any], old: RunSettings, keys: list[str], name: str, callback: Callback
    ) -> None:
        if overrides(callback, "on_start"):
            raise _refusal(keys, f"the checkpoint is loaded over whatever {type(callback).__name__}.on_start sets")

        def first_state(settings: RunSettings) -> dict[str, Any]:
            (built,) = build_callbacks({name: settings.callbacks[name]}, ()).values()
            if overrides(built, "state_dict"):
                return {"state_dict": built.state_dict()}
            return {"attributes": Attributes(built, self.plan.device, self.algorithm).save()}

        merge = _merge_of(first_state, old, self.new)
        with _refusing(keys):
            for rank in tree["ranks"]:
                states = rank["callbacks"]["states"]
                states[name] = merge(states[name])

    def _edit_envs(self, tree: dict[str, Any], old: RunSettings, keys: list[str]) -> None:
        envs = [env for rank in tree["ranks"] for env in rank["collector"]["envs"]]
        if not any("state_dict" in layer for env in envs for layer in env.get("state", {}).values()):
            return
        if self.new.env.backend == "batched" or not old.env.replay_actions:
            raise _refusal(keys, "the env's saved state_dict may hold the old value, and only a second copy could tell")
        merge = _merge_of(self._first_state_of_env, old, self.new)
        with _refusing(keys):
            for env in envs:
                env["state"] = merge(env["state"])

    def _first_state_of_env(self, settings: RunSettings) -> dict[str, Any]:
        # It takes the number of evaluation's first copy, which has not been built yet.
        factory = env_factory(settings, self.plan.spaces, self.algorithm.context.ranks.rank).for_copy(
            self.plan.num_envs
        )
        source = choose_source(self.new.env.backend, factory, 1, 1, settings.env.timeout_seconds)
        with closing(source), closing(source.build(1)) as envs:
            envs.reset(0)
            return envs.save()[0]["state_at_seed"]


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
        layout = ("weights", "counters", "attributes", "values", "state", "state_dict")
        name = next((key for key in error.path if isinstance(key, str) and not key.isdigit() and key not in layout), "")
        reason = f"it gives the first value of {name or 'the saved state'}, which training has changed since"
        raise _refusal(keys, reason) from None
