"""Collecting rollouts."""

import numpy as np
import pytest
from harness import SMALL, Parts, make, summary, train

import rltrain
from rltrain.collection.collector import Collector
from rltrain.envs.factory import EnvFactory
from rltrain.errors import RunError


@pytest.mark.parametrize("backend", ["native", "sync"])
def test_no_two_envs_share_a_random_stream(backend, monkeypatch):
    """Only evaluations repeat their episodes. The first run's `seed` is equal to its `eval.seed`."""
    training, evaluation, begin_with = [], [], Collector.begin_with

    def watched(collector, observation):
        begin_with(collector, observation)
        firsts = evaluation if collector.envs.factory.evaluating else training
        firsts.extend(row.tobytes() for row in observation["observation"])

    monkeypatch.setattr(Collector, "begin_with", watched)
    line = f"{SMALL['a2c']} env=CartPole env.backend={backend} env.num_envs=4 eval.episodes=4 eval.deterministic=true"
    for seed in range(5):
        train(f"{line} total_steps=1 seed={seed}")
    assert len(training) == len(set(training)) == 20
    assert len(set(evaluation)) == 4 and set(evaluation).isdisjoint(training)


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", r"env 2 gave nan in observation\[0\]"), ("inf", "env 2 gave inf as its reward")]
)
def test_a_value_that_is_not_finite_names_env_step_and_field(fault, message):
    parts = Parts("env=toy_envs:Faulty env.num_envs=4 env.backend=sync")
    parts.envs.copies[2].adapter.env.unwrapped.fault = fault
    with pytest.raises(RunError, match=f"{message} at its step 37"):
        parts.collect(40)


@pytest.mark.parametrize("algo", ["ppo", "a2c", "sac", "td3"])
def test_a_loss_that_overflows_is_named_and_never_saved(algo):
    line = "env=toy_envs:Faulty env.kwargs={fault:huge,continuous:true} env.backend=sync checkpoint.every=16"
    with pytest.raises(RunError, match="loss/critic became"):
        train(f"{SMALL[algo]} {line} preset=plain total_steps=400 run_dir=r")
    assert summary("r")["status"] == "failed"
    assert np.isfinite(rltrain.load("r").act(np.ones(1))).all()


@pytest.mark.parametrize("backend", ["sync", "async"])
def test_a_rollout_carries_the_info_entries_that_are_asked_for(backend):
    parts = Parts(f"{SMALL['a2c']} env=toy_envs:Lives")
    with make(EnvFactory("toy_envs:Lives", info_keys=("lives", "absent")), backend) as envs:
        collector = Collector(parts.algorithm, envs, 0)
        collector.restart()
        info = collector.collect(7).info
    assert info["lives"].flatten().tolist() == [3, 2, 2, 1, 1, 0, 3] and info["absent"].isnan().all()
