"""Recording datasets, and reading them."""

import minari
import numpy as np
import pytest
import torch
from harness import SMALL, Parts, record, train

import rltrain
from rltrain.data.datasets.loading import load_dataset
from rltrain.errors import InputError


def test_a_recording_of_several_agents_reads_back_as_it_was_played(cli):
    line = "env=toy_envs:Leavers env.kwargs.continuous=true"
    record(cli, f"{SMALL['ippo']} {line} total_steps=16", episodes=2)
    path = minari.storage.get_dataset_path() / "toy/expert-v0"
    parts = Parts(f"{SMALL['gail']} {line} algo.demonstrations={path} algo.lr_schedule=adaptive preset=plain")
    stored = load_dataset(str(path), parts.plan.spaces, True, torch.device("cpu"))
    indices = torch.arange(len(stored))
    assert stored.observations(indices)["alive"].T.tolist() == [[1, 1, 0, 0] * 2, [1] * 8]
    assert stored.next_observations(indices)["observation"][:, 1, 0].tolist() == [1, 2, 3, 4] * 2
    sent = rltrain.load("teacher").act({"b": np.zeros(5)})["b"]
    assert stored.read("action", indices)[0, 1].numpy() == pytest.approx(sent / 2, abs=1e-6)
    metrics = parts.iterate()
    assert metrics["train/discriminator_lr"] == metrics["train/lr"] != pytest.approx(3e-4)
    assert "exists" in cli("eval teacher record=toy/expert").err


def test_demonstrations_that_do_not_fit_are_refused_with_both_spaces(cli):
    record(cli, f"{SMALL['a2c']} env=CartPole total_steps=16", episodes=1)
    with pytest.raises(InputError, match=r"Box\(4\).*Box\(3\)"):
        train("algo=gail env=Pendulum algo.demonstrations=toy/expert-v0")
    with pytest.raises(InputError, match="Did you mean toy/expert-v0"):
        train("algo=gail env=CartPole algo.demonstrations=toy/exprt")


def test_an_id_without_a_version_takes_the_newest(cli):
    record(cli, f"{SMALL['a2c']} env=toy_envs:Counter total_steps=16", episodes=1)
    cli("eval teacher record=toy/longer-v10 episodes=2")
    cli("eval teacher record=toy/longer-v9 episodes=1")
    assert len(load_dataset("toy/longer", Parts("env=toy_envs:Counter").plan.spaces, True, torch.device("cpu"))) == 6
