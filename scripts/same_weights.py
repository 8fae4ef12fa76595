"""Trains every family eagerly here and in another checkout of rltrain, and compares the weights bit for bit.

    python scripts/same_weights.py CHECKOUT

For a change that should alter no arithmetic. The commands are those of the stored runs, made longer, and a few presets.
"""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "tests" / "stored_runs"
EAGER = "compile=false device=cpu threads=1 eval.every=1e9 eval.episodes=1 eval.max_steps=20"
PRESETS = [
    "algo=ppo env=HalfCheetah total_steps=20000",
    "algo=ppo env=Pong total_steps=1 algo.horizon=16",
    "algo=ppo env=Taxi total_steps=2000",
    "algo=a2c env=Breakout network=impala_cnn env.backend=sync env.num_envs=2 total_steps=40",
    "algo=dqn env=CartPole total_steps=2000",
    "algo=c51 env=Blackjack total_steps=1500",
    "algo=sac env=Hopper total_steps=300 algo.warmup_steps=200",
    "algo=snac env=simple_speaker_listener network=gru total_steps=400",
    "algo=ippo env=Foraging-5x5-2p-1f-v3 total_steps=1",
]


def commands():
    records = [json.loads(path.read_text()) for path in sorted(STORED.glob("format_1/*.json"))]
    return PRESETS + [f"{record['command']} total_steps=320" for record in records if "actions" in record]


def former_behaviour(line):
    """Where a default has changed, and this checkout has a key for the old one."""
    from rltrain.algorithms.sil import SILSettings

    has_key = "imitation_oversample" in SILSettings.model_fields
    return ["algo.imitation_oversample=true"] if has_key and "algo=sil" in line else []


def print_checksums():
    import rltrain

    for line in commands():
        with contextlib.redirect_stdout(io.StringIO()):
            summary = rltrain.train(*f"{line} {EAGER}".split(), *former_behaviour(line))
        print(summary["weights_sha256"])


def start(checkout, folder):
    path = os.pathsep.join([str(checkout.resolve() / "src"), str(STORED)])
    variables = os.environ | {"PYTHONPATH": path, "MINARI_DATASETS_PATH": str(STORED / "format_1" / "datasets")}
    Path(folder, "datasets").symlink_to(STORED / "format_1" / "datasets")
    script = [sys.executable, Path(__file__).resolve(), "--checksums"]
    return subprocess.Popen(script, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True)


def main():
    if sys.argv[1:] == ["--checksums"]:
        return print_checksums()
    if len(sys.argv) != 2 or not Path(sys.argv[1], "src", "rltrain").is_dir():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        processes = [start(ROOT, first), start(Path(sys.argv[1]), second)]
        ours, theirs = (process.communicate()[0].split() for process in processes)
    results = [(one == other, line) for one, other, line in zip(ours, theirs, commands(), strict=True)]
    for is_same, line in results:
        print("same     " if is_same else "DIFFERENT", line[:100])
    sys.exit(not all(is_same for is_same, _ in results))


if __name__ == "__main__":
    main()
