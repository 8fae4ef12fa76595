"""GAIL."""

import pytest
import torch
from harness import SMALL, Parts, record, train


@pytest.mark.parametrize(
    "options", ["", "algo.use_actions=false algo.observation_key=view algo.gradient_penalty_coef=0.01"]
)
def test_gail_learns_from_a_recording_without_the_tasks_reward(cli, options):
    record(cli, "algo=ppo env=toy_envs:Keyed algo.horizon=8 algo.lr=3e-3 total_steps=1000")
    inverted = "wrappers.mine={_target_:toy_envs:Doubled,factor:-1}"
    line = f"algo=gail env=toy_envs:Keyed {inverted} algo.horizon=8 algo.lr=1e-3 algo.discriminator_lr=3e-3 {options}"
    assert train(f"{line} algo.demonstrations=toy/expert total_steps=2000 eval.episodes=20")["eval_return"] == 1
    assert train(f"{line} algo.demonstrations=toy/expert total_steps=1000 algo.task_reward_share=1")["eval_return"] == 0


def test_the_discriminator_sees_actions_as_the_env_took_them(cli):
    env = "env=toy_envs:Strict env.kwargs.action=unbounded total_steps=1"
    train(f"{SMALL['ppo']} {env} run_dir=r")
    assert cli("eval r record=wide").code == 0
    gail = Parts(f"{SMALL['gail']} {env} algo.demonstrations=wide").algorithm
    assert gail.embed(torch.tensor([[5.0, 5.0]])).tolist() == [[1, 5]]
    assert "actions of dataset wide are" in cli(f"algo=gail {env} env.kwargs.action=box algo.demonstrations=wide").err
