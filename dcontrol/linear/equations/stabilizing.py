"""The stabilising solution of a Riccati equation, with the checks that it is one.

Doubling runs on the equation for the correction to a guess, never on the equation itself. That
needs no inverse of R, cannot stop at a root that does not stabilise, and can be repeated to remove
its own rounding. A Newton step (Kleinman, 1968; Hewer, 1971) follows: its size estimates the error,
and its Lyapunov iteration converges only if the closed loop is stable. An ill-conditioned problem
gets further Newton steps with a residual in extended precision.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ...runtime.arrays import Array
from ..balancing import balancing
from ..dense import blocks, diagonal, identity, iterate, largest, module, product, solve, symmetric
from .double_word import times, total
from .doubling import Doubled, cayley_riccati, riccati_doubling, stable_lyapunov

_MOST_PASSES = 5


class Equation(NamedTuple):
    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    Q: Float[Array, "n n"]
    R: Float[Array, "m m"]
    S: Float[Array, "n m"]


def gain(equation: Equation, X: Array, discrete: bool) -> tuple[Array, Array]:
    """The feedback gain for the cost-to-go X, and the weight on departing from it."""
    A, B, _, R, S = equation
    BX = product(B.T, X)
    weight = R + product(BX, B) if discrete else R
    return solve(weight, (product(BX, A) if discrete else BX) + S.T), weight


def stage_weight(equation: Equation, K: Array) -> Array:
    """The stage cost as a quadratic form of x, under u = -K x."""
    _, _, Q, R, S = equation
    return Q + product(K.T, R, K) - 2 * symmetric(product(S, K))


def _correction_equation(equation: Equation, X: Array, discrete: bool) -> tuple[Array, ...]:
    """(A, G, H) of the equation for the solution minus X. H is the residual at X."""
    K, weight = gain(equation, X, discrete)
    closed = equation.A - product(equation.B, K)
    moved = product(X, closed)
    change = product(closed.T, moved) - X if discrete else 2 * moved
    G = product(equation.B, solve(weight, equation.B.T))
    return closed, symmetric(G), symmetric(change + stage_weight(equation, K))


def _exact_residual(equation: Equation, X: Array, discrete: bool) -> tuple[Array, Array]:
    """The closed loop, and the residual with half as many digits again as working precision."""
    A, B, Q, R, S = equation
    K, _ = gain(equation, X, discrete)
    closed = total(A, times(-B, K))
    moved, cross = times(X, closed), times(-S, K)
    change = (times(closed.T, moved), -X) if discrete else (moved, moved.T)
    effort = times(K.T, times(R, K))
    return closed.rounded, symmetric(total(*change, effort, cross, cross.T, Q).rounded)


def _balance(equation: Equation, discrete: bool) -> tuple[Equation, Array, Array]:
    """The equation in state units that even out the Hamiltonian; those units; the size of X."""
    A, B, Q, R, S = equation
    xp = module(A)
    a, b, q = xp.abs(A), xp.abs(B), xp.abs(Q)
    r = xp.abs(diagonal(R)) + (diagonal(product(b.T, q, b)) if discrete else 0)
    g = product(b / xp.where(r > 0, r, 1)[None], b.T)
    d = balancing(blocks([a, g], [q, a.T]))[: len(A)]  # The other half is 1 / d.
    d = xp.ldexp(xp.ones_like(d), xp.frexp(d)[1])  # Powers of two scale without rounding.
    both = d[:, None] * d[None]
    balanced = Equation(A * d[None] / d[:, None], B / d[:, None], Q * both, R, S * d[:, None])
    weight, authority = largest(balanced.Q), largest(g / both)
    rate = 1 if discrete else largest(balanced.A) + xp.sqrt(weight * authority)
    size = xp.where(weight > 0, weight / rate, rate / authority)
    return balanced, both, xp.where(xp.isfinite(size) & (size > 0), size, 1)


def _doubled(A: Array, G: Array, H: Array, *, discrete: bool) -> Doubled:
    return riccati_doubling(A, G, H) if discrete else riccati_doubling(*cayley_riccati(A, G, H))


def stabilizing_solution(equation: Equation, discrete: bool) -> Float[Array, "n n"]:
    """X, or NaN where there is none that rounding leaves beyond doubt."""
    equation, units, size = _balance(equation, discrete)
    xp, precision = module(equation.A), np.finfo(equation.A.dtype)
    eye, zero = identity(equation.A), xp.zeros((), np.int32)

    def newton(passes: Array, X: Array, closed: Array, residual: Array) -> tuple[Array, ...]:
        step = stable_lyapunov(closed, residual, discrete)
        error = largest(step.X) / (largest(X) + precision.eps * size)
        error = xp.where(step.converged, error, xp.inf)
        X = xp.where((error < 0.1), X + symmetric(step.X), X)
        return passes + 1, X, error, step.steps

    def refine(state: tuple[Array, ...]) -> tuple[Array, ...]:
        correction = _correction_equation(equation, state[1], discrete)
        X = state[1] + _doubled(*correction, discrete=discrete).X
        closed, _, residual = _correction_equation(equation, X, discrete)
        return newton(state[0], X, closed, residual)

    def polish(state: tuple[Array, ...]) -> tuple[Array, ...]:
        return newton(state[0], state[1], *_exact_residual(equation, state[1], discrete))

    def above(tolerance: float) -> Callable[[tuple[Array, ...]], Array]:
        return lambda s: (s[0] < _MOST_PASSES) & (s[2] > tolerance) & xp.isfinite(largest(s[1]))

    start = (zero, 0.2719 * size * eye, size + xp.inf, zero)
    _, X, error, steps = iterate(above(precision.eps**0.4), refine, start)
    slow = steps > precision.nmant // 3
    start = (xp.where(error < 0.1, zero, _MOST_PASSES), X, xp.where(slow, error + 1, error), steps)
    _, X, error, steps = iterate(above(precision.eps**0.75), polish, start)
    slow |= steps > precision.nmant // 3  # Each step can halve a pole's distance from the boundary.
    accurate = error < precision.eps**0.35

    # Rounding moves a pole that is on the boundary to just inside. So where the loop is slow,
    # lower Q by the size of that rounding: a real solution survives, a spurious one does not.
    def certify(_: tuple[Array, Array]) -> tuple[Array, Array]:
        closed, G, residual = _correction_equation(equation, X, discrete)
        spread = product(xp.abs(X), xp.abs(equation.A) + xp.abs(closed))
        noise = 2 * precision.eps * (largest(spread) + largest(equation.Q))
        return xp.array(False), _doubled(
            closed, G, residual - noise * eye, discrete=discrete
        ).converged

    _, ok = iterate(lambda state: state[0], certify, (accurate & slow, accurate))
    return xp.where(ok, X / units, xp.nan)
