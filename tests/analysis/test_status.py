import json
import os
import re
import time
from pathlib import Path

from harness import SMALL, train, train_and_kill

from rltrain.runs.folder import RunFolder

PPO = f"{SMALL['ppo']} env=toy_envs:Counter log.every=16 total_steps=64"


def table(result):
    lines = [re.split(r"\s{2,}", line) for line in result.out.splitlines() if line.startswith("runs/")]
    return {Path(name).name: cells for name, *cells in lines}


def test_each_state_is_told_apart(cli):
    train(f"{PPO} run_dir=runs/finished")
    train(f"{PPO} run_dir=runs/stopped stop_at_step=16")
    train_and_kill(f"{PPO} run_dir=runs/died", 32)
    config = RunFolder("runs/finished").read_config()
    running = {"status": "running", "steps": 16, "seconds": 8, "steps_per_second": 2, "score": 0.5, "metric": "length"}
    summaries = {
        "waiting": {"status": "stopped", "steps": 0},
        "failed": {"status": "failed", "error": "Traceback\nit [broke]"},
        "running": running | {"seconds_left": 3700},
        "silent": running,
    }
    for name, summary in summaries.items():
        Path("runs", name).mkdir()
        RunFolder(f"runs/{name}").write_config(config)
        RunFolder(f"runs/{name}").write_summary(summary)
    os.utime("runs/silent/summary.json", (0, time.time() - 7200.2))
    with RunFolder("runs/running").locked(), RunFolder("runs/silent").locked():
        result = cli("status")
    found = table(result)
    assert found["finished"][:4] == ["finished", "64/64", "100%", "3"]
    assert found["stopped"][:4] == ["stopped", "16/64", "25%", "3 in training"]
    assert found["running"] == ["running", "16/64", "25%", "0.5 length", "0:00:08", "1:01:40"]
    assert found["silent"][0] == "silent" and "no update for 2:00:0" in found["silent"][-1]
    assert (found["died"][0], found["waiting"][0], found["failed"][-1]) == ("died", "not started", "it [broke]")
    assert "1 died, 1 failed, 1 finished" in result.out
    # With nobody holding it, at its mean pace: 48 steps at 2 a second.
    assert table(cli("status runs/silent"))["silent"][::5] == ["died", "0:00:24"]
    assert json.loads(Path("runs/silent/summary.json").read_text())["status"] == "running"
    assert cli("status nowhere").code == 2
