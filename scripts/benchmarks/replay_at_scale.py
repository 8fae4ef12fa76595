"""Fills, saves and reloads a buffer of a million Atari steps, and times sampling at 100k and 1M entries.

    python scripts/benchmarks/replay_at_scale.py

It needs 9 GB of memory and 8 GB of temporary disk space. The steps are one real rollout of Breakout, added again and
again with a pixel changed, so that no two chunks are equal.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from rltrain.checkpoint.store import Checkpoints
from rltrain.collection.collector import Collector
from rltrain.config.compose import compose
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import Learner
from rltrain.runtime.ranks import Ranks
from rltrain.setup.plan import make_plan

SETTINGS = "algo=rainbow env=Breakout env.num_envs=8 algo.buffer_size=1e6 algo.n_step=3 compile=false device=cpu"


def peak_memory():
    scale = 1 if sys.platform == "darwin" else 1024
    return f"peak resident {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * scale / 1e9:.2f} GB"


def build(*extra):
    plan = make_plan(compose([*SETTINGS.split(), *extra]).settings, Ranks())
    return plan, Learner(build_algorithm(plan.settings, plan.spaces, plan.device, Ranks()))


def fill(learner, rollout, steps):
    replay = learner.algorithm.replay
    for _ in range(steps // rollout.reward.numel()):
        for images in (rollout.observation["observation"], rollout.next_observation["observation"]):
            images[..., 0, 0], images[..., 0, 1] = divmod(replay.storage.written // rollout.reward.numel(), 256)
        replay.add(rollout)


def time_sampling(learner):
    """Microseconds to draw a batch of 32, read it with 3-step returns and update its priorities."""
    algorithm, times = learner.algorithm, []
    for _ in range(500):
        start = time.perf_counter()
        indices, weight = algorithm.replay.sample(32, algorithm.random, 0.4)
        algorithm.gather(indices, weight)
        algorithm.replay.update_priorities(indices, torch.rand(32))
        times.append(time.perf_counter() - start)
    return 1e6 * sorted(times)[len(times) // 2]


def save(learner, store, steps):
    start, before = time.perf_counter(), {path.name for path in store.chunks.folder.glob("*")}
    state = learner.save(store.chunks)
    names = [name for ring in state["replay"]["storage"]["rings"].values() for _, _, name in ring["chunks"]]
    store.save(
        steps,
        {"learner": state, "weights": dict(learner.algorithm.state_dict()), "config": {}, "chunks": names},
        keep=1,
    )
    new = sum(path.stat().st_size for path in store.chunks.folder.glob("*") if path.name not in before)
    print(f"saved {new / 1e9:.2f} GB of new chunks in {time.perf_counter() - start:.1f} s; {peak_memory()}", flush=True)


def fill_and_save(store):
    plan, small = build("algo.buffer_size=1e5")
    collector = Collector(small.algorithm, plan.source.build(8), 0)
    collector.restart()
    rollout = collector.collect(250)
    fill(small, rollout, 100_000)
    at_100k = time_sampling(small)
    del small, collector
    _, learner = build()
    fill(learner, rollout, 1_000_000)
    at_1m = time_sampling(learner)
    print(f"sampling: {at_100k:.0f} µs at 100k, {at_1m:.0f} µs at 1M, ratio {at_1m / at_100k:.2f}")
    print(f"holding {len(learner.algorithm.replay.storage):,} steps; {peak_memory()}")
    save(learner, store, 1)
    fill(learner, rollout, 10_000)
    save(learner, store, 2)


def reload(store):
    (_, learner), start, tree = build(), time.perf_counter(), store.read("latest")
    learner.load(tree["weights"], tree["learner"], store.chunks)
    held = len(learner.algorithm.replay.storage)
    print(f"loaded {held:,} steps in {time.perf_counter() - start:.1f} s; {peak_memory()}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        torch.set_num_threads(1)
        with torch.no_grad():
            {"save": fill_and_save, "load": reload}[sys.argv[1]](Checkpoints(Path(sys.argv[2])))
    else:
        with tempfile.TemporaryDirectory() as folder:
            for stage in ("save", "load"):  # a process each, so that each has its own peak
                subprocess.run([sys.executable, __file__, stage, folder], check=True)
