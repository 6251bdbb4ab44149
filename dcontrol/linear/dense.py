"""Dense linear algebra for the iterations in this package, on NumPy or JAX arrays alike.

NumPy serves eager calls, which then need no compilation. A matrix is the first two axes of an
array. Small JAX matrices may carry batch axes behind those, and are then handled by elementwise
operations that run along the batch: a call to LAPACK for each would cost more than its arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.linalg import lapack

SMALL = 8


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
    if a.ndim == 2 and max(*a.shape, *b.shape) > SMALL:
        return jnp.matmul(a, b, precision="highest")
    if a.ndim == 2:
        return (a[:, :, None] * b[None]).sum(1)
    return functools.reduce(jnp.add, (a[:, k, None] * b[None, k] for k in range(a.shape[1])))


def transpose(a: Any) -> Any:
    return a.swapaxes(0, 1)


def symmetric(a: Any) -> Any:
    """The symmetric part."""
    return (a + transpose(a)) / 2


def identity(like: Any) -> Any:
    """The identity, in the shape of the square matrices `like`."""
    eye = np.eye(len(like), dtype=like.dtype)
    if module(like) is np:
        return eye
    return jnp.broadcast_to(eye.reshape(*eye.shape, *[1] * (like.ndim - 2)), like.shape)


def diagonal(a: Any) -> Any:
    return a.diagonal() if module(a) is np else jnp.where(identity(a) > 0, a, 0).sum(1)


def largest(a: Any) -> Any:
    """The largest magnitude of an entry; NaN if any is NaN."""
    if module(a) is np:
        return np.abs(a).max()
    return jnp.where(jnp.isnan(a).any((0, 1)), jnp.nan, jnp.abs(a).max((0, 1)))


def norm(a: Any) -> Any:
    """The Frobenius norm."""
    return np.vdot(a, a) ** 0.5 if module(a) is np else jnp.sqrt((a * a).sum((0, 1)))


def solve(a: Any, b: Any) -> Any:
    """a^-1 b, with partial pivoting. A singular `a` gives non-finite entries."""
    size = a.shape[0]
    if size == 1:
        return b / a
    if module(a, b) is np:
        *_, x, singular = lapack.dgesv(a, b)  # pyright: ignore[reportAttributeAccessIssue]
        return x * np.nan if singular else x
    if a.ndim == 2 and size > SMALL:
        return jnp.linalg.solve(a, b)
    rows = jnp.arange(size).reshape(size, *[1] * (a.ndim - 1))

    def eliminate(k: Any, table: Any) -> Any:
        column = lax.dynamic_slice_in_dim(table, k, 1, axis=1)
        height = jnp.where(rows >= k, jnp.abs(column), -1)
        best = jnp.where(height == height.max(0, keepdims=True), rows, size).min(0, keepdims=True)
        pivot = jnp.where(rows == best, table, 0).sum(0, keepdims=True)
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
    """A while loop that leaves each sample of a trailing batch alone once it is not `active`."""
    if module(*state) is np:
        while active(state):
            state = update(state)
        return state

    def body(old: Any) -> Any:
        new, going = update(old), active(old)
        if going.ndim == 0:
            return new
        return jax.tree.map(
            lambda a, b: jnp.where(jnp.broadcast_to(going, a.shape), a, b), new, old
        )

    return lax.while_loop(lambda state: active(state).any(), body, state)


def batch_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under `vmap`, hand small matrices to `function` with the batch as their last axis."""

    def call(*args: Any) -> Any:
        if module(*args) is np or any(max(a.shape) > SMALL for a in args):
            return function(*args)
        mapped = jax.custom_batching.custom_vmap(function)

        @mapped.def_vmap
        def _(size: int, batched: Any, *args: Any) -> tuple[Any, Any]:
            args = tuple(
                jnp.moveaxis(a, 0, -1) if b else jnp.broadcast_to(a[..., None], (*a.shape, size))
                for a, b in zip(args, batched, strict=True)
            )
            results = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), mapped(*args))
            return results, jax.tree.map(lambda _: True, results)

        return mapped(*args)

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
