"""Waits for a message from another process, spinning briefly first, since waking up takes as long as many env steps."""

import os
import select
import time
from collections.abc import Iterable

SPIN_SECONDS = 0.001
# After spins that were in vain, up to this many waits sleep at once.
MAX_SKIPS = 64


class Waiter:
    """It polls a socket and not a flag in memory, so the kernel orders the shared memory's writes on any processor.

    It yields between polls, so any other thread that needs the core gets it.
    """

    def __init__(self, spins: bool = True) -> None:
        self.spins = spins
        self.skips = 0
        self.next_skips = 0  # one miss costs nothing, since each update of the policy causes one

    def wait(self, descriptors: Iterable[int], seconds: float | None = None) -> list[int]:
        """Return the descriptors that can be read or have closed, or none if that takes longer than `seconds`."""
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
        events = self._spin(poller) or poller.poll(None if seconds is None else min(1000 * seconds, 2**31 - 1))
        return [descriptor for descriptor, _ in events]

    def _spin(self, poller: "select.poll") -> list[tuple[int, int]]:
        if self.skips or not self.spins:
            self.skips = max(0, self.skips - 1)
            return []
        deadline = time.perf_counter() + SPIN_SECONDS
        while not (events := poller.poll(0)):
            os.sched_yield()
            if time.perf_counter() > deadline:
                self.skips = self.next_skips
                self.next_skips = min(2 * self.next_skips + 1, MAX_SKIPS)
                return []
        self.next_skips //= 2
        return events
