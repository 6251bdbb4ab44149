"""Margins that can be differentiated, and their shortfall from what is required.

Crossings are bracketed on a grid that has a point at each pole, then solved for by Newton's method,
whose last step carries the derivative: optimistix's would raise where a loop has no crossing. A
grid can miss what `margins` finds, so only `margins` gives a verdict.
"""

from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from ...linear.response.frequency import transfer
from ...linear.spectra import spectral_radius
from ...model.plant import Plant
from ...runtime.arrays import Array, Scalar
from ..linearization import Linearized, acting
from .disk import quick_bound

_GRID = np.pi * np.concatenate(
    [np.geomspace(1e-5, 0.1, 56, endpoint=False), np.linspace(0.1, 0.999, 32)]
)


class AtInputs(NamedTuple):
    """The closed loop M from an addition to the inputs to the inputs themselves."""

    A: Float[Array, "n n"]
    B: Float[Array, "n m"]
    C: Float[Array, "m n"]

    @staticmethod
    def of(plant: Plant, local: Linearized) -> "AtInputs":
        size, m, J = len(local.after.vector), len(plant.inputs), local.jacobian
        fixed = lax.stop_gradient(local._replace(after=local.after._replace(template=None)))
        keep = acting(plant, fixed)
        A = jnp.where(keep[:, None] & keep[None], J[:size, :size], 0)
        C = jnp.where(keep[None], J[size : size + m, :size], 0)
        return AtInputs(A, J[:size, size : size + m], C)

    def at(self, angle: Array) -> Array:
        """M at z = exp(j angle)."""
        return transfer(*self, angle, 1.0)


Function = Callable[[Array], Array]
Margin = Callable[[Array, Array], Array]
"""From a value of M and its angle."""


def _lag(M: Array) -> Array:
    """The phase lag that destabilises, at a frequency where the loop's gain is 1."""
    return jnp.angle(M / (1 + M))


def _decibels(M: Array) -> Array:
    """The change of gain that destabilises, at a frequency where M is real; inf if none does."""
    factor = 1 + 1 / jnp.where(jnp.real(M) == 0, -1, jnp.real(M))
    return jnp.where(factor > 1e-4, 20 * jnp.log10(jnp.maximum(factor, 1e-4)), jnp.inf)


def _least(
    loop: AtInputs, grid: Array, values: Array, i: Array, zero: Function, margin: Margin
) -> Array:
    """The least `margin(M, angle)` of input i among the angles where `zero(M)` vanishes."""
    values = values[:, i, i]
    sides, fixed = zero(values), lax.stop_gradient(loop)
    crosses = (sides[:-1] > 0) != (sides[1:] > 0)
    share = sides[:-1] / jnp.where(crosses, sides[:-1] - sides[1:], 1)
    angles = grid[:-1] + share * jnp.diff(grid)
    rough = jnp.where(crosses, margin(values[:-1] + share * jnp.diff(values), angles), jnp.inf)
    k = jnp.argmin(rough)

    def newton(loop: AtInputs, angle: Array) -> Array:
        value, slope = jax.jvp(lambda a: zero(loop.at(a)[i, i]), (angle,), (jnp.ones_like(angle),))
        return angle - value / jnp.where(slope == 0, jnp.inf, slope)

    def refine(_: int, angle: Array) -> Array:
        return jnp.clip(newton(fixed, angle), grid[k], grid[k + 1])

    angle = newton(loop, lax.fori_loop(0, 4, refine, jnp.clip(angles[k], grid[k], grid[k + 1])))
    return jnp.where(jnp.isfinite(rough[k]), margin(loop.at(angle)[i, i], angle), jnp.inf)


def smooth_margins(loop: AtInputs, dt: float, names: Container[str]) -> dict[str, Array]:
    """The named margins of a stable loop: for each input and direction, or the one worst peak."""
    fixed, m = lax.stop_gradient(loop), loop.B.shape[1]
    at_poles = jnp.abs(jnp.angle(jnp.linalg.eigvals(jnp.nan_to_num(fixed.A))))
    grid = _GRID.astype(loop.A.dtype)
    grid = jnp.sort(jnp.concatenate([grid, jnp.clip(at_poles, grid[0], grid[-1])]))
    values = lax.map(fixed.at, grid)  # Not vmap: see `cores.may_share`.
    ends = lax.map(lambda a: jnp.diag(loop.at(a)), jnp.array([0, np.pi], grid.dtype))

    def each(zero: Function, margin: Margin) -> Array:
        return lax.map(lambda i: _least(loop, grid, values, i, zero, margin), jnp.arange(m))

    def gain(sign: int) -> Array:
        def margin(M: Array, _: Array | None) -> Array:
            change = sign * _decibels(M)
            return jnp.where(change > 0, change, jnp.inf)

        return jnp.minimum(each(jnp.imag, margin), margin(ends, None).min(0))

    def unit(M: Array) -> Array:
        return jnp.real(M) + 0.5

    found = {}
    if "gain_db" in names:
        found["gain_db"] = jnp.concatenate([gain(1), gain(-1)])
    if "phase_deg" in names:
        found["phase_deg"] = each(unit, lambda M, _: jnp.degrees(jnp.abs(_lag(M))))
    if "delay" in names:
        delay = each(unit, lambda M, angle: _lag(M) % (2 * np.pi) / angle * dt)
        found["delay"] = jnp.where(unit(ends[1]) < 0, jnp.minimum(delay, dt), delay)

    def peak(size: Function) -> Array:
        def zoom(_: int, bracket: Array) -> Array:
            finer = jnp.linspace(bracket[0], bracket[1], 9)
            k = jnp.argmax(size(lax.map(fixed.at, finer)))
            return finer[jnp.clip(k + jnp.array([-1, 1]), 0, 8)]

        best = grid[jnp.argmax(size(values))]
        around = [jnp.where(grid < best, grid, 0).max(), jnp.where(grid > best, grid, np.pi).min()]
        rounds = 4 if grid.dtype == np.float32 else 9
        return size(loop.at(lax.fori_loop(0, rounds, zoom, jnp.stack(around)).mean())[None])

    if "disk" in names:
        found["disk"] = 1 / peak(lambda M: quick_bound(M + jnp.eye(m, dtype=grid.dtype)[None] / 2))
    if "sensitivity" in names:
        found["sensitivity"] = peak(lambda M: jnp.abs(1 + jnp.diagonal(M, 0, 1, 2)).max(1))
    if "complementary" in names:
        found["complementary"] = peak(lambda M: jnp.abs(jnp.diagonal(M, 0, 1, 2)).max(1))
    return found


def shortfalls(loop: AtInputs, dt: float, required: Mapping[str, Scalar]) -> Array:
    """For each margin, the share of the requirement that is missing: all of it, if unstable."""
    stable = lax.stop_gradient(spectral_radius(loop.A)) < 1
    # An unstable loop's crossings mean nothing, and one on the boundary has no finite response.
    safe = loop._replace(A=jnp.where(stable, loop.A, 0))
    missing = [
        1 - required[name] / jnp.maximum(margin, required[name])
        if name in ("sensitivity", "complementary")
        else jnp.maximum(0, 1 - jnp.minimum(margin, 2 * required[name]) / required[name])
        for name, margin in smooth_margins(safe, dt, required).items()
    ]
    return jnp.where(stable, jnp.concatenate([jnp.zeros(0, loop.A.dtype), *missing]), 1)
