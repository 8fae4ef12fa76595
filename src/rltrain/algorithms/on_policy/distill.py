"""Policy distillation, with the student acting as in DAgger (Ross et al. 2011): a teacher labels every state.

The student also fits a critic to its own returns, so that PPO can go on from it with `init_from`.
"""

from torch import Tensor

from rltrain.algorithms.base import Context
from rltrain.algorithms.extensions.teacher import TEACHER, imitation_loss
from rltrain.algorithms.on_policy.base import OnPolicy, OnPolicySettings, Samples
from rltrain.data.rollout import Rollout
from rltrain.errors import InputError
from rltrain.maths.trees import Tensors
from rltrain.networks.settings import NetworkSettings
from rltrain.schema import Count, Positive, Text, key
from rltrain.spaces.agents import Spaces


class DistillSettings(OnPolicySettings):
    teacher: Text | None = key(None, "The policy to imitate: RUN, RUN@best, RUN@STEP or module:name.")
    lr: Positive = 1e-3
    batch_size: Count | None = 256
    epochs: Count = key(4, "The number of passes over each rollout.")
    normalize_advantage: bool = False

    takes = "any actions; one agent or several; needs a teacher"
    only_imitates = True

    def teacher_name(self) -> str | None:
        return self.teacher

    def unused_keys(self) -> dict[str, str]:
        return super().unused_keys() | {"normalize_advantage": "the student's loss has no advantages"}

    def check(self, spaces: Spaces, network: NetworkSettings, num_envs: int) -> None:
        if not self.teacher:
            raise InputError(f"{self.name} needs algo.teacher: a run, or your own policy as module:name.")
        super().check(spaces, network, num_envs)

    def expected_updates(self, total_steps: int, num_envs: int) -> float:
        return self.epochs * super().expected_updates(total_steps, num_envs)


class Distill(OnPolicy):
    settings: DistillSettings

    def __init__(self, settings: DistillSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.step = self.gradient_step(self.loss, self.optimizer)
        self.extensions.wants_teacher = lambda: True

    def update(self, rollout: Rollout) -> Tensors:
        self.extensions.before_update(rollout)
        sequences = self.sequences(self.compute_advantages(rollout, self.learning_reward(rollout)))
        with self.context.compiler.reusing(sequences):
            for _ in range(self.settings.epochs):
                for indices in self.minibatches(sequences):
                    self.step(sequences, indices)
        return self.diagnostics(sequences) | self.extensions.after_update()

    def loss(self, sequences: Samples, indices: Tensor) -> tuple[Tensor, Tensors]:
        """Return ‖μ(s) − a*‖², or −log π(a*|s) if the teacher's action a* is discrete, plus c (V(s) − R)²."""
        batch, (policy, value, *_) = self.evaluate_minibatch(sequences, indices)
        policy_loss = self.mean(imitation_loss(policy, batch.observation[TEACHER]), batch)
        value_loss = self.mean((value - batch.target) ** 2, batch)
        return self.combine(policy_loss, value_loss, policy, batch)
