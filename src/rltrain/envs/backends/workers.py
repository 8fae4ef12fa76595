"""The `async` backend: the envs of the `sync` backend, divided among worker processes.

A worker is a new interpreter and not a fork, so it imports neither torch nor the user's main script. Workers, and any
programs that their envs start, always exit with the trainer, even if it is killed or they are hung.
"""

import atexit
import contextlib
import logging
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
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from rltrain.envs.backends.sharing import ONE_COPY, copies_interfere
from rltrain.envs.backends.sync import SyncEnvs, concatenate, interfere_in_process
from rltrain.envs.factory import EnvFactory
from rltrain.envs.restore.calls import Call
from rltrain.envs.source import EnvSource
from rltrain.envs.vector import Restored, Step, VectorEnv, with_same_names
from rltrain.errors import InputError, RunError
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays
from rltrain.system.global_random import get_states, seed_generators, set_states
from rltrain.system.output import output_may_close
from rltrain.system.programs import end_programs, new_mark
from rltrain.system.signals import STOP_SIGNALS
from rltrain.system.user_warnings import RelayedWarning, UserWarnings
from rltrain.trust import secrets

log = logging.getLogger("rltrain")

# How long a worker has to close its envs.
GRACE_SECONDS = 2


class Worker:
    def __init__(self, number: int, indices: range, silent: bool) -> None:
        envs = f"{indices[0]} to {indices[-1]}" if len(indices) > 1 else indices[0]
        self.name = f"env worker {number} (env {envs})"
        self.rows = slice(indices.start, indices.stop)
        self.warnings: list[tuple[str, str, int]] = []  # the warnings that came with its latest reply
        self.mark = new_mark()
        ours, theirs = socket.socketpair()
        lifeline, write_end = os.pipe()
        self.lifeline = open(write_end, "wb")  # noqa: SIM115
        with theirs, open(lifeline, "rb"):
            descriptors = theirs.fileno(), lifeline
            # Set the trainer's sys.path before any import, so that the worker imports the same modules as the trainer.
            arguments = *descriptors, self.mark
            code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve{arguments}"
            output = subprocess.DEVNULL if silent else None
            self.process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=descriptors,
                env=os.environ | {self.mark: "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self.connection = Connection(ours.detach())

    def send(self, method: str, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # a dead worker is reported by `receive`
            _send(self.connection, (method, arguments))

    def receive(self) -> Any:
        """Return the worker's reply, which may be an error that it caught. Raise an error if the worker has died."""
        try:
            reply, self.warnings = self.connection.recv()
        except (EOFError, OSError):
            raise RunError(f"{self.name} died with exit code {self.process.wait()}.") from None
        return type(reply)(f"{self.name}: {reply}") if isinstance(reply, InputError | RunError) else reply


def _stop(workers: list[Worker]) -> None:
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


class AsyncEnvs(VectorEnv):
    """Each worker holds the result of `build(factory, spaces, indices)`. `silent` discards what the workers print."""

    def __init__(
        self,
        factory: EnvFactory,
        spaces: Spaces,
        num_envs: int,
        processes: int,
        timeout: float,
        build: Callable[[EnvFactory, Spaces, range], Any] = SyncEnvs,
        silent: bool = False,
    ) -> None:
        self.spaces = spaces
        self.num_envs = num_envs
        self.timeout = timeout
        self.wants_progress = True  # until the workers say otherwise
        parts = np.array_split(range(num_envs), min(processes, num_envs))
        ranges = [range(part[0], part[-1] + 1) for part in parts]
        # Send the registry's entry too, since the user's script may have registered the env itself.
        setup = cloudpickle.dumps((build, factory, spaces, factory.spec() if ":" not in factory.id else None))
        setup = pickle.dumps((secrets.labels, setup))
        self.workers = [Worker(number, indices, silent) for number, indices in enumerate(ranges)]
        try:
            self._ask("build", [(setup, indices) for indices in ranges], patience=10)
        except BaseException:
            self.close()
            raise

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]], patience: float = 1) -> list[Any]:
        """Call `method` in the first `len(arguments)` workers, and wait up to `patience` timeouts for replies."""
        workers = self.workers[: len(arguments)]
        for worker, worker_arguments in zip(workers, arguments):
            worker.send(method, *worker_arguments)
        replies = {}
        waiting = {worker.connection: worker for worker in workers}
        while waiting:
            ready = wait(list(waiting), self.timeout * patience)
            if not ready:
                raise RunError(
                    f"{next(iter(waiting.values())).name} gave no answer in {self.timeout * patience:g} s. "
                    "If the env is that slow, raise env.timeout_seconds."
                )
            for connection in [connection for connection in waiting if connection in ready]:
                replies[connection] = waiting.pop(connection).receive()
        ordered = [replies[worker.connection] for worker in workers]
        # Raise only after reading every reply, or an unread one would be taken for the reply to the next call.
        for worker in workers:
            for text, file, line in worker.warnings:
                warnings.warn_explicit(text, RelayedWarning, file, line)
        for reply in ordered:
            if isinstance(reply, Exception):
                raise reply
        return ordered

    def reset(self, seed: int) -> Arrays:
        return concatenate(self._ask("reset", [(seed,)] * len(self.workers)))

    def step(self, actions: np.ndarray) -> Step:
        steps = self._ask("step", [(actions[worker.rows],) for worker in self.workers])
        return Step(
            concatenate([step.observation for step in steps]),
            concatenate([step.next_observation for step in steps]),
            np.concatenate([step.reward for step in steps]),
            np.concatenate([step.terminated for step in steps]),
            np.concatenate([step.truncated for step in steps]),
            concatenate(with_same_names([step.info for step in steps], [step.reward for step in steps])),
            [episode for step in steps for episode in step.episodes],
        )

    def save(self) -> list[dict[str, Any]]:
        return [state for part in self._ask("save", [()] * len(self.workers)) for state in part]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        parts = self._ask("restore", [(saved[worker.rows],) for worker in self.workers], patience=1000)
        observations, differences = zip(*parts)
        return Restored(concatenate(observations), next(filter(None, differences), None))

    def restore_lasting_state(self, saved: list[dict[str, Any]]) -> None:
        self._ask("restore_lasting_state", [(saved[worker.rows],) for worker in self.workers])

    def info_names(self) -> list[str]:
        return sorted({name for part in self._ask("info_names", [()] * len(self.workers)) for name in part})

    def set_progress(self, step: int, total_steps: int) -> bool:
        if self.wants_progress:
            self.wants_progress = any(self._ask("set_progress", [(step, total_steps)] * len(self.workers)))
        return self.wants_progress

    def ask_about_goals(self, method: str, *arguments: Any) -> Any:
        return self._ask("ask_about_goals", [(method, *arguments)])[0]

    def call_all(self, call: Call) -> list[Any]:
        return [answer for part in self._ask("call_all", [(call,)] * len(self.workers)) for answer in part]

    def fingerprints(self) -> list[dict[str, int]]:
        return [checksums for part in self._ask("fingerprints", [()] * len(self.workers)) for checksums in part]

    def close(self) -> None:
        workers, self.workers = self.workers, []
        _stop(workers)


class _SharingTrial:
    """Runs the test for shared worlds in a worker, so that an env that crashes in it cannot kill the trainer."""

    def __init__(self, factory: EnvFactory, spaces: Spaces, indices: range) -> None:
        self.factory = factory
        self.spaces = spaces

    def run(self) -> bool:
        return interfere_in_process(self.factory, self.spaces)

    def close(self) -> None:
        """Do nothing, since `run` closes the copies that it builds."""


class AsyncSource(EnvSource):
    backend = "async"
    # Whether copies in one process share a world. It is None until a worker is about to hold several copies.
    shares_world: bool | None = None

    def build(self, num_envs: int) -> VectorEnv:
        if self.shares_world is None and num_envs > self.threads:
            self.shares_world = False
            if self._interfere_in_a_worker():
                self.isolate_copies()
        processes = num_envs if self.shares_world else self.threads
        return AsyncEnvs(self.factory, self.spaces, num_envs, processes, self.timeout)

    def isolate_copies(self) -> None:
        """Give each copy a process of its own, or refuse if that does not keep them apart."""
        factory = self.factory
        cause = f"the copies of {factory.id} share one world"
        if factory.is_hardware:
            raise InputError(f"{cause}: they are one object. Make a new env at each call. {ONE_COPY}")
        try:
            with contextlib.closing(self._one_worker(0)) as first, contextlib.closing(self._one_worker(1)) as second:
                still_interfere = copies_interfere(first, second)
        except Exception as error:
            message = f"{cause}, so each needs a process of its own, but that failed: {error}"
            raise InputError(f"{message}\n{ONE_COPY}") from error
        if still_interfere:
            raise InputError(
                f"{cause}, even in separate processes: stepping one changes what another returns. "
                f"Give each its own server, port or file, by an argument `env_index` of its constructor. {ONE_COPY}"
            )
        self.shares_world = True
        if not factory.evaluating:
            log.info("The copies of %s share one world, so each gets a process of its own.", factory.id)

    def _one_worker(self, index: int) -> AsyncEnvs:
        def build(factory: EnvFactory, spaces: Spaces, _: range) -> SyncEnvs:
            return SyncEnvs(factory, spaces, [index])

        return AsyncEnvs(self.factory, self.spaces, 1, 1, self.timeout, build)

    def _interfere_in_a_worker(self) -> bool:
        if self.factory.is_bundled:
            return False
        try:
            with contextlib.closing(AsyncEnvs(self.factory, self.spaces, 1, 1, self.timeout, _SharingTrial)) as trial:
                return bool(trial._ask("run", [()], patience=10)[0])
        except RunError:  # training will hit the same error, and report it with the env's index
            return False


def _send(connection: Connection, message: Any) -> None:
    # Connection.send would pass tensors through shared memory, which only works between forked processes.
    connection.send_bytes(pickle.dumps(message))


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


def serve(descriptor: int, lifeline: int, mark: str) -> None:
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
    os.register_at_fork(after_in_child=connection.close)
    envs = None
    with output_may_close():
        with contextlib.suppress(EOFError, OSError):
            for method, arguments in iter(connection.recv, ("close", ())):
                try:
                    if method == "build":
                        envs = _build(*arguments)
                        reply = None
                    else:
                        reply = _answer(envs, method, arguments)
                except (InputError, RunError) as error:
                    reply = error
                except Exception:
                    reply = RunError(traceback.format_exc().rstrip())
                _reply(connection, reply, pending_warnings)
                pending_warnings.clear()
        if envs is not None:
            with contextlib.suppress(Exception):  # there is no trainer to report it to
                envs.close()


def _reply(connection: Connection, reply: Any, warned: list[tuple[str, str, int]]) -> None:
    try:
        _send(connection, (reply, warned))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        refusal = InputError(f"the env's answer cannot leave its worker ({error}). Use plain values.")
        _send(connection, (refusal, warned))


def _answer(envs: Any, method: str, arguments: tuple[Any, ...]) -> Any:
    """Call a method of the envs. This process's global random states are saved and restored with its first env."""
    reply = getattr(envs, method)(*arguments)
    if method == "save":
        reply[0]["global_streams"] = get_states()
    elif method in ("restore", "restore_lasting_state") and arguments[0]:
        set_states(arguments[0][0].get("global_streams", {}))
    return reply


def _build(setup: bytes, indices: range) -> SyncEnvs:
    labels, setup = pickle.loads(setup)
    secrets.labels.update(labels)
    build, factory, spaces, spec = cloudpickle.loads(setup)
    if spec:
        gym.registry[spec.id] = spec
    factory.import_modules()  # this may import torch, which must happen before its generator can be seeded
    seed_generators(derive_seed(factory.seed, "worker", indices[0]))
    return build(factory, spaces, indices)
