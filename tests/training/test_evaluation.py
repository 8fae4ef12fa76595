"""Evaluation episodes."""

import numpy as np
from harness import SMALL, Parts, train

from rltrain.training.evaluation import run_episodes


def test_evaluation_does_not_favour_short_episodes():
    parts = Parts("env=toy_envs:Counter env.num_envs=2 env.backend=sync")
    for copy, length in zip(parts.envs.copies, (1, 10)):
        copy.adapter.env.unwrapped.length = length
    episodes = run_episodes(parts.algorithm, parts.envs, 0, 4, True, (0, 1))
    assert np.mean([episode.returns for episode in episodes]) == 5.5


def test_evaluation_of_an_endless_env_stops_and_says_so(capsys):
    assert train(f"{SMALL['a2c']} env=toy_envs:Counter env.kwargs.length=0 total_steps=16")["eval_return"] == 10_000
    assert "cap of 10,000 steps" in capsys.readouterr().out
