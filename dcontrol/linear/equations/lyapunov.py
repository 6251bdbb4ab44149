"""Lyapunov equations, differentiable to any order in both modes.

The method of Bartels and Stewart needs a Schur form, which JAX has only on the CPU.
"""

from collections.abc import Callable
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ...errors import SolveError
from ...runtime.arrays import Array, ArrayLike, is_eager
from ...runtime.jit import jit
from ...runtime.precision import precise
from .. import matrices
from ..balancing import balancing
from ..dense import M, as_one_kernel, iterate, largest, module, product, repeat
from .doubling import stable_lyapunov


def _operator(A: Array, X: Array, discrete: bool) -> Array:
    """The Q for which X is the solution."""
    return X - product(A, X, A.T) if discrete else -product(A, X) - product(X, A.T)


def _by_doubling(A: Array, Q: Array, discrete: bool) -> Array:
    def solve(A: Array, Q: Array) -> Array:
        result = stable_lyapunov(A, Q, discrete)
        return module(A).where(result.converged, result.X, np.nan)

    return as_one_kernel(solve)(A.T, Q)


def _by_eigenvectors(A: Array, Q: Array, discrete: bool) -> Array:
    """For any A: diagonalise a matrix next to it, which is never defective, and refine."""
    xp, eps = module(A), float(np.finfo(A.dtype).eps)
    nudge = np.sin(np.arange(1, A.size + 1) ** 2).reshape(A.shape).astype(A.dtype)
    poles, V = xp.linalg.eig(A + eps**0.5 * largest(A) * nudge)
    W = xp.linalg.inv(V)
    left, right = poles[:, None], poles[None]
    divisor = 1 - left * right if discrete else -left - right

    def refine(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        residual = (Q - _operator(A, state[0], discrete)).astype(V.dtype)
        change = product(V, product(W, residual, W.T) / divisor, V.T).real
        return state[0] + change, change

    X, change = repeat(12, refine, (xp.zeros_like(Q), xp.zeros_like(Q)))
    return xp.where(largest(change) <= eps**0.5 * largest(X), X, np.nan)


def _for_any_matrix(A: Array, Q: Array, discrete: bool) -> Array:
    xp, d = module(A), balancing(abs(A))[None]
    A, Q = A * d / d.T, Q / d / d.T
    X = _by_doubling(A, Q, discrete)
    if not discrete:  # The Cayley transform loses digits where the poles are spread widely.
        X = X + _by_doubling(A, Q - _operator(A, X, discrete), discrete)
    # A loop that runs at most once, because under vmap a cond would always take both branches.
    _, X = iterate(
        lambda state: state[0],
        lambda _: (xp.array(False), _by_eigenvectors(A, Q, discrete)),
        (xp.isnan(X).any() & xp.isfinite(largest(A) + largest(Q)), X),
    )
    return X * d * d.T


def _implicit(method: Callable[..., Array], A: Array, Q: Array, discrete: bool) -> Array:
    if module(A, Q) is np:
        with np.errstate(all="ignore"):
            return method(A, Q, discrete)
    fixed = lax.stop_gradient(jnp.asarray(A))
    return lax.custom_linear_solve(
        lambda X: _operator(A, X, discrete),
        Q,
        solve=lambda _, Q: method(fixed, Q, discrete),
        transpose_solve=lambda _, Q: method(fixed.T, Q, discrete),
    )


def stable_solution(A: Float[M, "n n"], Q: Float[M, "n n"], discrete: bool) -> M:
    """The solution for a stable A, and NaN for any other."""
    return cast(M, _implicit(_by_doubling, A, Q, discrete))


_traced = jit(_implicit)


def _solve(A: ArrayLike, Q: ArrayLike, discrete: bool) -> Array:
    A = matrices.square(A, "A")
    A, Q = matrices.common_precision(A, matrices.matrix(Q, "Q", *A.shape))
    X = (_implicit if is_eager() else _traced)(_for_any_matrix, A, Q, discrete)
    if is_eager() and not np.isfinite(X).all():
        relation = "multiply to 1" if discrete else "sum to 0"
        raise SolveError(
            f"The Lyapunov equation has no unique solution: two eigenvalues of A {relation}, or "
            "nearly so, as one on the stability boundary does with its conjugate. "
            "Remove or stabilise that mode."
        )
    return X


@precise
def dlyap(A: ArrayLike, Q: ArrayLike) -> Float[Array, "n n"]:
    """The X with `A X A' - X + Q = 0`. Under a transformation, a failure gives NaN."""
    return _solve(A, Q, discrete=True)


@precise
def lyap(A: ArrayLike, Q: ArrayLike) -> Float[Array, "n n"]:
    """The X with `A X + X A' + Q = 0`. Under a transformation, a failure gives NaN."""
    return _solve(A, Q, discrete=False)
