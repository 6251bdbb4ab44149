"""Factorisations of small JAX matrices that accept singular ones."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..runtime.arrays import Array, Scalar
from .dense import M, product


def times(matrix: M, v: M) -> M:
    """`matrix @ v`."""
    return cast(M, product(matrix, v[:, None])[:, 0])


def root(square: Array) -> jax.Array:
    """The square root, with a slope of zero where it is zero."""
    none = square <= jnp.finfo(square.dtype).tiny ** 0.6
    return jnp.where(none, 0, jnp.sqrt(jnp.where(none, 1, square)))


def reciprocal(a: Scalar) -> jax.Array:
    """1 / a, and zero for zero."""
    return jnp.where(a == 0, 0, 1 / jnp.where(a == 0, 1, a))


def _row(matrix: Array, k: int) -> jax.Array:
    return lax.dynamic_index_in_dim(matrix, k, keepdims=False)


def triangular(F: Float[Array, "n k"]) -> Float[jax.Array, "n n"]:
    """The lower triangular L with `L L' = F F'`, by modified Gram-Schmidt on the rows."""
    size = len(F)
    index = jnp.arange(size)

    def orthogonalise(k: int, state: tuple[Array, jax.Array]) -> tuple[Array, jax.Array]:
        remainder, L = state
        row = _row(remainder, k)
        shared = (remainder * row[None]).sum(1)
        inverse = reciprocal(root(_row(shared, k)))
        column = jnp.where(index >= k, shared * inverse, 0)
        remainder = remainder - (column * inverse)[:, None] * row[None]
        return remainder, jnp.where(index[None] == k, column[:, None], L)

    return lax.fori_loop(0, size, orthogonalise, (F, jnp.zeros((size, size), F.dtype)))[1]


def convex(H: Float[Array, "n n"]) -> Float[jax.Array, "n n"]:
    """H if it is positive semidefinite; else H with its diagonal raised until it is.

    The modified Cholesky factorisation (Gill and Murray, 1974), of H scaled by its diagonal.
    """
    index = jnp.arange(len(H))
    own = jnp.abs(jnp.diagonal(H))
    own = jnp.maximum(own, jnp.where(own == 0, jnp.abs(H).max(1), 0))
    inverse = reciprocal(own)

    def eliminate(k: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        remainder, raised = state
        row = _row(remainder, k)
        later = jnp.where(index > k, row, 0)
        pivot = jnp.maximum(_row(row, k), (later**2 * inverse).max())
        raised = jnp.where(index == k, pivot - row, raised)
        return remainder - later[:, None] * (later * reciprocal(pivot))[None], raised

    raised = lax.fori_loop(0, len(H), eliminate, (H, jnp.zeros_like(own)))[1]
    return jnp.where(index[:, None] == index[None], raised[None], 0) + H


def unpivoted_inverse(A: Float[Array, "n n"]) -> tuple[Float[jax.Array, "n n"], Scalar]:
    """The inverse and the determinant's sign, by Gauss-Jordan elimination without pivoting.

    It is unrolled row by row, which the compiler turns into scalars: a batch of Rosenbrock steps
    is 2 to 5 times as fast as with `dense.solve`. Unrolled pivoting would compile too slowly.
    """
    size, sign = len(A), 1
    rows = list(map(jnp.concatenate, zip(A, np.eye(size, dtype=A.dtype), strict=True)))
    for k in range(size):
        sign = sign * jnp.sign(rows[k][k])
        pivot = rows[k] * (1 / rows[k][k])
        rows = [pivot if i == k else row - row[k] * pivot for i, row in enumerate(rows)]
    return jnp.stack([row[size:] for row in rows]), sign
