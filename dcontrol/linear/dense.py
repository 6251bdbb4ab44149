"""Dense linear algebra for the iterations in this package.

A matrix is the first two axes of an array. Small matrices may carry batch axes behind those, and
are then handled by elementwise operations that run along the batch: one call to LAPACK or a
matrix kernel for each of them would cost more than its arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

SMALL = 8


def product(*factors: Any) -> Array:
    """The matrix product, at full precision."""
    return functools.reduce(_product, factors)


def _product(a: Array, b: Array) -> Array:
    if a.ndim == 2 and max(*a.shape, *b.shape) > SMALL:
        return jnp.matmul(a, b, precision="highest")
    if a.ndim == 2:
        return (a[:, :, None] * b[None]).sum(1)
    return functools.reduce(jnp.add, (a[:, k, None] * b[None, k] for k in range(a.shape[1])))


def transpose(a: Array) -> Array:
    return jnp.swapaxes(a, 0, 1)


def symmetric(a: Array) -> Array:
    """The symmetric part."""
    return (a + transpose(a)) / 2


def identity(like: Array) -> Array:
    """The identity with as many rows as `like`, ready to broadcast against its batch."""
    size = like.shape[0]
    return jnp.eye(size, dtype=like.dtype).reshape(size, size, *[1] * (like.ndim - 2))


def diagonal(a: Array) -> Array:
    return jnp.where(identity(a) > 0, a, 0).sum(1)


def largest(a: Array) -> Array:
    """The largest magnitude of an entry; NaN if any is NaN."""
    return jnp.where(jnp.isnan(a).any((0, 1)), jnp.nan, jnp.abs(a).max((0, 1)))


def norm(a: Array) -> Array:
    """The Frobenius norm."""
    return jnp.sqrt((a * a).sum((0, 1)))


def solve(a: Array, b: Array) -> Array:
    """a^-1 b, with partial pivoting. A singular `a` gives non-finite entries."""
    size = a.shape[0]
    if size == 1:
        return b / a
    if a.ndim == 2 and size > SMALL:
        return jnp.linalg.solve(a, b)
    rows = jnp.arange(size).reshape(size, *[1] * (a.ndim - 1))

    def eliminate(k: Any, table: Array) -> Array:
        column = lax.dynamic_slice_in_dim(table, k, 1, axis=1)
        height = jnp.where(rows >= k, jnp.abs(column), -1)
        best = jnp.where(height == height.max(0, keepdims=True), rows, size).min(0, keepdims=True)
        pivot = jnp.where(rows == best, table, 0).sum(0, keepdims=True)
        table = jnp.where(rows == best, lax.dynamic_slice_in_dim(table, k, 1, axis=0), table)
        pivot = pivot / lax.dynamic_slice_in_dim(pivot, k, 1, axis=1)
        column = lax.dynamic_slice_in_dim(table, k, 1, axis=1)
        return jnp.where(rows == k, pivot, table - column * pivot)

    return lax.fori_loop(0, size, eliminate, jnp.concatenate([a, b], 1))[:, size:]


def iterate(active: Callable[[Any], Array], update: Callable[[Any], Any], state: Any) -> Any:
    """A while loop that leaves each sample of a trailing batch alone once it is not `active`."""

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
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def _(size: int, batched: Any, *args: Array) -> tuple[Any, Any]:
        args = tuple(
            jnp.moveaxis(a, 0, -1) if b else jnp.broadcast_to(a[..., None], (*a.shape, size))
            for a, b in zip(args, batched, strict=True)
        )
        results = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), mapped(*args))
        return results, jax.tree.map(lambda _: True, results)

    def call(*args: Array) -> Any:
        small = all(max(a.shape) <= SMALL for a in args)
        return (mapped if small else function)(*args)

    return call
