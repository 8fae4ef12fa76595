"""PPO."""

import pytest
import torch
from harness import Parts


def test_an_odd_rollout_and_equal_advantages_stay_finite():
    parts = Parts("env=toy_envs:Counter env.kwargs.length=1 env.num_envs=1 algo.horizon=65 algo.batch_size=64")
    batches = parts.algorithm.minibatches(parts.algorithm.sequences(parts.compute_advantages(parts.collect())))
    assert [len(batch) for batch in batches] == [64, 64] and len(torch.cat(batches).unique()) == 65
    parts.iterate()
    assert parts.weights().isfinite().all()


def test_the_clipped_surrogate_has_its_papers_value():
    parts = Parts("env=toy_envs:Counter env.num_envs=4 algo.horizon=1 algo.normalize_advantage=false")
    samples = parts.compute_advantages(parts.collect())
    ratio, advantage = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([1.0, 1, -1, -1])
    samples = samples._replace(log_prob=samples.log_prob - ratio.log().view(1, 4, 1), advantage=advantage.view(1, 4, 1))
    _, metrics = parts.algorithm.loss(samples, torch.arange(4))
    assert metrics["loss/actor"].item() == pytest.approx(-(1.2 + 0.5 - 1.5 - 0.8) / 4, abs=1e-6)
    assert metrics["train/clip_fraction"].item() == 1


def test_the_adaptive_rate_moves_once_an_epoch_however_many_agents():
    line = "algo=ippo env=toy_envs:Neighbours env.kwargs.agents=3 algo.share_weights=false algo.horizon=4 algo.epochs=2"
    metrics = Parts(f"{line} algo.lr=1e-5 algo.lr_schedule=adaptive").iterate()
    assert metrics["train/lr"] == pytest.approx(1e-5 * 1.5**2)


def test_the_adaptive_rate_sees_the_step_of_a_single_full_batch():
    line = "env=toy_envs:Match algo.horizon=32 algo.batch_size=null algo.epochs=1 algo.lr=1e-2 algo.adaptive_kl=1e-5"
    assert Parts(f"{line} algo.lr_schedule=adaptive").iterate()["train/lr"] == pytest.approx(1e-2 / 1.5)
