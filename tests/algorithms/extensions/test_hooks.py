"""Features join any algorithm through its lists, with no class written for the pair."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from by_hand import rollout_of
from dataset_envs import Ledge, write_dataset
from harness import Parts, assert_resumes_exactly, rows, settings, slow, train
from pytest import approx
from recipes import ALGORITHMS, LEARNING, SMALL, demonstrate, first_fit, keys
from toy_envs import Recall

import rltrain
from rltrain.collection.offline_collector import NoEnvs, OfflineCollector
from rltrain.runs.folder import RunFolder

GAIL = "algo.gail=true algo.demonstrations=shown"
QUICK_DISCRIMINATOR = "algo.discriminator_lr=1e-2 algo.discriminator_updates=30 algo.discriminator_hidden=[16]"
LOG = {"loss/mine": torch.tensor(7.0)}
WITH_AN_ACTOR = ["a2c", "ppo", "seac", "sac", "tqc", "crossq", "td3", "td7", "bc", "iql"]


def small(name):
    env = first_fit(name, "env=CartPole", "env=Pendulum", "env=toy_envs:Leavers")
    return f"{keys(name, SMALL)} {env} env.max_episode_steps=7 network.hidden=[8] eval.episodes=1"


def show_cartpole():
    demonstrate("gail", gym.make("CartPole-v1"), lambda seed, _: seed % 2, episodes=6)


@pytest.mark.parametrize("name", WITH_AN_ACTOR)
def test_a_loss_term_is_added_to_any_actors_loss(name):
    def weights_after(term):
        parts = Parts(f"{small(name)} env.num_envs=1")
        if ALGORITHMS[name].is_offline:
            parts.collector = OfflineCollector(parts.algorithm, NoEnvs(parts.algorithm.spaces), 0)
        parts.algorithm.extensions.loss_terms.append(term)
        assert parts.iterate(10)["loss/mine"] == 7
        return torch.cat([tensor.flatten() for tensor in parts.algorithm.parameters()])

    def term(coefficient):
        return lambda actor: (
            coefficient * actor.mean(actor.policy[0].flatten(actor.policy.entropy().dim())[..., 0]),
            LOG,
        )

    show_cartpole()
    assert not torch.equal(weights_after(term(0)), weights_after(term(100)))


@pytest.mark.parametrize(("name", "field"), [("a2c", "target"), ("dqn", "reward"), ("iql", "reward")])
def test_a_batch_transform_changes_what_is_learned_from(name, field):
    show_cartpole()
    parts = Parts(f"{small(name)} env.num_envs=1")
    if ALGORITHMS[name].is_offline:
        parts.collector = OfflineCollector(parts.algorithm, NoEnvs(parts.algorithm.spaces), 0)
    parts.algorithm.extensions.batch_transforms.append(lambda batch: batch._replace(**{field: batch.weight * 1e4}))
    assert parts.iterate(10)["loss/critic"] > 9e3


class PaysTheObservation:
    def __call__(self, steps, reward):
        return reward + steps.observation["observation"][..., 0]


def test_each_reward_of_an_n_step_return_is_transformed_with_its_own_step():
    dqn = Parts("algo=dqn preset=plain env=toy_envs:Counter env.num_envs=1 algo.n_step=3 algo.gamma=0.5").algorithm
    dqn.extensions.reward_transforms.append(PaysTheObservation())
    observation = {"observation": torch.tensor([10.0, 20, 40, 80]).view(4, 1, 1, 1)}
    terminated = torch.tensor([False, True, False, False]).view(4, 1, 1)
    dqn.replay.add(rollout_of(observation, torch.zeros(4, 1, 1, 1).long(), torch.ones(4, 1, 1), terminated=terminated))
    batch = dqn.gather(torch.arange(4), torch.ones(4))
    assert batch.reward.tolist() == approx([11 + 0.5 * 21, 21, 41 + 0.5 * 81, 81])


@pytest.mark.parametrize("name", ["sac", "dqn", *map(slow, ["c51", "td3", "pqn", "a2c"])])
def test_with_gail_any_algorithm_copies_an_expert_that_the_envs_reward_punishes(name):
    continuous = name == "td3"
    env = Recall(length=1, continuous=continuous)
    wrong = (lambda _, cue: np.float32([-np.sign(cue[0])])) if continuous else (lambda _, cue: int(cue[0] < 0))
    demonstrate("gail", env, wrong, episodes=50)
    line = f"{keys(name, LEARNING)} env=toy_envs:Recall env.kwargs={{length:1,continuous:{continuous}}}"
    line += f" {GAIL} algo.absorbing_states=false {QUICK_DISCRIMINATOR}"
    assert train(f"{line} network.hidden=[32] total_steps=800 eval.episodes=20")["eval_return"] < 0.1


def test_gail_from_replay_goes_to_the_goal_that_ends_its_experts_episodes_and_not_to_the_nearer_pit():
    write_dataset("shown-v0", Ledge(), lambda env: 2)
    line = f"{keys('dqn', LEARNING)} env=dataset_envs:Ledge {GAIL} {QUICK_DISCRIMINATOR} algo.gamma=0.9"
    assert train(f"{line} network.hidden=[32] total_steps=1600")["eval_return"] == -4


@pytest.mark.parametrize(("name", "switch"), [("sac", f"{GAIL} algo.n_step=2"), ("ppo", "algo.sil=true")])
def test_an_algorithm_with_an_extension_resumes_exactly_and_loads(name, switch, capsys):
    show_cartpole()
    assert_resumes_exactly(f"{small(name)} env.max_episode_steps=30 {switch}", capsys, total=112, saved=64, killed=80)
    assert rows("whole")[-1].keys() & {"train/imitation_reward", "loss/imitation_actor"}
    assert rltrain.load("whole").act(np.zeros(4, np.float32)) in (0, 1)


@pytest.mark.parametrize(("name", "base", "switch"), [("gail", "ppo", GAIL), ("sil", "a2c", "algo.sil=true")])
def test_the_switch_gives_the_algorithm_of_that_name(name, base, switch):
    show_cartpole()
    common = "preset=plain env=CartPole env.num_envs=2 algo.horizon=8 algo.entropy_coef=0.01 total_steps=96"
    named = train(f"algo={name} {common} {'algo.demonstrations=shown' if name == 'gail' else ''}")
    assert train(f"algo={base} {common} {switch}")["weights_sha256"] == named["weights_sha256"]


def test_a_switch_that_is_off_changes_nothing_and_its_keys_are_named_as_unused(capsys):
    line = f"{small('sac')} total_steps=32"
    plain = train(line)["weights_sha256"]
    assert train(f"{line} algo.gail=false algo.discriminator_lr=0.1")["weights_sha256"] == plain
    printed = capsys.readouterr()
    assert "algo.discriminator_lr" in printed.out + printed.err and "gail is off" in printed.out + printed.err


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("algo=sac algo.gail=true", "algo.demonstrations"),
        ("algo=bc algo.gail=true", "needs an env"),
        (f"algo=td7 env=Pendulum algo.policy_checkpoints=true {GAIL}", "algo.policy_checkpoints"),
        ("algo=sac algo.sil=true", "on-policy"),
        ("algo=gail algo.gail=true", "already"),
        (f"algo=sil {GAIL}", "self-imitation"),
        ("algo=gail algo.demonstrations=shown algo.sil=true", "self-imitation"),
        (f"algo=sac algo.her=true env=stored_envs:Goals {GAIL}", "algo.her"),
        (f"algo=ppo algo.kind=own_code:OwnReward {GAIL}", "learning_reward"),
    ],
)
def test_a_pair_that_cannot_work_is_refused(line, named, cli):
    show_cartpole()
    result = cli(f"env=CartPole env.backend=sync algo.horizon=4 total_steps=8 {line}")
    assert result.code != 0 and named in " ".join(result.err.split())


@pytest.mark.parametrize(("name", "switch", "fixed"), [("sac", GAIL, "use_masks"), ("ppo", "algo.sil=true", "gsde")])
def test_a_run_with_an_extension_continues_and_repeats_but_keeps_its_switch(name, switch, fixed, cli):
    show_cartpole()
    line = f"{small(name)} {switch} threads=1 compile=false run_dir=r"
    assert cli(f"{line} total_steps=32").code == cli(f"{line} total_steps=64").code == 0
    assert cli("resume r total_steps=96 algo.lr=1e-4").code == 0
    stored = RunFolder("r").read_config()["algo"]
    assert settings("+experiment=r/config.yaml").algo == stored
    for key in (switch.partition("=")[0].removeprefix("algo."), fixed):
        result = cli(f"resume r total_steps=128 algo.{key}={not stored[key]}")
        assert result.code == 2 and f"algo.{key}" in result.err


def test_a_resume_cannot_add_an_extension(cli):
    train(f"{small('a2c')} total_steps=32 run_dir=r")
    result = cli("resume r total_steps=64 algo.sil=true")
    assert result.code == 2 and "algo.sil" in result.err and "checkpoint" in result.err


def test_help_lists_the_extensions_that_an_algorithm_can_take(cli):
    def switches(name):
        return {"algo.gail", "algo.sil"} & set(cli(f"algo={name} --help").out.split())

    assert [switches(name) for name in ("ppo", "sac", "bc")] == [{"algo.gail", "algo.sil"}, {"algo.gail"}, set()]


def test_a_reward_transform_trains_on_replay_without_regard_to_priorities_and_not_on_idle_steps():
    line = "algo=dqn preset=plain env=gymnasium:make_vec env.kwargs.id=CartPole-v1 env.num_envs=2 algo.horizon=100"
    parts = Parts(f"{line} algo.prioritized=true")
    replay = parts.algorithm.replay
    replay.add(rollout := parts.collect())
    replay.update_priorities(torch.tensor([0]), torch.tensor([1e9]))
    steps = replay.uniform_steps(4000, parts.algorithm.random)
    assert len(steps.observation["observation"].flatten(0, 2).unique(dim=0)) == 200
    assert steps.valid.float().mean().item() == approx(rollout.valid.float().mean().item(), abs=0.015)
    assert rollout.valid.float().mean() < 0.98


def test_a_presets_atoms_give_way_to_those_that_gails_reward_needs():
    show_cartpole()
    line = f"algo=rainbow env=CartPole {GAIL} algo.warmup_steps=32 algo.horizon=32 network.hidden=[8] algo.atoms=5"
    parts = Parts(line)
    parts.iterate(4)
    assert parts.algorithm.settings.value_max > 200 > parts.algorithm.atoms.abs().max()
