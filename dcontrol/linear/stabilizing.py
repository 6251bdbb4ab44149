"""The stabilising solution of a Riccati equation, with the checks that it is one.

Doubling runs on the equation for the correction to a guess, never on the equation itself. That
needs no inverse of R, cannot stop at a root that does not stabilise, and can be repeated to remove
its own rounding. A Newton step follows: its size estimates the error, and its Lyapunov iteration
converges only if the closed loop is stable.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from . import doubling
from .dense import diagonal, identity, iterate, largest, product, solve, symmetric, transpose

_MOST_PASSES = 5


class Equation(NamedTuple):
    A: Array
    B: Array
    Q: Array
    R: Array
    S: Array


def gain(equation: Equation, X: Array, discrete: bool) -> tuple[Array, Array]:
    """The feedback gain for the cost-to-go X, and the weight on departing from it."""
    A, B, _, R, S = equation
    BX = product(transpose(B), X)
    weight = R + product(BX, B) if discrete else R
    return solve(weight, (product(BX, A) if discrete else BX) + transpose(S)), weight


def stage_weight(equation: Equation, K: Array) -> Array:
    """The stage cost as a quadratic form of x, under u = -K x."""
    _, _, Q, R, S = equation
    return Q + product(transpose(K), R, K) - 2 * symmetric(product(S, K))


def _correction_equation(equation: Equation, X: Array, discrete: bool) -> tuple[Array, ...]:
    """(A, G, H) of the equation for the solution minus X. H is the residual at X."""
    K, weight = gain(equation, X, discrete)
    closed = equation.A - product(equation.B, K)
    moved = product(X, closed)
    change = product(transpose(closed), moved) - X if discrete else 2 * moved
    G = product(equation.B, solve(weight, transpose(equation.B)))
    return closed, symmetric(G), symmetric(change + stage_weight(equation, K))


def _balance(equation: Equation, discrete: bool) -> tuple[Equation, Array, Array]:
    """The equation in state units that even out the Hamiltonian; those units; the size of X."""
    A, B, Q, R, S = equation
    a, b, q = jnp.abs(A), jnp.abs(B), jnp.abs(Q)
    r = jnp.abs(diagonal(R)) + (diagonal(product(transpose(b), q, b)) if discrete else 0)
    g = product(b / jnp.where(r > 0, r, 1)[None], transpose(b))

    def sweep(_: int, d: Array) -> Array:
        row = (a * d[None] + g / d[None]).sum(1) / d
        column = (a / d[:, None] + q * d[:, None]).sum(0) * d
        return d * jnp.where((row > 0) & (column > 0), jnp.sqrt(jnp.sqrt(row / column)), 1)

    d = lax.fori_loop(0, 8, sweep, jnp.ones_like(a[0]))
    d = jnp.ldexp(jnp.ones_like(d), jnp.frexp(d)[1])  # Powers of two scale without rounding.
    both = d[:, None] * d[None]
    balanced = Equation(A * d[None] / d[:, None], B / d[:, None], Q * both, R, S * d[:, None])
    weight, reach = largest(balanced.Q), largest(g / both)
    rate = 1 if discrete else largest(balanced.A) + jnp.sqrt(weight * reach)
    size = jnp.where(weight > 0, weight / rate, rate / reach)
    return balanced, both, jnp.where(jnp.isfinite(size) & (size > 0), size, 1)


def _doubled(A: Array, G: Array, H: Array, discrete: bool) -> doubling.Doubled:
    if not discrete:
        shift = doubling.cayley_shift(A, G, H)
        A, G, H = doubling.cayley_riccati(A, G, H, shift)
    return doubling.riccati_doubling(A, G, H)


def stabilizing_solution(*matrices: Array, discrete: bool) -> Array:
    """X for (A, B, Q, R, S), or NaN where there is none that rounding leaves beyond doubt."""
    equation, units, size = _balance(Equation(*matrices), discrete)
    precision = jnp.finfo(equation.A.dtype)
    eye, flags = identity(equation.A), jnp.zeros(size.shape, jnp.int32)

    def refine(state: tuple[Array, ...]) -> tuple[Array, ...]:
        passes, X, _, _ = state
        X = X + _doubled(*_correction_equation(equation, X, discrete), discrete).X
        closed, _, residual = _correction_equation(equation, X, discrete)
        newton = doubling.stable_lyapunov(closed, residual, discrete)
        error = largest(newton.X) / (largest(X) + precision.eps * size)
        error = jnp.where(newton.converged, error, jnp.inf)
        X = jnp.where((error < 0.1)[None, None], X + symmetric(newton.X), X)
        return passes + 1, X, error, newton.steps

    def unfinished(state: tuple[Array, ...]) -> Array:
        passes, X, error, _ = state
        return (passes < _MOST_PASSES) & (error > precision.eps**0.6) & jnp.isfinite(largest(X))

    guess = 0.2719 * size[None, None] * eye
    _, X, error, steps = iterate(unfinished, refine, (flags, guess, size + jnp.inf, flags))
    accurate = error < max(1e-3, precision.eps**0.3)

    # Rounding moves a pole that is on the boundary to just inside. So where the loop is slow,
    # lower Q by the size of that rounding: a real solution survives, a spurious one does not.
    def certify(_: tuple[Array, Array]) -> tuple[Array, Array]:
        closed, G, residual = _correction_equation(equation, X, discrete)
        spread = product(jnp.abs(X), jnp.abs(equation.A) + jnp.abs(closed))
        noise = 2 * precision.eps * (largest(spread) + largest(equation.Q))
        lowered = residual - noise[None, None] * eye
        return flags > 0, _doubled(closed, G, lowered, discrete).converged

    doubtful = accurate & (steps > precision.nmant // 3)
    _, ok = iterate(lambda state: state[0], certify, (doubtful, accurate))
    return jnp.where(ok[None, None], X / units, jnp.nan)
