"""Builds each row of metrics from what has happened since the previous row."""

from rltrain.collection.collector import Collector
from rltrain.envs.episode_info import SUCCESS_MEASURES
from rltrain.envs.episode_table import joined
from rltrain.evaluation.measures import MissingMeasures, episode_metrics, gives_success
from rltrain.learner.learner import Learner
from rltrain.progress import Progress
from rltrain.runs.metrics import Row
from rltrain.setup.plan import Plan


class RowBuilder:
    def __init__(self, plan: Plan, learner: Learner, collector: Collector, progress: Progress) -> None:
        self.plan = plan
        self.learner = learner
        self.collector = collector
        self.progress = progress
        self.ranks = learner.context.ranks
        self.timed_from = progress.steps, progress.seconds
        self.collect_seconds = 0.0  # the runner adds to these two
        self.update_seconds = 0.0

    def take(self, missing: MissingMeasures | None) -> Row:
        """Return the next row. Every rank must call this, and the first passes `missing`, which may warn."""
        progress = self.progress
        metric = self.plan.settings.eval.metric
        episodes = joined(self.ranks.gather(self.collector.take_episodes()))
        progress.gives_success |= gives_success(episodes)
        rates_success = progress.gives_success or metric in SUCCESS_MEASURES
        row: Row = {"step": progress.steps, **episode_metrics("episode", episodes, self.plan.spaces, rates_success)}
        if missing and not self.plan.spaces.seats:  # some of a game's measures exist only in evaluation
            missing.notice(episodes, row, self.collector.envs.info_names)
        progress.note_training_episodes(episodes)
        if self.plan.settings.has_training_score:
            progress.count_toward_score(row, metric)
        row |= self.collector.take_log() | self.learner.report()
        return row | self._rewards(has_q="train/mean_q" in row) | self._times()

    def _rewards(self, has_q: bool) -> Row:
        """Return the mean reward since the previous row, and the largest that a Q-function can have learned from."""
        steps = self.progress.steps - self.progress.row_step
        self.progress.row_step = self.progress.steps
        if self.plan.algo.is_offline or not steps:
            return {}
        totals, largest = zip(*self.ranks.gather(self.collector.rewards.take()))
        agents = self.plan.spaces.num_agents
        row = {"train/reward_per_step": sum(totals) / (steps * agents)}
        if has_q and not self.plan.algo.changes_reward:  # a team's critic may learn from the sum over its agents
            row["train/max_reward"] = max(largest) * agents * float(self.learner.algorithm.normalize_reward.scale())
        return row

    def _times(self) -> Row:
        progress = self.progress
        steps, seconds = self.timed_from
        row = {}
        if progress.steps > steps:
            row["time/steps_per_second"] = (progress.steps - steps) / (progress.seconds - seconds)
        row["time/seconds"] = progress.seconds
        row["time/env_seconds"] = self.collector.env_seconds
        row["time/act_seconds"] = self.collect_seconds - self.collector.env_seconds
        row["time/update_seconds"] = self.update_seconds
        self.timed_from = progress.steps, progress.seconds
        self.collector.env_seconds = self.collect_seconds = self.update_seconds = 0.0
        return row
