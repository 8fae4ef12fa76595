"""Checks and times rltrain on a GPU, within ten minutes.

    python scripts/gpu_check.py [--device cuda] [CASE ...]

For each case: an update on the device agrees with the CPU's; no gradient step waits for the host; a stopped and
continued run equals the uninterrupted one; the run opens on the CPU; and the rate, eager and compiled.
With `--device cpu` it only exercises this script.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
from pathlib import Path

import torch

import rltrain
from rltrain.config.compose import compose
from rltrain.engine.devices import choose_device
from rltrain.engine.gradient_step import GradientStep
from rltrain.engine.ranks import Ranks
from rltrain.maths.trees import tree_map
from rltrain.training.collector import Collector
from rltrain.training.learner import Learner, build_algorithm
from rltrain.training.plan import make_plan

SECONDS_TO_START_CASES = 420
CASES = {
    "ppo": ("algo=ppo env=HalfCheetah", 20_480),
    "sac": ("algo=sac env=HalfCheetah algo.warmup_steps=0 algo.horizon=8", 800),
    "pixels": ("algo=ppo env=Pong eval.max_steps=20", 4096),
    "rainbow": ("algo=rainbow env=Breakout algo.warmup_steps=0 algo.buffer_size=1e4 eval.max_steps=20", 800),
    "recurrent": ("algo=a2c env=CartPole network=gru", 5120),
}


@contextlib.contextmanager
def no_sync_in_gradient_steps(device):
    call = GradientStep.__call__

    def strict(step, *arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return call(step, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    GradientStep.__call__ = strict if device.type == "cuda" else call
    try:
        yield
    finally:
        GradientStep.__call__ = call


@torch.no_grad()
def agreement_with_cpu(line, device):
    """The cosine between the weight changes that one rollout makes on the CPU and on the device."""
    plan = make_plan(compose([*line.split(), "device=cpu", "compile=false"]).settings, Ranks())
    algorithms = [build_algorithm(plan.settings, plan.spaces, each, Ranks()) for each in (plan.device, device)]
    with contextlib.closing(plan.source.build(plan.num_envs)) as envs:
        collector = Collector(algorithms[0], envs, 0)
        collector.restart()
        rollout = collector.collect(plan.algo.horizon)
    changes = []
    for algorithm in algorithms:
        before, place = algorithm.optimizers[0].weights.clone(), algorithm.context.device
        with no_sync_in_gradient_steps(place):
            Learner(algorithm).learn(tree_map(lambda tensor, place=place: tensor.to(place), rollout))
        changes.append((algorithm.optimizers[0].weights - before).flatten().cpu())
    return torch.cosine_similarity(*changes, dim=0).item()


def train(line, folder):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        summary = rltrain.train(*line.split(), f"run_dir={folder}")
    if "eager" in output.getvalue() and "compile=true" in line:
        raise RuntimeError("compiling failed")
    return summary


def check(line, steps, device, folder):
    cosine = agreement_with_cpu(line, device)
    findings, passed = [f"update cosine with CPU {cosine:.4f}"], cosine > 0.98
    for compiled in ("false", "true"):
        full = f"{line} device={device} compile={compiled} total_steps={steps} log.every={steps // 4}"
        full += " eval.episodes=1 eval.every=1e9"
        whole, parted = Path(folder, f"whole_{compiled}"), Path(folder, f"parted_{compiled}")
        weights = train(full, whole)["weights_sha256"]
        train(f"{full} stop_at_step={steps // 2}", parted)
        is_exact = train(full, parted)["weights_sha256"] == weights
        rltrain.load(parted, device="cpu")
        rate = json.loads((whole / "metrics.jsonl").read_text().splitlines()[-1])["time/steps_per_second"]
        findings.append(f"compile={compiled}: {rate:,.0f} steps/s, resume {'exact' if is_exact else 'NOT EXACT'}")
        passed &= is_exact
    return passed, "; ".join(findings)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--device", default="cuda")
    options, start, all_passed = parser.parse_args(), time.monotonic(), True
    try:
        device = choose_device(options.device)
    except ValueError as error:
        sys.exit(str(error))
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}")
    for name in options.cases:
        passed, text = False, "not run for lack of time: name it as an argument"
        if time.monotonic() - start < SECONDS_TO_START_CASES:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    passed, text = check(*CASES[name], device, folder)
                except Exception as error:
                    text = f"{type(error).__name__}: {error}"
        print(f"{'ok    ' if passed else 'FAILED'} {name}: {text}", flush=True)
        all_passed &= passed
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()
