"""A loss that keeps the open loop out of a region round its critical point, at many frequencies.

A margin jumps when a new crossing appears, so its own gradient gives no warning of that. The
region's corners on the Nichols chart are the required gain and phase.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ..analysis.margins.smooth import AtInputs
from ..runtime.arrays import Array, Scalar

_ROUNDNESS = 1.5
"""The region is a ball of this norm: between a diamond and an ellipse."""

_LEAST_DB, _LEAST_DEGREES = 2.0, 5.0
"""Its least width, so that the loop cannot slip through between two frequencies."""

Pair = tuple[Array, Array]
"""A real part and an imaginary one. Complex numbers would not run as a kernel."""


def _times(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _resolvent(A: Array, B: Array, angles: Array, doublings: int) -> Pair:
    """`(z - A)^-1 B`, a z for each column: the sum of `A^k B / z^(k + 1)`, by doubling."""

    def double(_: int, state: tuple[Array, Pair, Pair]) -> tuple[Array, Pair, Pair]:
        power, turn, total = state
        more = _times(turn, (power @ total[0], power @ total[1]))
        return power @ power, _times(turn, turn), (total[0] + more[0], total[1] + more[1])

    back = jnp.cos(angles)[None], -jnp.sin(angles)[None]
    return lax.fori_loop(0, doublings, double, (A, back, (B * back[0], B * back[1])))[2]


def diagonal_response(loop: AtInputs, angles: Float[Array, " k"], doublings: int) -> Pair:
    """Each input's own M at each angle, as columns of length `m k`, with its first derivative."""
    (A, B, C), k = loop, len(angles)
    B, C, angles = jnp.repeat(B, k, 1), jnp.repeat(C.T, k, 1), jnp.tile(angles, len(C))
    fixed = lax.stop_gradient((A, B, C))
    v = _resolvent(fixed[0], fixed[1], angles, doublings)
    w = _resolvent(fixed[0].T, fixed[2], angles, doublings)
    zv = _times((jnp.cos(angles)[None], jnp.sin(angles)[None]), v)
    change = _times(w, (B + A @ v[0] - zv[0], A @ v[1] - zv[1]))
    return (C * v[0] + change[0]).sum(0), (C * v[1] + change[1]).sum(0)


def intrusion(
    loop: AtInputs, angles: Array, dt: float, wanted: Mapping[str, Scalar], doublings: int
) -> jax.Array:
    """How deep a stable loop enters the regions of these requirements, as shares of their sizes."""
    real, imaginary = diagonal_response(loop, angles, doublings)
    T, S = (real**2 + imaginary**2 + 1e-12), ((1 + real) ** 2 + imaginary**2 + 1e-12)
    gain = jnp.abs(10 * jnp.log10(T / S)) / jnp.maximum(wanted.get("gain_db", 0), _LEAST_DB)
    lag = jnp.arctan2(imaginary, T + real)

    def distance(phase: Array) -> Array:
        return ((gain + 1e-6) ** _ROUNDNESS + (phase + 1e-6) ** _ROUNDNESS) ** (1 / _ROUNDNESS)

    shares = []
    if "gain_db" in wanted or "phase_deg" in wanted:
        degrees = jnp.maximum(wanted.get("phase_deg", 0), _LEAST_DEGREES)
        shares.append(distance(jnp.abs(lag) / jnp.radians(degrees)))
    if "delay" in wanted:
        turned = jnp.tile(angles, len(loop.C)) * wanted["delay"] / dt
        shares.append(distance(jnp.where(lag < 0, lag + 2 * np.pi, lag) / turned))
    if "disk" in wanted:
        shares.append(lax.rsqrt((real + 0.5) ** 2 + imaginary**2 + 1e-12) / wanted["disk"])
    for name, square in (("sensitivity", S), ("complementary", T)):
        if name in wanted:
            shares.append(wanted[name] * lax.rsqrt(square))
    depth = jnp.maximum(0, 1 - jnp.stack(shares))
    return jnp.sum(depth.max(1) + 4 * depth.mean(1))
