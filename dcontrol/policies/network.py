"""The hidden layers that the neural policies and encoders share."""

from collections.abc import Sequence
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..runtime.arrays import Array
from ..runtime.registry import stored


@stored("Trunk")
class Trunk(eqx.Module):
    """Fully connected tanh layers. Whoever uses them adds the linear layer on top."""

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]

    def __init__(self, inputs: int, hidden: Sequence[int], rng: np.random.Generator) -> None:
        shapes = list(pairwise([inputs, *hidden]))
        self.weights = tuple(jax.device_put(rng.normal(0, a**-0.5, (b, a))) for a, b in shapes)
        self.biases = tuple(jax.device_put(rng.normal(0, 0.3, b)) for _, b in shapes)

    def __call__(self, x: Array) -> Array:
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = jnp.tanh(weight @ x + bias)
        return x
