"""What a user sees when a scripted policy is wrong."""

import re
from pathlib import Path

import numpy as np
import policy_envs
import pytest

MARKET = "env=policy_envs:Market"


@pytest.mark.parametrize(
    ("env", "answer", "cause"),
    [
        ("Market", None, "not made of numbers"),
        ("Market", [1.0, 2.0], "has the shape (2,)"),
        ("Market", np.nan, "not finite"),
        ("Market", (np.zeros(1), None), "not laid out"),
        ("Lottery", 0, "not one of the actions"),
        ("Lottery", 1.5, "not one of the actions"),
        ("Lottery", 3, "mask forbids"),
        ("Markets", "left", "not made of numbers"),
    ],
)
def test_a_bad_action_is_a_short_error(cli, monkeypatch, env, answer, cause):
    monkeypatch.setattr(policy_envs, "ANSWER", answer)
    result = cli(f"eval policy_envs:answers env=policy_envs:{env}")
    assert result.code == 2 and cause in result.err and "policy_envs:answers" in result.err
    assert len(result.err.splitlines()) == 1 and not Path("eval").exists()


def test_a_policy_that_raises_shows_only_its_own_frames(cli):
    error = cli(f"eval random policy_envs:divides {MARKET}").err
    assert re.findall(r'File ".*/(\w+)\.py"', error) == ["policy_envs"] and "ZeroDivisionError" in error
    assert "Did you mean trader" in cli(f"eval policy_envs:tradr {MARKET}").err
    assert "is not a policy" in cli(f"eval policy_envs:Market {MARKET}").err
    assert "env=" in cli("eval random").err and "twice" in cli(f"eval random random {MARKET}").err
