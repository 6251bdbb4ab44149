"""Equilibria of a plant, by Newton's method."""

from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float

from ..errors import InputError, SolveError
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, is_eager
from ..runtime.jit import jit
from ..runtime.precision import precise
from ..runtime.trees import take
from ..solvers import roots
from .plant import Plant
from .signals import Signals


class Equilibrium(eqx.Module):
    """A state `x` that the input `u` holds still, and its output `y`."""

    x: Float[Array, " n"]
    u: Float[Array, " m"]
    y: Float[Array, " p"]
    ok: Bool[Array, ""] | np.bool_
    signals: Signals | None = eqx.field(static=True, default=None)
    """The plant's, so that a controller that is placed here knows its limits and angles."""

    def __repr__(self) -> str:
        return f"Equilibrium(x={self.x}, u={self.u}, y={self.y}, ok={self.ok})"


def all_signals(plant: Plant, point: Array) -> Array:
    """(x, u, y) as one vector, for the point (x, u)."""
    return jnp.concatenate([point, plant.measure(*jnp.split(point, [len(plant.states)]))])


def output_rows(plant: Plant) -> Float[np.ndarray, "p all"]:
    """The rows that pick y out of (x, u, y)."""
    first, p = len(plant.states) + len(plant.inputs), len(plant.outputs)
    return np.eye(p, first + p, first)


def selection(
    plant: Plant, values: Mapping[str, ArrayLike], argument: str
) -> tuple[np.ndarray, Array]:
    """The rows that pick the named signals out of (x, u, y), and the values asked of them."""
    if not isinstance(values, Mapping):
        raise InputError(f"`{argument}` must be a dict from signal names to values.")
    names = plant.states + plant.inputs + plant.outputs
    checks.known(values, names, argument)
    rows = 1.0 * np.equal.outer([names.index(name) for name in values], np.arange(len(names)))
    targets = [checks.vector(v, 1, f"{argument}[{name!r}]")[0] for name, v in values.items()]
    return rows, checks.real(targets, argument)


def equilibrium(
    plant: Plant, guess: Array, rows: Array, targets: Array, scale: Array | None = None
) -> Equilibrium:
    """The equilibrium near `guess` = (x, u) with `rows @ (x, u, y) = targets`, limits ignored."""
    n = len(plant.states)
    rows, targets = jnp.asarray(rows, guess.dtype), jnp.asarray(targets, guess.dtype)

    def residual(point: Array) -> Array:
        held = rows @ all_signals(plant, point) - targets
        return jnp.concatenate([plant.drift(point[:n], point[n:]), held])

    def noise(point: Array) -> Array:
        cancelled = jnp.abs(point[:n]) / plant.dt * (plant.integrator is None)
        return jnp.concatenate([cancelled, jnp.abs(lax.stop_gradient(targets))])

    guess = lax.stop_gradient(guess)
    point, ok = roots.newton(roots.frozen(residual, guess), guess, scale=scale, noise=noise)
    point = roots.implicit(residual, point, scale)
    return Equilibrium(point[:n], point[n:], plant.measure(point[:n], point[n:]), ok)


def within_limits(plant: Plant, u: Array) -> Array | np.bool_:
    low, high = plant.input_limits
    slack = 1e-9 * abs(u)
    return ((u + slack >= low) & (u - slack <= high)).all(-1)


@jit(brief=True)
def _first_that_works(
    plant: Plant, guesses: Array, rows: Array, targets: Array, scale: Array | None
) -> Equilibrium:
    found = jax.vmap(lambda guess: equilibrium(plant, guess, rows, targets, scale))(guesses)
    best = jnp.argmax(found.ok * (1 + jax.vmap(lambda u: within_limits(plant, u))(found.u)))
    return take(found, best)


@jit(brief=True)
def _as_it_is(plant: Plant, guess: Array, rows: Array, targets: Array) -> Equilibrium:
    """The guess, which is `ok` if Newton's method would have nothing to do."""
    x, u = jnp.split(guess, [len(plant.states)])
    exact = ~plant.drift(x, u).any() & (rows @ all_signals(plant, guess) == targets).all()
    smooth = jnp.isfinite(jax.jacfwd(plant.f_and_y)(guess)).all()
    return Equilibrium(x, u, plant.measure(x, u), exact & smooth & within_limits(plant, u))


def search(
    plant: Plant,
    x: Array | None,
    u: Array | None,
    rows: np.ndarray,
    targets: Array,
    scale: Array | None = None,
) -> Equilibrium:
    """`equilibrium` from several guesses, for where `x` or `u` is None or leads nowhere.

    Zero is often a bad guess: a square root has no slope there, and a square has none to follow.
    """
    n, (low, high) = len(plant.states), plant.input_limits
    bounded = np.isfinite(low) & np.isfinite(high)
    start, span = np.where(bounded, low, 0), np.where(bounded, high - low, 0)
    inputs = [np.where(bounded, start + f * span, v) for f, v in ((0.5, 0), (0.8, 1), (0.2, -1))]
    inputs = [np.clip(guess, low, high) for guess in inputs]
    x = np.zeros(n) if x is None else x
    xp = np if is_eager() else jnp
    states = [x, xp.where(x == 0, 1e-2, x), xp.where(x == 0, 1.0, x)]
    pairs = [(x, inputs[0] if u is None else u), *((a, b) for a in states for b in inputs)]
    guesses = xp.stack([xp.concatenate(pair) for pair in pairs])
    direct = rows[:, : guesses.shape[1]]
    guesses = guesses * (1 - direct.sum(0))[None] + (targets @ direct)[None]
    found = _as_it_is(plant, guesses[0], rows, targets) if is_eager() else None
    if found is None or not found.ok:  # Only this takes long to compile.
        found = _first_that_works(plant, guesses, rows, targets, scale)
    exact = xp.concatenate([found.x, found.u, found.y]) * (1 - rows.sum(0)) + targets @ rows
    x, u, y = xp.split(exact, [n, guesses.shape[1]])
    return Equilibrium(x, u, y, found.ok, plant.signals)


def why_not_held(plant: Plant, found: Equilibrium) -> str | None:
    """Why an eager search gave no equilibrium that the plant can hold; None if it gave one."""
    if not found.ok:
        return "no equilibrium was found there, for any input. Fix fewer signals, or others"
    if not within_limits(plant, np.asarray(found.u)):
        low, high = plant.input_limits
        needs = [
            f"{name} = {u:.6g}, outside its limits ({a:g}, {b:g})"
            for name, u, a, b in zip(plant.inputs, np.asarray(found.u), low, high, strict=True)
            if not a <= u <= b
        ]
        return f"holding it needs {' and '.join(needs)}. Move it, or widen `input_limits`"
    return None


@precise
def trim(
    plant: Plant,
    x: ArrayLike | None = None,
    u: ArrayLike | None = None,
    fix: Mapping[str, ArrayLike] | None = None,
) -> Equilibrium:
    """An equilibrium near the guesses `x` and `u`, with the input within its limits.

    `fix` gives values for some states, inputs or outputs, by name. It is differentiable with
    respect to those values and the plant's parameters.
    """
    x = None if x is None else checks.vector(x, len(plant.states), "x")
    u = None if u is None else checks.vector(u, len(plant.inputs), "u")
    found = search(plant, x, u, *selection(plant, fix or {}, "fix"))
    if is_eager():
        if reason := why_not_held(plant, found):
            place = f"at `fix` = {dict(fix)}" if fix else "near the guess"
            raise SolveError(f"The plant cannot be trimmed {place}: {reason}, or guess closer.")
        return found
    ok = found.ok & within_limits(plant, found.u)
    poison = jnp.where(ok, 1, jnp.nan).astype(found.x.dtype)
    return Equilibrium(found.x * poison, found.u * poison, found.y * poison, ok, plant.signals)
