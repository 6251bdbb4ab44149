"""Compound primitives, rewritten in JAX in terms of simpler ones."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Rule = Callable[..., Array | Sequence[Array]]
"""(*operands, **the primitive's parameters) -> the results."""


def _first_extreme(extreme: Rule, x: Array, *, axes: Sequence[int], index_dtype: np.dtype) -> Array:
    """argmax or argmin. The first NaN wins."""
    (axis,) = axes
    best = (x == extreme(x, axis, keepdims=True)) | (x != x)
    places = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.min(jnp.where(best, places, x.shape[axis] - 1), axis)


def _cumulative(combine: Rule, x: Array, *, axis: int, reverse: bool) -> Array:
    rows = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0)
    later = lax.scan(lambda total, row: (combine(total, row),) * 2, rows[0], rows[1:])[1]
    totals = jnp.moveaxis(jnp.concatenate([rows[:1], later]), 0, axis)
    return jnp.flip(totals, axis) if reverse else totals


RULES: dict[str, Rule] = {
    "argmax": functools.partial(_first_extreme, jnp.max),
    "argmin": functools.partial(_first_extreme, jnp.min),
    "cumsum": functools.partial(_cumulative, lax.add),
    "cumprod": functools.partial(_cumulative, lax.mul),
    "cummax": functools.partial(_cumulative, lax.max),
    "cummin": functools.partial(_cumulative, lax.min),
}
