"""Weight decay, the warm-up and optimisers given as module:Class, against torch's own."""

import copy

import pytest
import torch
from harness import QUICK, SMALL, Parts, assert_resumes_exactly, request, rows, slow, start_ranks, summary, train
from pytest import approx
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.testing import assert_close

import rltrain
from rltrain import algorithms
from rltrain.config.trust import actions_to_evaluate, actions_to_train
from rltrain.errors import InputError

PPO = f"{SMALL['ppo']} env=Pendulum preset=plain"
SGD = "algo.optimizer=torch.optim:SGD algo.optimizer_kwargs.momentum=0.9"


class AssignsData(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data = weight.data - group["lr"] * weight.grad


@pytest.mark.parametrize(
    ("keys", "torchs", "options", "decay"),
    [
        ("algo.optimizer=adamw", torch.optim.AdamW, {"eps": 1e-5}, 0.01),
        ("algo.weight_decay=2", torch.optim.AdamW, {"eps": 1e-5}, 2),
        ("algo.optimizer=torch.optim:AdamW algo.weight_decay=2", torch.optim.AdamW, {}, 2),
        (SGD, torch.optim.SGD, {"momentum": 0.9}, 0),
        (f"algo.optimizer={__name__}:AssignsData", torch.optim.SGD, {}, 0),
    ],
)
def test_decay_and_warm_up_equal_torchs_optimiser_and_scheduler(keys, torchs, options, decay):
    rates = "algo.lr=0.05 algo.critic_lr=0.1 algo.lr_warmup_steps=64 algo.lr_schedule=cosine"
    algorithm = Parts(f"{PPO} network=toy_networks:Backbone algo.gsde=true {rates} {keys}").algorithm
    ours = dict(algorithm.named_parameters())
    theirs = copy.deepcopy(ours)
    matrices = ("backbone.0.weight", "neck.weight", "layers.0.weight", "mean.weight", "value_head.weight")
    groups = [
        {
            "params": [weight],
            "lr": 0.1 if "critic" in name or "value" in name else 0.05,
            "weight_decay": decay if name.endswith(matrices) else 0,
        }
        for name, weight in theirs.items()
    ]
    optimizer = torchs(groups, **options)
    # There are 12 rollouts of 16 steps, and 4 of them are the warm-up.
    phases = [LinearLR(optimizer, 1 / 4, total_iters=3), CosineAnnealingLR(optimizer, 8)]
    scheduler = SequentialLR(optimizer, phases, milestones=[4])
    for steps in range(0, 192, 16):
        algorithm.advance(steps, 192)
        assert algorithm.lr.item() == approx(scheduler.get_last_lr()[0])
        for weight in theirs.values():
            weight.grad = torch.randn_like(weight)
        with torch.no_grad():
            algorithm.optimizer.step(algorithm.optimizer.flatten([weight.grad for weight in theirs.values()]))
        torch.nn.utils.clip_grad_norm_(theirs.values(), 0.5)
        optimizer.step()
        scheduler.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "line",
    [
        "algo=crossq env=Pendulum network.critic_hidden=[8]",
        "algo=rainbow env=CartPole",
        "algo=iac env=toy_envs:Leavers network=toy_networks:Small",
    ],
)
def test_no_bias_gain_temperature_or_noise_decays(line):
    algorithm = Parts(f"{line} network.hidden=[8] algo.weight_decay=1").algorithm
    names = {weight: name for name, weight in algorithm.named_parameters()}
    for optimizer in algorithm.optimizers:
        for weight, decay in zip(optimizer.parameters, optimizer.unflatten(optimizer.decay)):
            assert decay.any() == (names[weight].endswith(".weight") and ".norms." not in names[weight]), names[weight]


def rates_in(folder):
    return {row["step"]: row["train/lr"] for row in rows(folder) if "train/lr" in row}


def test_with_replay_the_rise_begins_at_the_first_update():
    train(f"{SMALL['sac']} env=Pendulum algo.lr=0.01 algo.lr_warmup_steps=20 total_steps=50 log.every=5 run_dir=r")
    rates = rates_in("r")
    assert [rates[step] for step in (25, 30, 40, 50)] == approx([0.0025, 0.005, 0.01, 0.01])


def test_an_adaptive_rate_adapts_only_after_the_rise():
    adaptive = "algo.lr=1e-4 algo.lr_schedule=adaptive algo.adaptive_kl=1 algo.lr_warmup_steps=32"
    train(f"{PPO} {adaptive} total_steps=48 log.every=16 run_dir=r")
    assert list(rates_in("r").values()) == approx([5e-5, 1e-4, 1e-4 * 1.5**2])


def test_a_warm_up_that_a_resume_ends_leaves_the_full_rate(cli):
    train(f"{PPO} algo.lr=0.01 algo.lr_warmup_steps=64 total_steps=64 stop_at_step=32 log.every=16 run_dir=r")
    assert cli("resume r algo.lr_warmup_steps=0").code == 0
    assert list(rates_in("r").values()) == approx([0.0025, 0.005, 0.01, 0.01])


@pytest.mark.parametrize(
    "line",
    [
        f"{PPO} network=toy_networks:Small algo.optimizer=torch.optim:NAdam algo.critic_lr=1e-3",
        slow(f"{SMALL['sac']} env=Pendulum algo.optimizer=torch.optim:Adafactor network.freeze=[critic]"),
        slow(f"{SMALL['dqn']} env=CartPole algo.optimizer=adamw"),
    ],
    ids=["ppo", "sac", "dqn"],
)
def test_a_kill_during_the_warm_up_costs_no_exactness(line, capsys):
    assert_resumes_exactly(f"{line} algo.weight_decay=0.1 algo.lr_warmup_steps=100", capsys)


class OwnKeys(algorithms.PPOSettings):
    weight_decay: float = 0.5
    lr_warmup_steps: int = 64
    optimizer_kwargs: dict = {"momentum": 0.9}
    bonus: float = 0.1


def described(settings):
    return settings.weight_decay, getattr(settings, "lr_warmup_steps", None), settings.optimizer_kwargs


class ReadsOwnKeys(algorithms.PPO):
    settings: OwnKeys

    @torch.no_grad()
    def update(self, rollout):
        return super().update(rollout) | {"train/mine": described(self.settings)[0]}


class NewDefaults(algorithms.PPOSettings):
    weight_decay: float = 0.5
    lr_warmup_steps: int = 64


class ChangesDefaults(algorithms.PPO):
    settings: NewDefaults


def test_a_key_that_a_users_code_implements_is_not_applied_twice(cli):
    line = f"{PPO} total_steps=64"
    plain = train(line)["weights_sha256"]
    train(f"{line} algo.kind={__name__}:ReadsOwnKeys stop_at_step=32 run_dir=r")
    result = cli("resume r algo.bonus=0.2 algo.optimizer_kwargs.momentum=0.5 algo.lr_warmup_steps=60 trust=true")
    assert result.code == 0 and "reads algo.weight_decay, so rltrain does not apply it" in result.out
    assert summary("r")["weights_sha256"] == plain


def test_a_key_that_a_users_class_only_declares_has_a_new_default():
    line = f"{PPO} total_steps=32"
    typed = train(f"{line} algo.weight_decay=0.5 algo.lr_warmup_steps=64")["weights_sha256"]
    assert train(f"{line} algo.kind={__name__}:ChangesDefaults")["weights_sha256"] == typed


def test_only_training_needs_the_class(cli):
    line = f"{PPO} {SGD} total_steps=32 stop_at_step=16 run_dir=r"
    train(line)
    settings = request(line).settings
    assert ["torch.optim:SGD" in action.description for action in actions_to_train(settings)] == [True]
    assert not actions_to_evaluate(settings)
    assert rltrain.load("r").act([1.0, 0, 0]).shape == (1,)
    assert "stored moments" in cli("resume r algo.optimizer_kwargs.momentum=0.5 trust=true").err


@pytest.mark.slow
def test_two_ranks_teach_a_class_what_they_teach_the_shipped_rule():
    line = f"{QUICK} {PPO} total_steps=128 algo.weight_decay=0.1 algo.lr_warmup_steps=64 algo.optimizer_eps=1e-8"
    for name, optimizer in (("ours", "adam"), ("torchs", "torch.optim:Adam")):
        for process in start_ranks(f"{line} algo.optimizer={optimizer} run_dir={name}"):
            code, output = process.wait()
            assert code == 0, output
    assert summary("ours")["steps"] == 128
    ours, torchs = (rltrain.load(name).act([1.0, 0, 3], deterministic=True) for name in ("ours", "torchs"))
    assert ours == approx(torchs, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("algo.optimizer=sgd", "as in torch.optim:SGD"),
        ("algo.optimizer=torch.optim:LBFGS", "without a closure"),
        ("algo.optimizer=torch.optim:SGD algo.optimizer_kwargs.momentun=1", "momentun"),
        ("algo.optimizer=torch.optim:SGD algo.optimizer_kwargs.lr=1", "Set algo.lr"),
        ("algo.optimizer_kwargs.momentum=1", "this one is adam"),
        (f"{SGD} algo.optimizer_kwargs.weight_decay=1 algo.weight_decay=1", "only one"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Parts(f"{PPO} {keys}")
