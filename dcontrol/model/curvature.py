"""The slope and curvature of a cost, by central differences.

Autodiff would not do here: costs such as |x| and norms have no second derivative at their minimum.
For a quadratic cost these are exact.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..runtime.arrays import Array


def slope(cost: Callable[[Array], Array], point: Array, steps: Array) -> Array:
    return jax.vmap(lambda d: cost(point + d) - cost(point - d))(jnp.diag(steps)) / (2 * steps)


def curvature(cost: Callable[[Array], Array], point: Array, steps: Array) -> Array:
    """Half the Hessian: the H for which the cost grows as d'Hd."""

    def bend(d: Array) -> Array:
        return cost(point + d) + cost(point - d) - 2 * cost(point)

    moves = jnp.diag(steps)
    mixed = jax.vmap(lambda a: jax.vmap(lambda b: bend((a + b) / 2) - bend((a - b) / 2))(moves))
    return mixed(moves) / (2 * steps[:, None] * steps[None])
