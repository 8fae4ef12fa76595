"""Measures rltrain beside other libraries, on an otherwise idle machine. See docs/explanation/results.md.

python scripts/benchmarks/benchmark.py [CASE ...] [--repeats 3] [--peers sb3 rejax] [--baseline CHECKOUT]
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from peer import OWN_ENVS
from timing import CASES, PPO_16, run_command, run_peer, run_rltrain

from rltrain.system.machine import allowed_cores, processor_name

# Each of these is an environment of its own, since their requirements clash.
PACKAGES = {
    "sb3": "stable-baselines3 sb3-contrib sbx-rl gymnasium[mujoco] ale-py opencv-python-headless pettingzoo pygame-ce",
    "rejax": "rejax==0.1.3 gymnax==0.0.9",
    "rl": "rl-games==1.6.5 envpool==1.2.5 rsl-rl-lib==6.1.0",
}
ENVIRONMENTS = {"sb3": "sb3", "sbx": "sb3", "rejax": "rejax", "rl_games": "rl", "rsl_rl": "rl"}


def full_buffer(size):
    arguments = f"algo=dqn env=CartPole env.num_envs=16 algo.prioritized=true algo.buffer_size={size}"
    return f"{arguments} algo.warmup_steps={size}", size + 1024, 20_480


# A case, and the same at ten times one size. The gradient steps for each env step stay the same.
SCALES = {
    "ppo-16": (PPO_16, 2048, 50 * 2048),
    "  160 envs": (f"{PPO_16} env.num_envs=160", 20_480, 50 * 2048),
    "  10 times as long": (PPO_16, 2048, 500 * 2048),
    "dqn, 102,400 stored": full_buffer(102_400),
    "  1,024,000 stored": full_buffer(1_024_000),
}


def python_of(library, options):
    folder = options.peers_env.resolve() / ENVIRONMENTS[library]
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (f"torch=={version('torch').partition('+')[0]}", PACKAGES[folder.name]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages.split()], check=True)
    return python


def at_its_best(library, case, options, earlier=()):
    """The first time, it tries every count of threads, and with and without torch.compile where that is an option."""
    threads = [allowed_cores()] if library in ("sbx", "rejax") else {1, allowed_cores()}
    compiles = [False, True] if library in ("rl_games", "rsl_rl") else [False]
    workers = [False, True] if case in OWN_ENVS else [False]  # DummyVecEnv and SubprocVecEnv
    choices = itertools.product(threads, compiles, workers)
    if earlier:
        choices = [(earlier[0]["threads"], earlier[0]["compiles"], earlier[0]["workers"])]
    python = python_of(library, options)
    runs = [run_peer(python, library, case, *choice[:2], workers=choice[2]) for choice in choices]
    return max(runs, key=lambda run: run["rate"])


def compare(name, options):
    """The libraries take turns, so that a slow minute of the machine falls on all of them."""
    case = CASES[name]
    ours = f"{case.arguments} {options.extra}", case.warm, case.timed
    peers = [peer for peer in case.peers if peer in options.peers]
    baseline = ["baseline"] if options.baseline and not name.endswith("bfloat16") else []
    results = {library: [] for library in ("rltrain", *baseline, *peers)}
    for _ in range(options.repeats):
        results["rltrain"].append(run_rltrain(*ours))
        if baseline:
            results["baseline"].append(run_rltrain(*ours, PYTHONPATH=str(options.baseline.resolve() / "src")))
        for peer in peers:
            results[peer].append(at_its_best(peer, name, options, results[peer]))
    medians = {
        library: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for library, runs in results.items()
    }
    for library, median in medians.items():
        rates = sorted(run["rate"] for run in results[library])
        line = f"{name:20}{library:9}{median['rate']:8,.0f} steps/s ({rates[0]:,.0f} to {rates[-1]:,.0f})"
        line += f", peak {max(run['peak'] for run in results[library]) / 1e9:.2f} GB"
        if "env" in median:
            line += "".join(f", {part} {median[part]:.0%}" for part in ("env", "act", "update"))
            if case.megaflops:  # the share of the time that the env and the arithmetic alone would take
                arithmetic = median["rate"] * case.megaflops / (1000 * options.gigaflops)
                line += f", {median['env'] + arithmetic:.0%} of the floor's rate"
        else:
            line += f", {median['threads']:.0f} threads" + ", compiled" * bool(median["compiles"])
            line += ", SubprocVecEnv" * bool(median["workers"])
        if library != "rltrain":
            line += f"; rltrain is {medians['rltrain']['rate'] / median['rate']:.2f} times as fast"
        print(line, flush=True)


def whole_command(line, cache=None):
    with tempfile.TemporaryDirectory() as folder:
        variables = {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache} if cache else {}
        return run_command(f"{line} run_dir={folder}", **variables)


def start_up(options):
    """Two compiled rollouts and an evaluation, against the one rollout that is SB3's shortest run."""
    line = "algo=ppo env=HalfCheetah compile=true algo.horizon=256 total_steps=8192 eval.every=1e9"
    rounds = []
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (whole_command(line, cache)[1] for _ in range(2))
        rounds.append((cold, warm, run_peer(python_of("sb3", options), "sb3", "ppo-1", 1, timed=0)["seconds"]))
    cold, warm, peer = map(statistics.median, zip(*rounds))
    print(f"start-up     sb3 {peer:.1f} s; warm {warm:.1f} s, ratio {warm / peer:.2f}; ", end="")
    print(f"empty cache {cold:.1f} s, ratio {cold / peer:.2f}", flush=True)


def shared_cores(options):
    line = "algo=sac env=HalfCheetah preset=plain compile=false total_steps=2000 eval.every=1e9 eval.episodes=1"
    alone = whole_command(line)[1]
    with ThreadPoolExecutor() as pool:
        together = max(seconds for _, seconds, _ in pool.map(whole_command, [line] * 2))
    print(f"shared-cores one alone {alone:.1f} s, two at once {together:.1f} s, ratio {together / alone:.2f}")


def headline(options):
    """The whole command with an empty compiler cache, against SB3's default PPO at its rate just before and after."""
    before = at_its_best("sb3", "ppo-1", options)
    with tempfile.TemporaryDirectory() as cache:
        text, seconds, memory = whole_command("algo=ppo env=HalfCheetah", cache)
    rate = (before["rate"] + at_its_best("sb3", "ppo-1", options, [before])["rate"]) / 2
    print(f"headline     {seconds:.0f} s, peak {max(memory) / 1e9:.2f} GB. {text.splitlines()[-1].split(' Next')[0]}")
    print(f"headline     sb3, extrapolated from {rate:,.0f} steps/s: {1e6 / rate:.0f} s; {seconds * rate / 1e6:.3f}")


def sweep(options):
    line = "-m algo=ppo env=CartPole seed=range(8) total_steps=10000 eval.every=1e9 threads=1"
    one, two = (whole_command(f"{line} jobs={jobs}")[1] for jobs in (1, 2))
    print(f"sweep        jobs=1 {one:.1f} s, jobs=2 {two:.1f} s, ratio {two / one:.2f}")


def scale(options):
    for name, (arguments, warm, timed) in SCALES.items():
        runs = [run_rltrain(f"{arguments} {options.extra}", warm, timed) for _ in range(options.repeats)]
        rate, late = (statistics.median(run[key] for run in runs) for key in ("rate", "late"))
        print(f"scale        {name:20}{rate:8,.0f} steps/s, {late / 1e6:.0f} MB at the end", flush=True)


def main():
    whole = {"start-up": start_up, "shared-cores": shared_cores, "headline": headline, "sweep": sweep, "scale": scale}
    names = [*CASES, *whole]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=names, help=", ".join(names))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=list(ENVIRONMENTS), default=list(ENVIRONMENTS))
    parser.add_argument("--peers-env", type=Path, default=Path(".venv-peers"), help="made and filled if it is missing")
    parser.add_argument("--baseline", type=Path, help="another checkout of rltrain, to take turns with as a peer does")
    parser.add_argument("--gigaflops", type=float, default=450, help="what all cores can multiply, for the floor")
    parser.add_argument("--extra", default="", help="further arguments for rltrain alone, as in 'env.num_envs=160'")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"unknown case {unknown.pop()}")
    print(f"{processor_name()}, {allowed_cores()} cores; medians of {options.repeats}")
    for case in options.cases:
        if case in whole:
            whole[case](options)
        else:
            compare(case, options)


if __name__ == "__main__":
    main()
