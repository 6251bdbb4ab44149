"""Factorisations of small JAX matrices that accept singular ones, and compile into few kernels."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..runtime.arrays import Array
from .dense import SMALL, fold, product


def times(M: Array, v: Array) -> Array:
    """`M @ v`."""
    return product(M, v[:, None])[:, 0]


def root(square: Array) -> Array:
    """The square root, with a slope of zero where it is zero."""
    none = square <= jnp.finfo(square.dtype).tiny ** 0.6
    return jnp.where(none, 0, jnp.sqrt(jnp.where(none, 1, square)))


def reciprocal(a: Array) -> Array:
    """1 / a, and zero for zero."""
    return jnp.where(a == 0, 0, 1 / jnp.where(a == 0, 1, a))


def for_each_row(size: int, update: Callable[[Any, Any], Any], state: Any) -> Any:
    """`state = update(k, state)` for k below `size`, unrolled if that is very small."""
    if size > 2:
        return lax.fori_loop(0, size, update, state)
    for k in range(size):
        state = update(k, state)
    return state


def _row(M: Array, k: Any) -> Array:
    return lax.dynamic_index_in_dim(M, k, keepdims=False)


def triangular(M: Array) -> Array:
    """The lower triangular L with `L L' = M M'`, by modified Gram-Schmidt on the rows."""
    size = len(M)
    index = jnp.arange(size)

    def take_out(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, L = state
        row = _row(rest, k)
        shared = fold("add", rest * row[None], 1)
        inverse = reciprocal(root(_row(shared, k)))
        column = jnp.where(index >= k, shared * inverse, 0)
        rest = rest - (column * inverse)[:, None] * row[None]
        return rest, jnp.where(index[None] == k, column[:, None], L)

    return for_each_row(size, take_out, (M, jnp.zeros((size, size), M.dtype)))[1]


def convex(H: Array) -> Array:
    """H if it is positive semidefinite; else H with its diagonal raised until it is.

    This is Gill and Murray's modified Cholesky factorisation, on the matrix scaled by its diagonal.
    """
    index = jnp.arange(len(H))
    own = jnp.abs(jnp.diagonal(H))
    own = jnp.maximum(own, jnp.where(own == 0, fold("maximum", jnp.abs(H), 1), 0))
    inverse = reciprocal(own)

    def eliminate(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, raised = state
        row = _row(rest, k)
        later = jnp.where(index > k, row, 0)
        pivot = jnp.maximum(_row(row, k), fold("maximum", later**2 * inverse, 0))
        raised = jnp.where(index == k, pivot - row, raised)
        return rest - later[:, None] * (later * reciprocal(pivot))[None], raised

    raised = for_each_row(len(H), eliminate, (H, jnp.zeros_like(own)))[1]
    return H + jnp.where(index[:, None] == index[None], raised[None], 0)


def definite_inverse(M: Array) -> Array:
    """The inverse of a positive definite matrix, which needs no pivoting."""
    size = len(M)
    if size == 1:
        return 1 / M
    if size == 2:
        a, b, d = M[0, 0], M[0, 1], M[1, 1]
        return jnp.stack([jnp.stack([d, -b]), jnp.stack([-b, a])]) / (a * d - b * b)
    if size > SMALL:
        return jnp.linalg.inv(M)
    rows = jnp.arange(size)[:, None]

    def eliminate(k: Any, table: Array) -> Array:
        column = lax.dynamic_slice_in_dim(table, k, 1, axis=1)
        pivot = (_row(table, k) / _row(column, k))[None]
        return jnp.where(rows == k, pivot, table - column * pivot)

    table = jnp.concatenate([M, jnp.eye(size, dtype=M.dtype)], 1)
    return for_each_row(size, eliminate, table)[:, size:]
