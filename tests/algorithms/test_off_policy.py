"""What the DQN family, TD3 and SAC share."""

import pytest
import torch
from by_hand import CONTINUOUS, RANDOM, tabular
from harness import SMALL, Parts, train
from torch.testing import assert_close

from rltrain.algorithms.off_policy import OffPolicy


@pytest.mark.parametrize(("envs", "pause"), [(1, 5020), (4, 5020), (4, 2500)])
def test_target_syncs_and_updates_are_counted_in_env_steps(envs, pause, monkeypatch):
    calls = []
    monkeypatch.setattr(OffPolicy, "update_targets", lambda self: calls.append("sync"))
    monkeypatch.setattr("rltrain.algorithms.dqn.DQN.learn", lambda *_: calls.append("update"))
    line = f"algo=dqn env=toy_envs:Counter env.num_envs={envs} algo.horizon={20 // envs} algo.target_every=501"
    line += " algo.updates_per_step=0.05 algo.warmup_steps=0 total_steps=5020 network.hidden=[] run_dir=r"
    train(f"{line} stop_at_step={pause}")
    train(line)
    assert (calls.count("sync"), calls.count("update")) == (10, 251)


@pytest.mark.parametrize(("algo", "actor_steps"), [("td3", 5), ("ddpg", 10), ("sac", 10)])
def test_every_network_trains_and_targets_follow(algo, actor_steps):
    parts = Parts(f"{SMALL[algo]} env=Pendulum network.activation=tanh")
    before = {name: parameter.clone() for name, parameter in parts.algorithm.named_parameters()}
    for _ in range(40):
        parts.learner.learn(parts.collect())
    assert (parts.algorithm.critic_step.calls, parts.algorithm.actor_step.calls) == (10, actor_steps)
    assert [name for name, parameter in parts.algorithm.named_parameters() if parameter.equal(before[name])] == []


@pytest.mark.parametrize("algo", ["td3", "sac"])
def test_warm_up_actions_are_uniform(algo):
    algorithm = tabular(f"algo={algo} {CONTINUOUS}")
    algorithm.advance(0, 10_000)
    action, _ = algorithm.act({"observation": torch.zeros(8000, 1, 1)}, {}, algorithm.noise(RANDOM, 1, 8000)[0])
    assert_close(action.histc(4, -1, 1) / 8000, torch.full((4,), 0.25), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "algo", ["dqn", "c51", "rainbow", "sac", f"sac {CONTINUOUS}", f"td3 {CONTINUOUS}", f"ddpg {CONTINUOUS}"]
)
def test_it_learns_to_answer_a_cue(algo):
    line = (
        "env=toy_envs:Match network.hidden=[32] algo.lr=1e-2 algo.batch_size=32 algo.warmup_steps=200 total_steps=700"
    )
    assert train(f"algo={algo} {line} algo.horizon=4 eval.episodes=20")["eval_return"] > 0.8
