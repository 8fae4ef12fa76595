"""Shows self-imitation beating A2C where reward is rare: five seeds of each on key_door.py's maze.

    python scripts/benchmarks/self_imitation.py [FOLDER]

Both have the same settings, but for the imitation. A run ends when 20 evaluation episodes out of 20 reach the treasure,
so the figure to compare is the steps. Running it again continues where it stopped.
"""

import subprocess
import sys
from pathlib import Path

from rltrain.system.machine import allowed_cores

SWEEP = (
    "-m env=key_door:KeyDoor seed=0,1,2,3,4 total_steps=1e5 algo.entropy_coef=0.01 stop_at_return=1 "
    f"eval.every=2000 eval.episodes=20 eval.deterministic=false threads=1 compile=false jobs={allowed_cores()}"
)


def rltrain(*arguments):
    subprocess.run([sys.executable, "-m", "rltrain", *arguments], cwd=Path(__file__).parent, check=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/self_imitation").resolve()
    for name, *extra in (("a2c",), ("sil", "algo.only_rewarded=true")):
        rltrain(*SWEEP.split(), f"algo={name}", *extra, f"run_dir={folder / name}")
    rltrain("report", str(folder), f"out={folder / 'report'}")
