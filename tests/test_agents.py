"""Several agents, action masks and imitation."""

import minari
import numpy as np
import pytest
import torch
from harness import SMALL, Parts, rows, train
from torch.testing import assert_close
from toy_envs import Leavers

import rltrain
from rltrain.datasets.loading import load_demonstrations
from rltrain.errors import InputError
from rltrain.maths.trees import take

TEAM_ALGORITHMS = ["iac", "snac", "seac", "ippo", "mappo"]


@pytest.mark.parametrize("untidy", [False, True])
def test_agents_that_differ_and_leave(untidy):
    line = "algo=ippo env=toy_envs:Leavers env.num_envs=1 network.hidden=[] algo.gamma=0.5 algo.gae_lambda=0"
    parts = Parts(f"{line} env.kwargs.untidy={untidy}")
    head = parts.algorithm.network.value_head
    head.weight.data.zero_()
    head.bias.data.fill_(8)
    samples = parts.compute_advantages(parts.collect(8))
    assert samples.weight[:, 0].T.tolist() == [[1, 1, 0, 0] * 2, [1] * 8]
    assert samples.target[:2, 0, 0].tolist() == [5, 1] and samples.target[3, 0, 1] == 5
    assert samples.observation["vector"][1, 0].tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert [episode[1:] for episode in parts.collector.episodes] == [([2, 4], 6, 4)] * 2


@pytest.mark.parametrize("algo", TEAM_ALGORITHMS)
@pytest.mark.parametrize(("continuous", "network"), [(False, "gru"), (True, "mlp")])
def test_returns_are_logged_for_each_agent_and_the_team(algo, continuous, network):
    line = f"{SMALL[algo]} network={network} env=toy_envs:Leavers env.kwargs.continuous={continuous}"
    train(f"{line} env.backend=sync total_steps=32 run_dir=r")
    last = rows("r")[-1]
    for prefix in ("episode", "eval"):
        assert [last[f"{prefix}/{tag}"] for tag in ("return/a", "return/b", "team_return", "return")] == [2, 4, 6, 3]
    env, policy = Leavers(continuous), rltrain.load("r")
    observations, _ = env.reset()
    while env.agents:
        observations, *_ = env.step(policy.act({agent: observations[agent] for agent in env.agents}))


@pytest.mark.parametrize("agents", [1, 2, 3, 5])
@pytest.mark.parametrize("algo", ["iac", "snac", "ippo"])
def test_no_loss_mixes_agents_on_a_one_step_segment(algo, agents):
    line = f"algo={algo} network=gru env=toy_envs:Neighbours env.kwargs.agents={agents} env.num_envs={agents}"
    parts = Parts(f"{line} algo.horizon=1 algo.share_weights={algo == 'snac'}")
    rollout, index = parts.collect(), torch.arange(agents)
    samples = parts.compute_advantages(rollout)
    assert_close(samples.target, rollout.reward)
    loss, metrics = parts.algorithm.loss(samples, index)
    by_agent = ((samples.value - rollout.reward) ** 2).mean((0, 1))
    assert_close(metrics["loss/critic"], by_agent.mean() if algo == "snac" or agents == 1 else by_agent)
    if algo != "snac" and agents > 1:
        rollout.reward[..., 0] += torch.arange(1, agents + 1)
        changed, _ = parts.algorithm.loss(parts.compute_advantages(rollout), index)
        assert (changed != loss).tolist() == [True] + [False] * (agents - 1)


def test_a_team_reward_counts_once():
    parts = Parts("algo=ippo env=toy_envs:Neighbours env.kwargs={agents:3,team:true} env.num_envs=1")
    rollout = parts.collect(1)
    total = rollout.observation["vector"].sum().item()
    assert rollout.reward.flatten().tolist() == pytest.approx([total] * 3)
    assert parts.collector.episodes[0].team_return == pytest.approx(total)


@pytest.mark.parametrize(("algo", "predicts"), [("mappo", True), ("ippo", False)])
def test_only_a_central_critic_predicts_what_another_agent_sees(algo, predicts):
    parts = Parts(f"algo={algo} env=toy_envs:Neighbours algo.horizon=8 algo.epochs=5 algo.lr=3e-3 network.hidden=[16]")
    explained = parts.iterate(25)["train/explained_variance"]
    assert explained > 0.9 if predicts else explained < 0.2


def test_the_central_critic_is_symmetric_and_ignores_absent_agents():
    network = Parts("algo=mappo env=toy_envs:Neighbours env.kwargs.agents=4").algorithm.network
    observation = {"vector": torch.randn(1, 5, 4, 1), "alive": torch.tensor([True, True, False, True]).expand(1, 5, 4)}
    value, order = network(observation, {}).value, [3, 0, 2, 1]
    assert_close(network(take(observation, np.s_[:, :, order]), {}).value, value[:, :, order])
    for agent, matters in ((2, False), (3, True)):
        observation["vector"][:, :, agent] += 1
        assert network(observation, {}).value[..., 0].allclose(value[..., 0]) != matters


@pytest.mark.parametrize("critic", ["transformer", "state"])
def test_a_team_value_goes_on_after_an_agent_leaves(critic):
    parts = Parts(
        f"algo=mappo env=toy_envs:Leavers env.num_envs=1 algo.team_value=true algo.critic={critic} algo.gae_lambda=0"
    )
    samples = parts.compute_advantages(parts.collect(4))
    assert samples.value[..., 0].equal(samples.value[..., 1])
    assert_close(samples.target[1], 1 + 0.99 * samples.value[2])
    assert_close(samples.target[2], 0.5 + 0.99 * samples.value[3])


@pytest.mark.parametrize("network", ["mlp", "gru"])
def test_seac_without_shared_experience_is_iac(network):
    def weights(algo):
        parts = Parts(f"algo={algo} network={network} env=toy_envs:Leavers env.num_envs=2 algo.horizon=3")
        parts.iterate(4)
        return parts.weights()

    independent = weights("iac")
    assert_close(weights("seac algo.shared_experience_coef=0"), independent, atol=2e-5, rtol=0)
    assert not weights("seac").allclose(independent, atol=1e-3)


def test_seac_weights_anothers_step_by_the_ratio_of_the_policies():
    parts = Parts(
        "algo=seac env=toy_envs:Neighbours env.num_envs=1 algo.horizon=1 network.hidden=[] "
        "algo.shared_experience_coef=0.5"
    )
    network = parts.algorithm.network
    for parameter in network.parameters():
        parameter.data.zero_()
    network.head.logits.bias.data[:] = torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()
    rollout = parts.collect()._replace(
        action=torch.tensor([0, 1]).view(1, 1, 2, 1), reward=torch.tensor([[[1.0, 2.0]]])
    )
    _, metrics = parts.algorithm.loss(parts.compute_advantages(rollout), torch.arange(2))
    first, second = 0.5 * 0.2 / 0.6, 0.5 * 0.4 / 0.8
    assert metrics["loss/critic"].tolist() == pytest.approx([1 + first * 4, 4 + second * 1])
    expected = [-np.log(0.8) - first * 2 * np.log(0.2), -2 * np.log(0.6) - second * np.log(0.4)]
    assert metrics["loss/actor"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("line", "agents"),
    [
        ("env=simple_spread env.kwargs.continuous_actions=true", 3),
        ("env=simple_speaker_listener", 2),
        ("env=mpe2.simple_adversary_v3:env", 3),
        ("env=classic/rps-v2", 2),
        ("env=Foraging-5x5-2p-1f-v3", 2),
        ("env=toy_envs:Neighbours env.kwargs.agents=5 network=toy_networks:Small", 5),
    ],
)
def test_each_way_of_naming_a_multi_agent_env(line, agents):
    train(f"{SMALL['iac']} {line} env.backend=sync total_steps=16 run_dir=r")
    assert sum(tag.startswith("eval/return/") for tag in rows("r")[-1]) == agents


def test_a_turn_based_env_is_refused():
    with pytest.raises(InputError, match=r"turn-based.*cannot be made parallel"):
        train("algo=ippo env=classic/tictactoe-v3")


@pytest.mark.parametrize("where", ["observation", "info"])
@pytest.mark.parametrize("algo", ["a2c", "ppo network=gru", "sil", "dqn", "rainbow", "sac"])
def test_no_masked_action_is_ever_sent(algo, where):
    name, _, rest = algo.partition(" ")
    line = f"{SMALL[name]} {rest} env=toy_envs:Masked env.kwargs.where={where} env.backend=sync total_steps=96"
    train(f"{line} eval.deterministic={where == 'info'} run_dir=r")
    policy, x = rltrain.load("r"), np.zeros(1, np.float32)
    for only in np.eye(4, dtype=np.int8):
        inputs = ({"x": x, "action_mask": only},) if where == "observation" else (x, {"action_mask": only})
        assert policy.act(*inputs) == policy.act(*inputs, deterministic=False) == only.argmax()


def record(cli, line, episodes=40):
    train(f"{line} env.backend=sync run_dir=teacher")
    assert cli(f"eval teacher record=toy/expert episodes={episodes}").code == 0


@pytest.mark.parametrize(
    "options", ["", "algo.use_actions=false algo.observation_key=view algo.gradient_penalty_coef=0.01"]
)
def test_gail_learns_from_a_recording_without_the_tasks_reward(cli, options):
    record(cli, "algo=ppo env=toy_envs:Keyed algo.horizon=8 algo.lr=3e-3 total_steps=1000")
    inverted = "wrappers.mine={_target_:toy_envs:Doubled,factor:-1}"
    line = f"algo=gail env=toy_envs:Keyed {inverted} algo.horizon=8 algo.lr=1e-3 algo.discriminator_lr=3e-3 {options}"
    assert train(f"{line} algo.demonstrations=toy/expert total_steps=2000 eval.episodes=20")["eval_return"] == 1
    assert train(f"{line} algo.demonstrations=toy/expert total_steps=1000 algo.task_reward_share=1")["eval_return"] == 0


def test_a_recording_of_several_agents_reads_back_as_it_was_played(cli):
    line = "env=toy_envs:Leavers env.kwargs.continuous=true"
    record(cli, f"{SMALL['ippo']} {line} total_steps=16", episodes=2)
    path = minari.storage.get_dataset_path() / "toy/expert-v0"
    parts = Parts(f"{SMALL['gail']} {line} algo.demonstrations={path} algo.lr_schedule=adaptive")
    shown = load_demonstrations(str(path), parts.plan.spaces, with_actions=True)
    assert shown.observation["alive"].T.tolist() == [[1, 1, 0, 0] * 2, [1] * 8]
    assert shown.next_observation["vector"][:, 1, 0].tolist() == [1, 2, 3, 4] * 2
    sent = rltrain.load("teacher").act({"b": np.zeros(5)})["b"]
    assert shown.action[0, 1] == pytest.approx(sent / 2, abs=1e-6)
    metrics = parts.iterate()
    assert metrics["train/discriminator_lr"] == metrics["train/lr"] != pytest.approx(3e-4)
    assert "exists" in cli("eval teacher record=toy/expert").err


def test_demonstrations_that_do_not_fit_are_refused_with_both_spaces(cli):
    record(cli, f"{SMALL['a2c']} env=CartPole total_steps=16", episodes=1)
    with pytest.raises(InputError, match=r"Box\(4\).*Box\(3\)"):
        train("algo=gail env=Pendulum algo.demonstrations=toy/expert-v0")
    with pytest.raises(InputError, match="Did you mean toy/expert-v0"):
        train("algo=gail env=CartPole algo.demonstrations=toy/exprt")


def test_an_agent_that_has_left_earns_nothing_in_the_log():
    parts = Parts("algo=ippo env=toy_envs:Dropouts env.num_envs=1")
    assert parts.collect(3).reward.sum(0).tolist() == [[1, 3]]
    assert [episode[1:] for episode in parts.collector.episodes] == [([1, 3], 4, 3)]


def test_one_agent_can_be_asked_to_control_a_whole_team():
    parts = Parts("env=toy_envs:Neighbours env.kwargs.team=true env.num_agents=1")
    assert (parts.plan.spaces.num_agents, parts.plan.spaces.action_shape) == (1, (2, 2))


@pytest.mark.parametrize("env", ["Neighbours", "Leavers"])
def test_single_agent_wrappers_are_refused_on_teams(env):
    with pytest.raises(InputError, match="single-agent envs only"):
        Parts(f"env=toy_envs:{env} wrappers.frame_stack.frames=2")


def test_a_frame_stack_keeps_only_the_latest_mask():
    rollout = Parts("env=toy_envs:Masked wrappers.frame_stack.frames=3 env.num_envs=2").collect(20)
    assert [rollout.observation[name].shape[3:] for name in ("vector", "mask")] == [(3,), (1, 4)]


def test_a_mask_that_first_comes_after_reset_is_not_ignored():
    with pytest.raises(InputError, match="first reset did not give"):
        train("env=toy_envs:Masked env.kwargs.where=late total_steps=1")


def test_seac_without_sharing_equals_iac_in_minibatches_too():
    line = "env=toy_envs:Leavers env.num_envs=2 algo.horizon=8 algo.batch_size=4"
    iac, seac = Parts(f"algo=iac {line}"), Parts(f"algo=seac algo.shared_experience_coef=0 {line}")
    iac.iterate(2), seac.iterate(2)
    assert_close(seac.weights(), iac.weights())


def test_the_discriminator_sees_actions_as_the_env_took_them(cli):
    env = "env=toy_envs:Strict env.kwargs.action=unbounded total_steps=1"
    train(f"{SMALL['ppo']} {env} run_dir=r")
    assert cli("eval r record=wide").code == 0
    gail = Parts(f"{SMALL['gail']} {env} algo.demonstrations=wide").algorithm
    assert gail.pairs({}, {}, torch.tensor([[5.0, 5.0]]))[1].tolist() == [[1, 5]]
    assert "actions of dataset wide are" in cli(f"algo=gail {env} env.kwargs.action=box algo.demonstrations=wide").err


def test_a_loaded_agent_that_joins_late_starts_with_no_memory():
    train(f"{SMALL['ippo']} env=toy_envs:Leavers env.kwargs.continuous=true network=gru total_steps=16 run_dir=r")
    policy, both = rltrain.load("r"), {"a": np.ones(3), "b": np.ones(5)}
    fresh = policy.act(both)["b"]
    policy.reset()
    policy.act({"a": both["a"]})
    assert policy.act(both)["b"].tolist() == fresh.tolist() != policy.act(both)["b"].tolist()
