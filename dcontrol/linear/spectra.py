"""The spectral radius, with a derivative that stays finite at repeated eigenvalues."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from ..runtime.arrays import Array, ArrayLike, Scalar
from ..runtime.jit import jit
from ..runtime.precision import precise
from . import matrices
from .dense import product


def _dominant(M: Array) -> Array:
    finite = jnp.isfinite(M).all()
    poles = jnp.linalg.eigvals(jnp.where(finite, M, 0))
    return jnp.where(finite, poles[jnp.argmax(jnp.abs(poles))], jnp.nan)


def _slope(M: Array) -> Array:
    """The radius's gradient, from the projector P onto the dominant eigenvalue: d pole = tr(P dM).

    P is a power of the resolvent just outside that eigenvalue. Unlike eigenvectors, it stays
    finite where the eigenvalue is repeated, and shares the derivative among the copies.
    """
    pole, eps = _dominant(lax.stop_gradient(M)), jnp.finfo(M.dtype).eps
    eye = jnp.eye(len(M), dtype=pole.dtype)
    unit = M / jnp.where(pole == 0, 1, pole)
    resolvent = jnp.linalg.inv((1 + eps**0.45) * eye - unit) * eps**0.45
    resolvent = jnp.where(jnp.abs(resolvent).max() < 1 / eps, resolvent, eye)
    power = product(resolvent, resolvent)
    projector = power / jnp.trace(power)
    # `turn` is 1, but tells second derivatives how the eigenvalue's angle changes.
    turn = jnp.sum(projector.T * unit) + (pole == 0)
    direction = jnp.conj(jnp.sign(pole) * turn) / jnp.abs(turn)
    return (direction * projector.T).real


@jax.custom_jvp
def _radius(M: Array) -> Array:
    return jnp.abs(_dominant(M))


@_radius.defjvp
def _radius_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _radius(*primals), jnp.sum(_slope(*primals) * tangents[0])


_compiled = jit(_radius)


@precise
def spectral_radius(M: ArrayLike) -> Float[Array, ""]:
    """The largest magnitude of an eigenvalue of M.

    Where the radius has no derivative, at a tie or a Jordan block, the result is finite: that
    of one of the tied eigenvalues, or of the mean of repeated ones, steep along a Jordan chain.
    """
    return _compiled(matrices.square(M, "M"))


@precise
def stability_loss(M: ArrayLike, margin: Scalar = 0.1) -> Float[Array, ""]:
    """`max(0, spectral_radius(M) - (1 - margin))**2`."""
    return jnp.maximum(0, spectral_radius(M) - (1 - margin)) ** 2
