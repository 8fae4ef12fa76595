"""The ways an env can lay out its agents."""

from pathlib import Path

import pytest
from harness import SMALL, Parts, rows, train

from rltrain.errors import InputError


def test_a_team_reward_counts_once():
    parts = Parts("algo=ippo env=toy_envs:Neighbours env.kwargs={agents:3,team:true} env.num_envs=1")
    rollout = parts.collect(1)
    total = rollout.observation["observation"].sum().item()
    assert rollout.reward.flatten().tolist() == pytest.approx([total] * 3)
    assert parts.collector.episodes[0].team_return == pytest.approx(total)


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


def test_an_agent_that_has_left_earns_nothing_in_the_log():
    parts = Parts("algo=ippo env=toy_envs:Dropouts env.num_envs=1")
    assert parts.collect(3).reward.sum(0).tolist() == [[1, 3]]
    assert [episode[1:] for episode in parts.collector.episodes] == [([1, 3], 4, 3, {})]


def test_one_agent_can_be_asked_to_control_a_whole_team():
    parts = Parts("env=toy_envs:Neighbours env.kwargs.team=true env.num_agents=1")
    assert (parts.plan.spaces.num_agents, parts.plan.spaces.action_shape) == (1, (2, 2))


@pytest.mark.parametrize("env", ["Neighbours", "Leavers"])
def test_single_agent_wrappers_are_refused_on_teams(env):
    with pytest.raises(InputError, match="single-agent envs only"):
        Parts(f"env=toy_envs:{env} wrappers.frame_stack.frames=2")


def test_an_old_gym_env_is_explained():
    with pytest.raises(InputError, match=r"old Gym API.*terminated, truncated"):
        train("env=toy_envs:OldGym")
    assert not Path("runs").exists()
