"""The extended Kalman filter's innovations on a chunk, and their derivatives.

With innovations e of variance v, the negative log-likelihood is `sum(e^2 / v + log v) / 2`.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, PyTree

from ..compiler.scalar import native
from ..estimation.belief import Belief
from ..estimation.sequence import Record, Row, run_filter
from ..linear.dense import product
from ..model.plant import Plant
from ..runtime.arrays import Array
from ..runtime.jit import jit
from .data import Data


class Noise(NamedTuple):
    """The logarithms of the process and then the sensor deviations, and the first state's prior."""

    levels: Array
    prior: Belief
    fading: Array = np.ones(())
    """A factor on the filter's spread. Below 1 it stops correcting even an unstable model."""


def _filtered(plant: Plant, noise: Noise, chunk: Data) -> Row:
    n, levels = len(plant.states), jnp.exp(noise.levels)
    # While the belief is still wide its linearisation is poor, and more noise allows for that.
    width = jnp.sqrt(jnp.sum(noise.prior.root**2, 1))
    process = jnp.hypot(levels[None, :n], 0.03 * width[None] * 0.2 ** chunk.age[:, None])
    fading = jnp.where(chunk.age < 30, 1, noise.fading)
    record = Record(chunk.y, chunk.held, chunk.acting, process, chunk.age == 0, fading)
    return run_filter(plant, record, noise.prior, levels[n:], slopes=lax.stop_gradient)


class Errors(NamedTuple):
    """`error` is zero and `variance` 1 where an output is missing."""

    error: Array
    variance: Array
    predicted: Array
    x: Array
    A: Array


def _errors(rows: Row) -> Errors:
    error, variance, _, seen = rows.innovations
    return Errors(error, jnp.where(seen, variance, 1), rows.expected, rows.after.mean, rows.A)


@jit
@native
def errors(plant: Plant, noise: Noise, chunk: Data) -> Errors:
    return _errors(_filtered(plant, noise, chunk))


@jit
@native
def noise_information(plant: Plant, noise: Noise, chunk: Data) -> tuple[Array, Array]:
    """The Fisher information of the noise levels, and the negative log-likelihood's gradient."""

    def of(levels: Array) -> tuple[tuple[Array, Array], Errors]:
        found = _errors(_filtered(plant, noise._replace(levels=levels), chunk))
        return (found.error.ravel(), jnp.log(found.variance).ravel()), found

    (d_error, d_log_variance), found = jax.jacfwd(of, has_aux=True)(noise.levels)
    deviation = jnp.sqrt(found.variance.ravel())
    d_error, whitened = d_error / deviation[:, None], found.error.ravel() / deviation
    information = d_error.T @ d_error + d_log_variance.T @ d_log_variance / 2
    return information, whitened @ d_error + (1 - whitened**2) @ d_log_variance / 2


@jit
@native
def jacobian(
    plant: Plant, free: tuple[bool, ...], noise: Noise, chunk: Data
) -> tuple[Errors, Float[Array, "errors parameters"]]:
    """The errors, and the Jacobian of the whitened ones by the leaves that `free` marks.

    The filter's gains are held fixed. That is Gauss-Newton with the states marginalised out, and it
    costs one linear recursion, of the state's sensitivity S, in place of a filter for each column.
    """
    rows = _filtered(plant, noise, chunk)
    params, fixed = eqx.partition(plant.params, jax.tree.structure(plant.params).unflatten(free))

    def partials(before: Array, after: Array, held: Array, acting: Array) -> Array:
        def both(params: PyTree) -> Array:
            varied = dataclasses.replace(plant, params=eqx.combine(params, fixed))
            return jnp.concatenate([varied.advance(after, acting), varied.measure(before, held)])

        blocks = jax.tree.leaves(jax.jacrev(both)(params))
        return jnp.concatenate([block.reshape(len(block), -1) for block in blocks], 1)

    def step(S: Array, row: tuple) -> tuple[Array, Array]:
        direct, A, C, innovations, age = row

        def output(S: Array, row: tuple) -> tuple[Array, Array]:
            direct, C, (_, variance, gain, seen) = row
            d_error = jnp.where(seen, -direct - product(C[None], S)[0], 0)
            return S + gain[:, None] * d_error[None], jnp.where(
                seen, d_error * lax.rsqrt(variance), 0
            )

        S, d_error = lax.scan(output, jnp.where(age == 0, 0, S), (direct[len(A) :], C, innovations))
        return product(A, S) + direct[: len(A)], d_error

    direct = jax.vmap(partials)(rows.before, rows.after.mean, chunk.held, chunk.acting)
    first = jnp.zeros((len(plant.states), direct.shape[2]))
    J = lax.scan(step, first, (direct, rows.A, rows.C, rows.innovations, chunk.age))[1]
    return _errors(rows), J.reshape(-1, J.shape[2])
