"""Times each way of using rltrain, on a small input and a large one. See docs/explanation/results.md.

python scripts/benchmarks/interfaces.py [GROUP ...] [--peers-env .venv-peers]

Every figure is CPU time on one thread, so a busy machine changes it little. Stable-Baselines3 is timed too, if
benchmark.py has installed it. Runs are eager, since benchmark.py times the compiled ones.
"""

import argparse
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from timing import RLTRAIN, SCRIPTS

import rltrain
from rltrain.envs.catalog import quieten_mujoco
from rltrain.system.machine import processor_name

EXAMPLES = SCRIPTS.parents[1] / "examples"
EAGER = "compile=false threads=1 device=cpu"
TINY = f"algo=ppo env=CartPole total_steps=256 {EAGER}"
CHEETAH = f"algo=ppo env=HalfCheetah env.num_envs=1 algo.horizon=2048 algo.batch_size=64 total_steps=4096 {EAGER}"
# This prints SB3's seconds as one line of JSON. They leave out the time that Python takes to exit.
SB3 = """
import json, time, numpy as np, torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
torch.set_num_threads(1)
def each(action, calls=1):
    began = time.process_time()
    for _ in range(calls):
        action()
    return (time.process_time() - began) / calls
imports = time.process_time()
cheetah = PPO("MlpPolicy", "HalfCheetah-v5", device="cpu").learn(4096)
cheetah.save("cheetah")
figures = {"start": time.process_time(), "load": each(lambda: PPO.load("cheetah", device="cpu"), 5)}
pole = PPO("MlpPolicy", "CartPole-v1", device="cpu")
for name, model, shape in ("HalfCheetah", cheetah, 17), ("CartPole", pole, 4), ("batch", cheetah, (1024, 17)):
    observation = np.zeros(shape, np.float32)
    figures[name] = each(lambda: model.predict(observation, deterministic=True), 1000)
for episodes in 10, 2000:
    envs = make_vec_env("CartPole-v1", min(episodes, 16))
    figures[f"eval {episodes}"] = imports + each(lambda: evaluate_policy(pole, envs, episodes))
print(json.dumps(figures))
"""
FEATURES = {
    "dqn without hindsight": "algo=dqn env=bits:Bits preset=goals algo.her=false total_steps=4000",
    "dqn with hindsight": "algo=dqn env=bits:Bits preset=goals total_steps=4000",
    "ppo without memory": "algo=ppo env=CartPole preset=plain total_steps=8192",
    "ppo with a GRU": "algo=ppo env=CartPole preset=plain network=gru total_steps=8192",
    "mappo, a team of 3": "algo=mappo env=simple_spread total_steps=8192",
    "qmix, a team of 3": "algo=qmix env=simple_spread total_steps=4000",
    "dqn on Pong's images": "algo=dqn env=Pong algo.warmup_steps=1000 algo.buffer_size=10000 total_steps=1400",
}


def seconds_of(line, **variables):
    """Return the CPU time of a command and of the processes that it has waited for."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    variables = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    done = subprocess.run([*RLTRAIN, *line.split()], capture_output=True, text=True, env=variables, check=False)
    if done.returncode:
        raise RuntimeError(f"rltrain {line} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def seconds_each(action, calls):
    action()
    began = time.process_time()
    for _ in range(calls):
        action()
    return (time.process_time() - began) / calls


@cache
def trained(line):
    with redirect_stdout(io.StringIO()):
        return rltrain.train(*line.split(), f"run_dir={tempfile.mkdtemp(dir='.')}")["run_dir"]


@cache
def sb3_figures(python):
    if not python.exists():
        return {}
    output = subprocess.run([python, "-c", SB3], capture_output=True, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def starts():
    yield "rltrain --help", seconds_of("--help")
    yield "Tab", seconds_of("-sc query=bash", COMP_LINE="rltrain algo=ppo algo.l")
    yield "two rollouts on HalfCheetah", seconds_of(f"{CHEETAH} eval.episodes=0"), "start"
    yield "the same, with its evaluations", seconds_of(CHEETAH)


def sweeps():
    yield "a tiny run, alone", seconds_of(TINY)
    yield "each of 100 seeds in a sweep", seconds_of(f"-m {TINY} seed=range(100) jobs=2") / 100
    yield "each of 20 learning rates in a sweep", seconds_of(f"-m {TINY} algo.lr=range(1e-4,2.05e-3,1e-4) jobs=2") / 20


def evaluations():
    for episodes in 10, 2000:
        line = f"eval {trained(TINY)} episodes={episodes} deterministic=true threads=1"
        yield f"eval, {episodes:,} short episodes", seconds_of(line), f"eval {episodes}"
    yield "export", seconds_of(f"export {trained(TINY)}")


def policies():
    cheetah = trained(f"{CHEETAH} total_steps=2048 eval.episodes=0")
    yield "load", seconds_each(lambda: rltrain.load(cheetah), 5), "load"
    runs = {"CartPole": trained(TINY), "HalfCheetah": cheetah, "CartPole with a GRU": trained(f"{TINY} network=gru")}
    for name, run in runs.items():
        policy, observation = rltrain.load(run), np.zeros(17 if run == cheetah else 4, np.float32)
        yield f"act on {name}", seconds_each(lambda: policy.act(observation, deterministic=True), 3000), name  # noqa: B023
    policy, batch = rltrain.load(cheetah), np.zeros((1024, 17), np.float32)
    yield "act_batch on 1,024", seconds_each(lambda: policy.act_batch(batch, deterministic=True), 1000), "batch"


def reports():
    """Use copies of one run, in groups of ten seeds, each with a log of 500 rows."""
    source = Path(trained(TINY))
    row = json.loads((source / "metrics.jsonl").read_text().splitlines()[-1])
    log = "".join(json.dumps(row | {"step": step, "time/seconds": step}) + "\n" for step in range(1, 501))
    for count in 3, 300:
        for number in range(count):
            (folder := Path(f"copies{count}", str(number))).mkdir(parents=True)
            config = (source / "config.yaml").read_text().replace("\nseed: 0", f"\nseed: {number % 10}")
            (folder / "config.yaml").write_text(config.replace(" epochs: ", f" epochs: {1 + number // 10}"))
            (folder / "metrics.jsonl").write_text(log)
            shutil.copy(source / "summary.json", folder)
        yield f"status of {count} runs", seconds_of(f"status copies{count}")
        yield f"report on {count} runs", seconds_of(f"report copies{count} out=report{count}")


def datasets():
    import minari

    random = np.random.default_rng(0)
    quieten_mujoco()
    env = gym.make("HalfCheetah-v5")
    steps = {"rewards": np.zeros(1000), "terminations": np.zeros(1000, bool), "truncations": np.arange(1000) == 999}
    values = {"observations": random.normal(size=(1001, 17)), "actions": random.uniform(-1, 1, (1000, 6))}
    for episodes in 2, 200:
        buffers = [minari.data_collector.EpisodeBuffer(id=number, **steps, **values) for number in range(episodes)]
        about = dict.fromkeys(("algorithm_name", "author", "author_email", "code_permalink", "description"), "none")
        minari.create_dataset_from_buffers(f"random{episodes}-v0", buffers, env, eval_env=env, **about)
        line = f"algo=bc env=HalfCheetah algo.demonstrations=random{episodes} total_steps=10 eval.episodes=0 {EAGER}"
        yield f"bc's start on a dataset of {episodes * 1000:,} steps", seconds_of(line)


def features():
    trained(TINY)  # the first run pays for imports
    for name, line in FEATURES.items():
        began = time.process_time()
        run = trained(f"{line} eval.episodes=0 checkpoint.replay=false {EAGER}")
        seconds = time.process_time() - began
        yield f"an env step of {name}", seconds / json.loads(Path(run, "summary.json").read_text())["steps"]


GROUPS = {group.__name__: group for group in (starts, sweeps, evaluations, policies, reports, datasets, features)}


def spelled(seconds):
    return f"{seconds * 1e6:.0f} µs" if seconds < 0.01 else f"{seconds:.3f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--peers-env", type=Path, default=Path(".venv-peers"), help="as for benchmark.py")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown group {unknown.pop()}")
    python = options.peers_env.resolve() / "sb3" / "bin" / "python"
    sys.path.append(str(EXAMPLES))
    torch.set_num_threads(1)
    print(f"{processor_name()}; CPU time")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["MINARI_DATASETS_PATH"] = str(Path("datasets").resolve())
        for group in options.groups:
            for name, seconds, *peer_case in GROUPS[group]():
                peer = sb3_figures(python).get(*peer_case) if peer_case else None
                comparison = f"   SB3 {spelled(peer):>9}, {peer / seconds:.1f} times as long" if peer else ""
                print(f"{name:48}{spelled(seconds):>9}{comparison}", flush=True)


if __name__ == "__main__":
    main()
