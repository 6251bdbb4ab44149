"""A float32 sine and cosine that vectorise.

XLA's CPU back end calls libm for one element at a time, and that would dominate the rollout of
most mechanisms. These are within 1e-7 of the true values for |x| < 8000. Past that they are the
sine and cosine of a number within one rounding of x.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from ..runtime.jit import jit

# pi/2 in three parts (Cody and Waite, 1980).
# The first two have so few bits that their products with k are exact.
_HEAD = 201 / 2**7
_MIDDLE = round((math.pi / 2 - _HEAD) * 2**22) / 2**22
_TAIL = math.pi / 2 - _HEAD - _MIDDLE


def _series(square: Array, first: int) -> Array:
    """The sum of (-square)^i / (first + 2i)! over four terms."""
    total = 0.0
    for i in reversed(range(4)):
        total = 1 / math.factorial(first + 2 * i) - square * total
    return jnp.asarray(total)


@jax.custom_jvp
@jit
def sincos(x: Array) -> tuple[Array, Array]:
    """sin(x) and cos(x), from Taylor series about the nearest multiple of pi/2."""
    k = jnp.floor(x * (2 / math.pi) + 0.5)
    r = jnp.clip(((x - k * _HEAD) - k * _MIDDLE) - k * _TAIL, -1.0, 1.0)
    square = r * r
    sine, cosine = r - r * square * _series(square, 3), 1 - square * _series(square, 2)
    quadrant = k.astype(jnp.int32)
    odd = (quadrant & 1) == 1
    sine, cosine = jnp.where(odd, cosine, sine), jnp.where(odd, sine, cosine)
    return (
        jnp.where((quadrant & 2) == 2, -sine, sine),
        jnp.where(((quadrant + 1) & 2) == 2, -cosine, cosine),
    )


@sincos.defjvp
def _sincos_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple:
    sine, cosine = sincos(*primals)
    return (sine, cosine), (cosine * tangents[0], -sine * tangents[0])
