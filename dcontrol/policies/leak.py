"""Limits through which some of a gradient passes, so that training can leave a saturated input."""

import jax
import jax.numpy as jnp
import numpy as np

from ..model.signals import clip, excess
from ..runtime.arrays import Array, Scalar


@jax.custom_vjp
def _leaky(wanted: Array, limited: Array, opening: Array) -> Array:
    """`limited`. The share `|opening|` of a gradient of `opening`'s sign reaches `wanted`."""
    return limited


_leaky.defvjp(
    lambda wanted, limited, opening: (limited, opening),
    lambda opening, g: (jnp.where(opening * g > 0, jnp.abs(opening) * g, 0), g, None),
)


def leaky_clip(
    wanted: Array, low: np.ndarray, high: np.ndarray, scale: np.ndarray, share: Scalar
) -> jax.Array:
    """`clip`. At `e` times `scale` past a limit, `share / (1 + e^2)` of a gradient back passes."""
    past = excess(wanted, low, high) / scale.astype(wanted.dtype)
    opening = share * jnp.sign(past) / (1 + past**2)
    rows = zip(wanted, clip(wanted, low, high), opening, strict=True)
    return jnp.stack([_leaky(*row) for row in rows])
