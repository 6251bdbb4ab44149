"""The equilibrium of a learned plant that is nearest to a goal.

Its errors move its equilibria from the real plant's, and away from its data it can
have equilibria that mean nothing. So the search starts from the data, and allows a small miss.
"""

import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ..runtime.arrays import Array
from ..runtime.jit import jit
from . import trim
from .plant import Plant
from .signals import wrap

_TRIES = 4
_MISS = 0.1
"""How far from the goal, in standard deviations of the data, an equilibrium may be."""


@jit(brief=True)
def _signals(plant: Plant, points: Array) -> tuple[Array, Array]:
    def both(point: Array) -> Array:
        x, u = jnp.split(point, [len(plant.states)])
        return jnp.concatenate([plant.drift(x, u), trim.all_signals(plant, point)])

    return jax.vmap(both)(points), jax.jacfwd(both)(points[0])


def nearest_equilibrium(plant: Plant, rows: np.ndarray, targets: Array) -> trim.Equilibrium:
    """One with `rows @ (x, u, y)` near `targets`. Without any rows, one amid the data."""
    points, own = np.asarray(plant.data), plant.signals
    n, values = len(plant.states), np.asarray(_signals(plant, points)[0])
    spread = values.std(0) + 1e-6 * np.abs(values).max(0) + 1e-300
    angles = np.r_[own.state_angles, np.zeros(len(plant.inputs), bool), own.output_angles]
    centre, scale = points.mean(0), spread[n : n + points.shape[1]]

    def residual(values: np.ndarray) -> np.ndarray:
        missed = wrap(values[..., n:] @ rows.T - targets, rows @ angles > 0) / (rows @ spread[n:])
        return np.concatenate([30 * values[..., :n] / spread[:n], missed], -1)

    def at(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, J = map(np.asarray, _signals(plant, point[None]))
        J = np.vstack([30 * J[:n] / spread[:n, None], rows @ J[n:] / (rows @ spread[n:])[:, None]])
        pull = 1e-3 * ~angles[: len(point)] / scale
        return np.r_[residual(values[0]), pull * (point - centre)], np.vstack([J, np.diag(pull)])

    first = residual(values) * np.r_[np.full(n, 0.01), np.ones(len(rows))]
    fit = cast(
        Callable, functools.partial(scipy.optimize.least_squares, x_scale=scale, max_nfev=100)
    )
    starts = points[np.argsort(np.sum(first**2, 1))[:_TRIES]]
    results = [fit(lambda z: at(z)[0], start, lambda z: at(z)[1]) for start in starts]
    x, u = np.split(min(results, key=lambda result: result.cost).x, [n])
    x = wrap(x, own.state_angles)
    found = trim.search(plant, x, u, rows, targets, scale)
    if not found.ok:
        found = trim.search(plant, x, u, rows[:0], np.zeros(0), scale)
    missed = residual(np.concatenate([np.zeros(n), found.x, found.u, found.y]))
    return trim.Equilibrium(found.x, found.u, found.y, found.ok & np.all(abs(missed) < _MISS), own)
