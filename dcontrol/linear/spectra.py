"""The spectral radius, with a derivative that stays finite at repeated eigenvalues."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ..eager import precise
from . import matrices
from .dense import product


def _log_growth(M: Array) -> Array:
    """log(|M^N|) / N for a huge N, by repeated squaring: Gelfand's formula."""
    precision = jnp.finfo(M.dtype)

    def square(carry: tuple[Array, Array], weight: Array) -> tuple[tuple[Array, Array], None]:
        power, total = carry
        squared = product(power, power)
        size = jnp.sum(squared**2)
        # The powers of a Jordan block tend to a nilpotent matrix. Stop before they underflow.
        going = size > precision.tiny**0.25
        size = jnp.where(going, size, 1)
        power = jnp.where(going, squared * lax.rsqrt(size), power)
        return (power, total + weight * jnp.log(size)), None

    size = jnp.sum(M**2)
    size = jnp.where(size == 0, 1, size)
    weights = 0.5 ** jnp.arange(2, 2 + precision.nmant * 2 // 3, dtype=M.dtype)
    return lax.scan(square, (M * lax.rsqrt(size), jnp.log(size) / 2), weights)[0][1]


@jax.custom_jvp
def _radius(M: Array) -> Array:
    finite = jnp.isfinite(M).all()
    return jnp.where(finite, jnp.abs(jnp.linalg.eigvals(jnp.where(finite, M, 0))).max(), jnp.nan)


@_radius.defjvp
def _radius_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    radius = _radius(*primals)
    return radius, radius * jnp.sum(jax.grad(_log_growth)(*primals) * tangents[0])


_compiled = jax.jit(_radius)


@precise
def spectral_radius(M: Any) -> Float[Array, ""]:
    """The largest magnitude of an eigenvalue of M.

    Where the radius has no derivative, at a tie or a Jordan block, the result is the finite
    derivative of the upper bound `|M^N|^(1/N)` for a large N.
    """
    return _compiled(matrices.square(M, "M"))


@precise
def stability_loss(M: Any, margin: Any = 0.1) -> Float[Array, ""]:
    """`max(0, spectral_radius(M) - (1 - margin))**2`."""
    return jnp.maximum(0, spectral_radius(M) - (1 - margin)) ** 2
