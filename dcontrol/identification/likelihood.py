"""The filter's innovations on a chunk, and their slopes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..estimation.belief import Belief
from ..estimation.sequence import Record, Row, run_filter
from ..linear.dense import product
from ..model.plant import Plant
from ..runtime.arrays import Array
from ..runtime.jit import jit
from .data import Chunk


class Noise(NamedTuple):
    """The logarithms of the process and then the sensor deviations, and the first state's prior."""

    levels: Array
    prior: Belief
    doubt: Array = np.ones(())
    """Below 1 the filter stops correcting even an unstable model, once it has found the state."""


def _rows(plant: Plant, noise: Noise, chunk: Chunk) -> Row:
    n, levels = len(plant.states), jnp.exp(noise.levels)
    # While the belief is still wide its linearisation is poor, and more noise allows for that.
    width = jnp.sqrt(jnp.sum(noise.prior.root**2, 1))
    process = jnp.hypot(levels[None, :n], 0.03 * width[None] * 0.2 ** chunk.age[:, None])
    doubt = jnp.where(chunk.age < 30, 1, noise.doubt)
    record = Record(chunk.y, chunk.held, chunk.acting, process, chunk.age == 0, doubt)
    return run_filter(plant, record, noise.prior, levels[n:], slopes=lax.stop_gradient)


class Errors(NamedTuple):
    """`error` is zero and `variance` 1 where an output is missing."""

    error: Array
    variance: Array
    expected: Array
    x: Array
    A: Array


def _errors(rows: Row) -> Errors:
    error, variance, _, seen = rows.innovations
    return Errors(error, jnp.where(seen, variance, 1), rows.expected, rows.after.mean, rows.A)


@jit
def errors(plant: Plant, noise: Noise, chunk: Chunk) -> Errors:
    return _errors(_rows(plant, noise, chunk))


@jit
def noise_slopes(plant: Plant, noise: Noise, chunk: Chunk) -> tuple[Array, Array]:
    """The Fisher information of the noise levels, and the negative log-likelihood's gradient."""

    def of(levels: Array) -> tuple[tuple[Array, Array], Errors]:
        found = _errors(_rows(plant, noise._replace(levels=levels), chunk))
        return (found.error.ravel(), jnp.log(found.variance).ravel()), found

    (moved, widened), found = jax.jacfwd(of, has_aux=True)(noise.levels)
    deviation = jnp.sqrt(found.variance.ravel())
    moved, whitened = moved / deviation[:, None], found.error.ravel() / deviation
    information = moved.T @ moved + widened.T @ widened / 2
    return information, whitened @ moved + (1 - whitened**2) @ widened / 2


@jit
def slopes(plant: Plant, free: Any, noise: Noise, chunk: Chunk) -> tuple[Errors, Array]:
    """The errors, and the slope of each whitened one by the parameters that `free` marks.

    The filter's gains are held fixed. That is Gauss-Newton with the states marginalised out, and it
    costs one linear recursion in place of a filter for each parameter.
    """
    rows = _rows(plant, noise, chunk)
    leaves, structure = jax.tree.flatten(plant.params)
    places = [i for i, is_free in enumerate(free) if is_free]

    def own(before: Array, after: Array, held: Array, acting: Array) -> Array:
        def both(values: list[Array]) -> Array:
            given = dict(zip(places, values, strict=True))
            params = structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
            varied = dataclasses.replace(plant, params=params)
            return jnp.concatenate([varied.advance(after, acting), varied.measure(before, held)])

        blocks = jax.jacrev(both)([leaves[i] for i in places])
        return jnp.concatenate([block.reshape(len(block), -1) for block in blocks], 1)

    def step(S: Array, row: tuple[Any, ...]) -> tuple[Array, Array]:
        own, A, C, innovations, age = row

        def output(S: Array, row: tuple[Any, ...]) -> tuple[Array, Array]:
            own, C, (_, variance, gain, seen) = row
            moved = jnp.where(seen, -own - _thin(C[None], S)[0], 0)
            return S + gain[:, None] * moved[None], jnp.where(seen, moved * lax.rsqrt(variance), 0)

        S, moved = lax.scan(output, jnp.where(age == 0, 0, S), (own[len(A) :], C, innovations))
        return _thin(A, S) + own[: len(A)], moved

    direct = jax.vmap(own)(rows.before, rows.after.mean, chunk.held, chunk.acting)
    first = jnp.zeros((len(plant.states), direct.shape[2]))
    J = lax.scan(step, first, (direct, rows.A, rows.C, rows.innovations, chunk.age))[1]
    return _errors(rows), J.reshape(-1, J.shape[2])


def _thin(M: Array, wide: Array) -> Array:
    """`M @ wide` for a small M, as one fused loop."""
    if len(wide) > 12:
        return product(M, wide)
    return functools.reduce(jnp.add, (M[:, k, None] * wide[None, k] for k in range(len(wide))))
