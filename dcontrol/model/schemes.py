"""One-step methods for dx/dt = field(x). Each returns the change in x over a step of length h."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, cast

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jax import lax

from ..errors import InputError
from ..linear.dense import hold_integral
from ..linear.factors import unpivoted_inverse
from ..runtime.arrays import Array, Scalar
from ..runtime.registry import stored

Field = Callable[[jax.Array], Array]


class Scheme(Protocol):
    @property
    def order(self) -> int: ...

    def change(self, field: Field, x: jax.Array, h: Scalar) -> Array: ...


def _combine(weights: tuple[float, ...], terms: list[Array]) -> Array:
    return cast(Array, sum(w * term for w, term in zip(weights, terms, strict=False) if w))


@stored("Explicit")
@dataclass(frozen=True)
class Explicit:
    """An explicit Runge-Kutta method, unrolled from its tableau.

    diffrax's own `step` loops over the stages with Equinox's operations, which the compiler cannot
    turn into scalars.
    """

    stages: tuple[tuple[float, ...], ...]
    weights: tuple[float, ...]
    order: int

    def change(self, field: Field, x: jax.Array, h: Scalar) -> Array:
        slopes = [field(x)]
        for row in self.stages[: np.flatnonzero(self.weights)[-1]]:
            slopes.append(field(x + h * _combine(row, slopes)))
        return h * _combine(self.weights, slopes)


EULER = Explicit((), (1.0,), order=1)
RK4 = Explicit(((0.5,), (0, 0.5), (0, 0, 1)), (1 / 6, 1 / 3, 1 / 3, 1 / 6), order=4)
"""The classical method, which diffrax lacks."""


@stored("Rosenbrock")
@dataclass(frozen=True)
class Rosenbrock:
    """Rodas3 (Sandu and others, 1997): L-stable, with one matrix inverse and no iteration.

    diffrax has no Rosenbrock method: its stiff solvers run Newton's method at each stage.
    """

    order: int = 3

    def change(self, field: Field, x: jax.Array, h: Scalar) -> Array:
        inverse, sign = _inverse(np.eye(len(x), dtype=x.dtype) * (2 / h) - _jacobian(field, x))
        slope = field(x)
        k1 = inverse @ slope
        k2 = inverse @ (slope + 4 / h * k1)
        k3 = inverse @ (field(x + 2 * k1) + (k1 - k2) / h)
        k4 = inverse @ (field(x + 2 * k1 + k3) + (k1 - k2 - 8 / 3 * k3) / h)
        # A mode that grows faster than the step would be damped, hiding an escape to infinity.
        return (2 * k1 + k3 + k4) * jnp.where(sign > 0, 1, jnp.nan).astype(x.dtype)


_UNROLLED = 6


def _jacobian(field: Field, x: jax.Array) -> Array:
    if len(x) > _UNROLLED:
        return jax.jacfwd(field)(x)
    _, linear = jax.linearize(field, x)
    return jnp.stack([linear(column) for column in np.eye(len(x), dtype=x.dtype)], axis=1)


def _inverse(matrix: Array) -> tuple[Array, Scalar]:
    """The inverse, and the determinant's sign."""
    if len(matrix) > _UNROLLED:
        return jnp.linalg.inv(matrix), jnp.linalg.slogdet(lax.stop_gradient(matrix))[0]
    return unpivoted_inverse(matrix)  # The diagonal dominates as h shrinks; the error check sets h.


@dataclass(frozen=True)
class Exponential:
    """Exponential Euler, for analysis at an equilibrium.

    It has the plant's equilibria, and there its first derivative is the exact zero-order hold,
    however stiff the plant. Its higher derivatives mean nothing, unless it is `differentiable`:
    then that first derivative has the right slope along a family of equilibria.
    """

    order: int = 2
    differentiable: bool = False

    def change(self, field: Field, x: jax.Array, h: Scalar) -> Array:
        J = jax.jacfwd(field)(x)
        return hold_integral(J if self.differentiable else lax.stop_gradient(J), h) @ field(x)


@dataclass(frozen=True)
class Diffrax:
    """Any other diffrax solver, started afresh at each step because the input has jumped."""

    solver: diffrax.AbstractSolver
    order: int

    def change(self, field: Field, x: jax.Array, h: Scalar) -> Array:
        solver, y = self.solver, x
        term = diffrax.ODETerm(lambda t, y, _: field(y))
        if isinstance(solver, diffrax.SemiImplicitEuler):
            half = len(x) // 2
            y = (x[:half], x[half:])
            term = (
                diffrax.ODETerm(lambda t, v, _: field(x.at[half:].set(v))[:half]),
                diffrax.ODETerm(lambda t, q, _: field(x.at[:half].set(q))[half:]),
            )
        elif isinstance(getattr(solver, "tableau", None), diffrax.MultiButcherTableau):
            term = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: jnp.zeros_like(y)), term)
        if isinstance(solver, diffrax.AbstractImplicitSolver):
            tolerance = float(jnp.finfo(x.dtype).eps) ** 0.5  # The last step squares the error.
            finder = optimistix.Newton(rtol=tolerance, atol=tolerance)
            solver = dataclasses.replace(solver, root_finder=finder)
        start, end = jnp.zeros((), x.dtype), jnp.asarray(h, x.dtype)
        problem = cast(tuple, (term, start, end, y, None))
        y, *_, result = solver.step(*problem, solver_state=solver.init(*problem), made_jump=True)
        after = jnp.concatenate(jax.tree.leaves(y))
        return jnp.where(result == diffrax.RESULTS.successful, after - x, jnp.nan)


def from_diffrax(solver: diffrax.AbstractSolver) -> Scheme:
    """The scheme for a diffrax solver."""
    if not isinstance(solver, diffrax.AbstractSolver):
        raise InputError(
            f"`solver` must be a diffrax solver, such as diffrax.Tsit5(), not {solver!r}."
        )
    order = solver.order(diffrax.ODETerm(lambda t, y, _: y)) or 1
    if isinstance(solver, diffrax.Euler):
        return EULER
    if isinstance(solver, diffrax.AbstractERK):
        tableau = cast(diffrax.ButcherTableau, solver.tableau)
        stages = tuple(tuple(map(float, row)) for row in tableau.a_lower)
        return Explicit(stages, tuple(map(float, tableau.b_sol)), order)
    if isinstance(solver, diffrax.AbstractRungeKutta):
        solver = dataclasses.replace(solver, scan_kind="bounded")  # Allows forward mode.
    return Diffrax(solver, order)


TSIT5 = from_diffrax(diffrax.Tsit5())
"""Tsitouras (2011), of order 5."""
