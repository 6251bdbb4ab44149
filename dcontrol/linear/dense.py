"""Dense linear algebra for the iterations in this package, on NumPy or JAX arrays alike.

NumPy serves eager calls, which then need no compilation. Small JAX matrices are handled by
elementwise operations: XLA compiles a loop of those into one kernel, while a call to LAPACK or a
matrix kernel would cost more than its arithmetic.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Literal, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax

from ..compiler.scalar import native
from ..runtime.arrays import Array, Scalar

M = TypeVar("M", bound=Array)
"""A result is of the same library as the arguments."""
T = TypeVar("T")

import os

SMALL = int(os.environ.get("DS", 8))

_NATIVE = int(os.environ.get("NAT", 32))
"""For matrices with more rows than this, LAPACK and XLA's products are faster than a kernel."""

lapack = cast(ModuleType, scipy.linalg.lapack)
"""Called directly, as NumPy's and SciPy's wrappers take longer than small matrices do."""


def module(*arrays: Scalar) -> ModuleType:
    """NumPy, unless one of the arrays is JAX's."""
    for array in arrays:
        if not isinstance(array, np.ndarray | np.generic):
            return jnp
    return np


def product(*factors: M) -> M:
    """The matrix product, at full precision."""
    return cast(M, functools.reduce(np.dot if module(*factors) is np else _product, factors))


def _product(a: Array, b: Array) -> jax.Array:
    if max(*a.shape, *b.shape) > SMALL or a.ndim > 2:
        return jnp.matmul(a, b, precision="highest")
    terms = (jnp.multiply(a[:, k, None], b[None, k]) for k in range(a.shape[1]))
    return functools.reduce(jnp.add, terms)


def symmetric(a: M) -> M:
    """The symmetric part."""
    return cast(M, (a + a.T) / 2)


def blocks(*rows: Sequence[Array]) -> Array:
    """The matrix with these rows of blocks. `np.block` is slow for small ones."""
    xp = module(*(block for row in rows for block in row))
    return xp.concatenate([xp.concatenate(row, 1) for row in rows])


def identity(like: M) -> M:
    return module(like).eye(len(like), dtype=like.dtype)


def fold(combine: Literal["add", "maximum", "minimum"], a: M, axis: int | None = None) -> M:
    """Reduce along an axis, or over a whole matrix.

    For a small JAX matrix this is unrolled: each reduction in a compiled program costs every call
    of it half a microsecond of set-up, and a solver has dozens.
    """
    if (xp := module(a)) is np:
        return getattr(np, combine).reduce(a, axis)
    if max(a.shape) > SMALL:
        result = getattr(xp, {"add": "sum"}.get(combine, combine[:3]))(a, axis)
        return result if combine == "add" else xp.where(xp.isnan(a).any(axis), xp.nan, result)
    if axis is None:
        return fold(combine, fold(combine, a, 0), 0)
    parts = (lax.index_in_dim(a, i, axis, False) for i in range(a.shape[axis]))
    return cast(M, functools.reduce(getattr(xp, combine), parts))


def diagonal(a: M) -> M:
    return fold("add", cast(M, a * identity(a)), 0)


def largest(a: Array) -> Array:
    """The largest magnitude of an entry; NaN if any is NaN."""
    return fold("maximum", abs(a))


def norm(a: Array) -> Array:
    """The Frobenius norm."""
    return cast(Array, np.vdot(a, a) ** 0.5) if module(a) is np else jnp.sqrt(fold("add", a * a))


def solve(a: M, b: M) -> M:
    """a^-1 b, with partial pivoting. A singular `a` gives non-finite entries.

    A small JAX system takes Gauss-Jordan elimination in a loop. lineax's LU calls LAPACK, which
    takes twice as long for 4 unknowns, and its derivative raises for a singular `a`.
    """
    size, xp = len(a), module(a, b)
    if size == 1:
        return xp.divide(b, a)
    if xp is np and size <= 32:  # For more, SciPy's BLAS threads would fight with NumPy's.
        *_, x, singular = lapack.dgesv(a, b)
        return x * np.nan if singular else x
    if size > SMALL:
        try:
            return xp.linalg.solve(a, b)
        except np.linalg.LinAlgError:
            return xp.full_like(b, np.nan)
    rows = jnp.arange(size)[:, None]

    def eliminate(k: jax.Array, table: jax.Array) -> jax.Array:
        column = lax.dynamic_slice_in_dim(table, k, 1, axis=1)
        height = jnp.where(rows >= k, jnp.abs(column), -1)
        best = fold("minimum", jnp.where(height == fold("maximum", height), rows, size - 1))
        pivot = lax.dynamic_slice_in_dim(table, best, 1, axis=0)
        table = jnp.where(rows == best, lax.dynamic_slice_in_dim(table, k, 1, axis=0), table)
        pivot = pivot / lax.dynamic_slice_in_dim(pivot, k, 1, axis=1)
        column = lax.dynamic_slice_in_dim(table, k, 1, axis=1)
        return jnp.where(rows == k, pivot, table - column * pivot)

    return lax.fori_loop(0, size, eliminate, xp.concatenate([a, b], 1))[:, size:]


def repeat(count: int, update: Callable[[int, T], T], state: T) -> T:
    """`state = update(i, state)` for i below `count`."""
    if module(*jax.tree.leaves(state)) is np:
        return functools.reduce(lambda state, i: update(i, state), range(count), state)
    return lax.fori_loop(0, count, update, state)


def iterate(active: Callable[[T], Scalar], update: Callable[[T], T], state: T) -> T:
    """`state = update(state)` while `active(state)`, for a tuple of arrays."""
    if module(*cast(tuple, state)) is jnp:
        return lax.while_loop(active, update, state)
    while active(state):
        state = update(state)
    return state


def as_one_kernel(function: Callable[..., T]) -> Callable[..., T]:
    """An iterative solver, as machine code if its arrays are JAX's. It must not be differentiated."""

    def call(*args: Array) -> T:
        if module(*args) is np or max(len(a) for a in args) > _NATIVE:
            return function(*args)
        return native(function)(*map(jnp.asarray, args))

    return call


def hold_integral(A: Array, h: Scalar) -> Array:
    """The integral of exp(A t) from 0 to h: a Taylor series, with scaling and doubling.

    It needs no balancing, unlike the Pade `expm`: it has no solve, and never adds the identity.
    """
    xp, eye = module(A), identity(A)
    size = lax.stop_gradient(jnp.abs(A)) if xp is jnp else np.abs(A)
    halvings = xp.clip(xp.frexp(xp.nan_to_num(size.sum(0).max(initial=0) * h))[1] + 2, 0, 64)
    short = h * xp.exp2(-halvings.astype(A.dtype))
    series = repeat(12, lambda i, S: eye + product(A * short / (13 - i), S), eye)

    def doubled(S: Array) -> Array:
        return 2 * S + product(S, A, S)

    def double(i: int, S: Array) -> Array:
        return doubled(S) if xp is np else lax.cond(i < halvings, doubled, lambda S: S, S)

    return repeat(halvings if xp is np else 64, double, short * series)
