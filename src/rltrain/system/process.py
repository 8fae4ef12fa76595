"""Settings for a process that is rltrain's own, as opposed to a user's script that calls it."""

import atexit
import gc

# Allocations between collections. At Python's 700, much of importing torch goes on walking its objects.
GARBAGE_THRESHOLD = 100_000


def collect_garbage_rarely() -> None:
    gc.set_threshold(GARBAGE_THRESHOLD)
    atexit.register(gc.freeze)  # nor are they walked at exit
