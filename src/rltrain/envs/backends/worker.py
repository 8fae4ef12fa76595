"""One worker process that holds some envs: the trainer's end of it, and the loop that runs inside.

A worker is a new interpreter and not a fork, so it imports neither torch nor the user's main script. Workers, and any
programs that their envs start, always exit with the trainer, even if it is killed or they are hung.
"""

import atexit
import contextlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.utils import EzPickle

from rltrain.envs.backends.shared_step import Remainder, SharedStep
from rltrain.envs.backends.waiting import Waiter
from rltrain.envs.catalog import quieten_mujoco
from rltrain.envs.factory import EnvFactory
from rltrain.errors import InputError, RunError
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import Spaces
from rltrain.system.global_random import get_states, seed_generators, set_states
from rltrain.system.imports import import_object
from rltrain.system.output import output_may_close
from rltrain.system.programs import end_programs, new_mark
from rltrain.system.signals import STOP_SIGNALS
from rltrain.system.user_warnings import UserWarnings
from rltrain.trust import secrets

# How long a worker has to close its envs.
GRACE_SECONDS = 2
# The first byte of a message.
_USUAL = b"u"
_PICKLED = b"p"


# It takes the factory, the spaces and the indices of some envs, and returns those envs.
Build = Callable[[EnvFactory, Spaces, range], Any]


class Share:
    """The envs that one process steps, and their rows of the shared step."""

    def __init__(self, envs: Any, shared: SharedStep, indices: range) -> None:
        self.envs = envs
        self.shared = shared
        self.rows = slice(indices.start, indices.stop)

    def answer(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return self._step() if method == "step" else getattr(self.envs, method)(*arguments)

    def _step(self) -> Remainder | None:
        actions = self.shared.actions[self.rows].copy()  # the envs keep them, for a resume
        return self.shared.write(self.envs.step(actions), self.rows)


class Worker:
    """`memory` is the descriptor of the file that holds the shared step."""

    def __init__(self, name: str, memory: int, silent: bool) -> None:
        self.name = name
        self.warnings: list[tuple[str, str, int]] = []  # the warnings that came with its latest reply
        self.mark = new_mark()
        ours, theirs = socket.socketpair()
        lifeline, write_end = os.pipe()
        self.lifeline = open(write_end, "wb")  # noqa: SIM115
        with theirs, open(lifeline, "rb"):
            descriptors = theirs.fileno(), lifeline, memory
            # Set the trainer's sys.path before any import, so that the worker imports the same modules as the trainer.
            arguments = *descriptors, self.mark
            code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve{arguments}"
            output = subprocess.DEVNULL if silent else None
            self.process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=descriptors,
                # All workers order their sets alike, so the trial of an env in one worker speaks for the others.
                env={"PYTHONHASHSEED": "0"} | os.environ | {self.mark: "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self.connection = Connection(ours.detach())

    def send(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # a dead worker is reported by `receive`
            _send(self.connection, (method, arguments), is_usual=method == "step")

    def receive(self) -> Any:
        """Return the worker's reply, which may be an error that it caught. Raise an error if the worker has died."""
        try:
            reply, self.warnings = _receive(self.connection, usual=(None, []))
        except (EOFError, OSError):
            raise RunError(f"{self.name} died with exit code {self.process.wait()}.") from None
        return type(reply)(f"{self.name}: {reply}") if isinstance(reply, (InputError, RunError)) else reply


def stop(workers: list[Worker]) -> None:
    """Give the workers time to close their envs, and then kill them and any programs that they started."""
    try:
        for worker in workers:
            worker.send("close")
            worker.connection.close()
        for worker in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(GRACE_SECONDS)
    finally:
        end_programs({worker.mark for worker in workers}, {worker.process.pid for worker in workers})
        for worker in workers:
            worker.process.wait()
            worker.lifeline.close()


def _send(connection: Connection, message: Any, is_usual: bool) -> None:
    """Send a message. The usual one, which comes at nearly every step, is only a byte."""
    if is_usual:
        os.write(connection.fileno(), _USUAL)
        return
    # Connection.send would pass tensors through shared memory, which only works between forked processes.
    data = pickle.dumps(message)
    os.write(connection.fileno(), _PICKLED)
    connection.send_bytes(data)


def _receive(connection: Connection, usual: Any) -> Any:
    """Return the next message. It raises an EOFError if the other process has closed its end."""
    return usual if os.read(connection.fileno(), 1) == _USUAL else pickle.loads(connection.recv_bytes())


def _exit_with_the_trainer(lifeline: int, mark: str) -> None:
    """Wait until the trainer's exit closes the pipe. Then kill this worker and its programs, if it has not exited."""
    os.read(lifeline, 1)
    time.sleep(GRACE_SECONDS)
    end_programs([mark], [os.getpid()])
    os.killpg(0, signal.SIGKILL)


def _survive_stop_signals() -> None:
    """Ignore stop signals: a scheduler signals every process of a job, and the trainer needs its workers to save.

    An env's programs must still obey the signals. They would inherit SIG_IGN, so this installs an empty handler
    instead.
    """

    def do_nothing(*_: Any) -> None:
        pass

    def restore_default_handlers() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is do_nothing:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    for number in STOP_SIGNALS:
        signal.signal(number, do_nothing)
        signal.siginterrupt(number, False)
    # A fork inherits the handler, so block the signals until the child has removed it.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS),
        after_in_child=restore_default_handlers,
    )


def serve(descriptor: int, lifeline: int, memory: int, mark: str) -> None:
    """Run a worker: answer the trainer's calls, and close the envs when told to or when the trainer has died."""
    _survive_stop_signals()
    pid = os.getpid()
    atexit.register(lambda: end_programs([mark], [pid]) if os.getpid() == pid else None)
    pending_warnings: list[tuple[str, str, int]] = []
    warnings.showwarning = UserWarnings(lambda *warning: pending_warnings.append(warning))
    threading.Thread(target=_exit_with_the_trainer, args=(lifeline, mark), daemon=True).start()
    connection = Connection(descriptor)
    # A program that held the connection open would hide this worker's crash from the trainer.
    os.set_inheritable(descriptor, False)
    os.set_inheritable(memory, False)
    os.register_at_fork(after_in_child=connection.close)
    share = None
    waiter = Waiter()

    def next_call() -> Any:
        waiter.wait([descriptor])
        return _receive(connection, usual=("step", ()))

    with output_may_close():
        with contextlib.suppress(EOFError, OSError):
            for method, arguments in iter(next_call, ("close", ())):
                try:
                    if method == "build":
                        share = _build(memory, *arguments)
                        reply = None
                    else:
                        reply = _answer(share, method, arguments)
                except (InputError, RunError) as error:
                    reply = error
                except Exception:
                    reply = RunError(traceback.format_exc().rstrip())
                _reply(connection, reply, pending_warnings)
                pending_warnings.clear()
        if share is not None:
            with contextlib.suppress(Exception):  # there is no trainer to report it to
                share.envs.close()


def _reply(connection: Connection, reply: Any, warned: list[tuple[str, str, int]]) -> None:
    try:
        _send(connection, (reply, warned), is_usual=reply is None and not warned)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        refusal = InputError(f"the env's answer cannot leave its worker ({error}). Use plain values.")
        _send(connection, (refusal, warned), is_usual=False)


def _answer(share: Any, method: str, arguments: tuple[Any, ...]) -> Any:
    """Call a method of the envs. This process's global random states are saved and restored with its first env."""
    reply = share.answer(method, arguments)
    if method == "save":
        reply[0]["global_streams"] = get_states()
    elif method in ("restore", "restore_lasting_state") and arguments[0]:
        set_states(arguments[0][0].get("global_streams", {}))
    return reply


class _Pickler(cloudpickle.Pickler):
    """Pickles an `EzPickle` by attribute, since it would lose the changes made after `__init__`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):
            return _empty_instance, (type(value),), vars(value), None, None, _set_attributes
        return super().reducer_override(value)


def _empty_instance(kind: type) -> Any:
    return object.__new__(kind)


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def pack_setup(build: Build, factory: EnvFactory, spaces: Spaces, silent: bool) -> bytes:
    """Pickle all that a worker needs to build its envs, with whatever the user's script has defined or registered."""
    in_script = {name.replace(":", ".").partition(".")[2]: import_object(name) for name in factory.names_in_script()}
    spec = factory.spec() if ":" not in factory.id else None
    has_mujoco = "mujoco" in sys.modules and not silent  # a silent worker chooses its renderer before that import
    try:
        _Pickler(setup := io.BytesIO()).dump((build, factory, spaces, spec, in_script, has_mujoco))
    except Exception as error:
        raise InputError(f"{factory.id} cannot be sent to a worker ({error}). Use env.backend=sync.") from error
    return pickle.dumps((secrets.labels, setup.getvalue()))


def _build(memory: int, setup: bytes, indices: range, num_envs: int) -> Share:
    labels, setup = pickle.loads(setup)
    secrets.labels.update(labels)
    build, factory, spaces, spec, in_script, has_mujoco = pickle.loads(setup)
    vars(sys.modules["__main__"]).update(in_script)
    if spec:
        gym.registry[spec.id] = spec
    factory.import_modules()  # this may import torch, which must happen before its generator can be seeded
    if has_mujoco and not factory.is_bundled:
        quieten_mujoco()
    seed_generators(derive_seed(factory.seed, "worker", indices[0]))
    _turn_gradients_off()
    envs = build(factory, spaces, indices)
    _turn_gradients_off()  # the env's constructor may be the first to import torch
    return Share(envs, SharedStep(memory, spaces, num_envs), indices)


def _turn_gradients_off() -> None:
    """Run an env that uses torch as the trainer's process would."""
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(False)
