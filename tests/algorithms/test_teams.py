"""Several agents."""

import numpy as np
import pytest
import torch
from by_hand import value_is
from harness import SMALL, Parts, rows, train
from torch.testing import assert_close
from toy_envs import Leavers

import rltrain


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
    assert samples.observation["observation"][1, 0].tolist() == [[1, 1, 1, 0, 0], [1] * 5]
    assert [episode[1:] for episode in parts.collector.episodes] == [([2, 4], 6, 4, {})] * 2


TEAM_ALGORITHMS = ["iac", "snac", "seac", "ippo", "mappo"]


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


@pytest.mark.parametrize("critic", ["transformer", "state"])
def test_a_team_value_goes_on_after_an_agent_leaves(critic):
    parts = Parts(
        f"algo=mappo env=toy_envs:Leavers env.num_envs=1 algo.team_value=true algo.critic={critic} algo.gae_lambda=0"
    )
    samples = parts.compute_advantages(parts.collect(4))
    assert samples.value[..., 0].equal(samples.value[..., 1])
    assert_close(samples.target[1], 1 + 0.99 * samples.value[2])
    assert_close(samples.target[2], 0.5 + 0.99 * samples.value[3])


def test_a_loaded_agent_that_joins_late_starts_with_a_zero_hidden_state():
    train(f"{SMALL['ippo']} env=toy_envs:Leavers env.kwargs.continuous=true network=gru total_steps=16 run_dir=r")
    policy, both = rltrain.load("r"), {"a": np.ones(3), "b": np.ones(5)}
    fresh = policy.act(both)["b"]
    policy.reset()
    policy.act({"a": both["a"]})
    assert policy.act(both)["b"].tolist() == fresh.tolist() != policy.act(both)["b"].tolist()


def test_a_teams_return_runs_on_past_the_step_at_which_one_agent_leaves():
    line = "algo=mappo env=toy_envs:Leavers env.num_envs=1 algo.team_value=true algo.gae_lambda=1 algo.gamma=0.5"
    parts = Parts(line)
    value_is(parts, 0, 0)
    samples = parts.compute_advantages(parts.collect(4))
    assert samples.target[1].tolist() == [[1 + 0.5 * 0.5 + 0.25 * 0.5] * 2]


@pytest.mark.parametrize(("shared", "earned", "team_return"), [(True, [6, 6, 6], 18), (False, [6, 4, 4], 42)])
def test_a_teams_reward_does_not_depend_on_how_many_agents_are_present(shared, earned, team_return):
    """With a reward for each of the three agents, it is their sum over three."""
    env = f"env=dataset_envs:Crew env.kwargs.shared={shared} env.num_envs=1 network.hidden=[8] algo.gamma=0.5"
    to_go = [earned[0] + earned[1] / 2 + earned[2] / 4, earned[1] + earned[2] / 2, earned[2]]
    vdn = Parts(f"algo=vdn {env} preset=plain algo.n_step=3 algo.buffer_size=8")
    vdn.algorithm.replay.add(vdn.collect(3))
    assert vdn.algorithm.gather(torch.arange(3), torch.ones(3)).reward.tolist() == to_go
    (episode,) = vdn.collector.episodes
    assert (np.mean(episode.returns), episode.team_return) == (sum(earned), team_return)

    mappo = Parts(f"algo=mappo {env} preset=plain algo.team_value=true algo.gae_lambda=1 algo.critic_heads=1")
    value_is(mappo, 0, 0)
    assert mappo.compute_advantages(mappo.collect(3)).target[:, 0, 1].tolist() == pytest.approx(to_go)
