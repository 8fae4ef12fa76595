"""The critic that sees every agent."""

import numpy as np
import pytest
import torch
from harness import Parts
from torch.testing import assert_close

from rltrain.maths.trees import take


@pytest.mark.parametrize(("algo", "predicts"), [("mappo", True), ("ippo", False)])
def test_only_a_central_critic_predicts_what_another_agent_sees(algo, predicts):
    parts = Parts(f"algo={algo} env=toy_envs:Neighbours algo.horizon=8 algo.epochs=5 algo.lr=3e-3 network.hidden=[16]")
    explained = parts.iterate(25)["train/explained_variance"]
    assert explained > 0.9 if predicts else explained < 0.2


def test_the_central_critic_is_symmetric_and_ignores_absent_agents():
    network = Parts("algo=mappo env=toy_envs:Neighbours env.kwargs.agents=4 preset=plain").algorithm.network
    observation = {
        "observation": torch.randn(1, 5, 4, 1),
        "alive": torch.tensor([True, True, False, True]).expand(1, 5, 4),
    }
    value, order = network(observation, {}).value, [3, 0, 2, 1]
    assert_close(network(take(observation, np.s_[:, :, order]), {}).value, value[:, :, order])
    for agent, matters in ((2, False), (3, True)):
        observation["observation"][:, :, agent] += 1
        assert network(observation, {}).value[..., 0].allclose(value[..., 0]) != matters
