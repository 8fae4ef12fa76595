"""Runs rltrain, or another library, in a process of its own and times it. benchmark.py and gpu_check.py share it."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

SCRIPTS = Path(__file__).resolve().parent
RLTRAIN = [sys.executable, "-m", "rltrain"]
PLAIN = "preset=plain device=cpu compile=true eval.every=1e9 eval.episodes=1 checkpoint.replay=false"
CHEETAH = "algo=ppo env=HalfCheetah wrappers=none algo.epochs=10"
PPO_1 = f"{CHEETAH} env.num_envs=1 algo.horizon=2048 algo.batch_size=64"
PPO_16 = f"{CHEETAH} env.num_envs=16 algo.horizon=128 algo.batch_size=512"
OWN_ENV = f"{PPO_16} env=own_envs:Cheetah"
CONNECT_FOUR = "algo=ppo env=classic/connect_four wrappers=none algo.epochs=10 algo.batch_size=64"
PUCK = "algo=ppo env=puck:Puck env.kwargs.curriculum=false env.num_envs=4096"
LOGS = "RANDOM_LOGS"  # this stands for a file that `run_rltrain` writes


class Case(NamedTuple):
    arguments: str
    warm: int  # steps before timing begins
    timed: int
    peers: dict[str, int]  # the steps timed for each
    megaflops: float | None = None  # the matrix arithmetic for each env step, which sets the floor


CASES = {
    "ppo-1": Case(PPO_1, 2048, 32_768, {"sb3": 4096, "sbx": 4096}, 0.69),
    "ppo-16": Case(PPO_16, 2048, 102_400, {"sb3": 16_384, "sbx": 16_384, "rl_games": 12_288}, 0.69),
    "ppo-own-env": Case(OWN_ENV, 2048, 102_400, {"sb3": 16_384}, 0.69),
    # Compare these three with ppo-own-env. A user's code runs under torch.compile's guards.
    "own-loss": Case(f"{OWN_ENV} algo.kind=users_parts:ExtraLoss", 2048, 102_400, {}),
    "own-encoder": Case(f"{OWN_ENV} network=users_parts:Encoder", 2048, 102_400, {}),
    "own-callback": Case(f"{OWN_ENV} callbacks.mine._target_=users_parts:ReadsAlgorithm", 4096, 102_400, {}),
    # Compare these three with ppo-own-env too.
    "ppo-adamw": Case(f"{OWN_ENV} algo.optimizer=adamw algo.lr_warmup_steps=20480", 2048, 102_400, {}),
    "ppo-torch-adam": Case(f"{OWN_ENV} algo.optimizer=torch.optim:Adam", 2048, 102_400, {}),
    "ppo-frozen": Case(f"{OWN_ENV} network=users_parts:Encoder network.freeze=[encoder]", 2048, 102_400, {}),
    "ppo-limit": Case(f"{OWN_ENV} constraints.x_velocity=0", 2048, 102_400, {}),  # and this one
    "ppo-own-cheap": Case(f"{PPO_16} env=own_envs:Corridor", 2048, 204_800, {"sb3": 20_480}),
    # Compare this with ppo-own-cheap. The teacher labels every step.
    "own-teacher": Case(
        f"{PPO_16} env=own_envs:Corridor algo.teacher=own_envs:forward algo.teacher_span=100", 2048, 204_800, {}
    ),
    "ppo-own-random": Case(f"{PPO_16} env=own_envs:WindyCorridor", 2048, 102_400, {"sb3": 20_480}),
    "ppo-own-images": Case(f"{PPO_16} env=own_envs:DrawnCorridor algo.epochs=1", 2048, 8192, {}),
    # Compare the first with ppo-own-images, and the other two with ppo-own-cheap.
    "own-shift": Case(f"{PPO_16} env=own_envs:DrawnCorridor algo.epochs=1 algo.augment=shift", 2048, 8192, {}),
    "own-symmetry": Case(f"{PPO_16} env=own_envs:Corridor algo.augment=users_parts:mirror", 2048, 204_800, {}),
    "own-bonus": Case(f"{PPO_16} env=own_envs:Corridor algo.bonus=rnd", 2048, 204_800, {}),
    "ppo-own-team": Case(f"{PPO_16} env=own_envs:Flock", 2048, 102_400, {}),
    "ppo-attention": Case(f"{PPO_16} env=dispatch:Dispatch", 2048, 20_480, {}),
    # The peer's recipe has one env. The second case divides the same rollout among 16.
    "self-play-1": Case(f"{CONNECT_FOUR} env.num_envs=1 algo.horizon=2048", 2048, 12_288, {"sb3": 4096}),
    "self-play-16": Case(f"{CONNECT_FOUR} env.num_envs=16 algo.horizon=128", 2048, 30_720, {"sb3": 4096}),
    "ppo-own-1": Case(f"{PPO_1} env=own_envs:Cheetah", 2048, 32_768, {"sb3": 4096}),
    "sac-own": Case("algo=sac env=own_envs:Cheetah wrappers=none", 1100, 550, {}),
    "sac-demonstrations": Case(f"algo=sac env=HalfCheetah wrappers=none algo.demonstrations={LOGS}", 1100, 1100, {}),
    "td3bc": Case(f"algo=td3bc env=HalfCheetah wrappers=none algo.demonstrations={LOGS}", 200, 1000, {}),
    "bc-gru": Case(f"algo=bc env=HalfCheetah wrappers=none network=gru algo.demonstrations={LOGS}", 200, 1000, {}),
    "dqn-own": Case("algo=dqn env=own_envs:Corridor", 2000, 14_000, {}),
    "dqn-branches": Case("algo=dqn env=own_envs:BangBangCheetah", 2000, 14_000, {}),
    "ppo-cartpole": Case(
        "algo=ppo env=CartPole env.num_envs=16 algo.horizon=128 algo.batch_size=256",
        2048,
        204_800,
        {"rejax": 204_800},
        0.57,
    ),
    "ppo-batched": Case(
        f"{PUCK} algo.horizon=24 algo.batch_size=24576 algo.epochs=5", 98_304, 491_520, {"rsl_rl": 294_912}, 0.31
    ),
    "sac": Case("algo=sac env=HalfCheetah wrappers=none", 1100, 1100, {"sb3": 250, "sbx": 400}, 582),
    "dqn": Case("algo=dqn env=CartPole", 2000, 14_000, {"sb3": 4000, "sbx": 4000}, 8.6),
    "ppo-pong": Case("algo=ppo env=Pong env.num_envs=8 algo.epochs=4", 1024, 3072, {"sb3": 2048}, 230),
    "tqc": Case("algo=tqc env=HalfCheetah wrappers=none", 1100, 550, {"sb3": 200}),
    "flashsac": Case("algo=flashsac env=HalfCheetah", 1100, 550, {}),
    "crossq": Case("algo=crossq env=HalfCheetah wrappers=none algo.warmup_steps=100", 130, 130, {"sb3": 65}),
    "qrdqn": Case("algo=qrdqn env=CartPole network.hidden=[64,64] algo.batch_size=32", 2000, 12_000, {"sb3": 1500}),
}
# The peers run as they come, in float32.
CASES |= {
    f"{name}-bfloat16": CASES[name]._replace(arguments=f"{CASES[name].arguments} precision=bfloat16", megaflops=None)
    for name in ("ppo-pong", "sac", "crossq")
}


def measure(command, exit_code=0, deadline=math.inf, on_line=None, **options):
    """A command's output, its seconds, and the memory that it and its children held together, four times a second.

    At the `deadline`, a value of `time.monotonic`, they are all killed. `on_line` is given each line as it comes.
    """
    with tempfile.NamedTemporaryFile() as output, open(output.name, errors="replace") as reader:
        start, memory, text, reported = time.perf_counter(), [], "", 0
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
        is_running, is_late = True, False
        while is_running:
            with suppress(psutil.Error):
                memory.append(sum(each.memory_info().rss for each in (process, *process.children(True))))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.25)
            if process.poll() is None and time.monotonic() > deadline:
                is_late = True
                kill_with_children(process)
            is_running = process.poll() is None
            text += reader.read()
            lines = text.split("\n")[:-1]
            for line in lines[reported:] if on_line else ():
                on_line(line)
            reported = len(lines)
        seconds = time.perf_counter() - start
    if is_late or process.returncode != exit_code or "runs eagerly" in text or "graph failed" in text:
        outcome = "ran out of time" if is_late else "failed"
        raise RuntimeError(f"{' '.join(map(str, command))} {outcome}:\n{text[-2000:]}")
    return text, seconds, memory


def kill_with_children(process):
    for each in (process, *process.children(True)):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def run_command(line, exit_code=0, deadline=math.inf, **variables):
    """From examples/, so that the simulator there is found. The line must give a run_dir."""
    command = [*RLTRAIN, *line.split()]
    variables = os.environ | variables
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(SCRIPTS)]))
    return measure(command, exit_code, deadline, cwd=SCRIPTS.parents[1] / "examples", env=variables)


def write_logs(file, steps=20_000):
    """Write random steps with HalfCheetah's shapes, in episodes of 1,000, and return the file's name."""
    draw = np.random.default_rng(0).uniform
    ends = np.arange(steps) % 1000 == 999
    columns = {
        "observations": draw(-1, 1, (steps, 17)),
        "actions": draw(-1, 1, (steps, 6)),
        "rewards": draw(size=steps),
    }
    np.savez(file, **columns, terminated=np.zeros(steps, bool), truncated=ends)
    return str(file)


def run_rltrain(arguments, warm, timed, deadline=math.inf, **variables):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as data:
        if LOGS in arguments:
            arguments = arguments.replace(LOGS, write_logs(Path(data, "logs.npz")))
        line = f"{PLAIN} {arguments} total_steps={warm + timed} log.every={warm} run_dir={folder}"
        _, seconds, memory = run_command(line, deadline=deadline, **variables)
        first, *rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    steady = rows[-1]["time/seconds"] - first["time/seconds"]
    shares = {part: sum(row[f"time/{part}_seconds"] for row in rows) / steady for part in ("env", "act", "update")}
    held = {"peak": max(memory), "late": max(memory[-12:])}  # the peak comes while compiling
    return {"rate": (rows[-1]["step"] - first["step"]) / steady, "seconds": seconds} | held | shares


def run_peer(
    python, library, case, threads, compiles=False, device="cpu", timed=None, deadline=math.inf, workers=False
):
    timed = CASES[case].peers[library] if timed is None else timed
    arguments = library, case.removesuffix("-bfloat16"), CASES[case].warm, timed, threads, compiles, device, workers
    with tempfile.TemporaryDirectory() as folder:
        command = [python, SCRIPTS / "peer.py", *map(str, arguments)]
        variables = os.environ | {"JAX_PLATFORMS": device}
        text, seconds, memory = measure(command, deadline=deadline, cwd=folder, env=variables)
    result = json.loads(next(line for line in text.splitlines() if line.startswith('{"rate"')))
    choices = {"threads": threads, "compiles": compiles, "workers": workers}
    return {"rate": result["rate"], "seconds": seconds, "peak": max(memory)} | choices
