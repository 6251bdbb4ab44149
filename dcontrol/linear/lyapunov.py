"""Lyapunov equations, differentiable to any order in both modes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Float

from ..eager import is_eager, precise
from ..errors import SolveError
from . import matrices
from .dense import batch_last, largest, product
from .doubling import stable_lyapunov


def _operator(A: Array, X: Array, discrete: bool) -> Array:
    """The Q for which X is the solution."""
    return X - product(A, X, A.T) if discrete else -product(A, X) - product(X, A.T)


def _by_doubling(A: Array, Q: Array, discrete: bool) -> Array:
    def solve(A: Array, Q: Array) -> Array:
        result = stable_lyapunov(A, Q, discrete)
        return jnp.where(result.converged[None, None], result.X, jnp.nan)

    return batch_last(solve)(A.T, Q)


def _by_eigenvectors(A: Array, Q: Array, discrete: bool) -> Array:
    """For any A: diagonalise a matrix next to it, which is never defective, and refine."""
    eps = jnp.finfo(A.dtype).eps
    nudge = np.sin(np.arange(1, A.size + 1) ** 2).reshape(A.shape).astype(A.dtype)
    poles, V = jnp.linalg.eig(A + eps**0.5 * largest(A) * nudge)
    W = jnp.linalg.inv(V)
    divisor = 1 - poles[:, None] * poles if discrete else -poles[:, None] - poles

    def refine(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        residual = (Q - _operator(A, state[0], discrete)).astype(V.dtype)
        change = product(V, product(W, residual, W.T) / divisor, V.T).real
        return state[0] + change, change

    X, change = lax.fori_loop(0, 12, refine, (jnp.zeros_like(Q), jnp.zeros_like(Q)))
    return jnp.where(largest(change) <= eps**0.5 * largest(X), X, jnp.nan)


def _for_any_matrix(A: Array, Q: Array, discrete: bool) -> Array:
    d = _balancing(A)
    A, Q = A * d / d[:, None], Q / d / d[:, None]
    X = _by_doubling(A, Q, discrete)
    if not discrete:  # The Cayley transform loses digits where the poles are spread widely.
        X = X + _by_doubling(A, Q - _operator(A, X, discrete), discrete)
    # A loop that runs at most once, because under vmap a cond would always take both branches.
    _, X = lax.while_loop(
        lambda state: state[0],
        lambda _: (jnp.array(False), _by_eigenvectors(A, Q, discrete)),
        (jnp.isnan(X).any() & jnp.isfinite(largest(A) + largest(Q)), X),
    )
    return X * d * d[:, None]


def _balancing(A: Array) -> Array:
    a = jnp.abs(A)

    def sweep(_: int, d: Array) -> Array:
        row, column = (a * d).sum(1) / d, (a / d[:, None]).sum(0) * d
        return d * jnp.where((row > 0) & (column > 0), (row / column) ** 0.25, 1)

    return lax.fori_loop(0, 8, sweep, jnp.ones_like(a[0]))


def _implicit(method: Callable[..., Array], A: Array, Q: Array, discrete: bool) -> Array:
    fixed = lax.stop_gradient(A)
    return lax.custom_linear_solve(
        lambda X: _operator(A, X, discrete),
        Q,
        solve=lambda _, Q: method(fixed, Q, discrete),
        transpose_solve=lambda _, Q: method(fixed.T, Q, discrete),
    )


def stable_solution(A: Array, Q: Array, discrete: bool) -> Array:
    """The solution for a stable A, and NaN for any other."""
    return _implicit(_by_doubling, A, Q, discrete)


@functools.partial(jax.jit, static_argnums=2)
def _solution(A: Array, Q: Array, discrete: bool) -> Array:
    return _implicit(_for_any_matrix, A, Q, discrete)


def _solve(A: Any, Q: Any, discrete: bool) -> Any:
    A = matrices.square(A, "A")
    X = _solution(*matrices.common_precision(A, matrices.matrix(Q, "Q", *A.shape)), discrete)
    if is_eager() and not np.isfinite(X).all():
        relation = "multiply to 1" if discrete else "sum to 0"
        raise SolveError(
            f"The Lyapunov equation has no unique solution: two eigenvalues of A {relation}, or "
            "nearly so, as one on the stability boundary does with its conjugate. "
            "Remove or stabilise that mode."
        )
    return X


@precise
def dlyap(A: ArrayLike | list, Q: ArrayLike | list) -> Float[Array, "n n"]:
    """The X with `A X A' - X + Q = 0`. Under a transformation, a failure gives NaN."""
    return _solve(A, Q, discrete=True)


@precise
def lyap(A: ArrayLike | list, Q: ArrayLike | list) -> Float[Array, "n n"]:
    """The X with `A X + X A' + Q = 0`. Under a transformation, a failure gives NaN."""
    return _solve(A, Q, discrete=False)
