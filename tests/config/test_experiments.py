"""A user's own YAML."""

import codecs
from pathlib import Path

import pytest
import yaml
from harness import SMALL, STORED, settings

import rltrain
from rltrain.errors import InputError
from rltrain.training.launch import LaunchResult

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
    assert (chosen.algo["gae_lambda"], chosen.algo["gamma"], chosen.algo["lr"]) == (0.85, 0.5, 0.2)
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


@pytest.mark.parametrize("kind", ["gail", "mine:Mine"])
def test_a_users_whole_algorithm_file_gets_todays_default_for_a_key_that_it_lacks(kind):
    Path("mine.py").write_text("from rltrain.algorithms import GAIL\nclass Mine(GAIL): pass")
    today = settings("algo=gail preset=plain algo.demonstrations=expert").algo
    assert today["use_masks"]  # stored runs get false
    Path("algo").mkdir()
    older = {key: value for key, value in today.items() if key not in ("use_masks", "adam_betas")}
    Path("algo/whole.yaml").write_text(yaml.safe_dump(older | {"name": "whole", "kind": kind}))
    assert settings("algo=whole preset=plain").algo == today | {"name": "whole", "kind": kind}


def test_a_primary_config_that_leaves_out_rltrains_gets_todays_defaults(cli, monkeypatch):
    whole = settings("preset=plain").model_dump()
    del whole["network"]["actor_keys"], whole["algo"], whole["callbacks"]
    Path("config.yaml").write_text(yaml.safe_dump({"defaults": [{"algo": "ppo"}, "_self_"]} | whole))
    launched = []
    monkeypatch.setattr(
        "rltrain.training.launch.launch", lambda request, caller: launched.append(request) or LaunchResult({}, 0)
    )
    assert cli("--config-path .").code == 0
    assert launched[0].settings.network.actor_keys is None  # a stored run gets "all", privileged keys included


def test_a_stored_config_keeps_its_old_meaning_and_a_copy_without_its_version_takes_todays():
    old = yaml.safe_load((STORED / "format_1" / "ppo" / "config.yaml").read_text())
    Path("stored.yaml").write_text(yaml.safe_dump(old))
    del old["format_version"]
    Path("own.yaml").write_text(yaml.safe_dump(old))
    assert [settings(f"+experiment={name}").network.actor_keys for name in ("stored", "own")] == ["all", None]


def test_a_presets_name_may_be_in_any_case():
    Path("mine.yaml").write_text("env: Ant\npreset: halfcheetah")
    assert settings("+experiment=mine").preset == settings("preset=PPO/HALFCHEETAH").preset == "ppo/HalfCheetah"
    for name in ("Plain", "NONE", "Auto", "MuJoCo"):
        assert settings(f"env=Hopper preset={name}") == settings(f"env=Hopper preset={name.lower()}")
