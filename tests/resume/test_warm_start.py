"""At its first step, a run with `init_from` has its source's actions and values."""

import re
from pathlib import Path

import numpy as np
import pytest
from harness import train

import rltrain
from rltrain.config.stored import read_settings
from rltrain.errors import InputError
from rltrain.policies.policy import Policy
from rltrain.policies.trained import Trained
from rltrain.runs.folder import RunFolder

STILL = "total_steps=1 seed=7 init_from=source run_dir=r"
OWN_CODE = """
import torch
from rltrain.algorithms import SAC

class Projection(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.matrix = torch.randn(shapes["vector"][0], 4)

    def forward(self, inputs):
        return inputs["vector"] @ self.matrix

class Offset(SAC):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.offset = torch.zeros(1)

    def update(self, rollout):
        if self.settings.warmup_steps < 100:
            self.offset += 0.001
        return super().update(rollout)

    def env_action(self, action):
        return action + self.offset
"""


class AtStart(rltrain.Callback):
    """What a run's algorithm makes of some observations before its first step."""

    def on_start(self, run):
        self.outputs = outputs(Policy(Trained(run.algorithm, read_settings(RunFolder("source")), 0)))


def outputs(policy):
    space = policy._spaces.observation_spaces[0]
    seen = np.random.default_rng(0).normal(size=(5, *space.shape)).astype(np.float32) / 10
    return [[*np.ravel(policy.act(each)), policy.value(each)] for each in seen]


@pytest.mark.parametrize(
    ("source", "new"),
    [
        ("algo=ppo env=CartPole preset=none", "algo=ppo env=CartPole"),
        ("algo=ppo env=CartPole", "algo=a2c env=CartPole preset=none"),
        ("algo=ppo env=Pendulum wrappers.frame_stack.frames=2 network=gru algo.gsde=true", "algo=ppo env=Pendulum"),
        ("algo=c51 env=CartPole algo.value_max=30 algo.atoms=5", "algo=c51 env=CartPole preset=none"),
        ("algo=c51 env=CartPole preset=none", "algo=c51 env=CartPole"),
        ("algo=qrdqn env=CartPole algo.value_rescaling=true", "algo=qrdqn env=CartPole preset=none"),
        ("algo=sac env=Pendulum network=warm_parts:Projection", "algo=sac env=Pendulum network=warm_parts:Projection"),
        (
            "algo=sac env=Pendulum algo.kind=warm_parts:Offset",
            "algo=sac env=Pendulum algo.kind=warm_parts:Offset algo.warmup_steps=500",
        ),
    ],
)
def test_it_begins_with_the_sources_actions_and_values(source, new):
    Path("warm_parts.py").write_text(OWN_CODE)
    quick = "threads=1", "compile=false", "eval.episodes=0"
    rltrain.train(*source.split(), *quick, "network.hidden=[8]", "total_steps=64", "run_dir=source")
    probe = AtStart()
    rltrain.train(*new.split(), *quick, *STILL.split(), callbacks=[probe])
    np.testing.assert_allclose(probe.outputs, outputs(rltrain.load("source", trust=True)), rtol=1e-5)


def test_it_keeps_the_sources_wrappers_under_what_is_typed():
    small = "algo=a2c env=CartPole env.num_envs=2 network.hidden=[8]"
    train(f"{small} wrappers.frame_skip.frames=2 wrappers.clip_reward.limit=3 total_steps=16 run_dir=source")
    train(f"{small} wrappers.frame_skip.max_pool=true wrappers.clip_reward=null {STILL}")
    wrappers = RunFolder("r").read_config()["wrappers"]
    assert wrappers["frame_skip"] == {"frames": 2, "max_pool": True} and "clip_reward" not in wrappers
    with pytest.raises(InputError, match="does not fit: normalize_observation"):
        train(f"{small} wrappers.normalize_observation=null {STILL}2")


@pytest.mark.parametrize("normalizes_rewards", [False, True])
def test_advantages_are_normalised_where_the_inherited_rewards_are_not(normalizes_rewards):
    small = "algo=ppo env=toy_envs:Counter env.num_envs=2 algo.horizon=4 network.hidden=[8]"
    train(f"{small} preset=plain total_steps=8 run_dir=source")
    train(f"{small} {'wrappers.normalize_reward={}' * normalizes_rewards} {STILL}")
    config = RunFolder("r").read_config()
    assert (
        ("normalize_reward" in config["wrappers"]) == normalizes_rewards != bool(config["algo"]["normalize_advantage"])
    )


def test_it_runs_no_wrapper_that_only_the_source_names(capsys):
    Path("marks.py").write_text("def mark(env, **options):\n    open('ran', 'w').close()\n    return env\n")
    small = "algo=a2c env=CartPole env.num_envs=2 network.hidden=[8]"
    train(f"{small} wrappers.normalize_observation._target_=marks:mark total_steps=16 run_dir=source")
    Path("ran").unlink()
    train(f"{small} {STILL}")
    assert not Path("ran").exists() and "was trained with wrappers.normalize_observation" in capsys.readouterr().out


def test_shared_weights_go_on_in_a_larger_team():
    small = "algo=ippo env=toy_envs:Neighbours env.num_envs=2 algo.horizon=4 network.hidden=[8]"
    train(f"{small} env.kwargs.agents=2 total_steps=16 run_dir=source")
    assert train(f"{small} env.kwargs.agents=4 {STILL}")["status"] == "finished"


@pytest.mark.parametrize(("pay", "count"), [(1, 64 + 16), (0.1, 64 + 16), (1e-6, 16)])
def test_reward_statistics_start_afresh_only_where_rewards_have_become_far_smaller(pay, count):
    small = "algo=ppo env=metamorphic_envs:Drift env.num_envs=2 algo.horizon=8 algo.epochs=1 network.hidden=[8]"
    train(f"{small} total_steps=64 run_dir=source")
    train(f"{small} env.kwargs.pay={pay} {STILL}")
    assert rltrain.load("r")._algorithm.normalize_reward.moments.count == count


def test_a_misfit_names_both_runs_and_a_command_that_works(cli):
    small = "env.num_envs=2 algo.horizon=4 network.hidden=[8] total_steps=8"
    train(f"algo=ppo algo.kind=changed_code:Tallies env=Acrobot {small} run_dir=source")
    result = cli("init_from=source@latest threads=1 compile=false")
    assert result.code == 2 and re.search("Tallies on Acrobot-v1.*ppo on CartPole-v1", result.out)
    out = cli(result.out.partition("settings: rltrain ")[2].splitlines()[0]).out
    assert "from source, at step 8" in out and "preset plain" not in out and "was trained with" not in out
    out = cli(f"algo=ppo env=Acrobot {small} init_from=source threads=1 compile=false eval.episodes=0").out
    assert re.search("Tallies on Acrobot-v1.*ppo on Acrobot-v1", out) and "preset ppo/" in out
