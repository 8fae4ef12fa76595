"""The log holds what training did: across a resume, and whoever writes to a scheduled value."""

import pytest
from harness import QUICK, SMALL, request, rows, slow, train

import rltrain
from rltrain.algorithms import PPO
from rltrain.training.launch import launch
from rltrain.training.start import Caller

PPO_LINE = f"{SMALL['ppo']} env=toy_envs:Match env.backend=sync preset=plain"
LINEAR = f"{PPO_LINE} total_steps=64 log.every=16 algo.lr=0.4 algo.lr_schedule=linear run_dir=r"


class Zeroes(rltrain.Callback):
    def on_rollout(self, run, rollout):
        run.algorithm.lr.data.zero_()


class WritesBefore(PPO):
    def update(self, rollout):
        self.lr.mul_(0.5)
        return super().update(rollout)


class WritesAfter(PPO):
    def update(self, rollout):
        logs = super().update(rollout)
        self.lr.zero_()
        return logs


class LogsMore(PPO):
    def loss(self, *arguments):
        loss, logs = super().loss(*arguments)
        return loss, {"loss/seven": 0 * loss + 7} | logs if self.steps >= 32 else logs


def rates():
    return [row["train/lr"] for row in rows("r")]


@pytest.mark.parametrize(("schedule", "used"), [("linear", [0.4, 0.3, 0.2, 0.1]), ("constant", [0.4, 0, 0, 0])])
def test_the_rate_that_was_used_is_logged_when_a_callback_writes_to_it(schedule, used, capsys):
    launch(request(f"{QUICK} {LINEAR} algo.lr_schedule={schedule}"), Caller("python", callbacks=[Zeroes()]))
    assert rates() == pytest.approx(used)
    assert capsys.readouterr().out.count("its schedule sets back") == (schedule == "linear")


@pytest.mark.parametrize(("kind", "share"), [("WritesBefore", 0.5), ("WritesAfter", 1)])
def test_the_rate_that_was_used_is_logged_when_a_subclass_writes_to_it(kind, share, capsys):
    train(f"{LINEAR} algo.kind={__name__}:{kind}")
    assert rates() == pytest.approx([share * rate for rate in (0.4, 0.3, 0.2, 0.1)])
    assert capsys.readouterr().out.count(f"{kind}.update changed lr") == 1


@pytest.mark.parametrize(
    "line",
    [
        f"{SMALL['ppo']} env=CartPole algo.lr_schedule=adaptive",
        f"{SMALL['td3']} env=Pendulum eval.max_steps=5",
        slow(f"{SMALL['sil']} env=CartPole"),
        slow(f"{SMALL['rainbow']} env=CartPole"),
        slow(f"{SMALL['qmix']} env=toy_envs:Neighbours"),
        slow(f"{SMALL['sac']} env=Pendulum eval.max_steps=5"),
    ],
)
def test_a_resumed_run_logs_the_rows_of_an_unbroken_one(line):
    line += " total_steps=96 log.every=48"
    train(f"{line} run_dir=whole")
    for stop in (32, 80, "null"):
        train(f"{line} stop_at_step={stop} run_dir=resumed")
    whole, resumed = (
        [{tag: value for tag, value in row.items() if not tag.startswith("time/")} for row in rows(name)]
        for name in ("whole", "resumed")
    )
    assert resumed == whole and "loss/critic" in whole[0]


def test_a_loss_that_logs_other_tags_after_a_resume_does_not_mix_them_up():
    line = f"{PPO_LINE} algo.kind={__name__}:LogsMore total_steps=64 log.every=64 run_dir=r"
    train(f"{line} stop_at_step=32")
    train(f"{line} stop_at_step=null")
    assert rows("r")[0]["loss/seven"] == pytest.approx(7)
