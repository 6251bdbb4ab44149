"""Look for what a Jacobian at the equilibrium cannot show: kinks, jumps and clocks."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...model.integrator import Integrator
from ...model.schemes import EULER
from ...runtime.arrays import Array
from ..equilibrium import OperatingPoint
from ..linearization import Linearized, LoopPoint

_OFFSET = 1e-7

_KINK = "the equilibrium sits on a kink"
NO_SLOPE = "it has no finite slope at its equilibrium (a kink, such as a root at 0)"


class Smoothness(NamedTuple):
    """What qualifies a linearisation. `objection` is a reason not to call the loop stable."""

    sides: tuple[Linearized, ...] = ()
    """The linearisations next to the equilibrium, if they differ from the one on it."""
    notes: tuple[str, ...] = ()
    objection: str | None = None


def _near(steady: OperatingPoint, offset: Array) -> Linearized:
    return steady.system.at(steady.point.shifted(offset * steady.unit))


def _differ(a: Array, b: Array) -> np.ndarray:
    size = np.abs(a) + np.abs(b)
    return ~(np.abs(a - b) <= 1e-4 * size + 1e-9 * np.sqrt(np.outer(size.max(1), size.max(0))))


def _jump(steady: OperatingPoint, offset: np.ndarray) -> tuple[np.ndarray, bool]:
    """The change in the next state across the equilibrium that no slope explains; and in u."""
    up, down = _near(steady, offset), _near(steady, -offset)
    size, step = len(offset), offset * steady.unit

    def unexplained(change: Array, slope: np.ndarray, scale: np.ndarray) -> np.ndarray:
        room = 30 * slope[:, :size] @ np.abs(step) + 1e-12 * scale
        return np.where(np.abs(change) > room + 1e-300, change, 0)

    of_state = np.abs(up.jacobian[:size]) + np.abs(down.jacobian[:size])
    of_command = np.abs(up.command_slope) + np.abs(down.command_slope)
    command = unexplained(up.sample.command - down.sample.command, of_command, np.abs(up.sample.u))
    change = steady.system.change(down.after, up.after)
    return unexplained(change, of_state, steady.unit), bool(command.any())


def _grows(steady: OperatingPoint, direction: Array) -> bool:
    """Whether a tiny disturbance grows. Switching between stable slopes can make it.

    It is carried by the slopes that it meets, so that the jump of dry friction plays no part.
    """
    growth, inside = [], steady.basis @ steady.basis.T
    for _ in range(600):
        J = _near(steady, _OFFSET * direction).A
        direction = inside @ (J @ (direction * steady.unit)) / steady.unit
        size = np.linalg.norm(direction)
        if not size > 1e-6:
            return bool(np.isnan(size))
        growth.append(np.log(size))
        direction = direction / size
    # The first part is a transient. Peaks are compared, as an oscillation's size goes up and down.
    total = np.cumsum(growth)
    return bool(total[400:].max() >= total[200:400].max())


def _jumps(steady: OperatingPoint) -> Smoothness:
    size, n = len(steady.point.vector), len(steady.system.plant.states)
    probes = _OFFSET * np.random.default_rng(0).normal(size=(3, size))
    if not any((steady.basis.T @ _jump(steady, probe)[0]).any() for probe in probes):
        return Smoothness()
    jumps = [_jump(steady, _OFFSET * axis) for axis in np.eye(size)]
    opposing = [i < n and j[i] < 0 and not u for i, (j, u) in enumerate(jumps) if j.any() or u]
    if not (opposing and all(opposing)):
        return Smoothness(
            objection="the loop is discontinuous at its equilibrium (a kink with a jump)"
        )
    note = (
        f"{_KINK}: a discontinuity that opposes motion, as dry friction "
        "does. The figures are for the loop without it; expect a small offset or limit cycle"
    )
    return Smoothness(notes=(note,))


def _kinks(steady: OperatingPoint) -> Smoothness:
    directions = np.random.default_rng(0).normal(size=(12, len(steady.point.vector)))
    probe = _OFFSET * directions[0]

    def bend(offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        up, down = (_near(steady, sign * offset).jacobian for sign in (1, -1))
        centre = steady.local.jacobian
        differs = _differ(up, centre) | _differ(down, centre)
        return np.abs(up - centre) + np.abs(down - centre), differs

    # A smooth slope changes in proportion to the distance. At a kink, the change stays.
    wide, changed = bend(probe)
    if not changed.any() or not (changed & ~(bend(probe / 30)[0] < 0.5 * wide)).any():
        return Smoothness()
    sides = [_near(steady, s * _OFFSET / 30 * d) for d in directions for s in (1, -1)]
    distinct: list[Linearized] = []
    for side in sides:
        if all(_differ(side.jacobian, other.jacobian).any() for other in distinct):
            distinct.append(side)
    note = "The figures are the worst of the slopes sampled around it"
    grows = any(_grows(steady, s * d) for d in directions[:2] for s in (1, -1))
    objection = "at a kink in the loop, a small disturbance does not die out" if grows else None
    return Smoothness(tuple(distinct), (f"{_KINK}. {note}",), objection)


def _slope_is_false(steady: OperatingPoint) -> bool:
    """Whether autodiff disagrees with the loop's values, as `stop_gradient` makes it do."""
    size = len(steady.point.vector)
    direction = np.random.default_rng(1).normal(size=size)
    rounding = 1e-13 * np.concatenate([steady.unit, np.abs(steady.local.sample.u) + 1e-2])

    def disagrees(offset: np.ndarray) -> np.ndarray:
        """Between two points on one side of any kink or jump."""
        ends, step = [_near(steady, times * offset) for times in (1, 2)], offset * steady.unit
        first, second = (np.r_[end.A - np.eye(size), end.command_slope[:, :size]] for end in ends)
        moved = steady.system.change(ends[0].after, ends[1].after) - step
        change = np.concatenate([moved, ends[1].sample.command - ends[0].sample.command])
        room = (0.01 * np.abs(first) + np.abs(second - first)) @ np.abs(step) + rounding
        return np.abs(change - (first + second) @ step / 2) > room + 1e-13 * np.abs(change)

    # Curvature can explain a difference at the wide offset, and rounding one at the narrow.
    return any(
        (disagrees(1e3 * offset) & disagrees(offset)).any()
        for offset in (_OFFSET * direction, -_OFFSET * direction)
    )


def _is_time_varying(steady: OperatingPoint) -> bool:
    """Whether state that is left out of the loop, such as a counter, changes what the loop does."""
    system, inside = steady.system, steady.basis @ steady.basis.T
    rows = np.r_[np.diag(inside) > 0, np.ones(len(steady.local.jacobian) - len(inside), bool)]

    def held(point: LoopPoint) -> LoopPoint:
        return point.shifted(inside @ (steady.point.vector - point.vector))

    def same(local: Linearized) -> bool:
        slopes = (each.jacobian[np.ix_(rows, rows)] for each in (local, steady.local))
        same_input = np.allclose(local.sample.u, steady.local.sample.u, 1e-6, 1e-9)
        return same_input and not _differ(*slopes).any()

    first = held(steady.local.after)
    second = held(system.at(first).after)
    drift = second.vector - first.vector
    drift = np.where(np.abs(drift) > 1e-9 * steady.unit, drift, 0)
    whole = [leaf for leaf in jax.tree.leaves(first.template) if not eqx.is_inexact_array(leaf)]
    if not drift.any() and not whole:
        return False
    point = first
    for _ in range(64):
        local = system.at(point)
        if not same(local):
            return True
        point = held(local.after)

    def later(steps: int, a: jax.Array, b: jax.Array) -> jax.Array:
        return a + steps * (b - a) * (b > a) if jnp.issubdtype(a.dtype, jnp.integer) else a

    for steps in (4**power for power in range(4, 13)):
        ahead = jax.tree.map(functools.partial(later, steps), first.template, second.template)
        if not same(system.at(LoopPoint(first.vector + steps * drift, ahead))):
            return True
    return False


def smoothness(steady: OperatingPoint, saturated: bool) -> Smoothness:
    """Compare the linearisation with the loop's values and slopes at points just beside it."""
    if not np.isfinite(steady.local.jacobian).all():
        return Smoothness(objection=NO_SLOPE)
    short = steady.undelayed()
    if not saturated and _is_time_varying(short):
        reason = "the policy's law changes with time, so it has no fixed linearisation"
        return Smoothness(objection=reason)
    friction = _jumps(short)
    if friction.objection:
        return friction
    if friction.notes:  # The exact hold has a true derivative only at an equilibrium.
        plant = short.system.plant.with_integrator(Integrator(EULER, 1))
        short = short._replace(system=short.system._replace(plant=plant))
    kinks = _kinks(steady)
    if _slope_is_false(short):
        reason = "its derivative is not its true slope; look for a stop_gradient"
        kinks = kinks._replace(objection=kinks.objection or reason)
    return kinks._replace(notes=friction.notes + kinks.notes)
