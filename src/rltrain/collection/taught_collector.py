"""Collects rollouts beside a teacher, which either labels the learner's observations or plays in its place."""

from typing import Any

import torch
from torch import Tensor

from rltrain.algorithms.base import Algorithm
from rltrain.algorithms.extensions.teacher import TEACHER
from rltrain.collection.collector import Collector
from rltrain.collection.teachers import Teacher, after_action
from rltrain.data.rollout import Rollout
from rltrain.envs.vector import Step, VectorEnv
from rltrain.maths.trees import Tensors
from rltrain.spaces.observations import Arrays


class TaughtCollector(Collector):
    """The teacher is asked only while the algorithm wants it, so a slow one costs nothing after that."""

    def __init__(self, algorithm: Algorithm, envs: VectorEnv, seed: int, teacher: Teacher, **options: Any) -> None:
        super().__init__(algorithm, envs, seed, algorithm.context.compiler, **options)
        assert algorithm.extensions.wants_teacher is not None
        self.wants_teacher = algorithm.extensions.wants_teacher
        self.teacher = teacher
        self.teacher_plays = algorithm.settings.learns_from_replay
        self.learner_act = self.act
        self.labels: list[Tensor] = []
        teacher.restart(envs.num_envs)

    def begin_with(self, observation: Arrays) -> None:
        super().begin_with(observation)
        self.teacher.restart(self.envs.num_envs)

    def collect(self, horizon: int) -> Rollout:
        self.act = self._act_beside_teacher if self.wants_teacher() else self.learner_act
        self.labels = []
        rollout = super().collect(horizon)
        if self.teacher_plays:
            return rollout
        # The field stays once the teacher has left, since a compiled loss takes the same arguments throughout.
        labels = torch.stack(self.labels) if self.labels else torch.zeros_like(rollout.action)
        return rollout._replace(observation=rollout.observation | {TEACHER: labels})

    def _act_beside_teacher(
        self, observation: Tensors, state: Tensors, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensors]:
        action, env_action, state = self.learner_act(observation, state, noise)
        self.labels.append(label := self.teacher.advise(observation, self.random))
        if self.teacher_plays:
            action = env_action = label
            state = after_action(self.spaces, state, label)
        self.taken = env_action
        return action, env_action, state

    def _take_step(self, noise: Tensor | None) -> tuple[Tensor, Step]:
        action, step = super()._take_step(noise)
        if self.labels:
            self.teacher.follow(self.taken, step.terminated | step.truncated)
        return action, step

    def save(self) -> dict[str, Any]:
        return super().save() | {"teacher": self.teacher.save()}

    def restore(self, saved: dict[str, Any], may_replay: bool, has_changed: bool = False) -> tuple[str | None, bool]:
        reason, must_restart = super().restore(saved, may_replay, has_changed)
        reasons = [reason, self.teacher.restore(saved["teacher"])]
        return " and ".join(filter(None, reasons)) or None, must_restart
