"""What a checkpoint holds, and how a run is put back from one."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from rltrain.engine.ranks import Ranks
from rltrain.errors import InputError
from rltrain.runs.checkpoints import Checkpoints, scoring_settings
from rltrain.spaces.serialization import spaces_from_json, spaces_to_json
from rltrain.system.machine import installed_version
from rltrain.training.admission import admit_checkpoint, approve_calls
from rltrain.training.code_checksums import code_checksums
from rltrain.training.collector import Collector
from rltrain.training.hooks import Hooks
from rltrain.training.learner import Learner
from rltrain.training.plan import Plan
from rltrain.training.progress import Progress

log = logging.getLogger("rltrain")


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
        dataset = learner.algorithm.dataset
        self.data = None if dataset is None else dataset.checksum()

    def _policy(self, progress: Progress) -> dict[str, Any]:
        """Enough to act: no other file and no env is needed."""
        self.learner.check_finite()
        self.learner.warn_of_late_modules()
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

    def save_if_best(self, progress: Progress, whatever_its_score: bool) -> None:
        reaches = self.plan.settings.eval.reaches
        self.store.save_if_best(self._policy(progress), lambda score, best: whatever_its_score or reaches(score, best))

    def save(self, progress: Progress) -> None:
        """Every rank calls this, and the first writes."""
        parts = {"collector": self.collector.save(), "learner": self.learner.save_own(), "callbacks": self.hooks.save()}
        own = self.ranks.gather(parts)
        policy = self._policy(progress)
        settings = self.plan.settings.checkpoint
        if self.ranks.is_main:
            approve_calls(own, self.plan.settings)
            learner = self.learner.save(self.store.chunks if settings.replay else None)
            rings = learner["replay"]["storage"]["rings"].values() if learner["replay"] else []
            chunks = [name for ring in rings for _, _, name in ring["chunks"]]
            tree = policy | {"learner": learner, "ranks": own, "chunks": chunks}
            tree |= {"arithmetic": self._arithmetic(), "code": self.code, "data": self.data}
            self.store.save(progress.steps, tree, settings.keep)

    def restore(self) -> Progress:
        """Continue from the newest whole checkpoint, and say in one line if that cannot be exact."""
        trained = set(self.learner.parameter_names().values())
        tree = self.store.use_latest(
            self._load_learner, trained, may_lose_replay=not self.plan.settings.checkpoint.replay
        )
        progress = Progress(**{name: tree[name] for name in vars(Progress())})
        if scoring_settings(tree["config"]) != scoring_settings(self.plan.settings.model_dump()):
            progress.start_scoring_afresh()
        if tree["config"]["eval"]["kwargs"] != self.plan.settings.eval.kwargs:
            progress.has_endless_episodes = False
        self.ranks.gather(None)  # every rank has read the folder before it changes
        if self.ranks.is_main:
            self.store.set_aside_after(progress.steps)

        reasons = [*self._changes_since(tree), *self._restore_users_state(tree)]
        reasons += self._restore_envs(tree["ranks"], progress.steps)
        reasons = list(dict.fromkeys(reason for found in self.ranks.gather(reasons) for reason in found))
        if reasons:
            log.warning("Continuing from step %s, not bit-exact: %s.", f"{progress.steps:,}", "; ".join(reasons))
            progress.inexact_resumes.append({"step": progress.steps, "reason": "; ".join(reasons)})
        else:
            log.info("Continuing from step %s.", f"{progress.steps:,}")
        self._explain_new_budget(tree["config"]["total_steps"], progress.steps)
        return progress

    def _changes_since(self, tree: dict[str, Any]) -> Iterator[str]:
        for key, now in self._arithmetic().items():
            if (before := tree["arithmetic"].get(key, now)) != now:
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
        if not tree["learner"]["replay"]:
            yield "the replay buffer was not saved (checkpoint.replay=false), so it fills again first"
        elif reason := replay.storage.why_inexact(tree["learner"]["replay"]["storage"]):
            yield reason

    def _load_learner(self, tree: dict[str, Any]) -> dict[str, Any]:
        admit_checkpoint(tree, self.plan.settings, self.store.folder.parent)
        stored = spaces_from_json(tree["spaces"])
        if misfit := self.plan.spaces.misfit(stored):
            raise InputError(
                f"the env has changed since this run was saved: {misfit}. Restore the env, or choose another run_dir."
            )
        self.learner.load(tree["weights"], tree["learner"], self.store.chunks)
        return tree

    def _restore_users_state(self, tree: dict[str, Any]) -> Iterator[str]:
        """Yields why that is not exact. A rank that is new takes the first one's."""
        own = tree["ranks"][self.ranks.rank if self.ranks.rank < len(tree["ranks"]) else 0]
        if lost := self.learner.load_attributes(own["learner"].get("attributes", tree.get("attributes"))):
            yield f"{lost} is not as it was saved (keep it on self, as tensors or plain values that __init__ sets)"
        yield from self.hooks.load(own.get("callbacks"))

    def _restore_envs(self, saved_ranks: list[dict[str, Any]], steps: int) -> list[str]:
        """Returns why that is not exact, if it is not."""
        reason: str | None = "the envs were shared out differently"
        must_restart = True
        if self.ranks.rank < len(saved_ranks):
            saved = saved_ranks[self.ranks.rank]
            self.learner.load_own(saved["learner"])
            reason, must_restart = self.collector.restore(saved["collector"], self.plan.source.factory.replay_actions)
        if must_restart:
            self.collector.envs.set_progress(steps, self.plan.settings.total_steps)
            self.collector.restart(attempt=steps)
            self.learner.end_episodes()
            return [f"{reason}, so new episodes begin"]
        return [reason] if reason else []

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
            f"{name} {old:.3g} -> {values[1][name]:.3g}" for name, old in values[0].items() if old != values[1][name]
        ]
        effect = f"Schedules now span the new budget: {', '.join(moves)}." if moves else "No schedule moves."
        log.info("The budget changes from %s to %s steps. %s", f"{old_total:,}", f"{total:,}", effect)
