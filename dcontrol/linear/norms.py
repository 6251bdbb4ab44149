"""The H2 and H-infinity norms of a linear system. Both are differentiable."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..runtime.arrays import Array, is_eager
from ..runtime.precision import precise
from .dense import product
from .frequency import Response, peak
from .lyapunov import stable_solution


@precise
def h2(A: Any, B: Any, C: Any, D: Any, dt: float | None) -> Any:
    xp: Any = np if is_eager() else jnp
    A, B, C, D = (xp.asarray(M) for M in (A, B, C, D))
    square = (D**2).sum() if dt is not None else xp.where(D.any(), xp.inf, 0)
    if len(A):
        spread = stable_solution(A, product(B, B.T), dt is not None)
        square = square + xp.trace(product(C, spread, C.T))
    return xp.where(xp.isnan(square), xp.inf, xp.sqrt(xp.maximum(square, 0)))[()]


def _peak(A: Any, B: Any, C: Any, D: Any, dt: float | None) -> tuple[float, float]:
    """The norm, and the frequency of the peak."""
    if not all(np.isfinite(M).all() for M in (A, B, C, D)):
        return np.nan, np.nan
    response = Response.of(A, B, C, D, dt)
    if not response.stable:
        return np.inf, np.nan
    height, place = peak(response)
    return height, response.frequency(place)


def hinf(A: Any, B: Any, C: Any, D: Any, dt: float | None) -> Any:
    if is_eager():
        return np.float64(_peak(A, B, C, D, dt)[0])
    return _traced(*map(jnp.asarray, (A, B, C, D)), dt)


@functools.partial(jax.jit, static_argnums=4)
def _traced(A: Array, B: Array, C: Array, D: Array, dt: float | None) -> Array:
    """The host finds the peak's frequency. The gain there then carries the derivative."""
    found = jax.pure_callback(
        lambda *parts: np.array(_peak(*parts, dt=dt), A.dtype),
        jax.ShapeDtypeStruct((2,), A.dtype),
        *lax.stop_gradient((A, B, C, D)),
        vmap_method="sequential",
    )
    endless = jnp.isinf(found[1])

    def gain(w: Array) -> Array:
        point = 1j * w if dt is None else jnp.exp(1j * w * dt)
        inner = jnp.linalg.solve(point * jnp.eye(len(A), dtype=A.dtype) - A, B.astype(point.dtype))
        value = jnp.where(endless, 0, product(C.astype(point.dtype), inner)) + D
        return jnp.linalg.norm(value, 2 if min(D.shape) > 1 else None)

    # A Newton step that stays put, but tells second derivatives how the peak moves.
    w = jnp.where(endless, 0, found[1])
    slope, bend = jax.value_and_grad(jax.grad(gain))(w)
    curved = lax.stop_gradient(bend) < 0
    shift = (slope - lax.stop_gradient(slope)) / lax.stop_gradient(
        jnp.where(curved, bend, -jnp.inf)
    )
    return jnp.where(jnp.isfinite(found[0]), gain(w - shift), found[0])
