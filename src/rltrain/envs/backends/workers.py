"""The `async` and `parallel` backends: the envs of the `sync` backend, divided among processes.

Under `async` all of them are in workers. Under `parallel` the trainer steps the first share itself.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rltrain.envs.backends.shared_step import SharedStep, nameless_file
from rltrain.envs.backends.sharing import ONE_COPY, copies_interfere
from rltrain.envs.backends.sync import SyncEnvs, SyncSource, concatenate, interfere_in_process
from rltrain.envs.backends.waiting import Waiter
from rltrain.envs.backends.watchdog import Watchdog, no_answer
from rltrain.envs.backends.worker import Build, Share, Worker, pack_setup, stop
from rltrain.envs.factory import EnvFactory
from rltrain.envs.restore.calls import Call
from rltrain.envs.scripts.seats import SeatScripts
from rltrain.envs.source import EnvSource
from rltrain.envs.vector import Restored, Step, VectorEnv
from rltrain.errors import InputError, RunError
from rltrain.spaces.agents import Spaces
from rltrain.spaces.observations import Arrays
from rltrain.system.user_warnings import RelayedWarning

log = logging.getLogger("rltrain")

# Building the envs may take this many timeouts.
BUILD_PATIENCE = 10


class AsyncEnvs(VectorEnv):
    """Each worker holds the result of `build(factory, spaces, indices)`. `silent` discards what the workers print."""

    shares_in_trainer = 0

    uses_other_cores = True

    def __init__(
        self,
        factory: EnvFactory,
        spaces: Spaces,
        num_envs: int,
        processes: int,
        timeout: float,
        build: Build = SyncEnvs,
        silent: bool = False,
    ) -> None:
        self.spaces = spaces = spaces.by_seat
        self.num_envs = num_envs
        self.timeout = timeout
        self.wants_progress = True  # until the envs say otherwise
        self.waiter = Waiter(spins=bool(self.shares_in_trainer))  # otherwise the workers have all the cores
        parts = np.array_split(range(num_envs), min(processes, num_envs))
        ranges = [range(part[0], part[-1] + 1) for part in parts]
        self.shares = [slice(indices.start, indices.stop) for indices in ranges]
        setup = pack_setup(build, factory, spaces, silent)
        self.workers: list[Worker] = []
        try:
            with nameless_file() as memory:
                self.shared = SharedStep(memory.fileno(), spaces, num_envs)
                for number, indices in list(enumerate(ranges))[self.shares_in_trainer :]:
                    self.workers.append(Worker(f"env worker {number} ({_named(indices)})", memory.fileno(), silent))
            self._ask("build", [(setup, indices, num_envs) for indices in ranges], BUILD_PATIENCE)
        except BaseException:
            self.close()
            raise

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]], patience: float = 1) -> list[Any]:
        """Call `method` in the first `len(arguments)` shares, and wait up to `patience` timeouts for the replies."""
        workers = self.workers[: len(arguments) - self.shares_in_trainer]
        for worker, worker_arguments in zip(workers, arguments[self.shares_in_trainer :]):
            worker.send(method, *worker_arguments)
        replies = self._answer_here(method, arguments[0], patience) + self._receive(workers, self.timeout * patience)
        # Raise only after reading every reply, or an unread one would be taken for the reply to the next call.
        for worker in workers:
            for text, file, line in worker.warnings:
                warnings.warn_explicit(text, RelayedWarning, file, line)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def _answer_here(self, method: str, arguments: tuple[Any, ...], patience: float) -> list[Any]:
        """Return the reply of each share that is in the trainer."""
        return []

    def _receive(self, workers: list[Worker], seconds: float) -> list[Any]:
        waiting = {worker.connection.fileno(): worker for worker in workers}
        replies = dict.fromkeys(waiting)
        while waiting:
            if not (ready := self.waiter.wait(waiting, seconds)):
                raise RunError(no_answer(next(iter(waiting.values())).name, seconds))
            for descriptor in ready:
                replies[descriptor] = waiting.pop(descriptor).receive()
        return list(replies.values())

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._ask(method, [arguments] * len(self.shares))

    def reset(self, seed: int) -> Arrays:
        return concatenate(self._ask_all("reset", seed))

    def step(self, actions: np.ndarray) -> Step:
        self.shared.actions[:] = actions
        return self.shared.read(self._ask_all("step"), self.shares)

    def save(self) -> list[dict[str, Any]]:
        return [state for part in self._ask_all("save") for state in part]

    def restore(self, saved: list[dict[str, Any]]) -> Restored:
        parts = self._ask("restore", [(saved[rows],) for rows in self.shares], patience=1000)
        observations, differences = zip(*parts)
        return Restored(concatenate(observations), next(filter(None, differences), None))

    def restore_lasting_state(self, saved: list[dict[str, Any]]) -> None:
        self._ask("restore_lasting_state", [(saved[rows],) for rows in self.shares])

    def info_names(self) -> list[str]:
        return sorted({name for part in self._ask_all("info_names") for name in part})

    def set_progress(self, step: int, total_steps: int) -> bool:
        if self.wants_progress:
            self.wants_progress = any(self._ask_all("set_progress", step, total_steps))
        return self.wants_progress

    def ask_about_goals(self, method: str, *arguments: Any) -> Any:
        return self._ask("ask_about_goals", [(method, *arguments)])[0]

    def scripted_action(self) -> np.ndarray:
        return np.concatenate(self._ask_all("scripted_action"))

    def seat_scripts(self, by_env: Mapping[int, SeatScripts]) -> None:
        self._ask_all("seat_scripts", by_env)

    def call_all(self, call: Call) -> list[Any]:
        return [answer for part in self._ask_all("call_all", call) for answer in part]

    def fingerprints(self) -> list[dict[str, int]]:
        return [checksums for part in self._ask_all("fingerprints") for checksums in part]

    def close(self) -> None:
        workers, self.workers = self.workers, []
        stop(workers)


class ParallelEnvs(AsyncEnvs):
    shares_in_trainer = 1

    def __init__(self, factory: EnvFactory, spaces: Spaces, num_envs: int, processes: int, timeout: float) -> None:
        self.factory = factory
        self.stack = contextlib.ExitStack()
        super().__init__(factory, spaces, num_envs, processes, timeout)
        self.checksums: dict[str, int] | None = self.own.envs.outside.checksums()

    def _answer_here(self, method: str, arguments: tuple[Any, ...], patience: float) -> list[Any]:
        try:
            if method == "build":
                self._build_own(arguments[1])
                return [None]
            return [self.watchdog.call(self.own.answer, (method, arguments), patience)]
        except (InputError, RunError) as error:
            return [error]

    def _build_own(self, indices: range) -> None:
        self.watchdog = Watchdog(f"the trainer's own share ({_named(indices)})", self.timeout)
        self.stack.callback(self.watchdog.close)
        envs = self.watchdog.call(SyncEnvs, (self.factory, self.spaces, indices), BUILD_PATIENCE)
        self.stack.callback(envs.close)
        self.own = Share(envs, self.shared, indices)

    def save(self) -> list[dict[str, Any]]:
        if self.checksums and (name := self.own.envs.outside.changed_since(self.checksums)):
            message = "%s has changed, but each env worker has its own copy of it. To share it, use env.backend=sync."
            log.warning(message, name)
            self.checksums = None
        return super().save()

    def close(self) -> None:
        with self.stack:
            super().close()


def _named(indices: range) -> str:
    return f"env {indices[0]} to {indices[-1]}" if len(indices) > 1 else f"env {indices[0]}"


class _Trial:
    """Stands in for a worker's envs, and calls a function in their place."""

    def __init__(self, function: Callable[..., Any], factory: EnvFactory, spaces: Spaces, indices: range) -> None:
        self.run = partial(function, factory, spaces)

    def close(self) -> None:
        """Do nothing, since the function closes the copies that it builds."""


def try_in_worker(
    function: Callable[[EnvFactory, Spaces], Any], factory: EnvFactory, spaces: Spaces, timeout: float
) -> Any:
    """Return `function(factory, spaces)`, from a worker of its own. An env that crashes there raises a RunError."""
    with contextlib.closing(AsyncEnvs(factory, spaces, 1, 1, timeout, partial(_Trial, function))) as trial:
        return trial._ask("run", [()], BUILD_PATIENCE)[0]


class ParallelSource(SyncSource):
    backend = "parallel"

    def build(self, num_envs: int) -> VectorEnv:
        if min(num_envs, self.threads) == 1:
            return super().build(num_envs)
        return ParallelEnvs(self.factory, self.spaces, num_envs, self.threads, self.timeout)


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
            return SyncEnvs(replace(factory, script=None, scenarios=()), spaces, [index])

        return AsyncEnvs(self.factory, self.spaces, 1, 1, self.timeout, build)

    def _interfere_in_a_worker(self) -> bool:
        if self.factory.is_bundled:
            return False
        try:
            return bool(try_in_worker(interfere_in_process, self.factory, self.spaces, self.timeout))
        except RunError:  # training will hit the same error, and report it with the env's index
            return False
