"""Measures rltrain beside Stable-Baselines3, sb3-contrib and SBX, on an otherwise idle machine. See docs/results.md.

python scripts/benchmark.py [ppo-1 ppo-16 sac dqn ppo-pong tqc crossq qrdqn headline sweep scale] [--repeats 3]
    [--peers sb3 sbx] [--baseline CHECKOUT]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from rltrain.system.machine import allowed_cores, processor_name

RLTRAIN = [sys.executable, "-m", "rltrain"]
PEER_PACKAGES = ["stable-baselines3", "sb3-contrib", "sbx-rl", "gymnasium[mujoco]", "ale-py", "opencv-python-headless"]
PLAIN = "preset=none device=cpu compile=true eval.every=1e9 eval.episodes=1 checkpoint.replay=false"
CHEETAH = "algo=ppo env=HalfCheetah wrappers=none algo.epochs=10"

# rltrain's arguments, the steps before timing begins, and the steps timed for rltrain and for a peer.
CASES = {
    "ppo-1": (f"{CHEETAH} env.num_envs=1 algo.horizon=2048 algo.batch_size=64", 2048, 16 * 2048, 4 * 2048),
    "ppo-16": (f"{CHEETAH} env.num_envs=16 algo.horizon=128 algo.batch_size=512", 2048, 50 * 2048, 16 * 2048),
    "sac": ("algo=sac env=HalfCheetah wrappers=none", 1100, 1100, 550),
    "dqn": ("algo=dqn env=CartPole", 2000, 20_000, 8000),
    "ppo-pong": ("algo=ppo env=Pong env.num_envs=8 algo.epochs=4", 1024, 4096, 3072),
    "tqc": ("algo=tqc env=HalfCheetah wrappers=none", 1100, 1100, 550),
    "crossq": ("algo=crossq env=HalfCheetah wrappers=none algo.warmup_steps=100", 130, 130, 130),
    "qrdqn": ("algo=qrdqn env=CartPole network.hidden=[64,64] algo.batch_size=32", 2000, 12_000, 3000),
}
# SBX has no QR-DQN and no CNN for its PPO. The last three cases are held against sb3-contrib alone.
WITHOUT_SBX = ("ppo-pong", "tqc", "crossq", "qrdqn")


def full_buffer(size):
    arguments = f"algo=dqn env=CartPole env.num_envs=16 algo.prioritized=true algo.buffer_size={size}"
    return f"{arguments} algo.warmup_steps={size}", size + 1024, 20_480


# A case, and the same at ten times one size. The gradient steps for each env step stay the same.
PPO = CASES["ppo-16"][0]
SCALES = {
    "ppo-16": (PPO, 2048, 50 * 2048),
    "  160 envs": (f"{PPO} env.num_envs=160", 20_480, 50 * 2048),
    "  10 times as long": (PPO, 2048, 500 * 2048),
    "dqn, 102,400 stored": full_buffer(102_400),
    "  1,024,000 stored": full_buffer(1_024_000),
}


def measure(command, **options):
    """A command's output, its seconds, and the memory that it and its children held together, four times a second."""
    with tempfile.TemporaryFile("w+") as output:
        start, memory = time.perf_counter(), []
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory.append(sum(each.memory_info().rss for each in (process, *process.children(True))))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - start
        output.seek(0)
        text = output.read()
    if process.returncode or "Compiling failed" in text:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{text}")
    return text, seconds, memory


def run_rltrain(arguments, warm, timed, extra, checkout=None):
    variables = os.environ | ({"PYTHONPATH": str(checkout.resolve() / "src")} if checkout else {})
    with tempfile.TemporaryDirectory() as folder:
        line = f"{PLAIN} {arguments} {extra} total_steps={warm + timed} log.every={warm}"
        _, seconds, memory = measure([*RLTRAIN, *line.split(), f"run_dir={folder}"], env=variables)
        first, *rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    steady = rows[-1]["time/seconds"] - first["time/seconds"]
    shares = {part: sum(row[f"time/{part}_seconds"] for row in rows) / steady for part in ("env", "act", "update")}
    held = {"peak": max(memory), "late": max(memory[-12:])}  # the peak comes while compiling
    return {"rate": (rows[-1]["step"] - first["step"]) / steady, "other": seconds - steady} | held | shares


def run_peer(python, library, case, threads):
    _, warm, _, timed = CASES[case]
    arguments = [python, Path(__file__).with_name("peer.py"), library, case, *map(str, (threads, warm, timed))]
    with tempfile.TemporaryDirectory() as folder:
        text, seconds, memory = measure(arguments, cwd=folder, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    result = json.loads(next(line for line in text.splitlines() if line.startswith('{"rate"')))
    return {"rate": result["rate"], "other": seconds - result["timed"], "peak": max(memory), "threads": threads}


def peers_python(folder):
    python = folder.resolve() / "bin" / "python"
    if not python.exists():
        import torch

        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([f"torch=={torch.__version__.partition('+')[0]}"], PEER_PACKAGES):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def compare(case, options):
    """The libraries take turns, so that a slow minute of the machine falls on all of them."""
    peers = [peer for peer in options.peers if peer != "sbx" or case not in WITHOUT_SBX]
    python = peers_python(options.peers_env) if peers else None
    results = {library: [] for library in ("rltrain", *["baseline"] * bool(options.baseline), *peers)}
    for _ in range(options.repeats):
        results["rltrain"].append(run_rltrain(*CASES[case][:3], options.extra))
        if options.baseline:
            results["baseline"].append(run_rltrain(*CASES[case][:3], options.extra, options.baseline))
        for peer in peers:
            counts = {1, allowed_cores()} if peer == "sb3" else {allowed_cores()}
            counts = [results[peer][0]["threads"]] if results[peer] else counts
            results[peer].append(max((run_peer(python, peer, case, n) for n in counts), key=lambda run: run["rate"]))
    for library, runs in results.items():
        median = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        rates = sorted(run["rate"] for run in runs)
        line = f"{case:9}{library:9}{median['rate']:8,.0f} steps/s ({rates[0]:,.0f} to {rates[-1]:,.0f})"
        line += f", start-up and exit {median['other']:.0f} s, peak {max(run['peak'] for run in runs) / 1e9:.2f} GB"
        if "env" in median:
            line += "".join(f", {part} {median[part]:.0%}" for part in ("env", "act", "update"))
        else:
            line += f", {median['threads']:.0f} threads"
        if library == "rltrain":
            ours = median["rate"]
        else:
            line += f"; rltrain is {ours / median['rate']:.2f} times as fast"
        print(line, flush=True)


def headline(options):
    """The whole command with an empty compiler cache, against SB3's default PPO at its rate just before and after."""
    python = peers_python(options.peers_env)
    before = max((run_peer(python, "sb3", "ppo-1", n) for n in {1, allowed_cores()}), key=lambda run: run["rate"])
    with tempfile.TemporaryDirectory() as folder:
        cold = os.environ | {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        text, seconds, memory = measure([*RLTRAIN, "algo=ppo", "env=HalfCheetah"], cwd=folder, env=cold)
    rate = (before["rate"] + run_peer(python, "sb3", "ppo-1", before["threads"])["rate"]) / 2
    print(f"headline {seconds:.0f} s, peak {max(memory) / 1e9:.2f} GB. {text.splitlines()[-1].partition(' Next')[0]}")
    print(f"headline sb3 at {rate:,.0f} steps/s would take {1e6 / rate:.0f} s; ratio {seconds * rate / 1e6:.3f}")


def sweep(options):
    line, seconds = "-m algo=ppo env=CartPole seed=range(8) total_steps=10000 eval.every=1e9 threads=1", {}
    for jobs in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            seconds[jobs] = measure([*RLTRAIN, *line.split(), f"jobs={jobs}"], cwd=folder)[1]
    print(f"sweep    jobs=1 {seconds[1]:.1f} s, jobs=2 {seconds[2]:.1f} s, ratio {seconds[2] / seconds[1]:.2f}")


def scale(options):
    rounds = [[run_rltrain(*case, options.extra) for case in SCALES.values()] for _ in range(options.repeats)]
    for name, runs in zip(SCALES, zip(*rounds)):
        rate, late = (statistics.median(run[key] for run in runs) for key in ("rate", "late"))
        print(f"scale    {name:20}{rate:8,.0f} steps/s, {late / 1e6:.0f} MB at the end")


def main():
    whole = {"headline": headline, "sweep": sweep, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=[*CASES, *whole])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=["sb3", "sbx"], default=["sb3", "sbx"])
    parser.add_argument("--peers-env", type=Path, default=Path(".venv-peers"), help="made and filled if it is missing")
    parser.add_argument("--baseline", type=Path, help="another checkout of rltrain, to take turns with as a peer does")
    parser.add_argument("--extra", default="", help="further arguments for rltrain alone, as in 'env.num_envs=160'")
    options = parser.parse_args()
    if unknown := set(options.cases) - {*CASES, *whole}:
        parser.error(f"unknown case {unknown.pop()}")
    print(f"{processor_name()}, {allowed_cores()} cores; medians of {options.repeats}")
    for case in options.cases:
        if case in whole:
            whole[case](options)
        else:
            compare(case, options)


if __name__ == "__main__":
    main()
