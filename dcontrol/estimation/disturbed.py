"""A plant under constant offsets, which stand for disturbances and for a model's errors."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ..linear.dense import product, solve
from ..linear.factors import reciprocal, root, times
from ..model import sampled
from ..model.plant import Plant
from ..runtime.arrays import Array


class Disturbed(NamedTuple):
    """`offsets` is added to (the input, the next state, the output); None is zero."""

    plant: Plant
    offsets: Array | None = None

    def _parts(self) -> list[Array]:
        m, n = len(self.plant.inputs), len(self.plant.states)
        assert self.offsets is not None
        return jnp.split(self.offsets, [m, m + n])

    def advance(self, state: sampled.Sampled, u: Array) -> sampled.Sampled:
        if self.offsets is None:
            return sampled.advance(self.plant, state, u)
        du, dx, _ = self._parts()
        after = sampled.advance(self.plant, state._replace(held=state.held + du[None]), u + du)
        return sampled.Sampled(after.x + dx, after.held - du[None])

    def measure(self, state: sampled.Sampled) -> Array:
        if self.offsets is None:
            return sampled.measure(self.plant, state)
        du, _, dy = self._parts()
        return sampled.measure(self.plant, state._replace(held=state.held + du[None])) + dy


def offsets_to_estimate(
    A: Array, B: Array, C: Array, gain: Array, priority: Array
) -> tuple[Array, Array]:
    """As many offsets as there are outputs, which together explain any lasting surprise.

    `gain` is the predictor gain of a filter without them. The results are their columns among all
    offsets, and the lasting surprise for a unit of each.
    """
    (p, n), eye = C.shape, jnp.eye(len(A), dtype=A.dtype)
    into_state = jnp.concatenate([B, eye, -gain], 1)
    surprise = product(C, solve(eye - A + product(gain, C), into_state))
    surprise += jnp.eye(p, surprise.shape[1], B.shape[1] + n, dtype=A.dtype)
    size = root(jnp.sum(surprise**2, 0))
    shows = size > jnp.finfo(A.dtype).eps ** 0.6 * root(jnp.sum(into_state**2, 0))

    def pick(rest: Array, _: None) -> tuple[Array, Array]:
        left = jnp.sqrt(jnp.sum(rest**2, 0))
        best = jnp.argmax(left * priority)
        direction = rest[:, best] * reciprocal(left[best])
        return rest - jnp.outer(direction, times(rest.T, direction)), best

    directions = lax.stop_gradient(surprise * jnp.where(shows, reciprocal(size), 0)[None])
    chosen = lax.scan(pick, directions, length=p)[1]
    return jnp.eye(len(size), dtype=A.dtype)[:, chosen], surprise[:, chosen]
