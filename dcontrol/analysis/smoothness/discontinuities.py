"""Look for what a Jacobian at the equilibrium cannot show: kinks, jumps and clocks."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...model.integrator import Integrator
from ...model.schemes import EULER
from ..equilibrium import ClosedLoop, LoopEquilibrium
from ..linearization import Linearized, LoopPoint

_NUDGE = 1e-7

NO_SLOPE = "it has no finite slope at its equilibrium (a kink, such as a root at 0)"


class Doubts(NamedTuple):
    sides: tuple[Linearized, ...] = ()
    """The linearisations next to the equilibrium, if they differ from the one on it."""
    notes: tuple[str, ...] = ()
    objection: str | None = None


def _near(system: ClosedLoop, rest: LoopEquilibrium, nudge: np.ndarray) -> Linearized:
    return system.at(rest.moved(nudge * rest.unit))


def _differ(a: np.ndarray, b: np.ndarray, share: float = 1e-4) -> np.ndarray:
    size = np.abs(a) + np.abs(b)
    return ~(np.abs(a - b) <= share * size + 1e-9 * np.sqrt(np.outer(size.max(1), size.max(0))))


def _jump(system: ClosedLoop, rest: LoopEquilibrium, nudge: np.ndarray) -> tuple[np.ndarray, bool]:
    """The change in the next state across the equilibrium that no slope explains; and in u."""
    up, down = _near(system, rest, nudge), _near(system, rest, -nudge)
    size, step = len(nudge), nudge * rest.unit

    def unexplained(change: np.ndarray, slope: np.ndarray, scale: np.ndarray) -> np.ndarray:
        room = 30 * slope[:, :size] @ np.abs(step) + 1e-12 * scale
        return np.where(np.abs(change) > room + 1e-300, change, 0)

    of_state = np.abs(up.jacobian[:size]) + np.abs(down.jacobian[:size])
    of_command = np.abs(up.command_slope) + np.abs(down.command_slope)
    command = unexplained(up.sample.command - down.sample.command, of_command, np.abs(up.sample.u))
    return unexplained(system.moved(down.after, up.after), of_state, rest.unit), bool(command.any())


def _grows(system: ClosedLoop, rest: LoopEquilibrium, direction: np.ndarray) -> bool:
    """Whether a tiny disturbance grows. Switching between stable slopes can make it.

    It is carried by the slopes that it meets, so that the jump of dry friction plays no part.
    """
    growth, inside, count = [], rest.basis @ rest.basis.T, len(direction)
    for _ in range(600):
        J = _near(system, rest, _NUDGE * direction).jacobian[:count, :count]
        direction = inside @ (J @ (direction * rest.unit)) / rest.unit
        size = np.linalg.norm(direction)
        if not size > 1e-6:
            return bool(np.isnan(size))
        growth.append(np.log(size))
        direction = direction / size
    # The first part is a transient. Peaks are compared, as an oscillation's size goes up and down.
    total = np.cumsum(growth)
    return bool(total[400:].max() >= total[200:400].max())


def _jumps(system: ClosedLoop, rest: LoopEquilibrium) -> Doubts:
    size, n = len(rest.point.vector), len(system.plant.states)
    probes = _NUDGE * np.random.default_rng(0).normal(size=(3, size))
    if not any((rest.basis.T @ _jump(system, rest, probe)[0]).any() for probe in probes):
        return Doubts()
    jumps = [_jump(system, rest, _NUDGE * axis) for axis in np.eye(size)]
    opposing = [i < n and j[i] < 0 and not u for i, (j, u) in enumerate(jumps) if j.any() or u]
    if not (opposing and all(opposing)):
        return Doubts(objection="the loop is discontinuous at its equilibrium (a kink with a jump)")
    note = (
        "the equilibrium sits on a kink: a discontinuity that opposes motion, as dry friction "
        "does. The figures are for the loop without it; expect a small offset or limit cycle"
    )
    return Doubts(notes=(note,))


def _kinks(system: ClosedLoop, rest: LoopEquilibrium) -> Doubts:
    directions = np.random.default_rng(0).normal(size=(12, len(rest.point.vector)))
    probe = _NUDGE * directions[0]

    def bend(nudge: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        up, down = (_near(system, rest, sign * nudge).jacobian for sign in (1, -1))
        centre = rest.local.jacobian
        return np.abs(up - centre) + np.abs(down - centre), _differ(up, centre) | _differ(
            down, centre
        )

    # A smooth slope changes in proportion to the distance. At a kink, the change stays.
    wide, changed = bend(probe)
    if not changed.any() or not (changed & ~(bend(probe / 30)[0] < 0.5 * wide)).any():
        return Doubts()
    sides = [_near(system, rest, s * _NUDGE / 30 * d) for d in directions for s in (1, -1)]
    distinct: list[Linearized] = []
    for side in sides:
        if all(_differ(side.jacobian, other.jacobian).any() for other in distinct):
            distinct.append(side)
    note = (
        "the equilibrium sits on a kink. The figures are the worst of the slopes sampled around it"
    )
    grows = any(_grows(system, rest, s * d) for d in directions[:2] for s in (1, -1))
    objection = "at a kink in the loop, a small disturbance does not die out" if grows else None
    return Doubts(tuple(distinct), (note,), objection)


def _slope_is_false(system: ClosedLoop, rest: LoopEquilibrium) -> bool:
    """Whether autodiff disagrees with the loop's values, as `stop_gradient` makes it do."""
    size = len(rest.point.vector)
    direction = np.random.default_rng(1).normal(size=size)
    rounding = 1e-13 * np.concatenate([rest.unit, np.abs(rest.local.sample.u) + 1e-2])

    def disagrees(nudge: np.ndarray) -> np.ndarray:
        """Between two points on one side of any kink or jump."""
        ends, step = [_near(system, rest, times * nudge) for times in (1, 2)], nudge * rest.unit
        first, second = (
            np.vstack([end.jacobian[:size, :size] - np.eye(size), end.command_slope[:, :size]])
            for end in ends
        )
        moved = system.moved(ends[0].after, ends[1].after) - step
        change = np.concatenate([moved, ends[1].sample.command - ends[0].sample.command])
        room = (0.01 * np.abs(first) + np.abs(second - first)) @ np.abs(step) + rounding
        return np.abs(change - (first + second) @ step / 2) > room + 1e-13 * np.abs(change)

    # Curvature can explain a difference at the wide nudge, and rounding one at the narrow.
    return any(
        (disagrees(1e3 * nudge) & disagrees(nudge)).any()
        for nudge in (_NUDGE * direction, -_NUDGE * direction)
    )


def _keeps_time(system: ClosedLoop, rest: LoopEquilibrium) -> bool:
    """Whether state that is left out of the loop, such as a counter, changes what the loop does."""
    inside = rest.basis @ rest.basis.T

    def held(point: LoopPoint) -> LoopPoint:
        return point._replace(vector=point.vector + inside @ (rest.point.vector - point.vector))

    def same(local: Linearized) -> bool:
        rows = np.pad(
            np.diag(inside) > 0, (0, len(local.jacobian) - len(inside)), constant_values=True
        )
        slopes = (each.jacobian[np.ix_(rows, rows)] for each in (local, rest.local))
        return not _differ(*slopes).any() and np.allclose(
            local.sample.u, rest.local.sample.u, 1e-6, 1e-9
        )

    first = held(rest.local.after)
    second = held(system.at(first).after)
    drift = second.vector - first.vector
    drift = np.where(np.abs(drift) > 1e-9 * rest.unit, drift, 0)
    whole = [leaf for leaf in jax.tree.leaves(first.rest) if not eqx.is_inexact_array(leaf)]
    if not drift.any() and not whole:
        return False
    point = first
    for _ in range(64):
        local = system.at(point)
        if not same(local):
            return True
        point = held(local.after)

    def later(a: jax.Array, b: jax.Array, steps: int) -> jax.Array:
        counts = _is_plain(a) and np.issubdtype(a.dtype, np.integer)
        return a + steps * (b - a) * (b > a) if counts else a

    for steps in 4 ** np.arange(4, 13):
        ahead = jax.tree.map(
            lambda a, b, steps=int(steps): later(a, b, steps), first.rest, second.rest
        )
        if not same(system.at(LoopPoint(first.vector + steps * drift, ahead))):
            return True
    return False


def _is_plain(leaf: jax.Array) -> bool:
    return not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)


def doubts(system: ClosedLoop, rest: LoopEquilibrium, saturated: bool) -> Doubts:
    if not np.isfinite(rest.local.jacobian).all():
        return Doubts(objection=NO_SLOPE)
    short, there = system.undelayed(rest)
    if not saturated and _keeps_time(short, there):
        return Doubts(
            objection="the policy's law changes with time, so it has no fixed linearisation"
        )
    friction = _jumps(short, there)
    if friction.objection:
        return friction
    if friction.notes:  # The exact hold has a true derivative only where the state is at rest.
        short = replace(short, plant=short.plant.with_integrator(Integrator(EULER, 1)))
    kinks = _kinks(system, rest)
    if _slope_is_false(short, there):
        reason = "its derivative is not its true slope; look for a stop_gradient"
        kinks = kinks._replace(objection=kinks.objection or reason)
    return kinks._replace(notes=friction.notes + kinks.notes)
