"""How large a plant's signals get, for where nothing but its linearisation says so."""

import jax.numpy as jnp
from jax import lax

from ..linear.dense import product
from ..linear.factors import root
from ..linear.spectra import spectral_radius
from ..runtime.arrays import Array


def reached(A: Array, B: Array, spread: Array, steps: int) -> tuple[Array, Array]:
    """The largest size of each state as the second moment `spread` evolves for some steps.

    The second result is how far a unit of each input can move each state in that time. Growth is
    taken out of A first, as a controller would take it out.
    """
    A = A / jnp.maximum(1, spectral_radius(A))

    def step(state: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
        spread, most, response, effect = state
        spread = product(A, spread, A.T)
        most = jnp.maximum(most, jnp.diagonal(spread))
        return (spread, most, product(A, response), effect + jnp.abs(response)), None

    first = (spread, jnp.diagonal(spread), B, jnp.zeros_like(B))
    _, most, _, effect = lax.scan(step, first, length=steps)[0]
    return root(most), effect
