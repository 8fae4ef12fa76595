"""algo.augment=shift."""

import numpy as np
import pytest
import torch
from augment_envs import Camera
from harness import QUICK, SMALL, Parts, assert_resumes_exactly, slow
from recipes import ALGORITHMS, SMALL as SMALL_KEYS, keys

from rltrain.algorithms.extensions.shift import shifted
from rltrain.collection.offline_collector import NoEnvs, OfflineCollector
from rltrain.networks.replay_encoders import HISTORY

CAMERA = "env=augment_envs:Camera algo.augment=shift network=small_cnn"
MEMORY = "network=gru network.encoder=small_cnn network.memory={size:4,sequence_length:3,burn_in:1}"
FIELD = "observation.camera"


def test_a_shift_repeats_the_edge_and_crops_at_the_offset():
    images = torch.randint(256, (9, 9, 3, 10, 12), dtype=torch.uint8)
    offsets = torch.cartesian_prod(torch.arange(9), torch.arange(9)).view(9, 9, 2)
    found = shifted(images, offsets, 4)
    for top, left in offsets.view(-1, 2).tolist():
        padded = np.pad(images[top, left], ((0, 0), (4, 4), (4, 4)), mode="edge")
        assert np.array_equal(found[top, left], padded[:, top : top + 10, left : left + 12])
    assert torch.equal(found[4, 4], images[4, 4])
    assert (shifted(torch.full_like(images, 7), offsets, 4) == 7).all()


def offsets_between(original, moved, padding=4):
    """Each image's offset, which all its channels must share."""
    options = torch.cartesian_prod(*[torch.arange(2 * padding + 1)] * 2)
    fits = torch.stack([(shifted(original, offset, padding) == moved).flatten(-3).all(-1) for offset in options])
    assert (fits.sum(0) == 1).all()
    return fits.int().argmax(0)


def replayed(line, count):
    parts = Parts(f"{SMALL['dqn']} {line} algo.warmup_steps=90 env.num_envs=1")
    parts.iterate(5)
    batch = parts.algorithm.gather(torch.full((count,), 13), torch.ones(count))
    return batch, parts.algorithm.extensions.transform_batch


def test_every_observation_and_next_observation_draws_its_own_offset_for_its_whole_stack():
    batch, transform = replayed(f"{CAMERA} wrappers.frame_stack.frames=2 algo.shift_pixels=1", 900)
    moved, again = transform(batch), transform(batch)
    first = offsets_between(batch.observation[FIELD], moved.observation[FIELD], 1)
    assert first.bincount().tolist() == pytest.approx([100] * 9, abs=35)
    for other in (
        offsets_between(batch.next_observation[FIELD], moved.next_observation[FIELD], 1),
        offsets_between(batch.observation[FIELD], again.observation[FIELD], 1),
    ):
        assert (first == other).float().mean() == pytest.approx(1 / 9, abs=0.04)
    assert all(moved.observation[name] is batch.observation[name] for name in batch.observation if name != FIELD)


def test_a_replayed_sequence_has_one_offset():
    batch, transform = replayed(f"{CAMERA} {MEMORY}", 6)
    before, after = batch.next_observation, transform(batch).next_observation
    in_history = offsets_between(before[HISTORY].observation[FIELD], after[HISTORY].observation[FIELD])
    in_steps = offsets_between(before[FIELD], after[FIELD]).view(3, 6)
    assert (torch.cat([in_history, in_steps]) == in_steps[0]).all() and len(in_steps.unique()) > 1


@torch.no_grad()
def test_ppo_adds_shifted_copies_and_measures_its_kl_on_the_originals():
    parts = Parts(f"{SMALL['ppo']} {CAMERA} {MEMORY} algo.horizon=6")
    ppo = parts.algorithm
    ppo.network.head.logits.weight.mul_(1000)
    sequences = ppo.sequences(parts.compute_advantages(parts.collect()))
    batch, _ = ppo.evaluate_minibatch(sequences, torch.arange(4))
    original, moved = batch.observation[FIELD].chunk(2, 1)
    offsets = offsets_between(original, moved)
    assert torch.equal(original, sequences.observation[FIELD]) and (offsets == offsets[0]).all()
    _, logs = ppo.loss(sequences, torch.arange(4))
    assert logs["train/kl"].abs() < 1e-6 and logs["train/clip_fraction"] > 0


def learned(name, options):
    continuous = "Discrete" not in ALGORITHMS[name].takes and "any" not in ALGORITHMS[name].takes
    line = f"{keys(name, SMALL_KEYS)} {CAMERA} env.kwargs.continuous={continuous} network.hidden=[8] env.num_envs=1"
    parts = Parts(f"{line} algo.optimizer_eps=1e-4 {options}")
    if ALGORITHMS[name].is_offline:
        parts.collector = OfflineCollector(parts.algorithm, NoEnvs(parts.algorithm.spaces), 0)
    parts.iterate(6)
    assert parts.algorithm.context.compiler.failure is None
    return parts.weights()


@pytest.mark.parametrize("name", ["ppo", "pqn", "sac", *map(slow, ["a2c", "rainbow", "td3", "crossq", "td7"])])
def test_an_algorithm_learns_from_the_shifted_images_in_a_graph_too(name, only_tracing):
    eager = learned(name, "")
    assert not torch.allclose(eager, learned(name, "algo.shift_pixels=1"), atol=1e-5)
    torch.testing.assert_close(learned(name, "compile=true"), eager, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["bc", slow("iql")])
def test_a_datasets_images_are_shifted_too(name):
    import minari
    from minari.data_collector import EpisodeBuffer

    env = Camera()
    seen = [env.reset(seed=seed)[0] for seed in range(9)]
    observations = {key: np.stack([each[key] for each in seen]) for key in seen[0]}
    ends = {"terminations": [False] * 7 + [True], "truncations": [False] * 8}
    episode = EpisodeBuffer(observations=observations, actions=np.arange(8) % 2, rewards=np.ones(8), infos={}, **ends)
    with pytest.warns(UserWarning):
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        minari.create_dataset_from_buffers("shown-v0", [episode], **spaces)
    assert not torch.allclose(learned(name, ""), learned(name, "algo.shift_pixels=1"), atol=1e-5)


@pytest.mark.parametrize("name", ["ppo", slow("sac")])
def test_it_resumes_exactly(name, capsys):
    assert_resumes_exactly(f"{SMALL[name]} {CAMERA}", capsys, total=64, saved=32, killed=48)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("env=CartPole algo.augment=shift", "needs an image"),
        (f"{CAMERA} env.observation_kind=grid", "needs an image"),
        ("env=CartPole algo.augment=crop", "should be shift, or your own module:function"),
        ("env=CartPole algo.augment=true", "algo.augment=True is not allowed"),
    ],
)
def test_what_cannot_be_shifted_is_refused(line, message, cli):
    result = cli(f"{QUICK} algo=dqn {line}")
    assert result.code == 2 and message in result.err
