"""The user's own warnings reach the terminal once, and libraries' noise does not."""

import pytest
from harness import SMALL, start, train


@pytest.mark.parametrize("backend", ["sync", "async"])
def test_each_warning_of_the_users_code_is_shown_once(backend, capsys):
    train(f"{SMALL['a2c']} env=unusual_envs:Complains env.backend={backend} threads=2 total_steps=32")
    out = capsys.readouterr().out
    assert out.count("the valve sticks") == out.count("Mean of empty slice") == out.count("reading 1 is late") == 1
    assert out.count("is late") == 5 and "warning: unusual_envs.py:" in out and "precision" not in out


def test_naming_an_algorithms_class_silences_no_warning(capsys):
    train(f"{SMALL['ppo']} algo.kind=ppo env=unusual_envs:Tank env.timeout_seconds=9 total_steps=16")
    assert "env.timeout_seconds has no effect" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "sync"])
def test_no_library_reports_leaks_at_exit(backend):
    line = f"{SMALL['ppo']} env=Qbert env.backend={backend} total_steps=16 eval.episodes=0 threads=1 compile=false"
    assert start(line).communicate()[0].splitlines()[-1].startswith("Finished")
