"""Dense linear algebra for the iterations in this package, on NumPy or JAX arrays alike.

NumPy serves eager calls, which then need no compilation. Small JAX matrices are handled by
elementwise operations: XLA compiles a loop of those into one kernel, while a call to LAPACK or a
matrix kernel would cost more than its arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

SMALL = 8

lapack: Any = scipy.linalg.lapack
"""Called directly, as NumPy's and SciPy's wrappers take longer than small matrices do."""


def module(*arrays: Any) -> Any:
    """NumPy, unless one of the arrays is JAX's."""
    for array in arrays:
        if not isinstance(array, np.ndarray | np.generic):
            return jnp
    return np


def product(*factors: Any) -> Any:
    """The matrix product, at full precision."""
    return functools.reduce(np.dot if module(*factors) is np else _product, factors)


def _product(a: Any, b: Any) -> Any:
    if max(*a.shape, *b.shape) > SMALL:
        return jnp.matmul(a, b, precision="highest")
    return functools.reduce(jnp.add, (a[:, k, None] * b[None, k] for k in range(a.shape[1])))


def symmetric(a: Any) -> Any:
    """The symmetric part."""
    return (a + a.T) / 2


def identity(like: Any) -> Any:
    return module(like).eye(len(like), dtype=like.dtype)


def fold(combine: str, a: Any, axis: int | None = None) -> Any:
    """Reduce by "add", "maximum" or "minimum", along an axis or over a whole matrix.

    For a small JAX matrix this is unrolled: each reduction in a compiled program costs every call
    of it half a microsecond of set-up, and a solver has dozens.
    """
    if module(a) is np:
        return getattr(np, combine).reduce(a, axis)
    if max(a.shape) > SMALL:
        result = getattr(jnp, {"add": "sum"}.get(combine, combine[:3]))(a, axis)
        return result if combine == "add" else jnp.where(jnp.isnan(a).any(axis), jnp.nan, result)
    if axis is None:
        return fold(combine, fold(combine, a, 0), 0)
    parts = (lax.index_in_dim(a, i, axis, False) for i in range(a.shape[axis]))
    return functools.reduce(getattr(jnp, combine), parts)


def diagonal(a: Any) -> Any:
    return fold("add", a * identity(a), 0)


def largest(a: Any) -> Any:
    """The largest magnitude of an entry; NaN if any is NaN."""
    return fold("maximum", abs(a))


def norm(a: Any) -> Any:
    """The Frobenius norm."""
    return np.vdot(a, a) ** 0.5 if module(a) is np else jnp.sqrt(fold("add", a * a))


def solve(a: Any, b: Any) -> Any:
    """a^-1 b, with partial pivoting. A singular `a` gives non-finite entries."""
    size = a.shape[0]
    if size == 1:
        return b / a
    if module(a, b) is np and size > 32:  # SciPy's BLAS threads would fight with NumPy's.
        try:
            return np.linalg.solve(a, b)
        except np.linalg.LinAlgError:
            return b * np.nan
    if module(a, b) is np:
        *_, x, singular = lapack.dgesv(a, b)
        return x * np.nan if singular else x
    if size > SMALL:
        return jnp.linalg.solve(a, b)
    rows = jnp.arange(size)[:, None]

    def eliminate(k: Any, table: Any) -> Any:
        column = lax.dynamic_slice_in_dim(table, k, 1, axis=1)
        height = jnp.where(rows >= k, jnp.abs(column), -1)
        best = fold("minimum", jnp.where(height == fold("maximum", height), rows, size - 1))
        pivot = lax.dynamic_slice_in_dim(table, best, 1, axis=0)
        table = jnp.where(rows == best, lax.dynamic_slice_in_dim(table, k, 1, axis=0), table)
        pivot = pivot / lax.dynamic_slice_in_dim(pivot, k, 1, axis=1)
        column = lax.dynamic_slice_in_dim(table, k, 1, axis=1)
        return jnp.where(rows == k, pivot, table - column * pivot)

    return lax.fori_loop(0, size, eliminate, jnp.concatenate([a, b], 1))[:, size:]


def repeat(count: Any, update: Callable[[Any, Any], Any], state: Any) -> Any:
    """`state = update(i, state)` for i below `count`."""
    if module(*jax.tree.leaves(state)) is np:
        return functools.reduce(lambda state, i: update(i, state), range(count), state)
    return lax.fori_loop(0, count, update, state)


def iterate(active: Callable[[Any], Any], update: Callable[[Any], Any], state: tuple) -> Any:
    """`state = update(state)` while `active(state)`."""
    if module(*state) is jnp:
        return lax.while_loop(active, update, state)
    while active(state):
        state = update(state)
    return state


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """An iterative solver, arranged for the CPU. It must not be differentiated.

    Inside a loop, XLA runs the steps of a small solver in order on one thread; at the top level it
    hands them between threads, which takes ten times as long as they do. A batch is solved one
    problem at a time, so that each stays in cache and stops when it has converged.
    """

    def once(*args: Any) -> Any:
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
        pending = lax.optimization_barrier(jnp.array(True))

        def body(state: Any) -> Any:
            return jnp.array(False), state[1], function(*state[1])

        return lax.while_loop(lambda state: state[0], body, (pending, args, blank))[2]

    def call(*args: Any) -> Any:
        if module(*args) is np or jax.default_backend() != "cpu":
            return function(*args)
        return jax.custom_batching.sequential_vmap(once)(*map(jnp.asarray, args))

    return call


def hold_integral(A: Any, h: Any) -> Any:
    """The integral of exp(A t) from 0 to h: a series for a short step, which is then doubled.

    It needs no balancing, unlike a Pade approximant: it has no solve, and never adds the identity.
    """
    xp, eye = module(A), identity(A)
    size = lax.stop_gradient(jnp.abs(A)) if xp is jnp else np.abs(A)
    halvings = xp.clip(xp.frexp(xp.nan_to_num(size.sum(0).max(initial=0) * h))[1] + 2, 0, 64)
    short = h * xp.exp2(-halvings.astype(A.dtype))
    series = repeat(12, lambda i, S: eye + product(A * short / (13 - i), S), eye)

    def double(i: Any, S: Any) -> Any:
        def doubled(S: Any) -> Any:
            return 2 * S + product(S, A, S)

        return doubled(S) if xp is np else lax.cond(i < halvings, doubled, lambda S: S, S)

    return repeat(halvings if xp is np else 64, double, short * series)
