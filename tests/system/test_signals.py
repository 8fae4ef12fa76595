"""Stopping on a signal."""

import os
import signal
from pathlib import Path

import pytest
from harness import (
    QUICK,
    SMALL,
    start,
    summary,
    train,
    wait_until,
)

TINY = f"{SMALL['ppo']} env=CartPole env.backend=sync"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT])
def test_a_signal_saves_at_once(number, cli):
    def send(row):
        if row["step"] == 48:
            os.kill(os.getpid(), number)

    before = signal.getsignal(number)
    result = train(f"{TINY} log.every=16 total_steps=96 run_dir=r", callback=send)
    assert (result["status"], result["steps"], signal.getsignal(number)) == ("stopped", 48, before)
    cli("resume r")
    assert summary("r")["weights_sha256"] == train(f"{TINY} total_steps=96")["weights_sha256"]


def test_ctrl_c_reaches_the_trainer_but_not_its_workers():
    process = start(f"{QUICK} {TINY} env.backend=async total_steps=1e9 run_dir=r", start_new_session=True)
    wait_until(lambda: summary("r").get("steps"))
    os.killpg(process.pid, signal.SIGINT)
    output = process.communicate()[0]
    assert process.returncode == 130 and output.endswith("Continue with: rltrain resume r\n")
    assert len(output.splitlines()) == 7  # the banner and that line, and no library's noise


def test_a_second_ctrl_c_leaves_at_once():
    def interrupt_twice(row):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train(f"{TINY} log.every=16 run_dir=r", callback=interrupt_twice)
    assert not Path("r/checkpoints").exists() and summary("r")["status"] == "stopped"
