"""`rltrain eval`"""

import csv
import re
from pathlib import Path

import numpy as np
from harness import ROOT, SMALL, summary, train


def table(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_eval_writes_each_episode_on_fresh_seeds(cli):
    train(f"{SMALL['ppo']} env=Pendulum env.max_episode_steps=20 total_steps=32 checkpoint.every=16 run_dir=r")
    out = cli("eval r episodes=5 out=a.csv").out
    returns = [float(row["return"]) for row in table("a.csv")]
    assert len(set(returns)) == 5 and re.search(rf"return +{np.mean(returns):.1f} +{np.std(returns, ddof=1):.1f}", out)
    cli("eval r")
    assert np.mean([float(row["return"]) for row in table("r/eval/step_32.csv")]) != summary("r")["eval_return"]
    for number, option in enumerate(["seed=1", "at=16", "deterministic=false", "env.kwargs.g=2", "at=latest"]):
        assert cli(f"eval r episodes=5 {option} out={number}.csv").code == 0
        assert (table(f"{number}.csv") == table("a.csv")) == (option == "at=latest")
    assert "Did you mean episodes" in cli("eval r episode=5").err and "video=true" in cli("eval r render=true").err


def test_eval_scores_each_agent_and_refuses_an_env_that_does_not_fit(cli):
    train(f"{SMALL['mappo']} network=gru env=toy_envs:Leavers total_steps=16 run_dir=r")
    cli("eval r out=a.csv")
    assert list(table("a.csv")[0].values())[3:] == ["3.0", "6.0", "2.0", "4.0", "4"]
    assert "was Discrete(" in cli("eval r env.kwargs.continuous=true").err


def test_out_may_be_a_folder(cli):
    train(f"{SMALL['a2c']} total_steps=16 run_dir=r")
    assert cli("eval r out=. env.backend=auto").code == 0 and Path("step_16.csv").exists()


def test_an_env_that_only_draws_pictures_is_shown_in_a_window(cli, monkeypatch):
    import pygame

    monkeypatch.syspath_prepend(ROOT / "examples")
    train(f"{SMALL['ppo']} env=maze:Maze env.max_episode_steps=3 total_steps=16 run_dir=r")
    monkeypatch.setenv("DISPLAY", ":none")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_at((0, 0))[:3]))
    assert cli("eval r render=true episodes=1").code == 0
    assert len(shown) == 5 and shown[0] == (213, 94, 0)
