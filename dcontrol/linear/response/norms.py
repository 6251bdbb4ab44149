"""The H2 and H-infinity norms of a linear system. Both are differentiable."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...runtime.arrays import Array, is_eager
from ...runtime.jit import jit
from ...runtime.precision import precise
from ..dense import product
from ..equations.lyapunov import stable_solution
from .frequency import Response, less_identity, peak, transfer


@precise
def h2(A: Array, B: Array, C: Array, D: Array, dt: float | None) -> Array:
    xp: ModuleType = np if is_eager() else jnp
    A, B, C, D = (xp.asarray(M) for M in (A, B, C, D))
    square = (D**2).sum() if dt is not None else xp.where(D.any(), xp.inf, 0)
    if len(A):
        gramian = stable_solution(A, product(B, B.T), dt is not None)
        square = square + xp.trace(product(C, gramian, C.T))
    return xp.where(xp.isnan(square), xp.inf, xp.sqrt(xp.maximum(square, 0)))[()]


def _peak(A: Array, B: Array, C: Array, D: Array, dt: float | None) -> tuple[float, float]:
    """The norm, and the frequency of the peak."""
    if not all(np.isfinite(M).all() for M in (A, B, C, D)):
        return np.nan, np.nan
    response = Response(less_identity(A, B, C, D, dt), dt)
    if not response.stable:
        return np.inf, np.nan
    height, place = peak(response)
    return height, float(response.frequency(place))


def hinf(A: Array, B: Array, C: Array, D: Array, dt: float | None) -> Array:
    if is_eager():
        return np.array(_peak(A, B, C, D, dt))[0]
    return _traced(A, B, C, D, dt)


@jit
def _traced(A: Array, B: Array, C: Array, D: Array, dt: float | None) -> Array:
    """The host finds the peak's frequency. The gain there then carries the derivative."""
    found = jax.pure_callback(
        lambda *parts: np.array(_peak(*parts, dt=dt), A.dtype),
        jax.ShapeDtypeStruct((2,), A.dtype),
        *lax.stop_gradient((A, B, C, D)),
        vmap_method="sequential",
    )
    at_infinity = jnp.isinf(found[1])

    def gain(w: Array) -> Array:
        value = jnp.where(at_infinity, 0, transfer(A, B, C, w, dt)) + D
        return jnp.linalg.norm(value, 2 if min(D.shape) > 1 else None)

    # A Newton step that stays put, but tells second derivatives how the peak moves.
    w = jnp.where(at_infinity, 0, found[1])
    slope, curvature = jax.value_and_grad(jax.grad(gain))(w)
    curvature = lax.stop_gradient(jnp.where(curvature < 0, curvature, -jnp.inf))
    shift = (slope - lax.stop_gradient(slope)) / curvature
    return jnp.where(jnp.isfinite(found[0]), gain(w - shift), found[0])
