"""Advantage actor-critic: the synchronous form of Mnih et al. 2016, "Asynchronous Methods for Deep RL".

With several agents it is SNAC (`share_weights`) or IAC (not), of Christianos et al. 2020.
"""

from torch import Tensor

from rltrain.algorithms.base import Context
from rltrain.algorithms.on_policy.base import OnPolicy, OnPolicySettings, Samples
from rltrain.algorithms.settings import Optimizer
from rltrain.data.rollout import Rollout
from rltrain.maths.trees import Tensors
from rltrain.schema import Count, Fraction, Positive


class A2CSettings(OnPolicySettings):
    lr: Positive = 7e-4
    optimizer: Optimizer = "rmsprop"
    horizon: Count = 5
    gae_lambda: Fraction = 1.0
    normalize_advantage: bool = False


class A2C(OnPolicy):
    settings: A2CSettings

    def __init__(self, settings: A2CSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.step = self.gradient_step(self.loss, self.optimizer)

    def update(self, rollout: Rollout) -> Tensors:
        self.extensions.before_update(rollout)
        reward = self.learning_reward(rollout)
        sequences = self.sequences(self.compute_advantages(rollout, reward))
        for indices in self.minibatches(sequences):
            self.step(sequences, indices)
        return self.diagnostics(sequences) | self.extensions.after_update()

    def loss(self, sequences: Samples, indices: Tensor) -> tuple[Tensor, Tensors]:
        """Return the actor-critic loss, −Â log π(a|s) + c₁ (V(s) − R)² − c₂ H(π).

        `sequences` is [steps, sequences, agents, ...], and `indices` [batch] picks the minibatch.
        """
        batch, (policy, value, *_) = self.evaluate_minibatch(sequences, indices)
        policy_loss = self.mean(-batch.advantage * policy.log_prob(batch.action), batch)
        value_loss = self.mean((value - batch.target) ** 2, batch)
        return self.combine(policy_loss, value_loss, policy, batch)
