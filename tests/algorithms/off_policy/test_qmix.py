"""QMIX."""

import math

import pytest
import torch
from by_hand import linear, set_layer
from harness import Parts, train
from pytest import approx
from test_vdn import TWO_STEP, team_batch, with_values


def test_weights_are_made_positive_and_biases_are_not_and_the_target_has_its_own_mixer_and_state():
    qmix = with_values(linear("qmix", agents=2, mixing_width=1, hypernetwork_hidden=[]))
    set_layer(qmix.mixer.first_weights.output, [[-1.0, 0], [0, 1]])  # at the state (1, 2): |W₁| = (1, 2)
    set_layer(qmix.mixer.bias, bias=-1)
    set_layer(qmix.mixer.second_weights.output, bias=-3)
    set_layer(qmix.mixer.value.output, bias=-5)
    set_layer(qmix.target_mixer.first_weights.output, [[1.0, 0], [0, 1]])  # at the next state (3, −4): (3, 4)
    set_layer(qmix.target_mixer.second_weights.output, bias=0.1)
    _, outputs = qmix.loss(team_batch(), None)
    team_q = 3 * (math.exp(1 * 1 + 2 * -2 - 1) - 1) - 5
    assert outputs["error"].item() == approx(team_q - (1 + 0.5 * 0.1 * (3 * 13 + 4 * 16)))


@pytest.mark.parametrize(("env", "inputs"), [("Leavers", 1), ("Neighbours env.kwargs.agents=3", 3)])
def test_the_mixer_reads_the_envs_state_or_else_all_observations_and_rises_with_every_agent(env, inputs):
    parts = Parts(f"algo=qmix env=toy_envs:{env} algo.warmup_steps=0 algo.updates_per_step=1 algo.batch_size=4")
    mixer = parts.algorithm.mixer
    observation = {name: field.flatten(0, 1) for name, field in parts.collect(4).observation.items()}
    q = torch.randn(4, parts.plan.spaces.num_agents, requires_grad=True)
    assert mixer.bias.weight.shape[-1] == inputs and (torch.autograd.grad(mixer(q, observation).sum(), q)[0] > 0).all()
    before = mixer.bias.bias.clone()
    parts.iterate()
    assert not mixer.bias.bias.equal(before) and parts.algorithm.target_mixer.bias.bias.equal(before)


def test_qmix_finds_the_better_game():
    assert train(f"algo=qmix preset=plain {TWO_STEP}")["eval_return"] == 8
