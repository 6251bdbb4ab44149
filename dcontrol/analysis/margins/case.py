"""One plant under one policy: its equilibrium, its linearisation there, and what qualifies that."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

from ...linear.response.frequency import Matrices
from ...model.linearize import LocalJacobians, local_jacobians
from ...model.plant import Plant
from ...model.policy import Policy
from ...model.signals import WIDE, wrap
from ...model.task import Episode
from ...model.trim import Equilibrium
from ...runtime.arrays import Array
from ...runtime.jit import jit
from ..equilibrium import ClosedLoop, OperatingPoint, acting_basis, find_equilibrium, run, warmed_up
from ..folds import crosses_fold
from ..hidden_modes import HiddenMode, hidden_mode
from ..linearization import Linearized, LoopPoint, linearized
from ..smoothness.discontinuities import smoothness
from ..smoothness.ripple import ripple
from ..smoothness.straightened import FlatSpots
from .case_result import Case
from .linear_loop import LinearLoop

_linearized = jit(linearized)


def linear_loop(plant: Plant, local: Linearized, basis: Array) -> LinearLoop:
    size, J, basis = len(basis), np.asarray(local.jacobian), np.asarray(basis)
    A = basis.T @ (J[:size, :size] - np.eye(size)) @ basis
    closed = Matrices(A, basis.T @ J[:size, size:], J[size:, :size] @ basis, J[size:, size:])
    return LinearLoop(closed, plant.dt, plant.inputs, plant.outputs)


def _loop_at(steady: OperatingPoint, local: Linearized) -> LinearLoop:
    system = steady.system
    basis = steady.basis if local is steady.local else acting_basis(system.plant, local)
    loop = linear_loop(system.plant, local, basis)
    if len(system.plant.outputs) <= WIDE:
        return loop
    point = steady.point._replace(vector=local.before)
    return replace(loop, parts=functools.partial(_in_parts, system, point, basis))


def _in_parts(system: ClosedLoop, point: LoopPoint, basis: Array) -> Iterator[LinearLoop]:
    plant = system.plant
    for first in range(0, len(plant.outputs), WIDE):
        picks = np.eye(WIDE, len(plant.outputs), first)
        with jax.enable_x64(True):
            local = _linearized(*system, point, picks)
        names = plant.outputs[first : first + WIDE]
        yield replace(linear_loop(plant, local, basis), output_names=names)


def fast_modes(policy: Policy, slopes: LocalJacobians) -> Array:
    """K_D C B. It is the smaller matrix with the nonzero eigenvalues of C B K_D."""
    gain, through = policy.interface().derivative_gain, slopes.C @ slopes.B
    assert gain is not None
    gain = gain.astype(through.dtype)
    return gain @ through if gain.ndim else gain * through


def fast_mode_radius(plant: Plant, policy: Policy, steady: OperatingPoint) -> float:
    if policy.interface().derivative_gain is None:
        return 0.0
    x = steady.point.vector[: len(plant.states)]
    fast = fast_modes(policy, local_jacobians(plant, x, steady.local.sample.u))
    return float(np.abs(np.linalg.eigvals(np.nan_to_num(fast))).max())


def _straightened_equilibrium(
    system: ClosedLoop, guess: LoopPoint
) -> tuple[OperatingPoint, FlatSpots] | None:
    """The equilibrium of the loop with its flat spots straightened, and the flat spots.

    With a quantiser the loop itself may have none. Each depends on the other, so they take turns.
    """
    point, steady, was_straight = guess, None, False
    for turn in range(6):
        flat = FlatSpots.of(system, point)
        if steady is not None and not flat and not was_straight:
            return steady, flat
        was_straight = bool(flat)
        steady = find_equilibrium(flat.straightened(0) if flat else system, point)
        if steady is None and turn == 0:  # A limit can hide a quantiser at the guess.
            point = run(system, point, 400)
            if np.isfinite(point.vector).all() and FlatSpots.of(system, point):
                continue
        if steady is None:
            return None
        agrees = np.all(np.abs(system.change(point, steady.point)) <= 1e-9 * steady.unit)
        if agrees or (turn == 5 and flat.has_quantiser):
            return steady, flat
        point = steady.point
    if (steady := find_equilibrium(system, guess)) is None:  # They cycle, so the loop decides.
        return None
    flat = FlatSpots.of(system, steady.point)
    return OperatingPoint.at(flat.straightened(0) if flat else system, steady.point), flat


def _listed(names: tuple[str, ...], values: np.ndarray, form: str) -> str:
    return ", ".join(form.format(names[i], values[i]) for i in np.flatnonzero(values)[:6])


def judged(
    system: ClosedLoop,
    x: np.ndarray,
    u: np.ndarray,
    *,
    goal: np.ndarray | None = None,
    episode: Episode | None = None,
) -> Case:
    """The case of a loop whose equilibrium is near (x, u). Its offset is from `goal`, or x."""
    plant, goal = system.plant, x if goal is None else goal
    params = episode and {name: np.asarray(value)[()] for name, value in episode.params.items()}
    if params is not None and system.reference is not None:
        params["reference"] = np.asarray(system.reference)
    found = _straightened_equilibrium(system, warmed_up(system, x, u))
    if found is None:
        return Case((), params=params, objection="it has no equilibrium near the goal")
    steady, flat = found
    state, sample = steady.point.vector[: len(x)], steady.local.sample
    equilibrium = Equilibrium(state, sample.u, sample.output, np.True_, plant.signals)
    offset = wrap(np.asarray(state) - goal, plant.signals.state_angles)
    saturated = tuple(np.array(plant.inputs)[system.on_limit(sample.u)].tolist())
    sides, notes, objection = smoothness(steady, bool(saturated))
    objection, is_rough = flat.objection or objection, bool(flat or sides or notes)
    if saturated:
        notes += (f"the equilibrium sits on a limit: {', '.join(saturated)} is saturated",)
    far = np.abs(offset) > 1e-6 * (np.abs(goal) + np.abs(offset).max() + 1e-3)
    if far.any():
        parts = _listed(plant.states, offset * far, "{} {:+.3g}")
        notes += (f"the equilibrium has an offset from the goal: {parts}",)
    hidden = HiddenMode() if objection or saturated else hidden_mode(steady.undelayed())
    if not objection and crosses_fold(steady.undelayed(), x):
        objection = (
            f"it leaves the goal for another equilibrium, at x = {equilibrium.x}. If that one is "
            "meant, give it as `at`, or as the task's goal"
        )
    finite = [local for local in (*sides, steady.local) if np.isfinite(local.jacobian).all()]
    loops = tuple(_loop_at(steady, local) for local in finite)
    radius = fast_mode_radius(steady.system.plant, system.policy, steady)
    if radius >= 1:
        notes += ("the fast-mode radius is 1 or more: faster sampling makes this loop unstable",)
    objection = objection or hidden.objection
    case = Case(
        loops, equilibrium, offset, radius, params, saturated, notes, objection, hidden.radius
    )
    case = replace(case, episode=episode or Episode(x, {}, system.reference), is_rough=is_rough)
    return _with_flat_spots(case, flat, steady) if flat and loops else case


def _with_flat_spots(case: Case, flat: FlatSpots, steady: OperatingPoint) -> Case:
    """The case with the loops on the other sides of its flat spots, and with its ripple."""
    system, plant = flat.system, flat.system.plant

    def loop_of(other: ClosedLoop) -> LinearLoop:
        there = OperatingPoint.at(other, steady.point)
        return _loop_at(there, there.local)

    note = f"the loop has {flat.description}, and is judged as it acts outside such flat spots"
    below = () if flat.is_symmetric else (loop_of(flat.straightened(1)),)
    # If the loop does not settle inside a dead zone, that only adds ripple.
    inside = (loop_of(flat.straightened(None)),) if flat.has_dead_zone else ()
    loops = (*case.loops, *below, *(loop for loop in inside if loop.stable))
    case = replace(case, loops=loops)
    if not case.stable:
        return replace(case, notes=(*case.notes, note))
    of_state, of_input = ripple(steady, flat.errors(len(steady.basis)))
    of_state = of_state[: len(plant.states)]
    form = "{} \N{PLUS-MINUS SIGN}{:.2g}"
    sizes = _listed(plant.states + plant.inputs, np.r_[of_state, of_input], form)
    notes = (*case.notes, f"{note}. Expect a ripple or an offset of up to {sizes}")
    case = replace(case, ripple=of_state, notes=notes)
    # A plant that falls over inside the flat spot must be caught again, every time.
    (low, high), x, u = system.limits, steady.point.vector[: len(of_state)], steady.local.sample.u
    room = np.minimum(high - u, u - low)
    coarse = of_input > room if np.isfinite(room).all() else of_state > 0.25 * (1 + np.abs(x))
    if coarse.any() and loop_of(system).spectral_radius > 1 + 1e-9:
        return replace(case, objection=f"it is unstable inside a flat spot that is wide: {sizes}")
    return case
