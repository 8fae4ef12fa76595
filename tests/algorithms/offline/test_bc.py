"""Behaviour cloning, and what offline algorithms share."""

import math

import numpy as np
import pytest
import torch
from by_hand import HALF_LOG_2PI, LINE, linear, log, set_layer
from harness import Parts, assert_resumes_exactly, rows, train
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


RECURRENT = "algo=bc algo.demonstrations=shown env=toy_envs:Counter network=gru network.hidden=[8] algo.batch_size=32"


def write_recall(length):
    """Only the first observation shows the action that the demonstrator takes at every step."""
    cues = [0, 1] * 5
    first = [np.float32([[2 * cue - 1]] + [[0]] * length) for cue in cues]
    write_dataset("shown", Counter(), [(seen, [cue] * length, [0.0] * length) for seen, cue in zip(first, cues)])


def test_a_recurrent_network_remembers_for_longer_than_one_sequence():
    write_recall(12)
    budget = "algo.lr=0.02 algo.horizon=20 total_steps=160"
    train(f"{RECURRENT} network.memory={{size:8,sequence_length:4}} {budget} run_dir=r")
    policy = rltrain.load("r")
    for cue in (0, 1):
        policy.reset()
        assert [policy.act([seen], deterministic=True) for seen in [2.0 * cue - 1] + [0.0] * 11] == [cue] * 12


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@torch.no_grad()
def test_a_window_has_the_features_of_acting_from_its_episodes_start_and_every_step_is_as_likely(cell):
    lengths = [7, 2, 4]
    numbers = np.split(np.arange(16, dtype="f")[:, None], np.cumsum(np.add(lengths, 1))[:-1])
    write_dataset("shown", Counter(), [(each, np.arange(n) % 2, [0.0] * n) for each, n in zip(numbers, lengths)])
    memory = f"network.memory={{cell:{cell},size:4,sequence_length:3}} algo.reads_previous_action=true"
    bc = Parts(f"{RECURRENT} {memory} algo.validation_share=0 algo.batch_size=6000").algorithm
    expected = torch.zeros(16, 4)
    for episode in numbers:
        state = bc.initial_state(1)
        for step, seen in enumerate(torch.tensor(episode[:-1])):
            features, hidden = bc.features({"observation": seen.view(1, 1, 1)}, state)
            expected[int(seen)] = features
            state = {"actor": hidden, "previous_action": torch.eye(2)[step % 2].view(1, 1, 2)}

    observation, _ = bc.sample(bc.windows_of(bc.trained_on, 1))
    history = observation["history"]
    drawn = observation["observation"].flatten().long()[history.valid]
    torch.testing.assert_close(bc.unroll(history)[0].flatten(0, 2)[history.valid], expected[drawn])
    counts = drawn.unique(return_counts=True)[1]
    assert counts.tolist() == approx([len(drawn) / 13] * 13, rel=0.2)


def test_a_recurrent_run_resumes_exactly(capsys):
    write_recall(6)
    line = f"{RECURRENT} network.memory={{size:4,sequence_length:2}} algo.batch_size=4 algo.horizon=4"
    assert_resumes_exactly(line, capsys, total=64, saved=32, killed=48)
