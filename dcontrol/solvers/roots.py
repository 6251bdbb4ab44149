"""Newton's method for equilibria: indifferent to units, and content with a singular Jacobian."""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax

from ..runtime.arrays import Array

_MOST_STEPS = 80
FARTHEST = 1e7


def pseudoinverse(J: Array, scale: Any = None) -> Array:
    """The map from a residual to the least step that cancels it, measured in units of `scale`.

    Without `scale`, the units are those that even out the rows and columns of J.
    """
    size = jnp.abs(J)
    columns = jnp.ones_like(J[0]) if scale is None else jnp.asarray(scale, J.dtype)

    def inverse_root(total: Array) -> Array:
        return lax.rsqrt(jnp.where(total > 0, total, 1))

    def sweep(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        scaled = size * state[0][:, None] * state[1][None]
        rows = state[0] * inverse_root(scaled.max(1))
        return rows, state[1] * inverse_root(scaled.max(0)) if scale is None else state[1]

    rows, columns = lax.fori_loop(0, 10, sweep, (jnp.ones_like(J[:, 0]), columns))
    scaled = jnp.nan_to_num(J * rows[:, None] * columns[None], posinf=0, neginf=0)
    return (
        columns[:, None] * jnp.linalg.pinv(scaled, rtol=jnp.finfo(J.dtype).eps ** 0.8) * rows[None]
    )


def is_root(residual: Any, J: Any, point: Any, noise: Any = 0.0) -> Any:
    """Whether each residual is no more than an error in the last digits of `point` would leave."""
    eps = float(np.finfo(point.dtype).eps)
    return abs(residual) <= abs(J) @ (eps**0.7 * abs(point) + 100 * eps) + 8 * eps * noise


def newton(
    residual: Callable[[Array], Array],
    guess: Array,
    *,
    scale: Any = None,
    noise: Callable[[Array], Any] = lambda _: 0.0,
) -> tuple[Array, Array, Array]:
    """A root near `guess`, whether it is one, and the Jacobian there. It has no derivative.

    `noise(point)` is the size of terms that cancel inside the residual.
    """

    def both(point: Array) -> tuple[Array, Array]:
        value = residual(point)
        return value, value

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, _, _, point, inverse, direction, length, _ = state
        trial = point - length * direction
        J, value = jax.jacfwd(both, has_aux=True)(trial)
        # Deuflhard's test: the next step, by the old Jacobian, must be shorter than this one.
        unit = jnp.abs(inverse).max(1) / jnp.abs(inverse).max() if scale is None else scale
        unit = jnp.where(unit > 0, unit, 1)
        shorter = jnp.sum((inverse @ value / unit) ** 2) < jnp.sum((direction / unit) ** 2)
        finite = jnp.isfinite(value).all() & jnp.isfinite(J).all()
        # Far enough out, any drift is lost in rounding.
        rounding = jnp.minimum(noise(trial), FARTHEST * (1 + noise(guess)))
        found = finite & is_root(value, J, trial, rounding).all()
        accept = found | (finite & (shorter | (count == 0)))
        new = pseudoinverse(J, scale)
        stuck = ~accept & ((length < 1e-4) | (count == 0))
        kept = jax.tree.map(
            lambda a, b: jnp.where(accept, a, b),
            (trial, new, new @ value, jnp.minimum(1, 4 * length), J),
            (point, inverse, direction, length / 3, state[-1]),
        )
        return count + 1, found, stuck, *kept

    size = jax.eval_shape(residual, guess).size
    blank = jnp.zeros((size, len(guess)), guess.dtype)
    no, one = jnp.array(False), jnp.ones((), guess.dtype)
    _, found, _, point, _, direction, _, J = lax.while_loop(
        lambda state: (state[0] < _MOST_STEPS) & ~state[1] & ~state[2],
        step,
        (0, no, no, guess, blank.T, jnp.zeros_like(guess), one, blank),
    )
    return jnp.where(found, point - direction, point), found, J


def frozen(function: Callable[[Array], Array], example: Array) -> Callable[[Array], Array]:
    """`function`, with no derivative through anything that it closes over."""
    closed = jax.make_jaxpr(lambda point: function(point))(example)
    captured = [
        lax.stop_gradient(c) if isinstance(c, jax.core.Tracer) else c for c in closed.consts
    ]
    return lambda point: jax.core.eval_jaxpr(closed.jaxpr, captured, point)[0]


def implicit(residual: Callable[[Array], Array], root: Array, J: Array, scale: Any = None) -> Array:
    """`root` again, now with the derivative that keeps `residual` at zero."""
    inverse = pseudoinverse(J, scale)
    free = jnp.eye(len(root), dtype=root.dtype) - inverse @ J

    def solve_linear(linear: Callable[[Array], Array], right: Array) -> Array:
        operator = lx.MatrixLinearOperator(jax.jacfwd(linear)(right))
        inverse = jax.vmap(lambda unit: lx.linear_solve(operator, unit, throw=False).value, 0, 1)
        return inverse(jnp.eye(len(root), dtype=root.dtype)) @ right

    return lax.custom_root(
        lambda point: inverse @ residual(point) + free @ (point - root),
        root,
        lambda _, point: point,
        solve_linear,
    )
