"""What a checkpoint holds, and how a run is put back from one."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from rltrain.callbacks.hooks import Hooks
from rltrain.checkpoint.store import Checkpoints, scoring_settings
from rltrain.collection.collector import Collector
from rltrain.config.changes import with_changes
from rltrain.config.keys import ABSENT
from rltrain.errors import InputError, RunError
from rltrain.learner.learner import Learner, first_mismatch
from rltrain.progress import Progress
from rltrain.resume.admission import admit_checkpoint, approve_calls
from rltrain.resume.changed_settings import ChangedSettings
from rltrain.resume.code_checksums import code_checksums
from rltrain.resume.variable_changes import VariableRecord
from rltrain.runtime.ranks import Ranks
from rltrain.setup.plan import Plan
from rltrain.spaces.serialization import spaces_from_json, spaces_to_json
from rltrain.system.machine import installed_version, processor_name

log = logging.getLogger("rltrain")


class _Resumed(NamedTuple):
    """Where a run was restored, and whether it meant to capture CUDA graphs then."""

    steps: int
    captures: bool


class Snapshots:
    def __init__(
        self, plan: Plan, learner: Learner, collector: Collector, hooks: Hooks, store: Checkpoints, ranks: Ranks
    ) -> None:
        self.plan = plan
        self.learner = learner
        self.collector = collector
        self.hooks = hooks
        self.store = store
        self.ranks = ranks
        self.code = code_checksums(plan, hooks.callbacks.values())  # now: the files may be edited while the run goes on
        self.variables = VariableRecord(plan.settings)
        dataset = learner.algorithm.dataset
        self.data = None if dataset is None else dataset.checksum()
        # Opening a checkpoint builds the algorithm anew, with weights of these names and shapes.
        self.constructed = {name: torch.empty(each.shape, device="meta") for name, each in learner.weights().items()}
        self.resumed: _Resumed | None = None

    def check_weights(self) -> None:
        """Stop a run whose checkpoints could not be opened, before one of those replaces a good one."""
        weights = self.learner.weights()
        if mismatch := first_mismatch({*self.constructed, *weights}, self.constructed, weights):
            name, before, now = mismatch
            raise RunError(
                f"{name} was {before} after __init__, and is {now} now, so a checkpoint could not be opened. "
                "Build every module, parameter and buffer in __init__, in its final shape. "
                "A run with other weights than this one began with needs another run_dir."
            )

    def _policy(self, progress: Progress) -> dict[str, Any]:
        """Enough to act: no other file and no env is needed."""
        self.check_weights()
        self.learner.check_finite()
        return vars(progress) | {
            "config": self.plan.settings.model_dump() | {"run_dir": None},
            "spaces": spaces_to_json(self.plan.spaces),
            "weights": self.learner.weights(),
            "attributes": self.learner.attributes and self.learner.attributes.save(),
        }

    def _arithmetic(self) -> dict[str, Any]:
        """What changes the last bits of the weights."""
        return {
            "device": self.plan.device.type,
            "threads": self.plan.threads,
            "compile": self.learner.context.compiler.enabled,
            "cuda_graphs": self.learner.context.compiler.captures,
            "ranks": self.ranks.count,
            "torch": str(torch.__version__),
        } | {name: installed_version(name) for name in ("rltrain", "numpy", "gymnasium", "mujoco", "ale-py")}

    def _hardware(self) -> dict[str, str]:
        """This rank's. Another model rounds differently."""
        device = self.plan.device
        gpu = {"the GPU": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}
        return {"the processor": f"{processor_name()} ({torch.backends.cpu.get_cpu_capability()})"} | gpu

    def _new_fallback(self) -> str | None:
        """Return how this rank has fallen back since its restore, which shows only once a function is called."""
        compiler = self.learner.context.compiler
        if self.resumed is None:
            return None
        if compiler.failures:
            return "compiled code fell back to eager code"
        return "CUDA graphs fell back to plain calls" if self.resumed.captures and not compiler.captures else None

    def _record_fallbacks(self, progress: Progress) -> None:
        for reason in self.ranks.gather(self._new_fallback()):
            if (
                reason
                and self.resumed
                and (entry := {"step": self.resumed.steps, "reason": reason}) not in progress.inexact_resumes
            ):
                log.warning("The resume from step %s is not bit-exact: %s.", f"{self.resumed.steps:,}", reason)
                progress.inexact_resumes.append(entry)

    def save_if_best(self, progress: Progress, whatever_its_score: bool) -> None:
        reaches = self.plan.settings.eval.reaches
        self.store.save_if_best(self._policy(progress), lambda score, best: whatever_its_score or reaches(score, best))

    def save(self, progress: Progress) -> None:
        """Every rank calls this, and the first writes."""
        parts = {
            "collector": self.collector.save(),
            "learner": self.learner.save_rank_state(),
            "callbacks": self.hooks.save(),
        }
        own = self.ranks.gather(
            parts | {"hardware": self._hardware(), "compiler": self.learner.context.compiler.save()}
        )
        self._record_fallbacks(progress)
        policy = self._policy(progress)
        settings = self.plan.settings.checkpoint
        if self.ranks.is_main:
            approve_calls(own, self.plan.settings)
            learner = self.learner.save(self.store.chunks if settings.replay else None)
            rings = learner["replay"]["storage"]["rings"].values() if learner["replay"] else []
            chunks = [name for ring in rings for _, _, name in ring["chunks"]]
            tree = policy | {"learner": learner, "ranks": own, "chunks": chunks}
            tree |= {"arithmetic": self._arithmetic(), "code": self.code, "data": self.data}
            tree["variables"] = self.variables.save()
            self.store.save(progress.steps, tree, settings.keep)

    def restore(self, expected: ChangedSettings, may_lose_replay: bool) -> Progress:
        """Continue from the newest whole checkpoint, and say in one line if that cannot be exact.

        `expected` has compared the envs already, for the checkpoint that seemed to be that one.
        """
        trained = set(self.learner.parameter_names().values())
        may_lose_replay |= not self.plan.settings.checkpoint.replay
        tree, changed, reasons = self.store.use_latest(partial(self._load_learner, expected), trained, may_lose_replay)
        progress = Progress(**{name: tree[name] for name in vars(Progress())})
        progress.changes = with_changes(progress.changes, progress.steps, changed.found)
        if scoring_settings(tree["config"]) != scoring_settings(self.plan.settings.model_dump()):
            progress.start_scoring_afresh()
        if tree["config"]["eval"]["kwargs"] != self.plan.settings.eval.kwargs or changed.restarts_episodes:
            progress.has_endless_episodes = False
        self.ranks.gather(None)  # every rank has read the folder before it changes
        if self.ranks.is_main:
            self.store.set_aside_after(progress.steps)

        reasons += [*self._changes_since(tree), *self._restore_users_state(tree)]
        reasons += self._restore_envs(tree["ranks"], progress.steps, changed.restarts_episodes)
        changed.restart_schedules(self.learner.algorithm, self.hooks.forget_gone())
        if not (reasons or changed.found):  # otherwise its graphs may differ, and every function gets a new try
            self.learner.context.compiler.load(self._own_part(tree)["compiler"])
        self.resumed = _Resumed(progress.steps, self.learner.context.compiler.captures)
        reasons = list(dict.fromkeys(reason for found in self.ranks.gather(reasons) for reason in found))
        if reasons:
            log.warning("Continuing from step %s, not bit-exact: %s.", f"{progress.steps:,}", "; ".join(reasons))
            progress.inexact_resumes.append({"step": progress.steps, "reason": "; ".join(reasons)})
        else:
            log.info("Continuing from step %s.", f"{progress.steps:,}")
        for key, (new, old) in changed.found.items():
            change = f"is added, as {new}" if old is ABSENT else f"changes from {old} to {new}"
            log.info(
                "%s %s.%s", key, "is removed" if new is ABSENT else change, self._scheduled_value(key, progress.steps)
            )
        for line in changed.restarts.values():
            log.info("%s", line)
        self._explain_new_budget(tree["config"]["total_steps"], progress.steps)
        return progress

    def _changes_since(self, tree: dict[str, Any]) -> Iterator[str]:
        saved = tree["arithmetic"] | self._own_part(tree)["hardware"]
        for key, now in (self._arithmetic() | self._hardware()).items():
            if (before := saved.get(key, now)) != now:
                yield f"{key} was {before}, now {now}"
        if tree["code"] is None:
            if not self.plan.source.factory.is_bundled:
                yield "the release that saved it recorded too little to tell that the env is as it was"
        elif edited := [name for name, checksum in self.code.items() if tree["code"].get(name, checksum) != checksum]:
            yield f"the code of {', '.join(sorted(edited))} has changed"
        if tree.get("data", self.data) != self.data:
            yield "the demonstrations have changed"
        if (replay := self.learner.algorithm.replay) is None:
            return
        if not tree["learner"]["replay"] and tree["chunks"]:
            yield "the replay buffer was given up, so it fills again first"
        elif not tree["learner"]["replay"]:
            yield "the replay buffer was not saved (checkpoint.replay=false), so it fills again first"
        elif reason := replay.storage.why_inexact(tree["learner"]["replay"]["storage"]):
            yield reason

    def _load_learner(
        self, expected: ChangedSettings, tree: dict[str, Any]
    ) -> tuple[dict[str, Any], ChangedSettings, list[str]]:
        admit_checkpoint(tree, self.plan.settings, self.store.folder.parent)
        stored = spaces_from_json(tree["spaces"])
        if misfit := self.plan.spaces.misfit(stored):
            raise InputError(
                f"the env has changed since this run was saved: {misfit}. Restore the env, or choose another run_dir."
            )
        reasons = self.variables.load(tree)
        changed = ChangedSettings(tree["config"], self.plan, expected.folder, self.ranks.rank)
        if all(changed.config[section] == expected.config[section] for section in ("env", "wrappers")):
            changed.env_merge = expected.env_merge
        changed.apply_to(tree, self.learner.algorithm, self.collector.envs, self.hooks.callbacks)
        self.learner.load(tree["weights"], tree["learner"], self.store.chunks)
        return tree, changed, reasons

    def _own_part(self, tree: dict[str, Any]) -> dict[str, Any]:
        """A rank that is new takes the first one's."""
        return tree["ranks"][self.ranks.rank if self.ranks.rank < len(tree["ranks"]) else 0]

    def _restore_users_state(self, tree: dict[str, Any]) -> Iterator[str]:
        """Yields why that is not exact."""
        own = self._own_part(tree)
        if lost := self.learner.load_attributes(own["learner"].get("attributes", tree.get("attributes"))):
            yield f"{lost} is not as it was saved (keep it on self, as tensors or plain values that __init__ sets)"
        yield from self.hooks.load(own.get("callbacks"))

    def _restore_envs(self, saved_ranks: list[dict[str, Any]], steps: int, have_changed: bool) -> list[str]:
        """Returns why that is not exact, if it is not."""
        reason: str | None = "the envs were shared out differently"
        must_restart = True
        if self.ranks.rank < len(saved_ranks):
            saved = saved_ranks[self.ranks.rank]
            self.learner.load_rank_state(saved["learner"])
            may_replay = self.plan.source.factory.replay_actions
            reason, must_restart = self.collector.restore(saved["collector"], may_replay, have_changed)
        if must_restart:
            self.collector.envs.set_progress(steps, self.plan.settings.total_steps)
            self.collector.restart(attempt=steps)
            self.learner.end_episodes()
            return [f"{reason}, so new episodes begin"]
        return [reason] if reason else []

    def _scheduled_value(self, key: str, steps: int) -> str:
        """Return a sentence on where the schedule stands that this key is part of, if it moves."""
        algorithm = self.learner.algorithm
        name = key.removeprefix("algo.").removesuffix("_schedule").removesuffix("_final").removesuffix("_span")
        if name not in algorithm.schedules or not algorithm.is_moving(name):
            return ""
        algorithm.advance(steps, self.plan.settings.total_steps)
        return f" At this step, the schedule gives {name}={algorithm.schedules[name][0].item():.3g}."

    def _explain_new_budget(self, old_total: int, steps: int) -> None:
        algorithm = self.learner.algorithm
        total = self.plan.settings.total_steps
        if total == old_total:
            return
        values = []
        for budget in (old_total, total):
            algorithm.advance(steps, budget)
            values.append({name: value.item() for name, (value, _) in algorithm.schedules.items()})
        moves = [
            f"{name} is {values[1][name]:.3g} instead of {old:.3g}"
            for name, old in values[0].items()
            if old != values[1][name]
        ]
        effect = f"Schedules are spread over the whole budget, so at this step {' and '.join(moves)}."
        effect = effect if moves else "No schedule moves."
        log.info("The budget changes from %s to %s steps. %s", f"{old_total:,}", f"{total:,}", effect)
