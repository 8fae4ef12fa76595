"""Jobs under Hydra's launchers."""

import re
import signal
from pathlib import Path

import psutil
from harness import QUICK, SMALL, start, summary, train, wait_until

TINY = f"{QUICK} {SMALL['a2c']} env.backend=sync"


def test_a_preempted_submitit_job_saves_and_is_requeued():
    line = f"{TINY} total_steps=8000"
    process = start(f"-m {line} seed=0,1 hydra/launcher=submitit_local run_dir=s")
    wait_until(lambda: summary("s/seed-0").get("steps") and summary("s/seed-1").get("steps"))
    tasks = [each for each in psutil.Process(process.pid).children(True) if "submitit.core._submit" in each.cmdline()]
    for task in tasks:
        task.send_signal(signal.SIGUSR2)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert re.search(
        r"(?s)Stopped and saved at step ([\d,]+).*Continuing from step \1\.", Path("s/seed-0/train.log").read_text()
    )
    assert summary("s/seed-0")["weights_sha256"] == train(line)["weights_sha256"]
