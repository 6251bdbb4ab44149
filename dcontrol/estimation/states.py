"""Estimate a plant's states from a log."""

from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..compiler.scalar import native
from ..errors import InputError
from ..linear import matrices
from ..model.log import Log, check_same_signals, held_inputs
from ..model.plant import Plant
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, cast, is_concrete
from ..runtime.jit import jit
from ..runtime.precision import default_float, precise
from .belief import Belief
from .sequence import Record, plant_inputs, run_filter, run_smoother

Data: TypeAlias = Log | tuple[ArrayLike, ArrayLike]
_Pair: TypeAlias = tuple[Array, Array]
_Given: TypeAlias = tuple[ArrayLike | None, ArrayLike | None]
_Passes: TypeAlias = tuple[int, float] | None
"""The smoother's iterations and damping; None for the filter."""


class States(eqx.Module):
    """For each sample, the mean and the covariance of the state, and the output at that mean."""

    x: Float[Array, "steps n"]
    covariance: Float[Array, "steps n n"]
    y: Float[Array, "steps p"]
    log_likelihood: Float[Array, ""]

    def __repr__(self) -> str:
        return f"States(x of shape {self.x.shape}, log_likelihood={self.log_likelihood})"


def data_prior(plant: Plant) -> Belief:
    """For a learned plant, a belief as wide as the states in its data."""
    starts, angles = np.asarray(plant.starts), plant.signals.state_angles
    spread = np.atleast_2d(np.cov(np.where(angles, 0, starts).T)) + np.diag(4.0 * angles)
    spread += 0.01 * np.diag(np.diag(spread)) + 1e-300 * np.eye(len(spread))
    return Belief(np.where(angles, 0, starts.mean(0)), np.linalg.cholesky(spread))


def _prior(plant: Plant, x0: ArrayLike | None, covariance: ArrayLike | None) -> Belief:
    n, own = len(plant.states), plant.starts is not None and is_concrete(plant.starts)
    mean, root = data_prior(plant) if own else (np.zeros(n), 10 * np.eye(n))
    if x0 is not None:
        mean = checks.vector(x0, n, "x0")
    if covariance is not None:
        given = checks.real(covariance, "covariance")
        given = given * np.eye(n) if given.ndim == 0 else given
        covariance = jnp.asarray(matrices.weight(given, "covariance", n))
        known = jnp.diag(jnp.diagonal(covariance) == 0)
        root = jnp.where(known, 0, jnp.linalg.cholesky(covariance + known))
        if is_concrete(root) and not np.isfinite(root).all():
            raise InputError(
                "`covariance` must be positive definite, but for states that are known."
            )
    return Belief(mean, root)


def _arrays(plant: Plant, log: Data) -> _Pair:
    if isinstance(log, Log):
        check_same_signals(log, plant.dt, plant.inputs, plant.outputs, "The log", "the plant")
        return held_inputs(log.u), log.y
    if not (isinstance(log, tuple) and len(log) == 2):
        raise InputError("`log` must be a dc.Log, or a pair (u, y) of arrays.")
    u, y = checks.real(log[0], "u"), checks.real(log[1], "y", finite=False)
    if (u.shape[1:], y.shape) != ((len(plant.inputs),), (len(u), len(plant.outputs))):
        raise InputError(
            f"`u` and `y` must have a row of {plant.inputs} and of {plant.outputs} for each "
            f"sample, but have shapes {u.shape} and {y.shape}."
        )
    return u, y


@jit
@native
def _run(plant: Plant, data: _Pair, noise: list[Array], prior: Belief, passes: _Passes) -> States:
    (u, y), (process, sensor), prior = cast((data, noise, prior), data[1].dtype)
    fresh = jnp.zeros(len(y), bool)
    record = Record(y, *plant_inputs(plant.signals, u), jnp.tile(process, (len(y), 1)), fresh)
    if passes is None:
        rows = run_filter(plant, record, prior, sensor)
        beliefs = rows.after
    else:
        beliefs, rows = run_smoother(plant, record, prior, sensor, *passes)
    return States(
        beliefs.mean,
        jnp.einsum("tij,tkj->tik", beliefs.root, beliefs.root, precision="highest"),
        jax.vmap(plant.measure)(beliefs.mean, record.held),
        rows.innovations.log_likelihood,
    )


def _estimate(
    plant: Plant, log: Data, prior: _Given, deviations: _Given, passes: _Passes
) -> States:
    if not isinstance(plant, Plant):
        raise InputError(f"`plant` must be a plant, not a {type(plant).__name__}.")
    own = {"process_noise": plant.signals.process_noise, "sensor_noise": plant.signals.sensor_noise}
    noise = [
        default if given is None else checks.for_each(given, len(default), name)
        for given, (name, default) in zip(deviations, own.items(), strict=True)
    ]
    if is_concrete(noise) and not (np.any(noise[0]) or np.all(noise[1])):
        raise InputError(
            "A filter needs noise: give the plant, or this call, `sensor_noise` for each output, "
            "or `process_noise`."
        )
    u, y = _arrays(plant, log)
    y = y if isinstance(y, jax.Array) else y.astype(default_float())
    return _run(plant, (u, y), noise, _prior(plant, *prior), passes)


@precise
def filter_states(
    plant: Plant,
    log: Data,
    *,
    x0: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    process_noise: ArrayLike | None = None,
    sensor_noise: ArrayLike | None = None,
) -> States:
    """The state at each sample, given the outputs up to it: the extended Kalman filter.

    On a linear plant it is the Kalman filter. NaN in an output is a missing value.

    Args:
        log: a `Log`, or a pair `(u, y)` of arrays, which may be traced.
        x0, covariance: the prior of the first state. A number is a multiple of I. By default
            0 and 100 I; for a learned plant, those of its data.
        process_noise, sensor_noise: standard deviations, in place of the plant's.
    """
    return _estimate(plant, log, (x0, covariance), (process_noise, sensor_noise), None)


@precise
def smooth_states(
    plant: Plant,
    log: Data,
    *,
    x0: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    process_noise: ArrayLike | None = None,
    sensor_noise: ArrayLike | None = None,
    iterations: int = 6,
    damping: float = 0.0,
) -> States:
    """The state at each sample, given all outputs: the iterated extended Kalman smoother.

    Each of the `iterations` linearises at the last result, moved by `1 - damping` of the way to the
    new one. The other arguments are those of `filter_states`.
    """
    if not 0 <= checks.number(damping, "damping", zero=True) < 1:
        raise InputError(f"`damping` must be at least 0 and below 1, not {damping!r}.")
    passes = (checks.count(iterations, "iterations"), float(damping))
    return _estimate(plant, log, (x0, covariance), (process_noise, sensor_noise), passes)
