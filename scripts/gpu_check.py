"""Checks and times rltrain on a GPU, within ten minutes.

    python scripts/gpu_check.py [--device cuda] [--peers-python PYTHON] [CASE ...]

For each case:
- an update on the device agrees with the CPU's, and a compiled one and a captured one with the eager one;
- a rollout and its update make the host wait no more often than docs/how-to/gpu.md says;
- eager, compiled and with CUDA graphs, a run that is continued in a new process with an empty compiler cache ends with
  the weights of an unbroken one, and opens on the CPU.
The cases run side by side. Then, one at a time, it times rltrain in each mode beside Stable-Baselines3 and rsl_rl,
which `--peers-python` must have. With `--device cpu` it only exercises this script.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import timing
import torch

import rltrain
from rltrain.config.compose import compose
from rltrain.engine.devices import choose_device
from rltrain.engine.ranks import Ranks
from rltrain.maths.trees import tree_map
from rltrain.system.machine import allowed_cores
from rltrain.training.collector import Collector
from rltrain.training.learner import Learner, build_algorithm
from rltrain.training.plan import make_plan

# Nothing is begun after these many seconds.
CHECKING_ENDS = 240
TIMING_ENDS = 540
REPLAY = "algo.warmup_steps=0 algo.horizon=8"
# The arguments, the steps of a run, and the waits of an update.
CASES = {
    "ppo": ("algo=ppo env=HalfCheetah algo.target_kl=null", 16_384, 0),
    "sac": (f"algo=sac env=HalfCheetah {REPLAY}", 160, 0),
    "simulator": ("algo=ppo env=puck:Puck preset=batched", 98_304, 0),
    "pixels": ("algo=ppo env=Pong", 2048, 0),
    "rainbow": (f"algo=rainbow env=Breakout {REPLAY} algo.buffer_size=1e4", 160, 0),
    "recurrent": ("algo=a2c env=CartPole network=gru", 1280, 0),
    "tqc": (f"algo=tqc env=Pendulum {REPLAY}", 160, 0),
    "crossq": (f"algo=crossq env=Pendulum {REPLAY}", 160, 0),
    "td7": (f"algo=td7 env=Pendulum {REPLAY} env.max_episode_steps=8", 160, 8),
    "qrdqn": (f"algo=qrdqn env=CartPole {REPLAY}", 160, 0),
    "pqn": ("algo=pqn env=CartPole", 4096, 0),
    "qmix": (f"algo=qmix env=simple_spread {REPLAY}", 1280, 0),
}
# A simulator on the device is read this often in a rollout, however long that is.
READS_OF_A_SIMULATOR = 12
TIMED = {"ppo-batched": "rsl_rl", "sac": "sb3", "ppo-16": "sb3"}


def modes(device):
    graphs = {"graphs": "compile=true cuda_graphs=true"} if device.type == "cuda" else {}
    return {"eager": "compile=false", "compiled": "compile=true"} | graphs


def count_waits(function, device):
    with warnings.catch_warnings(record=True, action="always") as caught, contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        result = function()
    return result, sum("synchronizing" in str(each.message) for each in caught)


@contextlib.contextmanager
def parts(line):
    plan = make_plan(compose(line.split()).settings, Ranks())
    with contextlib.closing(plan.source.build(plan.num_envs)) as envs:
        algorithm = build_algorithm(plan.settings, plan.spaces, plan.device, Ranks(), envs=envs)
        collector = Collector(algorithm, envs, 0)
        collector.restart()
        yield algorithm, collector


def change_of_weights(line, rollout):
    with parts(line) as (algorithm, _):
        algorithm.random.on_device = None  # so that every device draws the same numbers
        before = torch.cat([optimizer.weights.flatten() for optimizer in algorithm.optimizers])
        Learner(algorithm).learn(tree_map(lambda tensor: tensor.to(before.device), rollout))
        if failure := algorithm.context.compiler.failure:
            raise RuntimeError(failure)
        return (torch.cat([optimizer.weights.flatten() for optimizer in algorithm.optimizers]) - before).cpu()


def check_updates(line, device):
    """Yields whether each finding is good, and what it is."""
    with parts(f"{line} device=cpu compile=false") as (algorithm, collector):
        rollout = collector.collect(algorithm.settings.horizon)
    expected = change_of_weights(f"{line} device=cpu compile=false", rollout)
    for name, mode in modes(device).items():
        found = change_of_weights(f"{line} device={device} {mode}", rollout)
        cosine = torch.cosine_similarity(found, expected, dim=0).item()
        yield cosine > 0.98, f"{name} update's cosine with the {'CPU' if name == 'eager' else 'eager one'} {cosine:.4f}"
        expected = found if name == "eager" else expected


def check_waits(line, device, in_update):
    with parts(f"{line} device={device} compile=false") as (algorithm, collector):
        horizon, learner = algorithm.settings.horizon, Learner(algorithm)
        learner.learn(collector.collect(horizon))
        rollout, collecting = count_waits(lambda: collector.collect(horizon), device)
        _, learning = count_waits(lambda: learner.learn(rollout), device)
        allowed = horizon if collector.is_on_host else READS_OF_A_SIMULATOR
    yield collecting <= allowed and learning <= in_update, f"waits in {horizon} steps {collecting}, update {learning}"


def check_resume(line, steps, device):
    for name, mode in modes(device).items():
        with tempfile.TemporaryDirectory() as folder:
            full = f"{line} device={device} {mode} total_steps={steps} eval.episodes=1 eval.max_steps=20 threads=1"
            timing.run_command(f"{full} run_dir={folder}/whole")
            timing.run_command(f"{full} stop_at_step={steps // 2} run_dir={folder}/parted", exit_code=75)
            timing.run_command(f"{full} run_dir={folder}/parted", TORCHINDUCTOR_CACHE_DIR=f"{folder}/cache")
            whole, parted = (json.loads(Path(folder, run, "summary.json").read_text()) for run in ("whole", "parted"))
            rltrain.load(f"{folder}/parted", device="cpu")
        is_exact = whole["weights_sha256"] == parted["weights_sha256"]
        yield is_exact, f"{name} resume {'exact' if is_exact else 'NOT EXACT'}"


@torch.no_grad()
def check(name, device):
    line, steps, waits = CASES[name]
    torch.set_num_threads(1)
    sys.path.append(str(timing.SCRIPTS.parent / "examples"))
    for findings in (check_waits(line, device, waits), check_updates(line, device), check_resume(line, steps, device)):
        for is_good, text in findings:
            print(f"{'ok    ' if is_good else 'FAILED'} {name}: {text}", flush=True)


def in_time(deadline, name, work):
    """Returns whether it passed. One failure hides no other case."""
    try:
        text = work() if time.monotonic() < deadline else f"FAILED {name}: not run for lack of time. Name it alone."
    except RuntimeError as error:
        text = f"FAILED {name}: {error}"
    print(text, flush=True)
    return "FAILED" not in text


def check_apart(name, device):
    text, *_ = timing.measure([sys.executable, __file__, "--device", str(device), "--in-this-process", name])
    return "\n".join(line for line in text.splitlines() if line.startswith(("ok", "FAILED")))


def time_case(name, device, python):
    case, peer = timing.CASES[name], TIMED[name]
    rates = {
        label: timing.run_rltrain(f"{case.arguments} device={device} {mode}", case.warm, case.timed)["rate"]
        for label, mode in modes(device).items()
    }
    rates[peer] = timing.run_peer(python, peer, name, 1, device=str(device))["rate"]
    return f"timed  {name}: " + ", ".join(f"{label} {rate:,.0f}" for label, rate in rates.items()) + " steps/s"


def main():
    names = [*CASES, "timing"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=names, help=", ".join(names))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--peers-python", default=sys.executable, help="with stable-baselines3 and rsl-rl-lib")
    parser.add_argument("--in-this-process", action="store_true", help="for one case, as under a debugger")
    options, start = parser.parse_args(), time.monotonic()
    if unknown := set(options.cases) - set(names):
        parser.error(f"unknown case {unknown.pop()}")
    try:
        device = choose_device(options.device)
    except ValueError as error:
        sys.exit(str(error))
    if options.in_this_process:
        return check(options.cases[0], device)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}")

    def checked(name):
        return in_time(start + CHECKING_ENDS, name, lambda: check_apart(name, device))

    def timed(name):
        return in_time(start + TIMING_ENDS, name, lambda: time_case(name, device, options.peers_python))

    with ThreadPoolExecutor(allowed_cores()) as pool:
        passed = list(pool.map(checked, [name for name in options.cases if name in CASES]))
    passed += map(timed, TIMED if "timing" in options.cases else ())
    return sys.exit(not all(passed))


if __name__ == "__main__":
    main()
