"""Behaviour cloning, and what offline algorithms share."""

import math

import numpy as np
import pytest
import torch
from by_hand import HALF_LOG_2PI, LINE, linear, log, set_layer
from harness import Parts, rows, train
from pytest import approx
from recipes import write_dataset
from toy_envs import Counter, Match

import rltrain

BC = "algo=bc algo.demonstrations=shown network.hidden=[] algo.lr=0.1"


def test_the_loss_is_the_negative_log_likelihood_of_present_agents():
    bc = linear("bc", agents=2)
    set_layer(bc.head.logits, bias=log(0.75, 0.25))
    observation = {"observation": torch.zeros(3, 2, 1), "alive": torch.tensor([[1, 1], [1, 1], [0, 0]]).bool()}
    assert bc.loss(observation, torch.tensor([0, 0, 0, 1, 1, 1]).view(3, 2, 1))[0].item() == approx(0.562, abs=1e-3)

    bc = linear("bc", LINE)
    bc.head.log_std.data.fill_(math.log(0.5))
    loss, _ = bc.loss({"observation": torch.zeros(1, 1, 1)}, torch.ones(1, 1, 1))
    assert loss.item() == approx(2 + math.log(0.5) + HALF_LOG_2PI)


def test_it_learns_the_share_of_each_label():
    write_dataset("shown", Match(), [([0, 0], [int(number == 3)], [0.0]) for number in range(4)])
    train(f"{BC} env=toy_envs:Match total_steps=200 run_dir=r")
    assert rows("r")[-1]["loss/actor"] == approx(0.562, abs=0.02)


def test_it_learns_actions_in_the_envs_units_from_the_observation_before_them_and_keeps_its_normaliser():
    episode = [[1000.0], [1001], [1002], [1003]], [[-1.0], [0], [1]], [0.0] * 3
    write_dataset("shown", Counter(continuous=True), [tuple(map(np.float32, episode))])
    line = "env=toy_envs:Counter env.kwargs.continuous=true +wrappers.normalize_observation={}"
    train(f"{BC} {line} algo.lr=0.02 total_steps=300 run_dir=r")
    policy = rltrain.load("r")
    assert [policy.act([1000.0 + step]).item() for step in range(3)] == approx([-1, 0, 1], abs=0.05)


def test_whole_episodes_are_held_out_and_several_datasets_are_joined():
    for name, numbers in (("shown", range(6)), ("more", range(6, 10))):
        write_dataset(name, Counter(), [(np.full((4, 1), each, "f"), [0] * 3, [0.0] * 3) for each in numbers])
    line = f"{BC} env=toy_envs:Counter algo.demonstrations=[shown,more] algo.validation_share=0.3"
    bc = Parts(line).algorithm
    trained, held = (bc.sample(each)[0]["observation"].unique().tolist() for each in (bc.trained_on, bc.held_out))
    assert (len(trained), len(held), sorted(trained + held)) == (7, 3, list(range(10)))


@pytest.fixture
def shown():
    write_dataset("shown", Counter(), [(np.zeros((2, 1), "f"), [0], [0.0])] * 10)


def test_a_step_is_a_gradient_step_and_only_evaluation_steps_the_env(shown, monkeypatch, capsys):
    steps, step = [], Counter.step
    monkeypatch.setattr(Counter, "step", lambda *arguments: steps.append("env") or step(*arguments))
    monkeypatch.setattr("rltrain.algorithms.offline.bc.BC.learn", lambda _: steps.append("gradient"))
    line = "env=toy_envs:Counter env.backend=sync total_steps=400 log.every=100 eval.every=200 eval.episodes=1"
    # Without a random baseline or any trial steps, only the evaluations are left.
    train(f"{BC} {line} env.replay_actions=false eval.deterministic=true run_dir=r")
    assert steps == (["gradient"] * 200 + ["env"] * 3) * 2 and "400 gradient steps" in capsys.readouterr().out
    assert [(row["step"], "loss/validation" in row) for row in rows("r")] == [(100 * n, True) for n in (1, 2, 3, 4)]


def test_a_resume_says_when_the_dataset_has_changed(shown, cli):
    import minari

    train(f"{BC} env=toy_envs:Counter total_steps=200 stop_at_step=100 run_dir=r")
    minari.delete_dataset("shown-v0")
    write_dataset("shown", Counter(), [(np.zeros((2, 1), "f"), [1], [0.0])] * 10)
    assert "not bit-exact: the demonstrations have changed" in cli("resume r").out
