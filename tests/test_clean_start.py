"""The tests do not depend on how they were started."""

import subprocess
import sys

CHILD = """
import os, signal, sys
print(signal.getsignal(signal.SIGHUP).name, signal.pthread_sigmask(signal.SIG_BLOCK, []), repr(sys.stdin.read()))
print(os.environ["COLUMNS"], "RANK" in os.environ, "SLURM_JOB_ID" in os.environ)
"""
PARENT = f"""
import os, signal, subprocess, sys
os.environ.update(COLUMNS="20", RANK="3", SLURM_JOB_ID="7")
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.close(0)
import clean_start
signal.raise_signal(signal.SIGHUP)
subprocess.run([sys.executable, "-c", {CHILD!r}])
"""


def test_a_subprocess_inherits_nothing_of_nohup_or_a_scheduler():
    assert subprocess.check_output([sys.executable, "-c", PARENT], text=True) == "SIG_DFL set() ''\n80 False False\n"
