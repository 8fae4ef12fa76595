"""Scores the policies that a run is compared with, once each, on the run's own evaluation episodes."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from rltrain.envs.vector import Episode
from rltrain.errors import InputError
from rltrain.evaluation.evaluator import Evaluator
from rltrain.policies.named import RANDOM, NamedPolicy, open_policy, policy_names
from rltrain.progress import Progress
from rltrain.runs.metrics import Row
from rltrain.setup.plan import Plan
from rltrain.spaces.resizing import sized_like

log = logging.getLogger("rltrain")

# This stands for the random policy where the user has not listed it. It then has a budget of steps, and may fail.
UNASKED_RANDOM = ""


class Baselines:
    def __init__(self, plan: Plan, progress: Progress) -> None:
        """Open those that have no score yet, so that a wrong name fails before training does any work."""
        self.plan = plan
        settings = plan.settings
        texts = [*settings.eval.baselines]
        self.adds_random = RANDOM not in texts and settings.env.replay_actions
        if self.adds_random:
            texts.append(RANDOM)
        self.names = dict(zip(texts, policy_names(texts)))
        self.opened = {text: self._open(text) for text in texts if text not in progress.baselines}

    def _open(self, text: str) -> NamedPolicy:
        policy = open_policy(text, str(self.plan.device))
        settings = self.plan.settings
        sees_as_the_run_does = policy.has_wrappers_of(settings) and policy.settings_on(settings).env == settings.env
        trained = sized_like(policy.algorithm.spaces, self.plan.spaces) if policy.algorithm else None
        if trained and sees_as_the_run_does and (misfit := self.plan.spaces.misfit(trained)):
            raise InputError(f"the baseline {text} does not fit this env: {misfit}.")
        if notice := policy.wrapper_notice(settings):
            log.warning("%s", notice)
        return policy

    def score(
        self, evaluator: Evaluator, seed: int, progress: Progress, metrics: Callable[[list[Episode]], Row]
    ) -> Row:
        """Return every baseline's scores, and play those that have none yet. `metrics` gives the `eval/` tags."""
        row = {}
        for text, name in self.names.items():
            entry = UNASKED_RANDOM if text == RANDOM and self.adds_random else text
            if entry not in progress.baselines:
                progress.baselines[entry] = metrics(self._play(entry, evaluator, seed, progress))
            for tag, value in progress.baselines[entry].items():
                row[f"baseline/{name}/{tag.removeprefix('eval/')}"] = value
        return row

    def _play(self, text: str, evaluator: Evaluator, seed: int, progress: Progress) -> list[Episode]:
        if text == UNASKED_RANDOM:
            return evaluator.try_random_policy(seed, progress)
        policy = self.opened.pop(text, None) or self._open(text)
        trained = policy.trained
        plan = self.plan
        settings = policy.settings_on(plan.settings.changed({"eval.video": False}))
        spaces = trained.algorithm.spaces if trained else plan.spaces
        evaluator.close()  # the baseline's envs need the same ports, and the same memory
        try:
            with closing(Evaluator(settings, spaces, plan.threads, str(plan.device), script=policy.script)) as own:
                match = own.match(seed, trained.deterministic if trained else True)
                # A copy of the progress keeps a baseline's long episodes from changing how the run is scored.
                return own.evaluate(policy.algorithm, match, replace(progress))
        except InputError as error:
            raise InputError(f"the baseline {text} has no score: {error}") from None
