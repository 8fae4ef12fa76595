"""Saves the state of a run's parts as a checkpoint, and restores them from one."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from rltrain.callbacks.hooks import Hooks
from rltrain.checkpoint.store import Checkpoints, scoring_settings
from rltrain.collection.collector import Collector
from rltrain.config.changes import with_changes
from rltrain.data.replay.buffer import saved_chunks
from rltrain.errors import InputError, RunError
from rltrain.learner.learner import Learner, first_mismatch
from rltrain.progress import Progress
from rltrain.resume.admission import admit_checkpoint, calls_to_repeat
from rltrain.resume.changed_settings import ChangedSettings
from rltrain.resume.conditions import Conditions
from rltrain.resume.variables import VariableRecord
from rltrain.setup.plan import Plan
from rltrain.spaces.serialization import spaces_from_json, spaces_to_json
from rltrain.trust.approvals import approve

log = logging.getLogger("rltrain")


class Snapshots:
    def __init__(self, plan: Plan, learner: Learner, collector: Collector, hooks: Hooks, store: Checkpoints) -> None:
        self.plan = plan
        self.learner = learner
        self.collector = collector
        self.hooks = hooks
        self.store = store
        self.ranks = learner.context.ranks
        self.compiler = learner.context.compiler
        self.conditions = Conditions(plan, learner.algorithm, hooks.callbacks.values())
        self.variables = VariableRecord(plan.settings)
        # Opening a checkpoint builds the algorithm anew, with weights of these names and shapes.
        self.shapes = {name: torch.empty(weight.shape, device="meta") for name, weight in learner.weights().items()}
        self.resumed_step: int | None = None
        self.resumed_with_cuda_graphs = False

    def check_weights(self) -> None:
        """Stop a run whose checkpoints could not be opened, before one of those replaces a good one."""
        weights = self.learner.weights()
        if mismatch := first_mismatch({*self.shapes, *weights}, self.shapes, weights):
            name, before, now = mismatch
            raise RunError(
                f"{name} was {before} after __init__, and is {now} now, so a checkpoint could not be opened. "
                "Build every module, parameter and buffer in __init__, in its final shape. "
                "A run with other weights than this one began with needs another run_dir."
            )

    def _policy_state(self, progress: Progress) -> dict[str, Any]:
        """Return all that a policy needs to act, with no other file and no env."""
        self.check_weights()
        self.learner.check_finite()
        return vars(progress) | {
            "config": self.plan.settings.model_dump() | {"run_dir": None},
            "spaces": spaces_to_json(self.plan.spaces),
            "weights": self.learner.weights(),
            "attributes": self.learner.attributes and self.learner.attributes.save(),
        }

    def save_if_best(self, progress: Progress, regardless_of_score: bool) -> None:
        is_better = (lambda score, best: True) if regardless_of_score else self.plan.settings.eval.reaches
        self.store.save_if_best(self._policy_state(progress) | {"ladder": []}, is_better)

    def save(self, progress: Progress) -> None:
        """Write a checkpoint. Every rank must call this, and the first one writes."""
        rank_state = {
            "collector": self.collector.save(),
            "learner": self.learner.save_rank_state(),
            "callbacks": self.hooks.save(),
            "hardware": self.conditions.hardware(),
            "compiler": self.compiler.save(),
        }
        rank_states = self.ranks.gather(rank_state)
        self._record_fallbacks(progress)
        tree = self._policy_state(progress)
        if self.ranks.is_main:
            settings = self.plan.settings.checkpoint
            approve(calls_to_repeat(rank_states, self.plan.settings))
            learner = self.learner.save(self.store.chunks if settings.replay else None)
            chunks = saved_chunks(learner["replay"])
            tree |= {"learner": learner, "ranks": rank_states, "chunks": chunks, "variables": self.variables.save()}
            self.store.save(progress.steps, tree | self.conditions.save(), settings.keep)

    def _record_fallbacks(self, progress: Progress) -> None:
        """Mark the resume as inexact if a rank has since left its compiled code, which shows only at a first call."""
        if self.resumed_step is None:
            return
        fallback = None
        if self.compiler.failures:
            fallback = "compiled code fell back to eager code"
        elif self.resumed_with_cuda_graphs and not self.compiler.captures:
            fallback = "CUDA graphs fell back to plain calls"
        for reason in filter(None, self.ranks.gather(fallback)):
            if (entry := {"step": self.resumed_step, "reason": reason}) not in progress.inexact_resumes:
                log.warning("The resume from step %s is not bit-exact: %s.", f"{self.resumed_step:,}", reason)
                progress.inexact_resumes.append(entry)

    def restore(self, expected: ChangedSettings, may_lose_replay: bool) -> Progress:
        """Load the newest undamaged checkpoint, and say in one line if continuing from it cannot be exact.

        `expected` holds the changes from the checkpoint that seemed to be that one, and has already compared the envs.
        """
        trained = set(self.learner.parameter_names().values())
        may_lose_replay |= not self.plan.settings.checkpoint.replay
        tree, changes, reasons = self.store.use_latest(partial(self._load_learner, expected), trained, may_lose_replay)
        progress = self._restored_progress(tree, changes)
        self.ranks.gather(None)  # wait until every rank has read the folder, before it changes
        if self.ranks.is_main:
            self.store.set_aside_after(progress.steps)

        is_new_rank = self.ranks.rank >= len(tree["ranks"])
        rank_state = tree["ranks"][0 if is_new_rank else self.ranks.rank]
        reasons += self.conditions.differences(tree, rank_state["hardware"])
        if lost := self.learner.load_attributes(rank_state["learner"].get("attributes", tree["attributes"])):
            remedy = "keep it on self, as tensors or plain values that __init__ sets"
            reasons.append(f"{lost} is not as it was saved ({remedy})")
        reasons += self.hooks.load(rank_state["callbacks"])
        reasons += self._restore_envs(None if is_new_rank else rank_state, progress.steps, changes.restarts_episodes)
        changes.restart_schedules(self.learner.algorithm, self.hooks.forget_removed_callbacks())
        if not (reasons or changes.found):  # otherwise the graphs may differ, so every function is compiled afresh
            self.compiler.load(rank_state["compiler"])
        self.resumed_step = progress.steps
        self.resumed_with_cuda_graphs = self.compiler.captures

        why_inexact = "; ".join(dict.fromkeys(reason for of_rank in self.ranks.gather(reasons) for reason in of_rank))
        if why_inexact:
            progress.inexact_resumes.append({"step": progress.steps, "reason": why_inexact})
            log.warning("Continuing from step %s, not bit-exact: %s.", f"{progress.steps:,}", why_inexact)
        else:
            log.info("Continuing from step %s.", f"{progress.steps:,}")
        changes.announce(self.learner.algorithm, progress.steps)
        return progress

    def _load_learner(
        self, expected: ChangedSettings, tree: dict[str, Any]
    ) -> tuple[dict[str, Any], ChangedSettings, list[str]]:
        """Return the checkpoint, how the settings differ from its own, and the reasons so far for being inexact."""
        admit_checkpoint(tree, self.plan.settings, self.store.folder.parent)
        if misfit := self.plan.spaces.misfit(spaces_from_json(tree["spaces"])):
            raise InputError(
                f"the env has changed since this run was saved: {misfit}. Restore the env, or choose another run_dir."
            )
        reasons = self.variables.load(tree)
        changes = ChangedSettings(tree["config"], self.plan, expected.folder, self.ranks.rank)
        if all(changes.config[section] == expected.config[section] for section in ("env", "wrappers")):
            changes.env_merge = expected.env_merge
        changes.apply_to(tree, self.learner.algorithm, self.collector.envs, self.hooks.callbacks)
        self.learner.load(tree["weights"], tree["learner"], self.store.chunks)
        return tree, changes, reasons

    def _restored_progress(self, tree: dict[str, Any], changes: ChangedSettings) -> Progress:
        progress = Progress(**{name: tree[name] for name in vars(Progress())})
        progress.changes = with_changes(progress.changes, progress.steps, changes.found)
        if scoring_settings(tree["config"]) != scoring_settings(self.plan.settings.model_dump()):
            progress.start_scoring_afresh()
        if tree["config"]["eval"]["kwargs"] != self.plan.settings.eval.kwargs or changes.restarts_episodes:
            progress.has_endless_episodes = False
        return progress

    def _restore_envs(self, rank_state: dict[str, Any] | None, steps: int, have_changed: bool) -> Iterator[str]:
        """Restore this rank's envs or begin new episodes, and yield the reason if that is not exact."""
        reason: str | None = "the envs were shared out differently"
        must_restart = True
        if rank_state:
            self.learner.load_rank_state(rank_state["learner"])
            may_replay = self.plan.source.factory.replay_actions
            reason, must_restart = self.collector.restore(rank_state["collector"], may_replay, have_changed)
        if must_restart:
            self.collector.envs.set_progress(steps, self.plan.settings.total_steps)
            self.collector.restart(attempt=steps)
            self.learner.end_episodes()
            yield f"{reason}, so new episodes begin"
        elif reason:
            yield reason
