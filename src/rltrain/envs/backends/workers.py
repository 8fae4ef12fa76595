"""The `async` backend: the envs of the `sync` backend, shared out among worker processes.

Workers are fresh interpreters, not forks: they import neither torch nor the user's main script, and they
end with the trainer, however it ends and whatever they are doing.
"""

import contextlib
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

from rltrain.envs.backends.sync import SyncEnvs, concatenate
from rltrain.envs.calls import Call
from rltrain.envs.factory import EnvFactory
from rltrain.envs.source import EnvSource
from rltrain.envs.vector import Restored, Step, VectorEnv
from rltrain.errors import InputError, RunError
from rltrain.seeding import derive_seed
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays
from rltrain.system.global_random import get_states, seed_generators, set_states
from rltrain.system.output import output_may_close
from rltrain.system.signals import STOP_SIGNALS

# How long a worker has to close its envs.
GRACE_SECONDS = 2


class Worker:
    def __init__(self, number: int, indices: range, silent: bool) -> None:
        self.name = f"env worker {number} (env {indices[0]}{f' to {indices[-1]}' * (len(indices) > 1)})"
        self.rows = slice(indices.start, indices.stop)
        ours, theirs = socket.socketpair()
        lifeline, held = os.pipe()
        self.lifeline = open(held, "wb")  # noqa: SIM115
        with theirs, open(lifeline, "rb"):
            descriptors = theirs.fileno(), lifeline
            # The path is ours before any import, so that a user's file cannot shadow a library in the worker alone.
            code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve{descriptors}"
            output = subprocess.DEVNULL if silent else None
            self.process = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=descriptors,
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
        """The reply, which may be an error that the worker survived."""
        try:
            reply = self.connection.recv()
        except (EOFError, OSError):
            raise RunError(f"{self.name} died with exit code {self.process.wait()}.") from None
        return type(reply)(f"{self.name}: {reply}") if isinstance(reply, InputError | RunError) else reply

    def stop(self) -> None:
        self.connection.close()
        try:
            self.process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.lifeline.close()


class AsyncEnvs(VectorEnv):
    """Each worker holds `build(recipe, spaces, indices)`. What a `silent` one prints is dropped."""

    def __init__(
        self,
        factory: EnvFactory,
        spaces: Spaces,
        num_envs: int,
        processes: int,
        timeout: float,
        build: Callable[[EnvFactory, Spaces, range], SyncEnvs] = SyncEnvs,
        silent: bool = False,
    ) -> None:
        self.spaces = spaces
        self.num_envs = num_envs
        self.timeout = timeout
        self.wants_progress = True  # until the workers say otherwise
        shares = np.array_split(range(num_envs), min(processes, num_envs))
        ranges = [range(share[0], share[-1] + 1) for share in shares]
        # The registry's entry travels too: the calling script may have registered the env itself.
        setup = cloudpickle.dumps((build, factory, spaces, factory.spec() if ":" not in factory.id else None))
        self.workers = [Worker(number, indices, silent) for number, indices in enumerate(ranges)]
        try:
            self._ask("build", [(setup, indices) for indices in ranges], patience=10)
        except BaseException:
            self.close()
            raise

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]], patience: float = 1) -> list[Any]:
        """The first workers, as many as there are `arguments`."""
        workers = self.workers[: len(arguments)]
        for worker, own in zip(workers, arguments):
            worker.send(method, *own)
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
        # Only now: a reply left unread would be taken for the answer to the next question.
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
            concatenate([step.info for step in steps]),
            [episode for step in steps for episode in step.episodes],
        )

    def save(self) -> list[dict[str, Any]]:
        return [state for share in self._ask("save", [()] * len(self.workers)) for state in share]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        shares = self._ask("restore", [(saved[worker.rows],) for worker in self.workers], patience=1000)
        observations, differences = zip(*shares)
        return Restored(concatenate(observations), next(filter(None, differences), None))

    def restore_lasting_state(self, saved: list[dict[str, Any]]) -> None:
        self._ask("restore_lasting_state", [(saved[worker.rows],) for worker in self.workers])

    def info_names(self) -> list[str]:
        return sorted({name for share in self._ask("info_names", [()] * len(self.workers)) for name in share})

    def set_progress(self, step: int, total_steps: int) -> bool:
        if self.wants_progress:
            self.wants_progress = any(self._ask("set_progress", [(step, total_steps)] * len(self.workers)))
        return self.wants_progress

    def call(self, name: str, *arguments: Any) -> Any:
        return self._ask("call", [(name, *arguments)])[0]

    def call_all(self, call: Call) -> list[Any]:
        return [answer for share in self._ask("call_all", [(call,)] * len(self.workers)) for answer in share]

    def fingerprints(self) -> list[dict[str, int]]:
        return [each for share in self._ask("fingerprints", [()] * len(self.workers)) for each in share]

    def close(self) -> None:
        for worker in self.workers:
            worker.send("close")
        for worker in self.workers:
            worker.stop()


class AsyncSource(EnvSource):
    backend = "async"

    def build(self, num_envs: int) -> VectorEnv:
        return AsyncEnvs(self.factory, self.spaces, num_envs, self.threads, self.timeout)


def _send(connection: Connection, message: Any) -> None:
    # A connection's own pickler would hand tensors over as shared memory, which needs a common parent.
    connection.send_bytes(pickle.dumps(message))


def _end_with_the_trainer(lifeline: int) -> None:
    """The pipe closes when the trainer ends. A worker that is still here then is hung, and so are its children."""
    os.read(lifeline, 1)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def serve(descriptor: int, lifeline: int) -> None:
    """A worker's main function."""
    # Schedulers signal every process of a job, and the trainer needs its workers to save.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    warnings.simplefilter("ignore")
    threading.Thread(target=_end_with_the_trainer, args=(lifeline,), daemon=True).start()
    connection = Connection(descriptor)
    envs = None
    method = ""
    with contextlib.suppress(EOFError, OSError), output_may_close():
        while method != "close":
            method, arguments = connection.recv()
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
            try:
                _send(connection, reply)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                _send(connection, InputError(f"the env's answer cannot leave its worker ({error}). Use plain values."))


def _answer(envs: Any, method: str, arguments: tuple[Any, ...]) -> Any:
    """The state of this process's own global generators travels with that of its first env."""
    reply = getattr(envs, method)(*arguments)
    if method == "save":
        reply[0]["global_streams"] = get_states()
    elif method in ("restore", "restore_lasting_state") and arguments[0]:
        set_states(arguments[0][0].get("global_streams", {}))
    return reply


def _build(setup: bytes, indices: range) -> SyncEnvs:
    build, factory, spaces, spec = cloudpickle.loads(setup)
    if spec:
        gym.registry[spec.id] = spec
    factory.import_modules()  # which may import torch, whose generator must be there to be seeded
    seed_generators(derive_seed(factory.seed, "worker", indices[0]))
    return build(factory, spaces, indices)
