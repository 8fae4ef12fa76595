"""Composing a run, and refusing mistakes before any work."""

import codecs
import subprocess
import sys
from pathlib import Path

import pytest
from harness import SMALL, train

import rltrain
from rltrain.config.compose import compose, shipped_algorithms
from rltrain.config.sources import CONF, shipped_names
from rltrain.errors import InputError


def settings(line):
    return compose(line.split()).settings


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("algo.lrr=1", "unknown key algo.lrr. Did you mean lr?"),
        ("+eval.evry=1", "Did you mean every?"),
        ("totl_steps=1", "Did you mean total_steps?"),
        ("algo=PPO", "Did you mean ppo?"),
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
        ("algo=td3 env=CartPole", "These do: a2c, c51, dqn, gail, ppo, rainbow, sac, sil."),
        ("algo=dqn env=simple_spread", "mappo"),
        ("algo=seac env=CartPole", "only one"),
        ("algo=sac env=toy_envs:Strict env.kwargs.action=unbounded", "dimension 1 has none"),
        ("algo=ddpg env=toy_envs:Strict env.kwargs.action=huge", "finite bounds"),
        ("algo=dqn network=gru", "cannot train network=gru"),
        ("algo=sil network=lstm", "cannot train network=lstm"),
        ("algo=gail", "needs algo.demonstrations"),
        ("algo.gsde=true", "continuous actions"),
        ("network=nature_cnn", "needs images"),
        ("network=mlp network.memory.size=3", "network.memory"),
        ("env=HalfCheetah preset=typo", "ppo has no preset typo"),
        ("wrappers.frame_stak={}", "Did you mean frame_stack?"),
        ("env.backend=native", "runs only HalfCheetah"),
        ("device=cuda:99", "missing"),
        ("device=tpu", "cuda:N"),
        ("seed=0,1", "Add -m"),
        ("algo.name=sac", "Write algo=sac"),
        ("network.name=gru", "Write network=gru"),
        ("algo.lr=(", "cannot read"),
        ("resum", "Did you mean resume?"),
        ("+experiment=nothing", "unknown experiment nothing"),
        ("init_from=nothing", "not a run folder"),
        ("hydra.run.dir=x", "run_dir"),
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
    assert (tuned.preset, tuned.algo["gamma"], tuned.algo["lr_schedule"]) == ("ppo/HalfCheetah", 0.98, "linear")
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
    assert {path.name for path in (CONF / "preset").iterdir() if path.is_dir()} <= set(shipped_names("algo"))
    assert algo in [each.name for each in shipped_algorithms()]


CLEAN = """# @package _global_
defaults:
  - override /algo: sac
  - override /env: Pendulum
total_steps: 1000000
algo:
  lr: 0.0003  # café
  prioritized: true
"""


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.yaml", codecs.BOM_UTF8 + CLEAN.encode()),
        ("a.yaml", CLEAN.replace("\n", "\r\n").encode()),
        ("a.yaml", CLEAN.encode("utf-16")),
        ("a.yaml", CLEAN.replace("\n  ", "\n\t").encode()),
        ("a.yml", CLEAN.encode()),
        ("a.yaml", CLEAN.replace("1000000", "1e6").replace("0.0003", "3e-4").replace("true", "True").encode()),
        ("a.yaml", CLEAN.replace("1000000", "'1e6'").replace("0.0003", '"3e-4"').encode()),
        ("a.yaml", CLEAN.partition("\n")[2].encode()),
        ("a.yaml", b"env: Pendulum\ntotal_steps: 1_000_000\nalgo: {name: sac, lr: 3e-4, prioritized: yes}"),
    ],
)
def test_an_experiment_as_people_save_it(name, data):
    Path("experiment").mkdir()
    Path("experiment", name).write_bytes(data)
    expected = settings("algo=sac env=Pendulum total_steps=1000000 algo.lr=0.0003 algo.prioritized=true")
    assert settings("+experiment=a") == settings(f"experiment={Path('experiment', name).resolve()}") == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"algo:\n  lrr: 1", "Did you mean lr"),
        (b"algos:\n  lr: 1", "Did you mean algo"),
        (b"algo:\n  gamma: 0,9", "should be a number"),
        (b"seed: 1\nseed: 2", "duplicate key"),
        (b"algo: [", "line"),
        (b"seed:1", "space after each colon"),
        (b"", "sets nothing"),
        ("# é".encode("latin-1"), "Save it as UTF-8"),
        (
            b"a: &a [1,1,1,1,1,1,1,1,1]\n"
            + b"".join(b"%c: &%c [%s]\n" % (c, c, b"*%c," % (c - 1) * 9) for c in b"bcdefghij"),
            "too large",
        ),
        (b"a: " + b"[" * 5000 + b"]" * 5000, "YAML|too large"),
    ],
    ids=range(10),
)
def test_a_broken_experiment_is_named_with_the_cause(data, message):
    Path("mine.yaml").write_bytes(data)
    with pytest.raises(InputError, match=rf"mine\.yaml.*({message})"):
        settings("+experiment=mine.yaml")


@pytest.mark.parametrize(("text", "nearest"), [("algo: {name: SAC}", "sac"), ("network: {name: gruu}", "gru")])
def test_a_mistyped_name_in_an_experiment_does_not_relabel_the_default(text, nearest):
    Path("mine.YAML").write_text(text)
    with pytest.raises(InputError, match=f"Did you mean {nearest}"):
        settings("+experiment=mine.YAML")


def test_the_command_line_wins_over_an_experiment_and_that_over_the_preset():
    Path("mine.yaml").write_text("env: {id: HalfCheetah-v5}\nalgo: {name: ppo, gamma: 0.5, lr: 0.1}")
    chosen = settings("+experiment=mine algo.lr=0.2")
    assert (chosen.algo["gae_lambda"], chosen.algo["gamma"], chosen.algo["lr"]) == (0.92, 0.5, 0.2)
    chosen = settings("+experiment=mine env=Hopper algo=a2c")
    assert (chosen.env.id, chosen.algo["name"], chosen.algo["gamma"]) == ("Hopper-v5", "a2c", 0.5)


def test_a_users_config_folder_and_network(cli):
    for name, text in {
        "env/Mine": "id: toy_envs:Counter\nkwargs: {length: 4}",
        "network/mine": "name: mine\nencoder: toy_networks:Small\nkwargs: {width: 3}",
    }.items():
        Path("my_conf", name).parent.mkdir(parents=True)
        Path("my_conf", f"{name}.yaml").write_text(text)
    result = cli(f"--config-dir my_conf {SMALL['a2c']} env=Mine network=mine total_steps=16 run_dir=r")
    assert "evaluation return of 4." in result.out and "103 parameters" in result.out
    with pytest.raises(InputError, match="trust=true"):
        rltrain.load("r")
    assert rltrain.load("r", trust=True).act([0]) in (0, 1)


@pytest.mark.parametrize(
    ("algo", "line", "warning"),
    [
        ("dqn", "algo.priority_alpha=0.3", "algo.priority_alpha has no effect while prioritized is off."),
        ("dqn", "algo.epsilon_schedule=constant algo.epsilon_span=0.5", "algo.epsilon_span has no effect"),
        ("dqn", "algo.tau=0.005 algo.target_every=500", "lag by about 100,000 steps"),
        ("dqn", "algo.warmup_steps=24", "nothing is learned"),
        ("rainbow", "algo.noisy=false", "nothing explores"),
        ("rainbow", "", None),
        ("a2c", "algo.share_weights=false", "algo.share_weights has no effect"),
        ("a2c", "checkpoint.replay=false", "a2c has no replay"),
        ("a2c", "+wrappers.sticky_actions={}", "wrappers.sticky_actions has no effect"),
        ("a2c", "wrappers.sticky_actions.probability=0.25", None),
        ("a2c", "env=Pendulum algo.gsde=true algo.gsde_every=9", "acts as 8"),
        ("iac", "env=toy_envs:Leavers network.agent_embedding=4", "each agent has its own weights"),
    ],
)
def test_a_doubtful_setting_gets_one_warning(algo, line, warning, capsys):
    train(f"{SMALL[algo]} total_steps=24 {line}")
    found = [text for text in capsys.readouterr().out.splitlines() if text.startswith("warning")]
    assert [warning in text for text in found] == [True] * bool(warning)


def test_the_banner_names_the_extensions_that_a_preset_turns_on(capsys):
    train("algo=dqn env=CartPole total_steps=1")
    assert "dqn (double, 5-step), preset dqn/CartPole" in capsys.readouterr().out


def test_hydras_flags(cli):
    assert "gamma: 0.98" in cli("env=HalfCheetah --cfg job").out
    assert "--shell-completion" in cli("--hydra-help").out
    assert "complete -o" in cli("-sc install=bash").out


def test_tab_completion(cli, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "rltrain algo=s")
    assert cli("-sc query=bash").out.split() == ["algo=sac", "algo=seac", "algo=sil", "algo=snac"]


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rltrain", "--help"], capture_output=True, text=True
    )
    assert "rltrain algo=ppo env=HalfCheetah" in done.stdout and "torch" not in done.stderr
    assert all(name in done.stdout.split() for name in shipped_names("algo"))


@pytest.mark.parametrize(
    ("module", "line", "extra"), [("mpe2", "env=simple_spread", "multiagent"), ("optuna", "-m search=ppo", "search")]
)
def test_a_missing_extra_names_its_install_command(module, line, extra, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install '.[{extra}]'" in cli(line).err
