"""What a user's subclass assigns or returns is used, or refused with the remedy."""

import pytest
import torch
from harness import SMALL, Parts, train

from rltrain.algorithms import DQN, PPO
from rltrain.errors import InputError, RunError

LINE = f"{SMALL['ppo']} env=toy_envs:Match env.backend=sync preset=plain"


class OwnLogs(PPO):
    def loss(self, *arguments):
        loss, _ = super().loss(*arguments)
        return loss, {"loss/mine": loss}


class NoErrors(DQN):
    def loss(self, *arguments):
        return super().loss(*arguments)[0], {}


class NeverSteps(PPO):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.adam = torch.optim.Adam(self.parameters())


@pytest.mark.parametrize(
    ("name", "make", "remedy"),
    [
        ("optimizer", lambda ppo: torch.optim.SGD(ppo.parameters()), "algo.optimizer"),
        ("lr", lambda ppo: 0.1, r"lr.fill_\(value\)"),
        ("entropy_coef", lambda ppo: torch.ones(()), "in place"),
        ("loss", lambda ppo: print, "Override loss"),
        ("network", lambda ppo: torch.nn.Linear(1, 1), "build_networks"),
        ("settings", lambda ppo: ppo.settings.model_copy(update={"lr": 1.0}), "in the config"),
        ("steps", lambda ppo: 5, "another name"),
    ],
)
def test_an_assignment_that_training_would_ignore_is_refused(name, make, remedy):
    ppo = Parts(LINE).algorithm
    with pytest.raises(InputError, match=f"PPO.{name} cannot be assigned.*{remedy}"):
        setattr(ppo, name, make(ppo))


def test_an_assignment_that_takes_effect_is_allowed():
    ppo = Parts(f"{LINE} algo.lr=0.5 algo.lr_schedule=linear").algorithm
    ppo.lr = ppo.schedule("lr", span=0.5)
    ppo.advance(25, 100)
    ppo.lr *= 0.5
    assert ppo.optimizer.lr == 0.125


def test_a_torch_optimiser_that_nothing_steps_is_named(capsys):
    train(f"{LINE} algo.kind={__name__}:NeverSteps total_steps=16")
    assert "NeverSteps.adam is a torch optimiser, which rltrain never steps" in capsys.readouterr().out


@pytest.mark.parametrize(("target_kl", "steps"), [("null", 4), ("1e-12", 1), ("1e3", 4)])
def test_a_loss_that_returns_only_its_own_logs_trains(target_kl, steps):
    parts = Parts(f"{LINE} algo.kind={__name__}:OwnLogs algo.lr=0.01 algo.target_kl={target_kl}")
    with torch.no_grad():
        parts.learner.learn(parts.collect())
    assert parts.algorithm.step.calls == steps and "loss/mine" in parts.learner.report()


def test_an_entry_that_the_algorithm_needs_is_named():
    with pytest.raises(RunError, match=r'^NoErrors.loss must return "error"[^\n]*$'):
        train(f"{SMALL['dqn']} env=CartPole algo.kind={__name__}:NoErrors total_steps=32")
