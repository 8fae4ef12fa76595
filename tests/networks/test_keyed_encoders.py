"""A user's encoder that reads the observation by key, scores entities, or holds a pretrained backbone."""

import numpy as np
import pytest
import torch
from entity_envs import Camera, Pretrained, backbone
from gymnasium.spaces import GraphInstance
from harness import SMALL, Parts, assert_resumes_exactly, slow, train
from torch import nn

from rltrain.errors import InputError
from rltrain.runtime.transfers import HOST, to_device

AUCTION = "env=entity_envs:Auction env.backend=sync"
CAMERA = "env=entity_envs:Camera env.backend=sync"


class Spy(nn.Module):
    by_key = True

    def __init__(self, shapes, rows=None):
        super().__init__()
        Spy.shapes, self.rows = shapes, rows

    def forward(self, inputs):
        Spy.inputs = inputs
        features = torch.zeros(len(next(iter(inputs.values()))), 1)
        return (features, inputs[self.rows]) if self.rows else features


def inputs_for(line, observation):
    algorithm = Parts(f"{SMALL['ppo']} network={__name__}:Spy wrappers=none {line}").algorithm
    batch = algorithm.spaces.blank(1)
    algorithm.spaces.write([observation], [{}], batch, 0)
    algorithm.act(to_device(batch, HOST), {}, None)
    assert Spy.shapes == {key: value.shape[1:] for key, value in Spy.inputs.items()}
    return {key: value[0] for key, value in Spy.inputs.items()}


def test_it_gets_each_key_in_its_own_shape():
    observation, _ = Camera().reset(seed=0)
    inputs = inputs_for(CAMERA, observation)
    assert inputs.keys() == {"camera", "arm.joints", "arm.tool"}
    assert np.allclose(inputs["camera"], observation["camera"].transpose(2, 0, 1) / 255)
    assert inputs["arm.joints"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert inputs["arm.tool"].dtype == torch.int64 and inputs["arm.tool"].tolist() == 3
    assert inputs_for(f"{CAMERA} network.actor_keys=[arm.tool] network.critic_keys=[arm.tool]", observation).keys() == {
        "arm.tool"
    }


def test_it_gets_a_graph_with_its_masks():
    graph = GraphInstance(np.array([[1, 2], [3, 4]]), np.array([[0.5]]), np.array([[1, 0]]))
    line = f"{AUCTION} env.kwargs={{form:graph,slots:3}} env.max_edges=2 network.kwargs.rows=observation"
    assert {key: value.tolist() for key, value in inputs_for(line, graph).items()} == {
        "observation": [[1, 2], [3, 4], [0, 0]],
        "observation_mask": [True, True, False],
        "observation_edges": [[0.5], [0]],
        "observation_edge_links": [[1, 0], [0, 0]],
        "observation_edge_mask": [True, False],
        "action_mask": [True, True, False],
    }


@pytest.mark.parametrize("algo", ["algo=ppo algo.horizon=16 algo.epochs=4", slow("algo=dqn algo.warmup_steps=200")])
def test_its_features_for_each_entity_learn_to_pick(algo):
    line = f"{algo} {AUCTION} network=entity_envs:Scorer network.picks=lots network.hidden=[16] algo.lr=5e-3"
    summary = train(f"{line} total_steps=2000 env.kwargs.slots=4 eval.episodes=40 eval.deterministic=true")
    assert summary["eval_return"] > 2.6  # the best policy earns 3, and a random one 1.8


def test_agents_with_their_own_weights_score_entities():
    line = f"{SMALL['iac']} env=entity_envs:Auctions network=entity_envs:Scorer network.picks=lots total_steps=32"
    assert train(line)["eval_return"] > 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"network={__name__}:Spy network.picks=lots", r"must return a pair: .* \[batch, 5, features\]"),
        (f"network={__name__}:Spy network.kwargs.rows=lots", "Name their key with network.picks"),
        ("network=torch.nn:Identity network.picks=lots", "by_key = True"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        Parts(f"{SMALL['ppo']} {AUCTION} {line}")


@pytest.fixture
def saved():
    torch.save(weights := backbone().state_dict(), "backbone.pt")
    Pretrained.builds = 0
    return weights


def backbones(algorithm):
    return [module.backbone for module in algorithm.modules() if isinstance(module, Pretrained)]


@pytest.mark.parametrize(
    "freezing", ["", "network.kwargs.frozen=true", "network.freeze=[encoder]", "network.freeze=[backbone]"]
)
@pytest.mark.parametrize("line", [SMALL["ppo"], f"{SMALL['ppo']} algo.share_torso=false", SMALL["dqn"]])
def test_a_pretrained_backbone_is_built_once_and_is_frozen_or_fine_tuned(line, freezing, saved):
    parts = Parts(f"{line} {CAMERA} network=entity_envs:Pretrained {freezing}")
    assert Pretrained.builds == 1 and len(backbones(parts.algorithm)) == (1 if line == SMALL["ppo"] else 2)
    parts.iterate(8)
    for name in ("0.weight", "1.running_mean"):
        assert torch.equal(backbones(parts.algorithm)[0].state_dict()[name], saved[name]) == bool(freezing)


def test_networks_share_a_backbones_frozen_weights_and_no_others(saved):
    line = f"{SMALL['ppo']} algo.share_torso=false {CAMERA} network=entity_envs:Pretrained network.kwargs.frozen=true"
    actor, critic = (module for module in Parts(line).algorithm.modules() if isinstance(module, Pretrained))
    assert actor.backbone[0].weight is critic.backbone[0].weight and actor.tool.weight is not critic.tool.weight


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["", "algo.share_torso=false network.kwargs.frozen=true"])
def test_a_pretrained_backbone_resumes_exactly_and_exports(keys, saved, capsys, cli):
    assert_resumes_exactly(f"{SMALL['ppo']} {CAMERA} network=entity_envs:Pretrained {keys}", capsys)
    result = cli("export whole trust=true")
    assert result.code == 0 and "observation.arm.tool" in result.out, result.err
