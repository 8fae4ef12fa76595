"""Independent random streams, all split from the run's one seed."""

import zlib

import numpy as np


def derive_seed(seed: int, *path: str | int) -> int:
    """A 63-bit seed for the stream named by `path`. Unlike `seed + i`, no two runs share a stream."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in path]
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)[0] >> np.uint64(1))


def derive_env_seed(seed: int, *path: str | int) -> int:
    """A 31-bit seed, since many envs pass theirs to libraries that take no more."""
    return derive_seed(seed, *path) >> 32
