"""A group that the command line chooses, over a file that names the user's own code."""

from pathlib import Path

import pytest
from harness import QUICK, SMALL, rows, settings
from own_code import Aux

import rltrain
from rltrain.config.compose import compose
from rltrain.errors import InputError
from rltrain.sweeps.search.winner import as_experiment

ENCODER = "toy_networks:Small"
OWN_WRAPPER = "wrappers: {mine: {_target_: 'my:Noise'}, last_reward: {}}"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_a_class_from_python_trains_under_the_algorithm_that_it_builds_on():
    line = f"{QUICK} {SMALL['ppo']} total_steps=16 run_dir=r"
    rltrain.train(*line.split(), env="toy_envs:Match", config={"algo": {"kind": Aux}})
    assert rows("r")[-1]["loss/aux"] > 0


@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_a_winners_class_and_its_keys_stay(algo):
    write({"best.yaml": as_experiment(settings("algo.kind=own_code:Aux algo.aux_coef=0.7"), ["algo.aux_coef"])})
    found = settings(f"+experiment=best.yaml algo={algo} preset=plain").algo
    assert (found["name"], found["kind"], found["aux_coef"]) == (algo, "own_code:Aux", 0.7)


@pytest.mark.parametrize("algo", ["sac", "a2c", "gail"])
def test_a_class_that_does_not_fit_is_refused(algo):
    write({"e.yaml": "algo: {kind: 'own_code:Aux', lr: 1e-3}"})
    with pytest.raises(InputError, match=f"Aux.*PPO.*algo.kind={algo}"):
        settings(f"+experiment=e.yaml algo={algo}")


def test_a_sweep_is_refused_before_it_starts_and_the_remedy_works(cli):
    write({"e.yaml": "algo: {kind: 'own_code:Aux', lr: 1e-3}"})
    result = cli(f"-m {QUICK} +experiment=e.yaml algo=ppo,sac run_dir=s")
    assert result.code == 2 and "does not fit algo=sac" in result.err and not Path("s").exists()
    assert settings("+experiment=e.yaml algo=sac algo.kind=sac").algo["kind"] == "sac"


@pytest.mark.parametrize("text", [f"network: {{encoder: '{ENCODER}'}}", f"network: '{ENCODER}'"])
def test_an_encoder_stays_in_front_of_a_memory(text):
    write({"e.yaml": text})
    network = settings("+experiment=e.yaml network=lstm").network
    assert (network.encoder, network.memory.cell) == (ENCODER, "lstm")


def test_a_wrapper_goes_around_the_chosen_stack():
    write({"e.yaml": OWN_WRAPPER, "louder.yaml": "wrappers: {mine: {scale: 2}}"})
    stack = settings("+experiment=[e.yaml,louder.yaml] wrappers=mujoco").wrappers
    assert list(stack) == [*settings("wrappers=mujoco").wrappers, "mine"] and stack["mine"]["scale"] == 2


@pytest.mark.parametrize(
    ("text", "choice", "dropped"),
    [
        (f"network: {{encoder: '{ENCODER}', kwargs: {{width: 3}}}}", "network=mlp", ENCODER),
        ("env: {id: 'toy_envs:Counter'}", "env=Acrobot", "toy_envs:Counter"),
        ("env: 'toy_envs:Counter'", "env=Acrobot", "toy_envs:Counter"),
        (OWN_WRAPPER, "wrappers=none", "my:Noise"),
        ("algo: {kind: 'own_code:Warms'}", "algo=mine", "own_code:Warms"),
        ("algo: mine", "algo=ppo", "mine"),
        ("env: Taxi\nalgo: sac", "env=Acrobot algo=ppo", None),
    ],
)
def test_what_is_replaced_is_named_once(text, choice, dropped, cli):
    write({"e.yaml": text, "algo/mine.yaml": "defaults: [ppo, _self_]\nkind: own_code:Aux"})
    result = cli(f"-m +experiment=e.yaml {choice} --cfg job")
    lines = [
        line for line in (result.out + result.err).splitlines() if (dropped and dropped in line) or "replaces" in line
    ]
    assert result.code == 0 and len(lines) == bool(dropped), result.err
    assert "replaces" not in result.out
    assert all(f"{choice} replaces {dropped}, which e.yaml gives" in line for line in lines)


@pytest.mark.parametrize(
    ("root", "name"), [(".", "fill"), ("conf", "fill"), ("far/configs", "far/configs/experiment/fill.yaml")]
)
def test_an_experiment_finds_the_groups_beside_it(root, name):
    write(
        {
            f"{root}/experiment/fill.yaml": "defaults: [override /env: tank, override /network: slim]",
            f"{root}/env/tank.yaml": "id: toy_envs:Counter\nname: tank\nkwargs: {length: 7}",
            f"{root}/network/slim.yaml": "name: slim\nhidden: [5]",
            f"{root}/preset/ppo/tank.yaml": "algo: {gamma: 0.25}",
        }
    )
    found = settings(f"+experiment={name}")
    assert (found.env.kwargs, found.network.hidden, found.algo["gamma"]) == ({"length": 7}, [5], 0.25)


def test_a_group_in_the_working_folder_needs_no_experiment():
    write({"conf/env/tank.yaml": "id: toy_envs:Counter", "wrappers/few.yaml": "last_reward: {}"})
    found = settings("env=tank wrappers=few")
    assert (found.env.id, list(found.wrappers)) == ("toy_envs:Counter", ["last_reward"])


def test_a_section_that_is_replaced_whole_does_not_count_as_typed():
    assert "algo" not in compose(["algo=a2c"], {"algo": {"name": "ppo"}}).explicit_keys
