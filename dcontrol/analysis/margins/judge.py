"""The stability margins of a plant under any policy, of a task, or of a bare loop."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np

from ...errors import InputError
from ...linear.systems.statespace import StateSpace, as_statespace
from ...model import episodes as drawing
from ...model import trim
from ...model.linearize import exact_at_equilibria
from ...model.plant import Plant
from ...model.policy import Policy
from ...model.policy_snapshot import as_policy
from ...model.signals import check_same_names
from ...model.task import Task
from ...model.user_policy import PolicyLike
from ...runtime import checks
from ...runtime.arrays import Array, ArrayLike, cast, is_eager
from ...simulation.calibrate import TOLERANCE, calibrated_on
from ...simulation.simulate import resting_input
from ..equilibrium import ClosedLoop
from ..linearization import plant_size
from . import starts, worst_case
from .case import judged
from .case_result import Case
from .linear_loop import check_order, unit_feedback
from .result import Margins
from .tested import Tester
from .trials import Rig

if TYPE_CHECKING:
    import control

Place: TypeAlias = trim.Equilibrium | Mapping[str, ArrayLike] | ArrayLike | None
"""Where to look for an equilibrium: at one, at `{name: value}`, or at a state."""


def _first_guess(plant: Plant, policy: Policy, at: Place) -> tuple[Array, Array]:
    """The state and input near which to look for the equilibrium."""
    goal, u = policy.interface().goal, resting_input(plant, policy)
    guess = np.zeros(len(plant.states))
    if goal is not None and len(goal.x) == len(guess) and goal.states in (None, plant.states):
        guess = goal.x
    elif goal is not None and at is None:
        # The policy was made on another model of this plant, so only its signals carry over.
        return trim.search(plant, None, u, trim.output_rows(plant), goal.y).x, u
    if at is None:
        return guess, u
    if isinstance(at, trim.Equilibrium):
        own = at.signals and at.signals.states
        check_same_names(own, plant.states, "states", "`at` has", "the plant")
        return at.x, at.u
    if isinstance(at, Mapping):
        found = trim.search(plant, guess, u, *trim.selection(plant, at, "at"))
        if is_eager() and not found.ok:
            raise InputError(f"`at` = {dict(at)} is no equilibrium of the plant, for any input.")
        return found.x, found.u
    return checks.vector(at, len(plant.states), "at"), u


def resolved(
    subject: "Plant | Task | StateSpace | control.LTI",
    policy: PolicyLike | None,
    at: Place,
    reference: ArrayLike | None,
) -> tuple[ClosedLoop, Array, Array]:
    """The loop of a plant or a task's nominal plant, and the point near which it should settle."""
    if not isinstance(subject, Plant | Task):
        raise InputError(f"`plant` must be a plant or a task, not a {type(subject).__name__}.")
    plant = subject.plant if isinstance(subject, Task) else subject
    if policy is None:
        raise InputError("`policy` is missing: a plant has margins only under a policy.")
    check_order(plant_size(plant))
    policy = as_policy(policy, plant)
    if reference is not None:
        reference = checks.vector(reference, len(plant.outputs), "reference")
    at = subject.goal if isinstance(subject, Task) and at is None else at
    return ClosedLoop(plant, policy, reference), *_first_guess(plant, policy, at)


def margins(
    plant: "Plant | Task | StateSpace | control.LTI",
    policy: PolicyLike | None = None,
    *,
    at: Place = None,
    reference: ArrayLike | None = None,
) -> Margins:
    """Whether a loop is stable, and how much gain, phase and delay it tolerates.

    - `margins(plant, policy)`: the sampled loop at its own equilibrium near `at`, which is a state
      or `{name: value}`. By default that is the policy's goal, else 0.
    - `margins(task, policy)`: the worst case over the task's `vary` and `references`.
    - `margins(loop)`: a linear open loop under negative unit feedback.
    """
    if not is_eager():
        raise InputError("`margins` cannot run under jit, vmap or grad. Use dc.margin_loss there.")
    if policy is None and not isinstance(plant, Plant | Task):
        return Margins([Case((unit_feedback(as_statespace(plant, "loop")),))])
    with jax.enable_x64(True):
        system, x, u = resolved(plant, policy, at, reference)
        policy = cast(system.policy, np.float64)
        if isinstance(plant, Task) and drawing.goal_moves(plant):
            if at is None and reference is None:
                cases = worst_case.cases(plant, policy)
                return Margins(cases, functools.partial(tester, plant, policy, cases))
            if plant.vary:
                raise InputError("`at` and `reference` go with a plant, not a task that varies.")
        subject = plant if isinstance(plant, Task) and at is None else system.plant
        system = ClosedLoop(exact_at_equilibria(system.plant), policy, system.reference)
        stated = at is not None or (isinstance(plant, Task) and reference is None)
        x, u = np.asarray(x), np.asarray(u)
        aim = (x, u) if stated else _at_set_point(system, x, u)
        cases = [judged(system, *aim, goal=x)]
        return Margins(cases, functools.partial(tester, subject, policy, cases))


def tester(subject: Task | Plant, policy: Policy, cases: Sequence[Case]) -> Tester | None:
    """For stable cases, in float64. None where nothing says how large the states get."""
    if isinstance(subject, Task):
        plant, found = subject.varying_plant, starts.of_task(subject, cases)
    else:
        plant, found = subject, starts.of_policy(subject, policy, cases[0])
    if found is None:
        return None
    # A jump converges too slowly for the usual tolerance.
    tolerance = TOLERANCE * (20 if any(case.is_rough for case in cases) else 1)
    held = found.rest[0, len(plant.states) :]
    plant = calibrated_on(plant, policy, found.episodes, held, found.steps, tolerance)
    return Tester(Rig(plant, policy, ClosedLoop(plant, policy).limits), cases, found)


def _at_set_point(
    system: ClosedLoop, x: np.ndarray, u: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The plant's equilibrium at the loop's reference, if it has one; else (x, u)."""
    plant, interface = system.plant, system.policy.interface()
    goal, own = interface.goal, interface.set_point
    wanted = own if system.reference is None else system.reference
    if wanted is None:
        return x, u
    wanted = np.zeros(len(plant.outputs)) + wanted
    followed = np.ones(len(wanted), bool) if own is None else np.isfinite(own + 0 * wanted)
    moved = followed & (wanted != (0 if goal is None else goal.y))
    if not moved.any():
        return x, u
    picks = np.flatnonzero(moved)[: len(plant.inputs)]
    rows = trim.output_rows(plant)[picks]
    found = trim.search(plant, x, u, rows, wanted[picks])
    return (np.asarray(found.x), np.clip(found.u, *plant.input_limits)) if found.ok else (x, u)
