"""One writer, on a file system that has no flock."""

import errno
import fcntl
import os
import queue
import socket
from pathlib import Path

import pytest
from harness import SMALL, train, wait_until

from rltrain.errors import InputError
from rltrain.runs import locks
from rltrain.runs.folder import RunFolder

LEASE = Path("r/train.log.lease")


@pytest.fixture(autouse=True)
def without_flock(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "RENEWAL_SECONDS", 0.05)


def die_holding(folder, host=None):
    if not (pid := os.fork()):
        try:
            if host:
                socket.gethostname = lambda: host
            with folder.locked():
                folder.write_summary({"status": "running"})
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0 and LEASE.exists()


def test_a_second_writer_is_refused_and_a_reader_sees_the_first(cli):
    seen = []
    line = f"{SMALL['a2c']} env.backend=sync total_steps=16 run_dir=r"
    train(line, callback=lambda row: seen.extend([cli("resume r"), RunFolder("r").is_locked()]))
    assert seen[0].code == 2 and "another process is training" in seen[0].err and seen[1]
    assert not LEASE.exists() and cli("resume r total_steps=32").code == 0


def test_a_holder_that_died_here_frees_the_folder_at_once(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1e6)
    folder = RunFolder("r")
    die_holding(folder)
    assert folder.status() == "stopped"
    die_holding(folder)
    with folder.locked():
        assert folder.status() == "running"


def test_a_holder_that_died_on_another_node_is_waited_out(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    folder = RunFolder("r")
    die_holding(folder, host="node-2")
    os.utime(LEASE, (2**32, 2**32))  # just renewed, however slowly this test runs
    assert folder.status() == "running"
    os.utime(LEASE, (0, 0))
    assert folder.status() == "stopped"
    with folder.locked(patience=0):
        assert "node-2" not in LEASE.read_text()


def test_a_lease_holds_against_a_node_that_has_flock(monkeypatch):
    folder = RunFolder("r")
    with folder.locked():
        monkeypatch.setattr(fcntl, "flock", lambda *arguments: None)
        assert folder.is_locked()
        with pytest.raises(InputError, match="another process"), folder.locked(patience=0):
            pass


def test_a_holder_whose_lease_was_taken_exits(monkeypatch, capsys):
    codes = queue.Queue()
    monkeypatch.setattr(os, "_exit", codes.put)
    with RunFolder("r").locked():
        Path("other").write_bytes(LEASE.read_bytes())
        Path("other").replace(LEASE)
        wait_until(codes.qsize)
    assert codes.get() == 1 and "has taken over" in capsys.readouterr().err
