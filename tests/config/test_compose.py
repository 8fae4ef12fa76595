"""Composing a run, and refusing mistakes before any work."""

from pathlib import Path

import pytest
from harness import settings

from rltrain.config.composer.sources import CONF, shipped_names


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo.lrr=1", "unknown key algo.lrr. Did you mean lr?"),
        ("+eval.evry=1", "Did you mean every?"),
        ("totl_steps=1", "Did you mean total_steps?"),
        ("algo=pppo", "Did you mean ppo?"),
        ("env=Halfcheeta", "Did you mean HalfCheetah?"),
        ("env=HalfCheetah-v9", "Did you mean HalfCheetah-v"),
        ("env=nowhere:Env", "cannot import nowhere"),
        ("env=toy_envs:Conter", "Did you mean Counter?"),
        ("env=Pendulum env.kwargs.gravity=1", "Check env.kwargs"),
        ("algo.gamma=1.5", "less than or equal to 1"),
        ("algo.lr_schedule=linera", "'linear'"),
        ("algo=a2c algo.lr_schedule=adaptive", "'linear'"),
        ("algo.lr_schedule=exponential algo.lr_final=0", "above 0"),
        ("total_steps=1.5", "total_steps=1.5"),
        ("seed=true", "should be a number"),
        (
            "algo=td3 env=CartPole",
            "These do: a2c, bc, c51, distill, dqn, gail, iql, ppo, pqn, qrdqn, rainbow, sac, sil.",
        ),
        ("algo=dqn env=simple_spread", "mappo"),
        ("algo=seac env=CartPole", "only one"),
        ("algo=sac env=toy_envs:Strict env.kwargs.action=unbounded", "dimension 1 has none"),
        ("algo=ddpg env=toy_envs:Strict env.kwargs.action=huge", "finite bounds"),
        ("algo=sil network=gru", "cannot train network=gru"),
        ("algo=sil network=lstm", "cannot train network=lstm"),
        ("algo=gail", "needs algo.demonstrations"),
        ("algo.gsde=true", "continuous actions"),
        ("network=nature_cnn", "needs images"),
        ("network=mlp network.memory.size=3", "network.memory"),
        ("env=HalfCheetah preset=typo", "ppo has no preset typo"),
        ("wrappers.frame_stak={}", "Did you mean frame_stack?"),
        ("env=FrozenLake env.backend=native", "runs only HalfCheetah"),
        ("device=cuda:99", "missing"),
        ("device=tpu", "cuda:N"),
        ("seed=0,1", "Add -m"),
        ("algo.name=sac", "Write algo=sac"),
        ("network.name=gru", "Write network=gru"),
        ("algo.lr=(", "cannot read"),
        ("resum", "Did you mean resume?"),
        ("+experiment=nothing", "unknown experiment nothing"),
        ("init_from=nothing", "not a run folder"),
        ("hydra.run.dir=x run_dir=y total_steps=1", "name different folders"),
        ("env.num_envs=1e7", "65536"),
        ("algo.horizon=1e11", "a rollout needs"),
        ("algo=dqn algo.buffer_size=1e13", "Lower algo.buffer_size"),
        ("network.hidden=[60000,60000]", "the limit"),
        ("-m seed=range(200) algo.epochs=range(1,200)", "10,000 jobs"),
        ("-m algo=ppo,td3 env=CartPole", "td3 does not fit"),
        ("run_dir=/dev/null/r", "cannot write"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing(line, message, cli):
    result = cli(line)
    assert (result.code, result.out) == (2, "")
    assert message in result.err and len(result.err.splitlines()) == 1
    assert not list(Path().iterdir())


def test_presets_and_what_overrules_them():
    tuned = settings("env=HalfCheetah")
    assert (tuned.preset, tuned.algo["gamma"], tuned.algo["lr_schedule"]) == ("ppo/HalfCheetah", 0.97, "linear")
    assert settings("env=HalfCheetah-v5") == tuned == settings("env.id=HalfCheetah")
    assert settings("env=Ant").preset == settings("env=HalfCheetah preset=mujoco").preset == "ppo/mujoco"
    assert settings("env=HalfCheetah preset=none").algo["gamma"] == 0.99
    assert settings("env=HalfCheetah algo.lr=1e-3").algo == tuned.algo | {"lr": 1e-3}
    assert settings("env=HalfCheetah wrappers=none").wrappers == settings("env=Pendulum wrappers=none").wrappers == {}
    assert settings("algo=sac env=Hopper").wrappers == {} != settings("algo=sac env=Hopper wrappers=mujoco").wrappers
    assert settings("algo=dqn env=CartPole").network.hidden == [128, 128]
    assert settings("algo=dqn env=CartPole network=gru").network.hidden == [96]
    assert {settings(f"env={name}").preset for name in ("Alien", "ALE/Alien-v5", "AlienNoFrameskip-v4")} == {
        "ppo/atari"
    }
    assert settings("total_steps=1e6").total_steps == settings("total_steps=1_000_000").total_steps == 10**6


def test_one_wrapper_can_be_changed_dropped_or_added():
    stack = settings(
        "env=Pong wrappers.frame_stack.frames=2 ~wrappers.noop_start "
        "wrappers.life_loss=null +wrappers.normalize_reward={}"
    ).wrappers
    assert list(stack)[1:] == [
        "frame_skip",
        "grey_resize",
        "fire_reset",
        "clip_reward",
        "frame_stack",
        "normalize_reward",
    ]
    assert stack["frame_stack"] == {"frames": 2}


@pytest.mark.parametrize("algo", shipped_names("algo"))
def test_every_preset_composes(algo):
    for name in shipped_names(f"preset/{algo}"):
        assert settings(f"algo={algo} preset={name}").preset == f"{algo}/{name}"
    assert {path.name for path in (CONF / "preset").iterdir() if path.is_dir()} <= {
        *shipped_names("algo"),
        "_algorithm",
    }
