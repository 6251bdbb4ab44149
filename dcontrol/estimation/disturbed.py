"""A plant under constant offsets, which stand for disturbances and for a model's errors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..model import sampled
from ..model.plant import Plant
from ..runtime.arrays import Array


class Disturbed(NamedTuple):
    """`offsets` is added to (the input, the next state, the output); None is zero."""

    plant: Plant
    offsets: Array | None = None

    def _parts(self) -> list[jax.Array]:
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
