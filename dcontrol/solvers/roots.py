"""Newton's method for equilibria, in any units and with a Jacobian of any shape or rank."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from ..runtime.arrays import Array, Scalar
from ..runtime.closures import closure_convert
from ..runtime.trees import chosen

S = TypeVar("S")
T = TypeVar("T")
Residual = Callable[[Array], Array]

_MOST_STEPS = 80
_LEAST_DAMPING, _MOST_DAMPING = 1e-4, 1e3
FARTHEST = 1e7
"""A root may be this many times the size of its guess. Beyond that, a drift is lost in rounding."""


def pseudoinverse(
    J: Float[Array, "m n"], scale: Array | None = None, differentiable: bool = False
) -> Float[Array, "n m"]:
    """The map from a residual to the minimum-norm step that cancels it, in units of `scale`.

    Without `scale`, the units are those of Ruiz's (2001) equilibration of the rows and columns.
    """
    size = jnp.abs(lax.stop_gradient(J))
    columns = jnp.ones_like(J[0]) if scale is None else jnp.asarray(scale, J.dtype)

    def inverse_root(total: Array) -> Array:
        return lax.rsqrt(jnp.where(total > 0, total, 1))

    def sweep(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        scaled = size * state[0][:, None] * state[1][None]
        rows = state[0] * inverse_root(scaled.max(1))
        return rows, state[1] * inverse_root(scaled.max(0)) if scale is None else state[1]

    rows, columns = lax.fori_loop(0, 10, sweep, (jnp.ones_like(J[:, 0]), columns))
    scaled = jnp.nan_to_num(J * rows[:, None] * columns[None], posinf=0, neginf=0)
    operator, svd = lx.MatrixLinearOperator(scaled), lx.SVD(float(jnp.finfo(J.dtype).eps) ** 0.8)

    def solve(b: Array) -> Array:
        # `linear_solve` has a derivative where singular values repeat, but takes 0.1 s to trace.
        if differentiable:
            return lx.linear_solve(operator, b, svd, throw=False).value
        return svd.compute(svd.init(operator, {}), b, {})[0]

    return columns[:, None] * jax.vmap(solve, 0, 1)(jnp.diag(rows))


def is_root(
    residual: Float[Array, " m"],
    J: Float[Array, "m n"],
    point: Float[Array, " n"],
    noise: Scalar = 0.0,
) -> Bool[Array, " m"]:
    """Whether each residual is no more than an error in the last digits of `point` would leave."""
    eps = float(np.finfo(point.dtype).eps)
    return abs(residual) <= abs(J) @ (eps**0.7 * abs(point) + 100 * eps) + 8 * eps * noise


class _Iterate(NamedTuple):
    """The next trial is `point - damping * step`, where `step` is `inverse @ residual(point)`."""

    point: Array
    inverse: Array
    step: Array
    damping: Array
    at_fold: Array | bool = False
    found: Array | bool = False
    trials: Array | int = 0
    stalls: Array | int = 0


def newton(
    residual: Residual,
    guess: Float[Array, " n"],
    *,
    scale: Array | None = None,
    noise: Callable[[Array], Scalar] = lambda _: 0.0,
    folds: Array | int = 0,
) -> tuple[Float[Array, " n"], Bool[Array, ""]]:
    """A root near `guess`, and whether it is one. It has no derivative: see `implicit`.

    This is damped Newton with the natural monotonicity test (Deuflhard, 2004): a trial is accepted
    if the step from it, by the old Jacobian, is shorter than the step to it. Such a descent ends at
    a fold, where the residual turns back short of zero, smoothly or at a corner such as a limit.
    To cross one, trials move outward on alternate sides until the residual has changed its sign.

    optimistix's `Newton` has no damping, and its least-squares solvers descend on |residual|,
    which depends on the units and has a local minimum at each fold.

    Args:
        noise: gives the size of the terms that cancel inside the residual at a point.
        folds: how many it may cross. With none, the root is on the branch of the guess.
    """

    def advance(now: _Iterate) -> _Iterate:
        trial, is_first = now.point - now.damping * now.step, now.trials == 0
        J, value = jax.jacfwd(lambda point: (residual(point),) * 2, has_aux=True)(trial)
        unit = jnp.abs(now.inverse).max(1) / jnp.abs(now.inverse).max() if scale is None else scale
        old, new = (step / jnp.where(unit > 0, unit, 1) for step in (now.step, now.inverse @ value))
        better = jnp.where(now.at_fold, jnp.sum(new * old) < 0, jnp.sum(new**2) < jnp.sum(old**2))
        finite = jnp.isfinite(value).all() & jnp.isfinite(J).all()
        rounding = jnp.minimum(noise(trial), FARTHEST * (1 + noise(guess)))
        # Far out, rounding alone can pass for a root. So past a fold the sign must change first.
        found = finite & is_root(value, J, trial, rounding).all() & (better | ~now.at_fold)

        inverse = pseudoinverse(J, scale)
        damping = jnp.where(now.at_fold, 1, jnp.minimum(1, 4 * now.damping))
        accepted = _Iterate(
            trial, inverse, inverse @ value, damping, False, found, stalls=now.stalls
        )
        at_fold = now.at_fold | (now.damping < _LEAST_DAMPING)
        damping = now.damping * jnp.where(at_fold, -1.5, 1 / 3)
        hopeless = is_first | (jnp.abs(damping) > _MOST_DAMPING)
        stalls = now.stalls + jnp.where(hopeless, folds + 1, at_fold & ~now.at_fold)
        rejected = now._replace(damping=damping, at_fold=at_fold, stalls=stalls)
        after = chosen(found | (finite & (better | is_first)), accepted, rejected)
        return after._replace(trials=now.trials + 1)

    def goes_on(now: _Iterate) -> Scalar:
        return (now.trials < _MOST_STEPS * (1 + folds)) & (now.stalls <= folds) & ~now.found

    blank = jnp.zeros((len(guess), jax.eval_shape(residual, guess).size), guess.dtype)
    first = _Iterate(guess, blank, jnp.zeros_like(guess), jnp.ones((), guess.dtype))
    last = lax.while_loop(goes_on, advance, first._replace(stalls=jnp.zeros((), int)))
    return jnp.where(last.found, last.point - last.step, last.point), jnp.asarray(last.found)


def frozen(function: Callable[[S], T], example: S) -> Callable[[S], T]:
    """`function`, with no derivative through anything that it closes over."""
    return jax.tree.map(
        lambda a: lax.stop_gradient(a) if isinstance(a, jax.core.Tracer) else a,
        closure_convert(function, example),
    )


def implicit(residual: Residual, root: Array, scale: Array | None = None) -> jax.Array:
    """`root` again, with the derivative -J^+ dF that keeps the residual F at zero.

    optimistix's implicit adjoint does not scale J, so its rank would depend on the units.
    """
    return _implicit(closure_convert(residual, root), root, scale)


@jax.custom_jvp
def _implicit(residual: Partial, root: Array, scale: Array | None) -> jax.Array:
    return jnp.asarray(root)


@_implicit.defjvp
def _implicit_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (residual, _, scale), root = primals, _implicit(*primals)
    change = jax.jvp(lambda residual: residual(root), (residual,), tangents[:1])[1]
    return root, -pseudoinverse(jax.jacfwd(residual)(root), scale, differentiable=True) @ change
