"""Stochastic gradient descent over a sequence of batches, with any of Optax's optimisers."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import PyTree

from ..runtime.arrays import Scalar

Weights = TypeVar("Weights")
Batch = TypeVar("Batch")


def minimise(
    loss: Callable[[Weights, Batch], Scalar],
    weights: Weights,
    batches: Batch,
    optimizer: optax.GradientTransformation,
    state: optax.OptState | None = None,
) -> tuple[Weights, optax.OptState]:
    """One step for each row of `batches`. A part of a gradient that is not finite counts as 0."""

    def step(carry: tuple[PyTree, optax.OptState], batch: Batch) -> tuple[PyTree, None]:
        weights, state = carry
        gradient = jax.grad(loss)(weights, batch)
        gradient = jax.tree.map(lambda g: jnp.where(jnp.isfinite(g), g, 0), gradient)
        updates, state = optimizer.update(gradient, state, weights)
        return (optax.apply_updates(weights, updates), state), None

    start: PyTree = weights
    return lax.scan(step, (start, optimizer.init(start) if state is None else state), batches)[0]
