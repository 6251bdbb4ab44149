"""The plant as a controller meets it: with the inputs that its delay and its hold remember."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..runtime.arrays import Array
from .plant import Plant


class Sampled(NamedTuple):
    """The state, and the past inputs that still matter, newest first."""

    x: Float[Array, " n"]
    held: Float[Array, "k m"]

    @property
    def vector(self) -> Array:
        return jnp.concatenate([self.x, self.held.ravel()])


def from_vector(plant: Plant, z: Array) -> Sampled:
    """The inverse of `Sampled.vector`."""
    n = len(plant.states)
    return Sampled(z[:n], z[n:].reshape(plant.signals.held, len(plant.inputs)))


def steady(plant: Plant, x: Array, u: Array) -> Sampled:
    """At `x`, after `u` has been applied for a long time."""
    return Sampled(x, jnp.broadcast_to(jnp.asarray(u, x.dtype), (plant.signals.held, len(u))))


def _delayed(plant: Plant, queue: Array) -> Array:
    """The input whose delay is over. Where that ends within a sample, its mean over the sample."""
    most = plant.signals.delay_steps
    if plant.lag is None:
        return queue[most]
    lag, ages = jnp.minimum(plant.lag, most).astype(queue.dtype), np.arange(most + 1.0)
    return jnp.maximum(0, 1 - jnp.abs(lag - ages.astype(queue.dtype))) @ queue[: most + 1]


def acting(plant: Plant, state: Sampled, u: Array) -> Array:
    """The input that acts over the sample in which `u` is sent."""
    return _delayed(plant, jnp.concatenate([u[None], state.held]))


def measure(plant: Plant, state: Sampled) -> Array:
    """The output, with the input that acted over the last sample still held."""
    if plant.signals.feedthrough:
        return plant.measure(state.x, _delayed(plant, state.held))
    return plant.measure(state.x, jnp.zeros(len(plant.inputs), state.x.dtype))


def advance(plant: Plant, state: Sampled, u: Array) -> Sampled:
    """Send `u`, and let the input whose delay is over act for one sample."""
    held = jnp.concatenate([u[None], state.held])[:-1]
    return Sampled(plant.advance(state.x, acting(plant, state, u)), held)


def state_names(plant: Plant) -> tuple[str, ...]:
    ages = range(1, plant.signals.held + 1)
    return plant.states + tuple(f"{name}[-{age}]" for age in ages for name in plant.inputs)
