"""`init_from` across algorithms, and the two ways in which fine-tuning protects the actor."""

import math
from pathlib import Path

import pytest
import torch
from by_hand import LINE, TWO, gradient, linear, log, seen, set_layer
from harness import QUICK, assert_resumes_exactly, train
from metamorphic_envs import Drift
from pytest import approx
from recipes import ALGORITHMS, SMALL
from test_metamorphic import write_dataset
from test_warm_start import OWN_CODE

import rltrain
from rltrain.algorithms.extensions.hooks import ActorOutput
from rltrain.errors import InputError
from rltrain.maths.distributions import Categorical
from rltrain.runs.folder import RunFolder

MEMORY = "network=gru network.memory={size:4,sequence_length:2,burn_in:1}"


def line(name, continuous=True, **arguments):
    keys = [
        f"algo.{key}={value}" for key, value in SMALL.items() if hasattr(ALGORITHMS[name], key) and key != "teacher"
    ]
    keys += ["network.critic_hidden=[8]"] if name in ("sac", "td3", "ddpg") else []
    keys += [f"env.kwargs.{key}={value}" for key, value in (arguments | {"continuous": continuous}).items()]
    return f"algo={name} env=metamorphic_envs:Drift env.backend=sync env.num_envs=2 eval.episodes=0 {' '.join(keys)}"


def train_source(name, keys="", continuous=True, **arguments):
    write_dataset("shown", Drift(continuous=continuous, **arguments))
    train(f"{line(name, continuous, **arguments)} network.hidden=[6,5] total_steps=32 run_dir=source {keys}")


@torch.no_grad()
def greedy_actions(algorithm):
    """Return what the env gets in three steps on fixed observations. Discrete actions give their probabilities."""
    generator = torch.Generator().manual_seed(0)
    state = algorithm.initial_state(4)
    results = []
    for _ in range(3):
        blank = {name: torch.as_tensor(field) for name, field in algorithm.spaces.blank(4).items()}
        observation = {
            name: torch.randn(field.shape, generator=generator) if field.is_floating_point() else field | True
            for name, field in blank.items()
        }
        policy = algorithm.distribution(observation, state)
        action, state = algorithm.act(observation, state, None)
        is_discrete = isinstance(policy, Categorical)
        results.append(policy.log_probs.exp() if is_discrete else algorithm.env_action(action).clamp(-1, 1))
    return torch.stack(results)


class Watch(rltrain.Callback):
    def on_start(self, run):
        self.first = greedy_actions(run.algorithm)
        self.first_weights = {name: weight.clone() for name, weight in run.algorithm.state_dict().items()}

    def on_end(self, run):
        self.last = greedy_actions(run.algorithm)
        self.algorithm = run.algorithm


def fine_tune(keys):
    watch = Watch()
    rltrain.train(*f"{QUICK} total_steps=8 init_from=source run_dir=r {keys}".split(), callbacks=[watch])
    return watch


def of_source():
    return greedy_actions(rltrain.load("source", trust=True)._algorithm)


@pytest.mark.parametrize(
    ("source", "new", "keys", "arguments"),
    [
        ("bc", "ppo", "", {}),
        ("bc", "a2c", MEMORY, {}),
        ("bc", "iac", "", {"continuous": False, "agents": 2}),
        ("bc", "sac", "", {"continuous": False, "masks": True}),
        ("iql", "ppo", "", {}),
        ("td3bc", "td3", "", {}),
        ("td3bc", "ddpg", "", {}),
        ("iql", "sac", "", {}),
        ("sac", "tqc", MEMORY, {}),
        ("sac", "ppo", "", {}),
        ("ppo", "td3", "algo.squash=true", {}),
        ("ppo", "bc", "", {}),
    ],
)
def test_it_begins_with_the_actions_of_another_algorithms_actor(source, new, keys, arguments):
    train_source(source, keys, **arguments)
    watch = fine_tune(line(new, **arguments))
    torch.testing.assert_close(watch.first, of_source())
    if new == "td3":
        weights = watch.first_weights
        assert torch.equal(weights["target_actor.output.weight"], weights["actor.output.weight"])


def test_a_users_encoder_keeps_its_plain_tensors_and_is_imported_only_if_this_run_names_it():
    Path("warm_parts.py").write_text(OWN_CODE)
    train_source("bc", "network=warm_parts:Projection")
    torch.testing.assert_close(fine_tune(f"{line('ppo')} network=warm_parts:Projection seed=3").first, of_source())
    with pytest.raises(InputError, match="its encoder is warm_parts:Projection"):
        fine_tune(f"{line('ppo')} run_dir=other")


@pytest.mark.parametrize(("source", "action"), [("bc", 0.9), ("iql", math.tanh(0.9))])
def test_the_anchor_is_the_action_that_the_source_took_whether_it_clipped_or_squashed(source, action):
    train_source(source)
    td3 = fine_tune(line("td3")).algorithm
    set_layer(td3.first_actor.network[1].output, 0.0, 0.9)
    set_layer(td3.actor.output, 0.0, 0.0)
    observation = {name: field[:, 0] for name, field in td3.replay.storage.observations(torch.arange(1)).items()}
    assert td3.actor_loss(observation)[1]["train/anchor_distance"].item() == approx(action)


def test_a_student_keeps_its_critic_and_is_protected_too():
    train_source("ppo", "run_dir=teacher")
    train(f"{line('distill')} algo.teacher=teacher network.hidden=[6,5] total_steps=32 run_dir=source")
    watch = fine_tune(f"{line('ppo')} total_steps=400")
    student = rltrain.load("source")._algorithm.state_dict()
    assert all(torch.equal(weight, student[name]) for name, weight in watch.first_weights.items())
    assert RunFolder("r").read_config()["algo"]["critic_warmup"] == 80


def test_only_the_critic_learns_at_first_and_the_normaliser_stands_still():
    train_source("bc")
    watch = fine_tune(f"{line('ppo')} total_steps=32 algo.critic_warmup=24 algo.weight_decay=0.1")
    assert torch.equal(watch.first, watch.last)
    assert not torch.equal(watch.first_weights["network.value_head.bias"], watch.algorithm.network.value_head.bias)
    config = RunFolder("r").read_config()
    assert "normalize_reward" in config["wrappers"] and config["network"]["hidden"] == [64, 64]
    assert watch.algorithm.network.head.log_std.tolist() == [[-1.5]]


def test_the_actors_step_then_rises_to_its_full_size():
    ppo = linear("ppo", critic_warmup=100, lr=0.5)
    (warmup,) = ppo.extensions.extra_updates
    moves = []
    for steps in (100, 125, 300):
        ppo.advance(steps, 1000)
        warmup.before_update(None)
        before = ppo.network.head.logits.bias.clone(), ppo.network.value_head.bias.clone()
        with torch.no_grad():
            ppo.optimizer.step(-torch.ones_like(ppo.optimizer.weights))
        moves += [(ppo.network.head.logits.bias - before[0]).mean(), (ppo.network.value_head.bias - before[1]).mean()]
    assert torch.stack(moves).tolist() == approx([0, 0.5, 0.125, 0.5, 0.5, 0.5], abs=1e-3)


@pytest.mark.parametrize(("slope", "offset"), [(1.0, 0.0), (1e4, -1e6), (1e-4, 5.0)])
def test_the_anchor_holds_an_action_at_its_radius_whatever_the_values_are(slope, offset):
    td3 = linear("td3", LINE, anchor=True, anchor_radius=0.1, lr=0.005, optimizer_eps=1e-12)
    set_layer(td3.critics.mlp.output, [0.0, slope], offset)
    for _ in range(200):
        td3.actor_step(seen(0, 0, 0))
    assert td3.actor.output.bias.tanh().item() == approx(0.1, abs=0.002)


def test_the_anchor_of_discrete_actions_weighs_the_kl_by_the_size_of_the_logits_gradient():
    sac = linear("sac", TWO, anchor=True, anchor_radius=0.5)
    logits = torch.tensor([[log(0.8, 0.2)]], requires_grad=True)
    policy = Categorical.from_logits(logits, None)
    loss = -(policy.log_probs.exp() * torch.tensor([101.0, 100.0])).sum()  # its gradient is ∓0.16
    term, logs = sac.extensions.loss_terms[0](ActorOutput(seen(0), policy, torch.mean, loss))
    assert term.item() == approx(0.16 / 0.5 * 0.5 * math.log(0.25 / 0.16), rel=1e-3)
    assert gradient(term, logits) == approx([0.32 * 0.3, -0.32 * 0.3], rel=1e-3)
    assert logs["train/anchor_distance"].item() == approx(0.3)


@pytest.mark.parametrize("new", ["ppo", "sac"])
def test_the_same_command_resumes_it_exactly_and_the_run_stands_alone(new, capsys):
    train_source("bc")
    assert_resumes_exactly(f"{line(new)} init_from=source", capsys)
    Path("source").rename("gone")
    rltrain.load("killed")


@pytest.mark.usefixtures("only_tracing")
@pytest.mark.parametrize("new", ["ppo", "sac"])
def test_it_can_be_traced(new, capsys):
    train_source("bc")
    for compiles in (False, True):
        train(f"{line(new)} init_from=source total_steps=48 compile={compiles} run_dir={compiles}")
    assert "eagerly" not in capsys.readouterr().out
    torch.testing.assert_close(*(greedy_actions(rltrain.load(run)._algorithm) for run in ("False", "True")))


@pytest.mark.parametrize(
    ("keys", "new", "reason"),
    [
        ("", line("td7"), "no network in common"),
        ("", line("crossq"), "the actor's .* is absent there"),
        ("", f"{line('ppo')} network.hidden=[7]", r"the actor's layers.0.bias is \[1, 6\] there and \[1, 7\] here"),
        ("", f"{line('ppo')} network.activation=elu", "network.activation is relu there and elu here"),
        ("", f"{line('ppo')} algo.squash=true", "its actor needs algo.squash=false"),
        (MEMORY, line("sac"), "the actor's"),
    ],
)
def test_a_misfit_points_to_a_teacher(keys, new, reason):
    train_source("bc", keys)
    with pytest.raises(InputError, match=f"does not fit: .*{reason}.* algo.teacher=source"):
        train(f"{new} total_steps=8 init_from=source")


def test_a_short_run_loosens_the_anchor_less():
    train_source("iql")
    train(f"{line('td3')} init_from=source total_steps=20_000 stop_at_step=8 run_dir=r")  # 5,000 updates
    assert RunFolder("r").read_config()["algo"]["anchor_radius_final"] == approx(0.02 * math.sqrt(10), abs=1e-4)


def test_nothing_is_protected_without_a_trained_actor():
    with pytest.raises(InputError, match="needs init_from"):
        train(f"{line('sac')} algo.anchor=true")
