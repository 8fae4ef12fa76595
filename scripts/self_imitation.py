"""Shows self-imitation beating A2C where reward is rare: five seeds of each on key_door.py's maze.

    python scripts/self_imitation.py [FOLDER]

Both have the same settings, but for the imitation steps. Running it again continues where it stopped.
"""

import subprocess
import sys
from pathlib import Path

from rltrain.machine import allowed_cores

SWEEP = (
    "-m algo=a2c,sil env=key_door:KeyDoor seed=0,1,2,3,4 total_steps=6e4 algo.entropy_coef=0.01 algo.gamma=0.97 "
    "eval.deterministic=false eval.episodes=50 threads=1 compile=false"
)

if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/self_imitation").resolve()
    command = [sys.executable, "-m", "rltrain", *SWEEP.split(), f"jobs={allowed_cores()}", f"run_dir={folder}"]
    sys.exit(subprocess.run(command, cwd=Path(__file__).parent, check=False).returncode)
