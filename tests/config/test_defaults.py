"""A key's type, default and description are in its settings class, and reach every composed config from there."""

import re
from pathlib import Path

import pytest
from harness import STORED, settings

from rltrain.algorithms.lookup import settings_class
from rltrain.config.compose import shipped_algorithms
from rltrain.config.composer.presets import shipped_ancestry
from rltrain.config.composer.sources import CONF, shipped_names
from rltrain.config.key_reference import algorithm_values
from rltrain.config.keys import find
from rltrain.config.settings import SECTIONS
from rltrain.config.yaml_files import read_yaml
from rltrain.errors import InputError
from rltrain.runs.folder import RunFolder
from rltrain.schema import Schema, key

SCHEMAS = [*SECTIONS.values(), *dict.fromkeys(type(algo) for algo in shipped_algorithms())]
USERS_CODE = """
import os
from rltrain.algorithms import PPO, OnPolicy, OnPolicySettings, PPOSettings

class MySettings(PPOSettings):
    batch_size: int = int(os.environ.get("MY_BATCH", 64))
    aux_coef: float = 0.1

class MyPPO(PPO):
    settings: MySettings

class NewSettings(OnPolicySettings):
    temperature: float

class New(OnPolicy):
    settings: NewSettings
"""


def test_a_subclass_changes_a_default_and_inherits_the_rest_of_the_declaration():
    class Base(Schema):
        noisy: bool = key(False, "Whether there is noise.")
        scale: float = key(1.0, "The scale of the noise.", needs="noisy")

    class Derived(Base):
        scale: float = 2.0

    assert Derived.declarations()["scale"] == (2.0, "The scale of the noise.", ["noisy"])
    assert Base.defaults() == {"noisy": False, "scale": 1.0}
    assert Derived().unused_keys() == {"scale": "noisy is off"} and Derived(noisy=True).unused_keys() == {}


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: schema.__name__)
def test_every_key_is_described_in_whole_sentences_and_needs_only_keys_that_exist(schema):
    declarations = schema.declarations()
    assert schema.model_fields.keys() - declarations.keys() <= {*SECTIONS, "preset", "algo"}
    for name, (_, description, needs) in declarations.items():
        assert re.fullmatch(r"[A-Z].* .*\.", description), name
        assert {need.partition("=")[0] for need in needs} <= schema.model_fields.keys(), name


@pytest.mark.parametrize("name", shipped_names("algo"))
def test_an_algorithms_yaml_repeats_no_value_that_it_would_have_anyway(name):
    inherited = settings_class(algorithm_values(name)).defaults()
    for parent in shipped_ancestry(name)[1:2]:
        inherited |= algorithm_values(parent)
    values, _ = read_yaml(CONF / "algo" / f"{name}.yaml")
    assert [item for item in values.items() if item in inherited.items()] == []


@pytest.mark.parametrize("path", sorted(STORED.glob("format_*/**/config.yaml")), ids=lambda path: path.parent.name)
def test_a_stored_run_never_takes_a_default_of_today(path):
    """A key that is missing here needs a line in ADDED_KEYS, with the value that such runs used."""
    config = RunFolder(path.parent).read_config()
    for heading, schema in (SECTIONS | {"algo": settings_class(config["algo"])}).items():
        section = find(config, heading) if heading else config
        assert section is None or schema.model_fields.keys() - section.keys() == set(), heading


def test_interpolations_and_overrides_of_list_items_reach_defaults():
    assert settings("preset=plain run_dir=${algo.epochs}_${eval.episodes}").run_dir == "10_10"
    assert settings("network=gru hydra.run.dir=size${network.memory.size}").run_dir == "size64"
    assert settings("preset=plain algo.critic_lr=${.lr}").algo["critic_lr"] == 3e-4
    assert settings("env.name=task${seed}").env.name == "task0"
    assert settings("algo.adam_betas.0=0.5").algo["adam_betas"] == [0.5, 0.999]
    assert settings("").algo["adam_betas"] == [0.9, 0.999]


@pytest.mark.parametrize("name", ["seed", "eval.episodes", "algo.epochs", "algo.lr"])
def test_a_key_that_was_removed_is_refused_and_does_not_take_its_default(name):
    with pytest.raises(InputError, match=f"{name} is missing"):
        settings(f"~{name}")


def test_a_users_class_changes_a_default_and_a_preset_wins_over_it():
    Path("users_defaults.py").write_text(USERS_CODE)
    algo = settings("algo.kind=users_defaults:MyPPO preset=plain").algo
    assert (algo["batch_size"], algo["aux_coef"], algo["epochs"]) == (64, 0.1, 10)
    assert settings("algo.kind=users_defaults:MyPPO preset=batched").algo["batch_size"] == 6144


@pytest.mark.parametrize(("module", "line"), [("late_import", ""), ("early_import", "run_dir=${algo.lr}")])
def test_a_users_module_is_imported_with_the_jobs_variables(module, line):
    Path(f"{module}.py").write_text(USERS_CODE)
    algo = settings(f"algo.kind={module}:MyPPO preset=plain hydra.job.env_set.MY_BATCH=32 {line}").algo
    assert algo["batch_size"] == 32


def test_a_users_yaml_that_builds_on_a_family_gets_its_defaults():
    Path("users_family.py").write_text(USERS_CODE)
    Path("algo").mkdir()
    Path("algo/new.yaml").write_text(
        "defaults: [_on_policy, _self_]\nname: new\nkind: users_family:New\ntemperature: 2"
    )
    algo = settings("algo=new").algo
    assert (algo["temperature"], algo["horizon"], algo["gae_lambda"]) == (2, 128, 0.95)


def test_a_shipped_kind_that_lacks_the_chosen_algorithms_keys_is_refused():
    with pytest.raises(InputError, match=r"algo.kind=a2c does not fit algo=ppo"):
        settings("algo=ppo algo.kind=a2c preset=plain")
