"""One plant under one policy: its equilibrium, its linearisation there, and what qualifies that."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..eager import jit
from ..linear.frequency import Matrices
from ..model.linearize import LocalJacobians, local_jacobians
from ..model.plant import Plant
from ..model.signals import WIDE, wrap
from ..model.trim import Equilibrium
from .doubts import doubts
from .linear_loop import LinearLoop
from .linearized import Linearized, Point, linearized
from .rest import Rest, System, acting_basis
from .result import Case

_linearized = jit(linearized)


def linear_loop(plant: Plant, local: Linearized, basis: np.ndarray) -> LinearLoop:
    size, J = len(basis), np.asarray(local.jacobian)
    A = basis.T @ (J[:size, :size] - np.eye(size)) @ basis
    closed = Matrices(A, basis.T @ J[:size, size:], J[size:, :size] @ basis, J[size:, size:])
    return LinearLoop(closed, plant.dt, plant.inputs, plant.outputs)


def _loop_at(system: System, rest: Rest, local: Linearized) -> LinearLoop:
    basis = acting_basis(system, local)
    loop = linear_loop(system.plant, local, basis)
    if len(system.plant.outputs) <= WIDE:
        return loop
    point = rest.point._replace(vector=local.before)
    return replace(loop, parts=functools.partial(_in_parts, system, point, basis))


def _in_parts(system: System, point: Point, basis: np.ndarray) -> Iterator[LinearLoop]:
    plant = system.plant
    for first in range(0, len(plant.outputs), WIDE):
        picks = np.eye(WIDE, len(plant.outputs), first)
        with jax.enable_x64(True):
            local = _linearized(plant, system.policy, system.reference, point, picks)
        names = plant.outputs[first : first + WIDE]
        yield replace(linear_loop(plant, local, basis), output_names=names)


def derivative_gain(policy: Any) -> Any:
    """K_D in `u = ... - K_D dy/dt`, or None for a policy without a derivative term."""
    return getattr(policy, "derivative_gain", None)


def fast_modes(policy: Any, slopes: LocalJacobians) -> Any:
    """K_D C B. It is the smaller matrix with the nonzero eigenvalues of C B K_D."""
    gain, through = derivative_gain(policy).astype(slopes.B.dtype), slopes.C @ slopes.B
    return gain @ through if gain.ndim else gain * through


def fast_mode_radius(system: System, rest: Rest) -> float:
    if derivative_gain(system.policy) is None:
        return 0.0
    x = rest.point.vector[: len(system.plant.states)]
    fast = fast_modes(system.policy, local_jacobians(system.plant, x, rest.local.sample.u))
    return float(np.abs(np.linalg.eigvals(np.nan_to_num(fast))).max())


def _saturated(system: System, rest: Rest) -> tuple[str, ...]:
    u, plant = rest.local.sample.u, system.plant
    limits = [*plant.input_limits, *(getattr(system.policy, "limits", None) or ())]
    on = np.array([np.abs(u - limit) <= 1e-9 * np.abs(u) + 1e-14 for limit in limits]).any(0)
    return tuple(name for name, stuck in zip(plant.inputs, np.ravel(on), strict=True) if stuck)


def case_at(system: System, rest: Rest | None, goal: np.ndarray, params: Any = None) -> Case:
    """The case for an equilibrium that was sought near the state `goal`."""
    plant = system.plant
    if rest is None:
        return Case((), params=params, objection="it has no equilibrium near the goal")
    x, sample = rest.point.vector[: len(goal)], rest.local.sample
    offset = wrap(x - goal, plant.signals.state_angles)
    saturated = _saturated(system, rest)
    sides, notes, objection = doubts(system, rest, bool(saturated))
    if saturated:
        notes += (f"the equilibrium sits on a limit: {', '.join(saturated)} is saturated",)
    far = np.abs(offset) > 1e-6 * (np.abs(goal) + np.abs(offset).max() + 1e-3)
    if far.any():
        parts = [f"{plant.states[i]} {offset[i]:+.3g}" for i in np.flatnonzero(far)[:6]]
        notes += (f"the equilibrium has an offset from the goal: {', '.join(parts)}",)
    finite = [local for local in (*sides, rest.local) if np.isfinite(local.jacobian).all()]
    loops = tuple(_loop_at(system, rest, local) for local in finite)
    radius = fast_mode_radius(system, rest)
    if radius >= 1:
        notes += ("the fast-mode radius is 1 or more: faster sampling makes this loop unstable",)
    equilibrium = Equilibrium(x, sample.u, sample.output, np.True_, plant.signals)
    return Case(loops, equilibrium, offset, radius, params, saturated, notes, objection)
