"""Run independent compiled calls on all cores.

XLA runs a loop of small kernels on one core, but calls from several threads run side by side.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
from jax.extend.core import Jaxpr, Literal, Var, jaxprs_in_params
from threadpoolctl import threadpool_limits

A = TypeVar("A")
B = TypeVar("B")

COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_LAPACK = {"lu", "cholesky", "triangular_solve", "qr", "eig", "eigh", "svd", "schur"}
_POOL = ThreadPoolExecutor(COUNT, thread_name_prefix="dcontrol")


def _shape(atom: Var | Literal) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def may_share(jaxpr: Jaxpr) -> bool:
    """Whether two batches of this computation can safely run at once.

    jaxlib spreads a large batch of LAPACK calls over XLA's threads, and waits for them on one of
    those threads. With such a wait on every thread, none is left to do the work.
    """
    return all(
        not (e.primitive.name in _LAPACK and max(_shape(e.invars[0])[-2:]) > 3)
        and all(map(may_share, jaxprs_in_params(e.params)))
        for e in jaxpr.eqns
    )


def serial_blas() -> threadpool_limits:
    """A context for work that uses all cores itself, and calls LAPACK on small matrices.

    OpenBLAS's threads spin after each call, which can triple the time of that work.
    """
    return threadpool_limits(1, "blas")


def each(function: Callable[[A], B], items: Iterable[A], in_turn: bool = False) -> list[B]:
    """`[function(item) for item in items]`, side by side unless `in_turn`."""
    wide = jax.config.read("jax_enable_x64")

    def call(item: A) -> B:
        with jax.enable_x64(wide):
            return jax.block_until_ready(function(item))

    first, *others = items
    if in_turn or not others:
        return [function(item) for item in (first, *others)]
    waiting = [_POOL.submit(call, item) for item in others]
    try:
        results = [call(first)]
        for future, item in zip(waiting, others, strict=True):
            # Work that no thread has taken up yet runs here, so a nested call cannot deadlock.
            results.append(call(item) if future.cancel() else future.result())
        return results
    finally:  # After an error or Ctrl-C, nothing may go on changing behind the caller's back.
        for future in waiting:
            if not future.cancel():
                future.exception()
