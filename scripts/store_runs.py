"""Stores one tiny run of each algorithm family under tests/stored_runs, for the present format version.

    python scripts/store_runs.py

Run it once when the format version rises. Stored runs are never made again: later releases must open them.
"""

import os
import sys
from pathlib import Path

import rltrain
from rltrain.runs.files import FORMAT_VERSION

TINY = "total_steps=32 network.hidden=[4] eval.every=32 eval.episodes=1 eval.max_steps=20 threads=1 device=cpu"
ON_POLICY = "algo.horizon=8 env.num_envs=2"
OFF_POLICY = "algo.warmup_steps=16 algo.batch_size=4 algo.buffer_size=64"
FAMILIES = {
    "ppo": f"algo=ppo env=HalfCheetah {ON_POLICY}",
    "a2c_lstm": f"algo=a2c env=CartPole network=lstm network.memory.size=4 {ON_POLICY}",
    "sil": f"algo=sil env=CartPole algo.buffer_size=64 {ON_POLICY}",
    "rainbow": f"algo=rainbow env=CartPole algo.atoms=5 {OFF_POLICY}",
    "td3": f"algo=td3 env=Pendulum algo.noise=ou {OFF_POLICY}",
    "sac": f"algo=sac env=Pendulum {OFF_POLICY}",
    "seac": f"algo=seac env=simple_spread {ON_POLICY}",
    "mappo": f"algo=mappo env=simple_spread {ON_POLICY}",
}

if __name__ == "__main__":
    folder = Path(__file__).parents[1] / "tests" / "stored_runs" / f"format_{FORMAT_VERSION}"
    if folder.exists():
        sys.exit(f"{folder} exists, and stored runs are never replaced.")
    folder.mkdir(parents=True)
    os.chdir(folder)  # so that the logs hold no path of the machine
    for name, line in FAMILIES.items():
        rltrain.train(*f"{line} {TINY} run_dir={name}".split())
