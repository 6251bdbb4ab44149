"""Free compiled code before a process runs out of memory maps.

JAX keeps every program that it has compiled, each with tens to thousands of maps, and XLA crashes
at Linux's limit on them. JAX can drop only all of its programs at once.
"""

import gc
import threading
import time
from pathlib import Path

import jax

_SHARE = 0.5
"""The share of the limit at which compiled code is freed."""

_INTERVAL = 1.0
"""Seconds between two counts, each of which can take 30 ms."""


class CodeLimit:
    def __init__(self) -> None:
        self._lock, self._counted = threading.Lock(), 0.0
        self.has_grown = False
        """To be set whenever a program is about to be compiled."""

    def enforce(self) -> None:
        """Call this outside all transformations."""
        with self._lock:
            if time.monotonic() < self._counted + _INTERVAL:
                return
            self.has_grown, self._counted = False, time.monotonic()
            if share_of_maps() > _SHARE:
                jax.clear_caches()
                gc.collect()


def share_of_maps() -> float:
    """How much of its limit on memory maps this process uses; 0 where it has none."""
    try:
        limit = int(Path("/proc/sys/vm/max_map_count").read_bytes())
        # Where the limit has been raised, the usual one still bounds the memory that code takes.
        return Path("/proc/self/maps").read_bytes().count(b"\n") / min(limit, 65_530)
    except OSError:
        return 0.0


CODE_LIMIT = CodeLimit()
