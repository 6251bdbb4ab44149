"""Dense linear algebra for the iterations in this package, on NumPy or JAX arrays alike.

NumPy serves eager calls, which then need no compilation.
"""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeVar, cast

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

_LARGEST_NATIVE = 24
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
    times = np.dot if module(*factors) is np else functools.partial(jnp.matmul, precision="highest")
    return cast(M, functools.reduce(times, factors))


def symmetric(a: M) -> M:
    """The symmetric part."""
    return cast(M, (a + a.T) / 2)


def blocks(*rows: Sequence[Array]) -> Array:
    """The matrix with these rows of blocks. `np.block` is slow for small ones."""
    xp = module(*(block for row in rows for block in row))
    return xp.concatenate([xp.concatenate(row, 1) for row in rows])


def identity(like: M) -> M:
    return module(like).eye(len(like), dtype=like.dtype)


def diagonal(a: M) -> M:
    return cast(M, (a * identity(a)).sum(0))


def largest(a: Array, axis: int | None = None) -> Array:
    """The largest magnitude of an entry; NaN if any is NaN, which XLA's reduction can lose."""
    if module(a) is np:
        return np.maximum.reduce(abs(a), axis)
    return jnp.where(jnp.isnan(a).any(axis), jnp.nan, abs(a).max(axis))


def norm(a: Array) -> Array:
    """The Frobenius norm."""
    return cast(Array, np.vdot(a, a) ** 0.5) if module(a) is np else jnp.sqrt((a * a).sum())


def solve(a: M, b: M) -> M:
    """a^-1 b, with partial pivoting. A singular `a` gives non-finite entries.

    lineax does not serve: its derivative raises for a singular `a`.
    """
    size, xp = len(a), module(a, b)
    if size == 1:
        return xp.divide(b, a)
    if xp is np and size <= 32:  # For more, SciPy's BLAS threads would fight with NumPy's.
        *_, x, singular = lapack.dgesv(a, b)
        return x * np.nan if singular else x
    try:
        return xp.linalg.solve(a, b)
    except np.linalg.LinAlgError:
        return xp.full_like(b, np.nan)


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
    """A solver, as machine code if its arrays are JAX's. It must not be differentiated."""

    def call(*args: Array) -> T:
        if module(*args) is np or max(len(a) for a in args) > _LARGEST_NATIVE:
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
