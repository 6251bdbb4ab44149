"""The backward Riccati sweep, which solves a time-varying linear-quadratic problem."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from ..linear.dense import identity, product, solve, symmetric
from ..linear.factors import times
from ..runtime.arrays import Array


class Stages(NamedTuple):
    """With z = (x, u): `x' = F z + drift`, at the cost `z'H z / 2 + slope'z`."""

    F: Float[Array, "horizon n n+m"]
    H: Float[Array, "horizon n+m n+m"]
    slope: Float[Array, "horizon n+m"]
    drift: Float[Array, "horizon n"] | None = None


Choice = Callable[[Array, Array, Array], tuple[Array, Array]]
"""(curvature, slope, the stage's extra) -> the change of the input, and `free_inverse`."""


def sweep(
    stages: Stages, V: Array, v: Array, choose: Choice, extra: Array
) -> tuple[Array, Array, Array]:
    """Each stage's feedforward and gain, and the slope of the total cost along the feedforward.

    The terminal cost is `x'V x / 2 + v'x`.
    """
    n = len(V)

    def back(value: tuple[Array, Array], row: tuple[Stages, Array]) -> tuple[tuple, tuple]:
        (V, v), (stage, extra) = value, row
        v = v if stage.drift is None else v + times(V, stage.drift)
        Q = stage.H + product(stage.F.T, product(V, stage.F))
        q = stage.slope + times(stage.F.T, v)
        k, inverse = choose(Q[n:, n:], q[n:], extra)
        K = -product(inverse, Q[n:, :n])
        V = symmetric(Q[:n, :n] + product(Q[:n, n:], K))
        return (V, q[:n] + times(Q[:n, n:], k)), (k, K, (k * q[n:]).sum())

    k, K, slopes = lax.scan(back, (V, v), (stages, extra), reverse=True)[1]
    return k, K, slopes.sum()


def free_inverse(H: Array, free: Array) -> Array:
    """The inverse of H among the free inputs, and zero for the others."""
    both, eye = free[:, None] & free[None], identity(H)
    return jnp.where(both, solve(jnp.where(both, H, eye), eye), 0)


def within_box(H: Array, slope: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The least of `k'H k / 2 + slope'k` in a box around zero, by a primal-dual active set."""
    own = jnp.diagonal(H)

    def improve(_: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        k = state[0]
        wanted = k - (slope + times(H, k)) / own
        free = (low < wanted) & (wanted < high)
        held, inverse = jnp.where(free, 0, jnp.clip(wanted, low, high)), free_inverse(H, free)
        return held - times(inverse, slope + times(H, held)), inverse

    rounds = 1 if len(H) == 1 else min(len(H) + 1, 6)
    k, inverse = lax.fori_loop(0, rounds, improve, (jnp.zeros_like(slope), jnp.zeros_like(H)))
    return jnp.clip(k, low, high), inverse
