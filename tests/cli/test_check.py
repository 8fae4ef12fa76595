"""`rltrain check`"""

import re
from pathlib import Path

import pytest
from harness import ROOT, slow


@pytest.mark.parametrize(
    ("env", "code", "patterns"),
    [
        (
            "CartPole",
            0,
            ["API +ok", "resume +ok", r"random policy +return 2\d", "a2c, bc, c51, distill, dqn", r"[\d,]+ steps/s"],
        ),
        ("toy_envs:Counter env.kwargs.in_place=true", 0, ["arrays +warning"]),
        ("toy_envs:Counter env.kwargs.length=0", 0, ["episodes +warning"]),
        ("toy_envs:Faulty env.kwargs.fault=\\'nan\\'", 2, ["NaNs +failed +observation holds nan at step 37"]),
        ("toy_envs:Unseeded", 2, ["seeding +failed", "resume +warning"]),
        ("toy_envs:Remembers", 0, ["seeding +ok", "resume +warning"]),
        ("stateful_envs:Tightens", 0, ["resume +warning +not exact: Tightens.episodes"]),
        ("stateful_envs:Saves", 0, [r"resume +ok +exact at 4 points within \d+ steps"]),
        ("stateful_envs:Global", 0, ["resume +ok"]),
        ("toy_envs:Sloppy", 0, ["dtypes +warning.*float64, not float32", "bounds +warning.*holds 2"]),
        ("toy_envs:Masked", 0, ["with action masks", "resume +ok"]),
        ("toy_envs:Leavers", 0, ["API +ok +passes PettingZoo", "resume +ok", "return 3 ± 0", "mappo"]),
        ("toy_envs:OldGym", 2, ["old Gym API"]),
    ],
)
def test_check(env, code, patterns, cli, monkeypatch):
    monkeypatch.setattr("rltrain.envs.checks.MAX_STEPS", 1000)
    result = cli(f"check env={env}")
    assert result.code == code and not list(Path().iterdir())
    assert [pattern for pattern in patterns if not re.search(pattern, result.out + result.err)] == []


@pytest.mark.parametrize(
    ("env", "advice"),
    [
        ("Pendulum", "algo=ppo, or algo=flashsac if"),
        ("CartPole", "algo=ppo, or algo=dqn if"),
        ("dispatch:Dispatch", "algo=ppo\n"),
        ("toy_envs:Leavers", "algo=mappo\n"),
        ("game_envs:Nim", "algo=ppo, with preset=board"),
        ("game_envs:Hands", "algo=ppo, with preset=board"),
        ("simulators:Ladders", "algo=ppo preset=batched\n"),
    ],
)
def test_check_names_the_algorithm_to_start_with(env, advice, cli, monkeypatch):
    monkeypatch.setattr("rltrain.envs.checks.MAX_STEPS", 200)
    monkeypatch.syspath_prepend(ROOT / "examples")
    assert re.search(f"start with +{advice}", cli(f"check env={env}").out)


def test_a_correct_algorithm_passes(cli):
    result = cli("check algo.kind=own_code:Aux env=toy_envs:Match compile=false")
    assert result.code == 0 and "random policy" in result.out
    assert re.search(r"resumed +ok", result.out) and "not tried: compile is false" in result.out


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        (
            "KeepsAGlobal compile=false",
            r"resumed +failed +own_code.VISITS is not as it was saved.* These differ: network",
        ),
        slow("ReadsTheClock compile=false", r"resumed +failed +two unbroken runs differ"),
        slow("Warms", r"compiled +failed +Warms.loss runs eagerly.*self.updates changes"),
    ],
)
def test_a_fault_in_an_algorithm_is_named(kind, line, cli):
    result = cli(f"check algo=ppo algo.kind=own_code:{kind}")
    assert result.code == 2 and re.search(line, result.out), result.out


@pytest.mark.slow
@pytest.mark.parametrize("line", ["ppo algo.kind=own_code:Hoarder", "sac", "td3", "rainbow", "qmix"])
def test_compiling_passes_if_it_differs_only_by_rounding(line, cli):
    result = cli(f"check algo={line}")
    assert result.code == 0 and re.search(r"compiled +ok", result.out), result.out


def test_a_shipped_algorithm_beside_an_env_is_tried_too(cli, monkeypatch):
    monkeypatch.setattr("rltrain.envs.checks.MAX_STEPS", 100)
    result = cli("check algo=td3 env=toy_envs:Match compile=false")
    assert result.code == 2 and "random policy" in result.out and "td3 does not fit" in result.err
