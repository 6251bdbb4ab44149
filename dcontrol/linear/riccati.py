"""Algebraic Riccati equations, with implicit derivatives."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ..eager import is_eager, precise
from ..errors import SolveError
from . import matrices
from .dense import batch_last, module, product, symmetric
from .diagnosis import why_no_solution
from .lyapunov import stable_solution
from .stabilizing import Equation, gain, stabilizing_solution, stage_weight
from .tiered import Tiered


class RiccatiSolution(eqx.Module):
    """The cost-to-go `x'Px` and its feedback `u = -K x`. Both are NaN where `ok` is false."""

    P: Float[Array, "n n"]
    K: Float[Array, "m n"]
    ok: Bool[Array, ""]

    def __repr__(self) -> str:
        return f"RiccatiSolution(ok={self.ok},\nP=\n{self.P},\nK=\n{self.K})"


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _cost_to_go(equation: Equation, discrete: bool) -> Array:
    return batch_last(functools.partial(stabilizing_solution, discrete=discrete))(*equation)


@_cost_to_go.defjvp
def _cost_to_go_jvp(
    discrete: bool, primals: tuple[Equation], tangents: tuple[Equation]
) -> tuple[Array, Array]:
    # K minimises, so to first order it stays fixed and only a Lyapunov equation is left.
    (equation,), (change,) = primals, tangents
    P = _cost_to_go(equation, discrete)
    K, _ = gain(equation, P, discrete)
    closed = equation.A - product(equation.B, K)
    moved = product(product(closed.T, P) if discrete else P, change.A - product(change.B, K))
    source = symmetric(2 * moved + stage_weight(change, K))
    return P, symmetric(stable_solution(closed.T, source, discrete))


def _solution(A: Any, B: Any, Q: Any, R: Any, S: Any, discrete: bool) -> tuple[Any, ...]:
    xp = module(A)
    valid = xp.where(matrices.is_symmetric(Q) & matrices.is_symmetric(R), 1, xp.nan)
    equation = Equation(A, B, symmetric(Q) * valid.astype(Q.dtype), symmetric(R), S)
    if xp is np:
        P = stabilizing_solution(*equation, discrete=discrete)
    else:
        P = _cost_to_go(equation, discrete)
    K, _ = gain(equation, P, discrete)
    ok = xp.isfinite(K).all()
    return xp.where(ok, P, xp.nan), K, ok


_solve = Tiered(_solution)


def improved_gain(A: Array, B: Array, Q: Array, R: Array, K: Array) -> Array:
    """One Newton step of `dare` from the stabilising gain K; NaN if K does not stabilise.

    From a gain that is nearly right, the result and its derivative are those of `dare`'s gain.
    """
    equation, K = Equation(A, B, Q, R, jnp.zeros_like(B)), jax.lax.stop_gradient(K)
    P = stable_solution((A - product(B, K)).T, stage_weight(equation, K), True)
    return gain(equation, symmetric(P), True)[0]


def riccati(A: Any, B: Any, Q: Any, R: Any, S: Any, discrete: bool) -> RiccatiSolution:
    """`dare` or `care`."""
    A = matrices.square(A, "A")
    B = matrices.matrix(B, "B", rows=len(A))
    n, m = B.shape
    Q, R = matrices.weight(Q, "Q", n), matrices.weight(R, "R", m)
    S = np.zeros((n, m)) if S is None else matrices.matrix(S, "S", n, m)
    P, K, ok = _solve(*matrices.common_precision(A, B, Q, R, S), discrete=discrete)
    if is_eager() and not np.asarray(ok):
        raise SolveError(why_no_solution(A, B, Q, R, S, discrete))
    return RiccatiSolution(P, K, ok)


@precise
def dare(A: Any, B: Any, Q: Any, R: Any, S: Any = None) -> RiccatiSolution:
    """The stabilising solution of the discrete-time algebraic Riccati equation.

        P = A'PA - (A'PB + S) K + Q,    K = (R + B'PB)^-1 (B'PA + S')

    `u = -K x` minimises the sum of `x'Qx + u'Ru + 2x'Su`. A and R may be singular and Q
    indefinite. A derivative costs one Lyapunov solve.
    """
    return riccati(A, B, Q, R, S, discrete=True)


@precise
def care(A: Any, B: Any, Q: Any, R: Any, S: Any = None) -> RiccatiSolution:
    """The stabilising solution of the continuous-time algebraic Riccati equation.

        0 = A'P + PA - (PB + S) K + Q,    K = R^-1 (B'P + S')

    `u = -K x` minimises the integral of `x'Qx + u'Ru + 2x'Su`. R must be invertible.
    """
    return riccati(A, B, Q, R, S, discrete=False)
