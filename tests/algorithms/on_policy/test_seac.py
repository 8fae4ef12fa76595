"""SEAC."""

import math

import pytest
import torch
from by_hand import entropy_of, gradient, linear, log, rollout_of, set_layer
from harness import Parts
from pytest import approx
from torch.testing import assert_close


@pytest.mark.parametrize("network", ["mlp", "gru"])
def test_seac_without_shared_experience_is_iac(network):
    def weights(algo):
        parts = Parts(f"algo={algo} network={network} env=toy_envs:Leavers env.num_envs=2 algo.horizon=3")
        parts.iterate(4)
        return parts.weights()

    independent = weights("iac")
    assert_close(weights("seac algo.shared_experience_coef=0"), independent, atol=2e-5, rtol=0)
    assert not weights("seac").allclose(independent, atol=1e-3)


def test_seac_without_sharing_equals_iac_in_minibatches_too():
    line = "env=toy_envs:Leavers env.num_envs=2 algo.horizon=8 algo.batch_size=4"
    iac, seac = Parts(f"algo=iac {line}"), Parts(f"algo=seac algo.shared_experience_coef=0 {line}")
    iac.iterate(2), seac.iterate(2)
    assert_close(seac.weights(), iac.weights())


def test_the_loss_with_every_term():
    """Two envs of two agents. The second agent is absent from the second env."""
    seac = linear("seac", agents=2, shared_experience_coef=0.5, value_coef=0.3, entropy_coef=0.2)
    set_layer(seac.network.head.logits, bias=[log(0.8, 0.2), log(0.4, 0.6)])
    set_layer(seac.network.value_head, bias=[[1], [-1]])
    observation = {"observation": torch.zeros(1, 2, 2, 1), "alive": torch.tensor([[[True, True], [True, False]]])}
    action = torch.tensor([[0, 1], [1, 0]]).view(1, 2, 2, 1)
    reward = torch.tensor([[[3.0, 5], [2, 99]]])
    rollout = rollout_of(observation, action, reward, terminated=torch.ones(1, 2, 2).bool())
    with torch.no_grad():
        samples = seac.compute_advantages(rollout, reward)
    loss, outputs = seac.loss(samples, torch.arange(4))

    # For each learner and step: its weight, the learner's advantage r − V, and its probability of the action.
    first = [(1, 2, 0.8), (1, 1, 0.2), (0.5 * 0.2 / 0.6, 4, 0.2)]
    second = [(1, 6, 0.6), (0.5 * 0.4 / 0.8, 4, 0.4), (0.5 * 0.6 / 0.2, 3, 0.6)]
    for learner, (steps, own, policy) in enumerate([(first, 2, (0.8, 0.2)), (second, 1, (0.4, 0.6))]):
        actor = sum(-weight * advantage * math.log(chance) for weight, advantage, chance in steps) / own
        critic = sum(weight * advantage**2 for weight, advantage, _ in steps) / own
        assert [outputs[tag][learner].item() for tag in ("loss/actor", "loss/critic")] == approx([actor, critic])
        assert loss[learner].item() == approx(actor + 0.3 * critic - 0.2 * entropy_of(*policy))
    assert outputs["train/importance_weight"].item() == approx((0.2 / 0.6 + 0.4 / 0.8 + 0.6 / 0.2) / 3)
    assert gradient(outputs["loss/critic"], seac.network.head.logits.bias) == [0] * 4  # the weights are held fixed


def test_a_learner_whose_own_agent_is_absent_still_has_a_finite_loss():
    seac = linear("seac", agents=2)
    observation = {"observation": torch.zeros(1, 1, 2, 1), "alive": torch.tensor([[[True, False]]])}
    rollout = rollout_of(observation, torch.zeros(1, 1, 2, 1).long(), torch.full((1, 1, 2), 3.0))
    _, outputs = seac.loss(seac.compute_advantages(rollout, rollout.reward), torch.arange(2))
    assert outputs["loss/critic"].tolist() == [9, 9] and outputs["train/importance_weight"] == 1
