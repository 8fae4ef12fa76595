"""`algo.teacher` and `algo=distill`"""

import math
import shutil

import numpy as np
import pytest
import teacher_envs
import torch
from harness import ON_POLICY, SMALL, Parts, assert_resumes_exactly, rows, slow, summary, train
from toy_envs import Leavers

import rltrain
from rltrain.algorithms.extensions.teacher import TEACHER, imitation_loss
from rltrain.maths.distributions import Categorical, Gaussian, Joint, TanhGaussian

DISTILL = f"algo=distill {ON_POLICY} algo.batch_size=8 algo.epochs=1"
HIDDEN = "env=teacher_envs:Hidden algo.teacher=teacher_envs:with_coin"
MEMORY = "network=gru network.memory={size:4,sequence_length:2,burn_in:1}"


def greedy(run, x):
    return rltrain.load(run).act({"x": np.float32([x])}, deterministic=True).item()


def test_the_imitation_loss_by_hand():
    mean = torch.tensor([[0.5, -1.0]])
    choice = Categorical.from_logits(torch.tensor([[[0.0, math.log(3), 9.0]]]), torch.tensor([True, True, False]))
    assert imitation_loss(Gaussian(mean, mean), torch.tensor([[1.0, 1.0]])) == 4.25
    assert imitation_loss(TanhGaussian(mean, mean), mean.tanh()) == 0
    smoothed = 0.95 * math.log(4) + 0.05 * math.log(4 / 3)
    assert imitation_loss(choice, torch.tensor([[0]]), 0.1).item() == pytest.approx(smoothed)
    both = Joint((Gaussian(mean, mean), choice))
    assert imitation_loss(both, torch.tensor([[0.5, 0.0, 1.0]])).item() == pytest.approx(1 + math.log(4 / 3))


def test_a_student_learns_what_it_can_see_of_a_privileged_teacher():
    """The coin leaves a squared error of 1, which is 1/16 on the policy's scale."""
    train(f"algo=distill {HIDDEN} network.hidden=[16] total_steps=12000 log.every=2000 run_dir=r")
    assert [greedy("r", x) for x in (-0.8, 0, 0.8)] == pytest.approx([-0.8, 0, 0.8], abs=0.12)
    assert 16 * rows("r")[-1]["loss/actor"] == pytest.approx(1, abs=0.06)


def test_the_student_acts_and_the_teacher_labels_the_states_that_it_reaches():
    parts = Parts(f"{DISTILL} {HIDDEN}")
    rollout = parts.collect()
    seen = rollout.observation
    torch.testing.assert_close(4 * seen[TEACHER], seen["observation.x"] + seen["observation.privileged"])
    torch.testing.assert_close(rollout.reward, -(4 * rollout.action[..., 0] - 2).abs())


def test_a_recurrent_student_learns_from_a_teacher_that_keeps_state_for_each_env():
    task = "env=toy_envs:Recall env.kwargs.length=3 algo.teacher=teacher_envs:Remembers eval.episodes=20"
    assert (
        train(f"algo=distill {task} network=gru network.memory.size=8 network.hidden=[8] total_steps=6000")["score"]
        == 1
    )


def test_ppo_first_follows_its_teacher_and_then_passes_it(monkeypatch):
    calls = []
    monkeypatch.setattr(teacher_envs, "with_coin", lambda observation: calls.append(1) or -2)
    line = f"algo=ppo {HIDDEN} network.hidden=[8] algo.lr=0.01 algo.teacher_coef=20"
    line += " algo.epochs=3 total_steps=10240 env.backend=sync run_dir=r"
    train(f"{line} stop_at_step=1536")
    assert greedy("r", 0) < -1
    train(line)
    assert greedy("r", 0) == pytest.approx(2, abs=0.4) and 2048 <= len(calls) < 4096


@pytest.mark.parametrize("algo", ["sac", "dqn"])
def test_with_replay_the_teacher_plays_first_and_its_steps_are_the_demonstrations(algo):
    parts = Parts(f"{SMALL[algo]} env=toy_envs:Recall algo.teacher=teacher_envs:Remembers algo.teacher_steps=40")
    parts.iterate(300)
    replay = parts.algorithm.replay
    shown, own = (each.read("reward", each.indices(each.oldest, each.written)) for each in replay.storages()[::-1])
    assert len(shown) == 40 and shown.sum() > 0 and (shown >= 0).all() and len(own) == 100
    assert parts.collector.act is parts.collector.learner_act


def test_a_trained_teacher_reads_its_own_frames_normaliser_and_the_students_action():
    env = "env=Pendulum env.max_episode_steps=5"
    train(f"{SMALL['ppo']} {env} {MEMORY} algo.lr=0.05 eval.deterministic=true total_steps=64 run_dir=teacher")
    parts = Parts(f"{DISTILL} {env} algo.teacher=teacher wrappers.frame_stack.frames=3")
    rollout = parts.collect()
    policy = rltrain.load("teacher")
    for step in range(8):
        label = policy.act(rollout.observation["observation"][step, 0, 0, -3:].numpy())
        assert label / 2 == pytest.approx(rollout.observation[TEACHER][step, 0, 0].numpy(), abs=1e-5)
        policy._state["previous_action"] = rollout.action[step, :1].clamp(-1, 1)
        if rollout.done[step, 0]:
            policy.reset()


def test_a_student_stands_alone_and_a_changed_teacher_is_named(cli):
    train(f"{SMALL['ppo']} total_steps=16 run_dir=teacher")
    before = summary("teacher")["weights_sha256"]
    train(f"{DISTILL} algo.teacher=teacher total_steps=64 stop_at_step=16 run_dir=r")
    assert rltrain.load("teacher") and summary("teacher")["weights_sha256"] == before
    shutil.move("teacher", "moved")
    assert cli("eval r").code == 0 and rltrain.load("r").act(np.zeros(4)) in (0, 1)
    assert "teacher is not a run folder" in cli("resume r").err
    assert "not bit-exact" not in cli("resume r algo.teacher=moved stop_at_step=32").out
    cli("resume moved total_steps=32")
    assert "the teacher's weights have changed" in cli("resume r").out


@pytest.mark.parametrize(
    "line",
    [
        f"{SMALL['ppo']} algo.teacher=teacher_envs:Alternates algo.teacher_span=0.8",
        slow(f"{DISTILL} algo.teacher=teacher_envs:Alternates env.backend=async threads=2"),
        f"{SMALL['dqn']} {MEMORY} algo.teacher=teacher algo.teacher_steps=96",
        f"{DISTILL} env=policy_envs:SavedMarkets algo.teacher=teacher_envs:Counts",
    ],
    ids=["scripted", "in workers", "recurrent run", "simulator"],
)
def test_it_resumes_exactly_while_the_teacher_is_at_work(line, capsys):
    if "teacher=teacher " in line:
        train(f"{SMALL['ppo']} {MEMORY} eval.deterministic=false total_steps=16 run_dir=teacher")
    assert_resumes_exactly(line, capsys)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_resume_can_go_on_without_the_teacher(algo, cli, monkeypatch):
    train(f"{SMALL[algo]} algo.teacher=teacher_envs:answers_the_cue total_steps=480 stop_at_step=32 run_dir=r")
    monkeypatch.delattr(teacher_envs, "answers_the_cue")
    for keys, step in (("algo.teacher=null", 48), ("", 64)):
        assert not cli(f"resume r {keys} stop_at_step={step}").err and summary("r")["steps"] == step
    assert "begin a new run" in cli("resume r algo.teacher=random").err


def test_a_simulators_teacher_whose_state_cannot_be_saved_says_so(cli):
    train(
        f"{DISTILL} env=policy_envs:SavedMarkets algo.teacher=teacher_envs:CountsUnsaved"
        " total_steps=32 stop_at_step=16 run_dir=r"
    )
    assert "CountsUnsaved has reset, but no state_dict" in cli("resume r").out


def test_a_team_has_a_teacher_and_so_does_a_script():
    arguments = (
        *DISTILL.split(),
        "env=toy_envs:Leavers",
        "total_steps=400",
        "threads=1",
        "run_dir=r",
        "algo.lr=0.03",
        "network.agent_embedding=4",
    )
    rltrain.train(*arguments, config={"algo": {"teacher": lambda seen: {agent: int(agent == "a") for agent in seen}}})
    policy = rltrain.load("r")
    observations, _ = Leavers().reset()
    assert policy.act(observations, deterministic=True) == {"a": 1, "b": 0}


def test_what_cannot_work_is_refused(cli, monkeypatch, tmp_path):
    train(f"{SMALL['ppo']} env=Pendulum total_steps=16 run_dir=swing")
    train(f"{SMALL['ppo']} wrappers.frame_stack.frames=2 total_steps=16 run_dir=stacked")
    assert "needs algo.teacher" in cli("algo=distill env=CartPole").err
    assert "is for ppo" in cli("algo=pqn env=CartPole algo.teacher=random").err
    assert "swing does not fit" in cli("algo=ppo env=CartPole algo.teacher=swing").err
    assert "2 stacked frames" in cli("algo=ppo env=CartPole algo.teacher=stacked").err
    assert "begin a new run" in cli("resume swing algo.teacher=random").err
    train(f"{DISTILL} algo.teacher=teacher_envs:answers_the_cue total_steps=16 run_dir=theirs")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "answers_the_cue" in cli("resume theirs total_steps=32").err and cli("eval theirs").code == 0
