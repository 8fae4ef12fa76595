"""Checks and times rltrain on a GPU, within ten minutes.

    python scripts/benchmarks/gpu_check.py [--device cuda] [--peers-python PYTHON] [CASE ...]

For each case:
- an update on the device agrees with the CPU's, and a compiled one and a captured one with the eager one;
- a rollout and its update make the host wait no more often than docs/how-to/gpu.md says;
- eager, compiled and with CUDA graphs, a run that is continued in a new process with an empty compiler cache ends with
  the weights of an unbroken one, and opens on the CPU.
The cases run side by side. Then, one at a time, it times rltrain in each mode beside Stable-Baselines3 and rsl_rl,
if `--peers-python` has them. Each finding is printed as it comes.
With `--device cpu` it only exercises this script.
"""

import argparse
import contextlib
import json
import logging
import pickle
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import timing
import torch

import rltrain
from rltrain.collection.collector import Collector
from rltrain.config.compose import compose
from rltrain.learner.build import build_algorithm
from rltrain.learner.learner import Learner
from rltrain.maths.trees import tree_map
from rltrain.runtime.devices import choose_device
from rltrain.runtime.ranks import Ranks
from rltrain.setup.plan import make_plan
from rltrain.system.cudnn import exact_kernels
from rltrain.system.global_random import get_states
from rltrain.system.machine import allowed_cores

# Whatever still runs after these many seconds is killed. Checks that are asked for without timing get all the time.
CHECKING_ENDS = 360
ALL_ENDS = 580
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
    "flashsac": (f"algo=flashsac env=Pendulum {REPLAY}", 160, 0),
    "crossq": (f"algo=crossq env=Pendulum {REPLAY}", 160, 0),
    "td7": (f"algo=td7 env=Pendulum {REPLAY} env.max_episode_steps=8", 160, 8),
    "qrdqn": (f"algo=qrdqn env=CartPole {REPLAY}", 160, 0),
    "pqn": ("algo=pqn env=CartPole", 4096, 0),
    "own": ("algo=ppo algo.kind=users_parts:ExtraLoss env=CartPole network=fourier:FourierFeatures", 1024, 2),
    "qmix": (f"algo=qmix env=simple_spread {REPLAY}", 1280, 0),
}
# A simulator on the device is read this often in a rollout, however long that is.
READS_OF_A_SIMULATOR = 12
TIMED = {"ppo-batched": "rsl_rl", "sac": "sb3", "ppo-16": "sb3", "ppo-pong": "sb3"}
ALSO_ON_THE_CPU = ("sac", "ppo-16")
# A GPU is timed over this many times the steps of the benchmark, which is sized for two cores.
LONGER = 5
PEER_MODULES = {"rsl_rl": "rsl_rl", "sb3": "stable_baselines3"}


def modes(device):
    graphs = {"graphs": "compile=true"} if device.type == "cuda" else {}
    return {"eager": "compile=false", "compiled": "compile=true cuda_graphs=false"} | graphs


def count_waits(function, device):
    with warnings.catch_warnings(record=True, action="always") as caught, contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        result = function()
    # Turning the mode on gives a warning of its own, which also speaks of synchronizing.
    return result, sum("called a synchronizing" in str(each.message) for each in caught)


@contextlib.contextmanager
def parts(line):
    plan = make_plan(compose(line.split()).settings, Ranks())
    with contextlib.closing(plan.source.build(plan.num_envs)) as envs:
        algorithm = build_algorithm(plan.settings, plan.spaces, plan.device, Ranks(), envs=envs)
        collector = Collector(algorithm, envs, 0, algorithm.context.compiler)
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
        cosine = torch.cosine_similarity(found.double(), expected.double(), dim=0).item()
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


def check_opening(folder, device):
    generators = get_states()
    on_cpu, on_device = (rltrain.load(folder, device=str(each), trust=True) for each in ("cpu", device))
    spaces = on_cpu._algorithm.spaces
    observation = spaces.join([space.sample() for space in spaces.observation_spaces])
    with torch.inference_mode():
        actions = [spaces.split(policy.act(observation, deterministic=True)) for policy in (on_cpu, on_device)]
    is_untouched = pickle.dumps(get_states(list(generators))) == pickle.dumps(generators)
    return np.allclose(*actions, atol=1e-3) and is_untouched, "it acts alike on the CPU, and opening it seeds nothing"


def check_resume(line, steps, device):
    for name, mode in modes(device).items():
        with tempfile.TemporaryDirectory() as folder:
            full = f"{line} device={device} {mode} total_steps={steps} eval.episodes=1 eval.max_steps=20 threads=1"
            timing.run_command(f"{full} run_dir={folder}/whole")
            timing.run_command(f"{full} stop_at_step={steps // 2} run_dir={folder}/parted", exit_code=75)
            timing.run_command(f"{full} run_dir={folder}/parted", TORCHINDUCTOR_CACHE_DIR=f"{folder}/cache")
            whole, parted = (json.loads(Path(folder, run, "summary.json").read_text()) for run in ("whole", "parted"))
            if name == "eager":
                yield check_opening(f"{folder}/parted", device)
        is_exact = whole["weights_sha256"] == parted["weights_sha256"]
        yield is_exact, f"{name} resume {'exact' if is_exact else 'NOT EXACT'}"


@torch.no_grad()
@exact_kernels(in_tf32=False)
def check(name, device):
    line, steps, waits = CASES[name]
    torch.set_num_threads(1)
    # The traceback of a failure to compile or to capture is logged at this level.
    logging.getLogger("rltrain").setLevel(logging.DEBUG)
    logging.getLogger("rltrain").addHandler(logging.StreamHandler())
    sys.path.append(str(timing.SCRIPTS.parents[1] / "examples"))
    for findings in (check_waits(line, device, waits), check_updates(line, device), check_resume(line, steps, device)):
        for is_good, text in findings:
            print(f"{'ok    ' if is_good else 'FAILED'} {name}: {text}", flush=True)


def say(text):
    print(f"{text}\n", end="", flush=True)  # one write, since several threads print


def in_time(deadline, name, work):
    """Returns whether it passed. One failure hides no other case."""
    try:
        if time.monotonic() < deadline:
            return work()
        say(f"FAILED {name}: not run for lack of time. Name it alone.")
    except (RuntimeError, OSError) as error:
        say(f"FAILED {name}: {error}")
    return False


def check_apart(name, device, deadline):
    def relay(line):
        if line.startswith(("ok", "FAILED")):
            say(line)

    command = [sys.executable, __file__, "--device", str(device), "--in-this-process", name]
    text, *_ = timing.measure(command, deadline=deadline, on_line=relay)
    return "FAILED" not in text


def time_cases(device, python, deadline):
    """Yields whether each timing worked. Ours come first, so that a slow or missing peer costs none of them."""

    def report(name, run):
        result = run(deadline=deadline)
        shares = "".join(f", {part} {result[part]:.0%}" for part in ("env", "act", "update") if part in result)
        say(f"timed  {name}: {result['rate']:,.0f} steps/s{shares}")
        return True

    runs = {}
    first_runs = []
    for name in TIMED:
        case = timing.CASES[name]
        lines = {label: f"{case.arguments} device={device} {mode}" for label, mode in modes(device).items()}
        if name in ALSO_ON_THE_CPU and device.type != "cpu":
            lines["CPU"] = case.arguments
        for label, line in lines.items():
            runs[f"{name}, {label}"] = partial(timing.run_rltrain, line, case.warm, LONGER * case.timed)
            if label in ("compiled", "CPU"):
                first_runs.append(partial(timing.run_rltrain, line, case.warm, case.warm, deadline=deadline))
    with ThreadPoolExecutor(allowed_cores()) as pool:  # they fill the compiler's cache, side by side
        for run in first_runs:
            pool.submit(run)
    for name, peer in TIMED.items():
        if is_installed(python, PEER_MODULES[peer]):
            runs[f"{name}, {peer}"] = partial(
                timing.run_peer,
                python,
                peer,
                name,
                allowed_cores(),
                device=str(device),
                timed=LONGER * timing.CASES[name].peers[peer],
            )
        else:
            say(f"absent {name}, {peer}: {python} has no {PEER_MODULES[peer]}. Name another with --peers-python.")
    for name, run in runs.items():
        yield in_time(deadline, name, partial(report, name, run))


def is_installed(python, module):
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    try:
        timing.measure([python, "-c", code], deadline=time.monotonic() + 30)
    except (RuntimeError, OSError):
        return False
    return True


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
    say(f"torch {torch.__version__} on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}")
    is_timing = "timing" in options.cases
    deadline = start + (CHECKING_ENDS if is_timing else ALL_ENDS)

    def checked(name):
        return in_time(deadline, name, partial(check_apart, name, device, deadline))

    with ThreadPoolExecutor(allowed_cores()) as pool:
        passed = list(pool.map(checked, [name for name in options.cases if name in CASES]))
    if is_timing:
        passed += time_cases(device, options.peers_python, start + ALL_ENDS)
    return sys.exit(not all(passed))


if __name__ == "__main__":
    main()
