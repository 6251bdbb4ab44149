"""Know whether JAX can run in this process, and raise where it would deadlock.

XLA compiles on a pool of threads that is made once in a process, and runs programs on others. A
fork copies the pools without their threads, and JAX cannot make them again: even after
`clear_backends`, the child's first compilation waits for ever.
"""

import contextlib
import os
from pathlib import Path

import jax.monitoring

from ..errors import InputError

_COMPILING = "/jax/core/compile/"
"""JAX reports such events as it traces and lowers a program, before it hands that to XLA."""

_had_threads = False
_lost_threads = False


def lost_threads() -> bool:
    """Whether this process is a fork of one in which XLA had started."""
    return _lost_threads


def require_threads() -> None:
    """Raise in a process in which a call to JAX may never return."""
    if _lost_threads:
        raise InputError(
            "JAX cannot run in this process, which was forked after JAX had started. Start it "
            'with the method "spawn", as in `multiprocessing.get_context("spawn")` or '
            '`AsyncVectorEnv(..., context="spawn")`.'
        )


def _xla_is_running() -> bool:
    """Judged by the names of the threads, since asking JAX would start it."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # A thread may end meanwhile.
            if name.read_bytes().startswith(b"tf_XLA"):
                return True
    return False


def _refuse_to_compile(event: str, duration_secs: float, **_: str | int) -> None:
    if event.startswith(_COMPILING):
        require_threads()


def _before_fork() -> None:
    global _had_threads
    _had_threads = _xla_is_running()


def _in_child() -> None:
    global _lost_threads
    if _had_threads and not _lost_threads:
        _lost_threads = True
        jax.monitoring.register_event_duration_secs_listener(_refuse_to_compile)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
