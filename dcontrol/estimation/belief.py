"""A Gaussian belief about a state, and the two steps of the Kalman filter.

The covariance is held as a square root. It then stays positive semidefinite in any precision, and
float32 serves where the usual form needs float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..linear.dense import product
from ..linear.factors import reciprocal, root, times, triangular
from ..model.signals import wrap
from ..runtime.arrays import Array


class Belief(NamedTuple):
    mean: Float[Array, " n"]
    root: Float[Array, "n n"]


class Innovations(NamedTuple):
    """For each output in turn: its innovation given those before it, the variance and the gain.

    A missing output has an innovation and a gain of zero.
    """

    error: Float[Array, " p"]
    variance: Float[Array, " p"]
    gain: Float[Array, "p n"]
    seen: Array

    @property
    def log_likelihood(self) -> Array:
        variance = jnp.where(self.seen, self.variance, 1)
        each = self.error**2 / variance + jnp.log(2 * jnp.pi * variance)
        return -0.5 * jnp.sum(jnp.where(self.seen, each, 0))


def with_slope(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """The value and the Jacobian."""
    slope, value = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(x)
    return value, slope


def predicted(belief: Belief, mean: Array, A: Array, noise: Array) -> Belief:
    """After a step with the result `mean` and the slope A. `noise` is a root of its covariance."""
    return Belief(mean, triangular(jnp.concatenate([product(A, belief.root), noise], 1)))


def corrected(
    belief: Belief, error: Array, C: Array, deviation: Array, seen: Array
) -> tuple[Belief, Innovations]:
    """After outputs that are off by `error`, taken one at a time: Potter's update (1963)."""

    def one(now: Belief, output: tuple[Array, ...]) -> tuple[Belief, Innovations]:
        error, row, deviation, seen = output
        error = jnp.where(seen, error - (row * now.mean).sum(), 0)
        spread = times(now.root.T, row)
        variance = (spread**2).sum() + deviation**2
        inverse = jnp.where(seen, reciprocal(variance), 0)
        gain = times(now.root, spread) * inverse
        shrunk = now.root - gain[:, None] * spread[None] / (1 + deviation * root(inverse))
        return Belief(now.mean + gain * error, shrunk), Innovations(error, variance, gain, seen)

    first = Belief(jnp.zeros_like(belief.mean), belief.root)
    change, innovations = lax.scan(one, first, (error, C, deviation, seen))
    return Belief(belief.mean + change.mean, change.root), innovations


def difference(y: Array, expected: Array, angles: np.ndarray) -> Array:
    """`y - expected` with angles wrapped, and zero where y is missing."""
    return wrap(jnp.where(jnp.isfinite(y), y, expected) - expected, angles)
