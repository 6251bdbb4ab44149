"""Fit the parameters of a user's own plant."""

from collections.abc import Mapping, Sequence
from itertools import compress

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..design.sizes import reached
from ..errors import InputError, SolveError
from ..estimation.belief import Belief
from ..linear.factors import times
from ..model import trim
from ..model.linearize import local_jacobians
from ..model.plant import Plant
from ..runtime import checks, cores
from ..runtime.arrays import Array, ArrayLike
from ..runtime.jit import jit
from ..solvers.least_squares import gauss_newton
from .data import Data
from .fit import Fit, Prior, likeliest, optimised, quadratic_model
from .likelihood import Noise
from .selection import faded, free_run_error, is_contracting, score, selected

_STARTS = 5


def _free(plant: Plant, names: Sequence[str] | None) -> tuple[bool, ...]:
    free = jax.tree.map(eqx.is_inexact_array, plant.params)
    if names is not None:
        names = [names] if isinstance(names, str) else list(names)
        checks.known(names, list(free) if isinstance(free, Mapping) else [], "fit")
        free = {k: jax.tree.map(lambda f, k=k: f and k in names, v) for k, v in free.items()}
    if not any(jax.tree.leaves(free)):
        raise InputError("`model` has no `params` to fit. Move its unknown numbers into `params`.")
    return tuple(jax.tree.leaves(free))


@jit(brief=True)
def _sizes(plant: Plant, x: Array, u: Array, u_size: Array, y_size: Array) -> Array:
    """What the outputs' sizes say of each state's; for a hidden one, what moves it."""
    A, B = jax.jacfwd(plant.advance, (0, 1))(x, u)
    C = jax.jacfwd(plant.measure)(x, u)
    seen = jnp.abs(jnp.linalg.pinv(C / y_size[:, None])).sum(1)
    spread, effect = reached(A, B, jnp.diag(seen**2), 20)
    return jnp.where(seen > 0, seen, jnp.maximum(spread, times(effect, u_size)))


def _first_states(plant: Plant, chunk: Data, x0: ArrayLike | None) -> list[np.ndarray]:
    """Places to start the filter from: an equilibrium for the first input, and the first output."""
    n = len(plant.states)
    if x0 is not None:
        return [np.asarray(checks.vector(x0, n, "x0"))]
    u, rows = chunk.acting[0], np.eye(n + len(plant.inputs) + len(plant.outputs))
    y = np.nan_to_num(chunk.y[np.isfinite(chunk.y).argmax(0), np.arange(len(plant.outputs))])
    steady = trim.search(plant, None, u, rows[n : n + len(u)], u)
    starts = [np.asarray(steady.x)] * bool(steady.ok) + [np.full(n, 1e-2), np.ones(n)]

    def output_error(x: np.ndarray) -> tuple[Array, Array]:
        return plant.observe(x, u) - y, local_jacobians(plant, x, u).C

    return [gauss_newton(output_error, x, 5) for x in starts]


def grey_box(
    plant: Plant, data: Data, names: Sequence[str] | None, x0: ArrayLike | None, seed: int
) -> Fit:
    free, few = _free(plant, names), data.subset()
    leaves = [np.ravel(a) for a in compress(jax.tree.leaves(plant.params), free)]
    sizes = [np.where(a != 0, np.abs(a), np.abs(a).max() or 1.0) for a in leaves]
    values, scale = np.concatenate(leaves), np.concatenate(sizes)
    prior = Prior(free, values, scale, np.full(len(values), 1e-6), np.full(len(values), -1))
    y, u = few.y, few.acting
    y_size, options = np.nanstd(y, 0), []
    change = np.nan_to_num(np.sqrt(np.nanmedian(np.diff(y, axis=0) ** 2, 0))) + 1e-3 * y_size
    for x in _first_states(plant, few.chunks[0], x0):
        size = np.asarray(_sizes(plant, x, u.mean(0), u.std(0), y_size))
        size = np.where(np.isfinite(size) & (size > 0), size, np.abs(x) + 1)
        levels = np.log(np.r_[size * np.clip(np.max(change / y_size), 0.01, 0.1), change / 2])
        noise = Noise(levels, Belief(x, np.diag(size)))
        fit = Fit(plant, noise, np.r_[size, y_size], prior, np.ones(len(levels), bool))
        found = fit.errors(few)
        options.append((np.sum(found.error**2 / found.variance + np.log(found.variance)), fit))
    usable = [option for option in options if np.isfinite(option[0])]
    if not usable:
        raise SolveError(
            "With its first parameters, `model` gives NaN or infinity on these logs. Guess them "
            "closer, pass the first state as `x0`, or guard its roots and divisions."
        )
    initial, training = min(usable, key=lambda option: option[0])[1], few.training()
    least, best = selected(likeliest(initial, training, 15), few, 60)
    if not is_contracting(best, few):
        return best
    # The likeliest parameters of a model that cannot match the plant can be far from those that
    # run best, and have other minima between. So the free run is also fitted from the start.
    scatter = np.exp(0.3 * np.random.default_rng(seed).normal(size=(_STARTS, len(values))))
    levels = np.log(np.r_[1e-6 * initial.sizes[initial.is_process], 0.3 * y_size])
    start = faded(initial.with_levels(levels), 1, 0.8)
    fits = cores.each(
        lambda f: optimised(start.with_values(values * f), training, 60), (1, *scatter)
    )
    other = min(fits, key=lambda fit: free_run_error(fit, few))
    return other if score(other, few) < least - 0.1 else best


def standard_errors(fit: Fit, data: Data) -> PyTree:
    """For each parameter, from the Fisher information: 0 if it was fixed, inf if it is not seen."""
    information = quadratic_model(fit, data).information
    size = np.sqrt(np.diag(information))
    size = np.where(size > 0, size, 1)
    values, vectors = np.linalg.eigh(np.nan_to_num(information / np.outer(size, size)))
    seen = values > 1e-11
    variance = vectors[:, seen] ** 2 @ (1 / values[seen])
    variance[np.sum(vectors[:, ~seen] ** 2, 1) > 1e-6] = np.inf
    zeros = jax.tree.map(lambda a: np.zeros(np.shape(a)), fit.plant.params)
    return fit.as_params(np.sqrt(variance) / size * fit.prior.scale, zeros)
