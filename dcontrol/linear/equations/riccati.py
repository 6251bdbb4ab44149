"""Algebraic Riccati equations, with implicit derivatives."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ...errors import SolveError
from ...runtime.arrays import Array, ArrayLike, is_eager
from ...runtime.jit import jit
from ...runtime.precision import precise
from .. import matrices
from ..dense import as_one_kernel, largest, module, product, symmetric
from .diagnosis import why_no_solution
from .lyapunov import stable_solution
from .stabilizing import Equation, gain, stabilizing_solution, stage_weight


class RiccatiSolution(eqx.Module):
    """The cost-to-go `x'Px` and its feedback `u = -K x`. Both are NaN where `ok` is false."""

    P: Float[Array, "n n"]
    K: Float[Array, "m n"]
    ok: Bool[Array, ""]

    def __repr__(self) -> str:
        return f"RiccatiSolution(ok={self.ok},\nP=\n{self.P},\nK=\n{self.K})"


def _checked_solution(*parts: Array, discrete: bool) -> tuple[Array, Array]:
    (A, B, Q, R, S), xp = parts, module(*parts)
    valid = xp.where(matrices.is_symmetric(Q) & matrices.is_symmetric(R), 1, xp.nan)
    equation = Equation(A, B, symmetric(Q) * valid.astype(Q.dtype), symmetric(R), S)
    P = stabilizing_solution(equation, discrete)
    K, _ = gain(equation, P, discrete)
    return xp.where(xp.isfinite(largest(K)), P, xp.nan), K


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _differentiable(equation: Equation, discrete: bool) -> tuple[Array, Array]:
    return as_one_kernel(functools.partial(_checked_solution, discrete=discrete))(*equation)


@_differentiable.defjvp
def _jvp(discrete: bool, primals: tuple[Equation], tangents: tuple[Equation]) -> tuple:
    # K minimises, so to first order it stays fixed and only a Lyapunov equation is left.
    (equation,), (change,) = primals, tangents
    P, K = _differentiable(equation, discrete)
    equation, change = (e._replace(R=symmetric(e.R)) for e in (equation, change))
    closed = equation.A - product(equation.B, K)
    moved = product(product(closed.T, P) if discrete else P, change.A - product(change.B, K))
    source = symmetric(2 * moved + stage_weight(change, K))
    dP = symmetric(stable_solution(closed.T, source, discrete))
    _, dK = jax.jvp(lambda at, P: gain(at, P, discrete)[0], (equation, P), (change, dP))
    return (P, K), (dP, dK)


_traced = jit(_differentiable)


def improved_gain(A: Array, B: Array, Q: Array, R: Array, K: Array) -> Array:
    """One Newton step of `dare` from the stabilising gain K; NaN if K does not stabilise.

    From a gain that is nearly right, the result and its derivative are those of `dare`'s gain.
    """
    equation, K = Equation(A, B, Q, R, jnp.zeros_like(B)), jax.lax.stop_gradient(K)
    P = stable_solution((A - product(B, K)).T, stage_weight(equation, K), True)
    return gain(equation, symmetric(P), True)[0]


def riccati(
    A: ArrayLike, B: ArrayLike, Q: ArrayLike, R: ArrayLike, S: ArrayLike | None, discrete: bool
) -> RiccatiSolution:
    """`dare` or `care`. An eager call runs in NumPy, and so compiles nothing."""
    A = matrices.square(A, "A")
    B = matrices.matrix(B, "B", rows=len(A))
    n, m = B.shape
    Q, R = matrices.weight(Q, "Q", n), matrices.weight(R, "R", m)
    S = np.zeros((n, m)) if S is None else matrices.matrix(S, "S", n, m)
    if is_eager():
        with np.errstate(all="ignore"):
            P, K = _checked_solution(A, B, Q, R, S, discrete=discrete)
        if np.isnan(P[0, 0]):
            raise SolveError(why_no_solution(A, B, Q, R, S, discrete))
    else:
        P, K = _traced(Equation(*matrices.common_precision(A, B, Q, R, S)), discrete)
    return RiccatiSolution(P, K, P[0, 0] == P[0, 0])


@precise
def dare(
    A: ArrayLike, B: ArrayLike, Q: ArrayLike, R: ArrayLike, S: ArrayLike | None = None
) -> RiccatiSolution:
    """The stabilising solution of the discrete-time algebraic Riccati equation.

        P = A'PA - (A'PB + S) K + Q,    K = (R + B'PB)^-1 (B'PA + S')

    `u = -K x` minimises the sum of `x'Qx + u'Ru + 2x'Su`. A and R may be singular and Q
    indefinite. A derivative costs one Lyapunov solve.
    """
    return riccati(A, B, Q, R, S, discrete=True)


@precise
def care(
    A: ArrayLike, B: ArrayLike, Q: ArrayLike, R: ArrayLike, S: ArrayLike | None = None
) -> RiccatiSolution:
    """The stabilising solution of the continuous-time algebraic Riccati equation.

        0 = A'P + PA - (PB + S) K + Q,    K = R^-1 (B'P + S')

    `u = -K x` minimises the integral of `x'Qx + u'Ru + 2x'Su`. R must be invertible.
    """
    return riccati(A, B, Q, R, S, discrete=False)
