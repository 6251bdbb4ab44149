"""One plant under one policy: its equilibrium, its linearisation there, and what qualifies that."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ...linear.frequency import Matrices
from ...model.linearize import LocalJacobians, local_jacobians
from ...model.plant import Plant
from ...model.policy import Policy
from ...model.signals import WIDE, wrap
from ...model.trim import Equilibrium
from ...runtime.jit import jit
from ..equilibrium import (
    ClosedLoop,
    LoopEquilibrium,
    acting_basis,
    find_equilibrium,
    run,
    warmed_up,
)
from ..folds import crosses_fold
from ..hidden_modes import hidden_mode
from ..linearization import Linearized, LoopPoint, linearized
from ..smoothness.discontinuities import doubts
from ..smoothness.ripple import ripple
from ..smoothness.straightened import FlatSpots
from .linear_loop import LinearLoop
from .result import Case

_linearized = jit(linearized)


def linear_loop(plant: Plant, local: Linearized, basis: np.ndarray) -> LinearLoop:
    size, J = len(basis), np.asarray(local.jacobian)
    A = basis.T @ (J[:size, :size] - np.eye(size)) @ basis
    closed = Matrices(A, basis.T @ J[:size, size:], J[size:, :size] @ basis, J[size:, size:])
    return LinearLoop(closed, plant.dt, plant.inputs, plant.outputs)


def _loop_at(system: ClosedLoop, rest: LoopEquilibrium, local: Linearized) -> LinearLoop:
    basis = rest.basis if local is rest.local else acting_basis(system, local)
    loop = linear_loop(system.plant, local, basis)
    if len(system.plant.outputs) <= WIDE:
        return loop
    point = rest.point._replace(vector=local.before)
    return replace(loop, parts=functools.partial(_in_parts, system, point, basis))


def _in_parts(system: ClosedLoop, point: LoopPoint, basis: np.ndarray) -> Iterator[LinearLoop]:
    plant = system.plant
    for first in range(0, len(plant.outputs), WIDE):
        picks = np.eye(WIDE, len(plant.outputs), first)
        with jax.enable_x64(True):
            local = _linearized(plant, system.policy, system.reference, point, picks)
        names = plant.outputs[first : first + WIDE]
        yield replace(linear_loop(plant, local, basis), output_names=names)


def fast_modes(policy: Any, slopes: LocalJacobians) -> Any:
    """K_D C B. It is the smaller matrix with the nonzero eigenvalues of C B K_D."""
    gain, through = policy.interface().derivative_gain.astype(slopes.B.dtype), slopes.C @ slopes.B
    return gain @ through if gain.ndim else gain * through


def fast_mode_radius(plant: Plant, policy: Policy, rest: LoopEquilibrium) -> float:
    if policy.interface().derivative_gain is None:
        return 0.0
    x = rest.point.vector[: len(plant.states)]
    fast = fast_modes(policy, local_jacobians(plant, x, rest.local.sample.u))
    return float(np.abs(np.linalg.eigvals(np.nan_to_num(fast))).max())


def _rest_and_spots(
    system: ClosedLoop, guess: LoopPoint
) -> tuple[LoopEquilibrium, FlatSpots] | None:
    """The equilibrium of the loop with its flat spots straightened, and those spots.

    With a quantiser the loop itself may have none. Each depends on the other, so they take turns.
    """
    point, rest, was_straight = guess, None, False
    for turn in range(6):
        spots = FlatSpots.of(system, point, system.at(point))
        if rest is not None and not spots and not was_straight:
            return rest, spots
        was_straight = bool(spots)
        rest = find_equilibrium(spots.straightened(0) if spots else system, point)
        if rest is None and turn == 0:  # A limit can hide a quantiser at the guess.
            point = run(system, point, 400)
            if np.isfinite(point.vector).all() and FlatSpots.of(system, point, system.at(point)):
                continue
        if rest is None:
            return None
        if np.all(np.abs(system.moved(point, rest.point)) <= 1e-9 * rest.unit) or turn == 5:
            return rest, spots
        point = rest.point
    return None


def _listed(names: tuple[str, ...], values: np.ndarray, form: str) -> str:
    return ", ".join(form.format(names[i], values[i]) for i in np.flatnonzero(values)[:6])


def judged(
    system: ClosedLoop,
    x: np.ndarray,
    u: np.ndarray,
    *,
    goal: np.ndarray | None = None,
    params: dict[str, Any] | None = None,
) -> Case:
    """The case of a loop that should rest near (x, u). Its offset is from `goal`, by default x."""
    plant, goal = system.plant, x if goal is None else goal
    found = _rest_and_spots(system, warmed_up(system, x, u))
    if found is None:
        return Case((), params=params, objection="it has no equilibrium near the goal")
    rest, spots = found
    ideal, sample = spots.straightened(0) if spots else system, rest.local.sample
    equilibrium = Equilibrium(
        rest.point.vector[: len(x)], sample.u, sample.output, np.True_, plant.signals
    )
    offset = wrap(equilibrium.x - goal, plant.signals.state_angles)
    saturated = tuple(np.array(plant.inputs)[system.on_limit(sample.u)].tolist())
    sides, notes, objection = doubts(ideal, rest, bool(saturated))
    objection = spots.objection or objection
    if saturated:
        notes += (f"the equilibrium sits on a limit: {', '.join(saturated)} is saturated",)
    far = np.abs(offset) > 1e-6 * (np.abs(goal) + np.abs(offset).max() + 1e-3)
    if far.any():
        parts = _listed(plant.states, offset * far, "{} {:+.3g}")
        notes += (f"the equilibrium has an offset from the goal: {parts}",)
    hidden = None if objection or saturated else hidden_mode(*ideal.undelayed(rest))
    if not objection and crosses_fold(*ideal.undelayed(rest), x):
        objection = (
            f"it leaves the goal for another equilibrium, at x = {equilibrium.x}. If that one is "
            "meant, give it as `at`, or as the task's goal"
        )
    finite = [local for local in (*sides, rest.local) if np.isfinite(local.jacobian).all()]
    loops = tuple(_loop_at(ideal, rest, local) for local in finite)
    radius = fast_mode_radius(ideal.plant, system.policy, rest)
    if radius >= 1:
        notes += ("the fast-mode radius is 1 or more: faster sampling makes this loop unstable",)
    case = Case(loops, equilibrium, offset, radius, params, saturated, notes, objection)
    if hidden is not None:
        case = replace(case, objection=objection or hidden.objection, hidden_radius=hidden.radius)
    return _with_flat_spots(case, spots, rest) if spots and loops else case


def _with_flat_spots(case: Case, spots: FlatSpots, rest: LoopEquilibrium) -> Case:
    """The case with the loops on the other sides of its flat spots, and with its ripple."""
    system, plant = spots.system, spots.system.plant

    def loop_of(other: ClosedLoop) -> LinearLoop:
        there = LoopEquilibrium.at(other, rest.point)
        return _loop_at(other, there, there.local)

    kinds = ["a quantiser"] * spots.has_quantiser + [
        "a dead zone or backlash"
    ] * spots.has_dead_zone
    note = f"the loop has {' and '.join(kinds)}, and is judged as it acts outside such flat spots"
    below = () if spots.is_symmetric else (loop_of(spots.straightened(1)),)
    # If the loop does not come to rest inside a dead zone, that only adds ripple.
    inside = (loop_of(spots.straightened(None)),) if spots.has_dead_zone else ()
    loops = (*case.loops, *below, *(loop for loop in inside if loop.stable))
    case = replace(case, loops=loops)
    if not case.stable:
        return replace(case, notes=(*case.notes, note))
    of_state, of_input = ripple(rest, spots.errors(len(rest.basis)), len(plant.inputs))
    of_state = of_state[: len(plant.states)]
    sizes = _listed(
        plant.states + plant.inputs, np.r_[of_state, of_input], "{} \N{PLUS-MINUS SIGN}{:.2g}"
    )
    notes = (*case.notes, f"{note}. Expect a ripple or an offset of up to {sizes}")
    case = replace(case, ripple=of_state, notes=notes)
    # A plant that falls over inside the flat spot must be caught again, every time.
    assert case.equilibrium is not None
    low, high = system.limits
    room = np.minimum(high - case.equilibrium.u, case.equilibrium.u - low)
    if np.isfinite(room).all():
        coarse = np.any(of_input > room)
    else:
        coarse = np.any(of_state > 0.25 * (1 + np.abs(case.equilibrium.x)))
    if coarse and loop_of(system).spectral_radius > 1 + 1e-9:
        return replace(case, objection=f"it is unstable inside a flat spot that is wide: {sizes}")
    return case
