"""SEAC."""

import numpy as np
import pytest
import torch
from harness import Parts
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


def test_seac_weights_anothers_step_by_the_ratio_of_the_policies():
    parts = Parts(
        "algo=seac env=toy_envs:Neighbours env.num_envs=1 algo.horizon=1 network.hidden=[] "
        "algo.shared_experience_coef=0.5"
    )
    network = parts.algorithm.network
    for parameter in network.parameters():
        parameter.data.zero_()
    network.head.logits.bias.data[:] = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
    rollout = parts.collect()._replace(
        action=torch.tensor([0, 1]).view(1, 1, 2, 1), reward=torch.tensor([[[1.0, 2.0]]])
    )
    _, metrics = parts.algorithm.loss(parts.compute_advantages(rollout), torch.arange(2))
    first, second = 0.5 * 0.2 / 0.6, 0.5 * 0.4 / 0.8
    assert metrics["loss/critic"].tolist() == pytest.approx([1 + first * 4, 4 + second * 1])
    expected = [-np.log(0.8) - first * 2 * np.log(0.2), -2 * np.log(0.6) - second * np.log(0.4)]
    assert metrics["loss/actor"].tolist() == pytest.approx(expected)


def test_seac_without_sharing_equals_iac_in_minibatches_too():
    line = "env=toy_envs:Leavers env.num_envs=2 algo.horizon=8 algo.batch_size=4"
    iac, seac = Parts(f"algo=iac {line}"), Parts(f"algo=seac algo.shared_experience_coef=0 {line}")
    iac.iterate(2), seac.iterate(2)
    assert_close(seac.weights(), iac.weights())
