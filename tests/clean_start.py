"""Makes the tests independent of how they were started. It is imported before any library can read a variable."""

import getpass
import os
import re
import signal
import tempfile
import threading

# What a shell, a scheduler, torchrun or a user's own settings may have left. CXX and CUDA_VISIBLE_DEVICES stay.
_STRAY = re.compile(
    r"COLUMNS|LINES|TERM|COLORTERM|(NO|FORCE)_COLOR|TTY_\w+|COMP_\w+|(WAYLAND_)?DISPLAY"
    r"|(LOCAL_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|MUJOCO_GL|PYOPENGL_PLATFORM|MPLBACKEND"
    r"|PYTHON(WARNINGS|OPTIMIZE|IOENCODING|UNBUFFERED|INSPECT|DEVMODE)"
    r"|(SLURM|SBATCH|SQUEUE|SUBMITIT|WANDB|MLFLOW|MINARI|HYDRA|RLTRAIN|G?OMP|KMP|MKL|GLOO|SDL|TORCH[A-Z]*)_\w+"
)


def _clean_variables():
    for name in list(filter(_STRAY.fullmatch, os.environ)):
        del os.environ[name]
    os.environ["COLUMNS"] = "80"  # or the width would be that of a terminal on stdin
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Not in the home folder.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/rltrain-tests-{getpass.getuser()}"


def _clean_signals():
    """`nohup` ignores SIGHUP, and a shell's background job SIGINT and SIGQUIT. Every subprocess would inherit that.

    A handler is not inherited. One that does nothing still lets the tests outlive their terminal.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if threading.current_thread() is not threading.main_thread():  # a worker of xdist, whose parent has done it
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def _open_stdin():
    """If it is closed, the next file to be opened would take its place."""
    descriptor = os.open(os.devnull, os.O_RDONLY)
    if descriptor == 0:
        os.set_inheritable(0, True)
    else:
        os.close(descriptor)


_clean_variables()
_clean_signals()
_open_stdin()
os.umask(0o022)
