"""The functions of a learned plant: a linear part, and a network with one hidden layer.

Raiko and Tornio (2005) control with such a neural state-space model, and Rosenqvist and Karlström
(2005) with a piecewise linear one.
"""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..model.signals import Constants, unrolled
from ..runtime.arrays import Array
from ..runtime.registry import stored

_ACTIVATIONS = {"neural": jax.nn.silu, "piecewise": jax.nn.relu, "linear": jax.nn.relu}


@stored("Weights")
class Weights(eqx.Module):
    """With s the features of the state and v = (s, scaled u, 1), for the activation g:

    x' = x + linear @ v + top @ g(hidden @ v)
    scaled y = readout @ (x, 1) + output_top @ g(output_hidden @ (s, 1))
    """

    linear: Array
    hidden: Array
    top: Array
    readout: Array
    output_hidden: Array
    output_top: Array


@dataclass(frozen=True, eq=False)
class _Map(Constants):
    kind: str
    angles: np.ndarray
    """Which states are angles. Each has a sine and a cosine as its features."""
    mean: np.ndarray
    scale: np.ndarray

    def network(self, top: Array, hidden: Array, v: Array) -> Array:
        return top @ _ACTIVATIONS[self.kind](hidden @ v)


@stored("LearnedStep")
@dataclass(frozen=True, eq=False)
class LearnedStep(_Map):
    def __call__(self, x: Array, u: Array, p: Weights) -> Array:
        u = (u - self.mean.astype(x.dtype)) / self.scale.astype(x.dtype)
        v = jnp.concatenate([unrolled(x, self.angles), u, jnp.ones(1, x.dtype)])
        return x + (p.linear @ v + self.network(p.top, p.hidden, v))


@stored("LearnedOutput")
@dataclass(frozen=True, eq=False)
class LearnedOutput(_Map):
    def __call__(self, x: Array, u: Array, p: Weights) -> Array:
        v = jnp.append(unrolled(x, self.angles), 1)
        y = p.readout @ jnp.append(x, 1) + self.network(p.output_top, p.output_hidden, v)
        return self.mean.astype(x.dtype) + self.scale.astype(x.dtype) * y
