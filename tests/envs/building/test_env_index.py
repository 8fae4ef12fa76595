"""Each live copy of an env has a number of its own."""

from pathlib import Path

import pytest
from harness import QUICK, SMALL, slow, start_ranks, summary, train

from rltrain.envs.building.description import probe_spaces
from rltrain.envs.factory import EnvFactory

RUN = f"{SMALL['ppo']} total_steps=16 run_dir=r"


def seen():
    assert not list(Path().glob("copy_*")), "a copy was not closed"
    return sorted(int(path.name.removeprefix("seen_")) for path in Path().glob("seen_*"))


@pytest.mark.parametrize(
    ("line", "numbers"),
    [
        ("env=outside_envs:Heir", [0, 1, 2, 3]),
        ("env=outside_envs:Claiming-v0", [0, 1, 2, 3]),
        ("env=outside_envs:team", [0, 1, 2, 3]),
        ("env=outside_envs:Short wrappers.w._target_=outside_envs:ClaimingWrapper", [0, 1, 2, 3]),
        ("env=outside_envs:Simulator", [0, 2]),
        slow("env=outside_envs:Claiming env.backend=async eval.video=true", [0, 1, 2, 3, 4]),
    ],
)
def test_copies_are_numbered_for_training_then_evaluation_then_video(line, numbers):
    train(f"{RUN} {line}")
    assert seen() == numbers


def test_a_resume_gives_each_copy_its_number_again(cli):
    train(f"{RUN} env=outside_envs:Claiming")
    assert cli("resume r total_steps=32").code == cli("eval r").code == cli("check env=outside_envs:Claiming").code == 0
    assert seen() == [0, 1, 2, 3] and not summary("r")["inexact_resumes"]


@pytest.mark.slow
def test_copies_are_numbered_round_robin_over_ranks():
    ranks = start_ranks(f"{QUICK} {SMALL['ppo']} env=outside_envs:Claiming total_steps=64 run_dir=r")
    assert [rank.wait()[0] for rank in ranks] == [0, 0]
    assert seen() == [0, 1, 2, 3, 4, 6]


def test_an_env_index_in_the_kwargs_takes_precedence():
    probe_spaces(EnvFactory("outside_envs:Claiming", {"env_index": 9}))
    assert seen() == [9]


def test_a_function_that_hides_the_argument_is_named(capsys):
    train(f"{RUN} env=outside_envs:hiding env.num_envs=1 eval.episodes=0")
    assert "Claiming takes env_index, but gets none, because outside_envs:hiding" in capsys.readouterr().out
