"""network.image_features."""

import pytest
import torch
from harness import SMALL, Parts, slow, train
from torch.nn import functional as F

import rltrain
from rltrain.networks.encoders import PlainCNN, ProjectedCNN

CAMERA = "env=augment_envs:Camera env.ignore_keys=[map]"


@pytest.mark.parametrize(
    ("options", "features"),
    [("", 50), ("network.image_features=0", 0), ("env.ignore_keys=[joints]", 0), ("network=mlp", 0)],
)
def test_only_a_cnn_beside_a_vector_is_projected_by_default(options, features):
    parts = Parts(f"{SMALL['dqn']} {CAMERA} {options}")
    assert parts.plan.settings.network.image_features == features
    assert (parts.algorithm.q.encoder.size == 52) == bool(features)


def test_each_copy_projects_its_own_image():
    network = ProjectedCNN(PlainCNN((1, 5, 5), 2, None, small=True), 3, 2, None)
    images = torch.rand(4, 2, 5, 5)
    second = network.cnn(images, 1.0)[:, 32:].flatten(1)
    expected = F.layer_norm(F.linear(second, network.projection.weight[1], network.projection.bias[1]), (3,)).tanh()
    torch.testing.assert_close(network(images, 1.0)[:, 1], expected)


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_actor_does_not_train_the_encoder(name):
    algorithm = Parts(f"{SMALL[name]} {CAMERA} env.kwargs.continuous=true").algorithm
    encoder = set(algorithm.acting_encoder().parameters())
    assert encoder <= set(algorithm.critic_step.optimizer.parameters)
    assert encoder and not encoder & set(algorithm.actor_step.optimizer.parameters)


@pytest.mark.parametrize("name", ["sac", slow("ppo")])
def test_a_camera_policy_with_shifts_and_a_bonus_exports(name, cli):
    options = "env.kwargs.continuous=true algo.augment=shift algo.bonus=rnd total_steps=32 run_dir=r"
    train(f"{SMALL[name]} {CAMERA} {options}")
    assert cli("export r").code == 0 and rltrain.load("r")
