"""The stability margins of a plant under any policy, of a task, or of a bare loop."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ...errors import InputError
from ...linear.statespace import as_statespace
from ...model import episodes as drawing
from ...model import trim
from ...model.linearize import exact_at_equilibria
from ...model.plant import Plant
from ...model.policy_snapshot import as_policy
from ...model.signals import check_same_names
from ...model.task import Task
from ...runtime import checks
from ...runtime.arrays import cast, is_eager
from ...simulation.simulate import resting_input
from ..equilibrium import ClosedLoop
from ..linearization import plant_size
from . import worst_case
from .case import judged
from .linear_loop import check_order, unit_feedback
from .result import Case, Margins


def operating_point(plant: Plant, policy: Any, at: Any) -> tuple[Any, Any]:
    """The state and input near which to look for the equilibrium."""
    goal, u = policy.interface().goal, resting_input(plant, policy)
    own = (
        goal is not None
        and len(goal.x) == len(plant.states)
        and goal.states in (None, plant.states)
    )
    if at is None and goal is not None and not own:
        # The policy was made on another model of this plant, so only its signals carry over.
        rows = np.eye(len(plant.states + plant.inputs + plant.outputs))[-len(goal.y) :]
        found = trim.search(plant, None, u, rows, goal.y)
        return np.asarray(found.x) if is_eager() else found.x, u
    guess = goal.x if goal is not None and own else np.zeros(len(plant.states))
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


def resolved(subject: Any, policy: Any, at: Any, reference: Any) -> tuple[ClosedLoop, Any, Any]:
    """The loop of a plant or a task's nominal plant, and the point near which it should rest."""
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
    return ClosedLoop(plant, policy, reference), *operating_point(plant, policy, at)


def margins(plant: Any, policy: Any = None, *, at: Any = None, reference: Any = None) -> Margins:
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
                return Margins(worst_case.cases(plant, policy))
            if plant.vary:
                raise InputError("`at` and `reference` go with a plant, not a task that varies.")
        system = ClosedLoop(exact_at_equilibria(system.plant), policy, system.reference)
        stated = at is not None or (isinstance(plant, Task) and reference is None)
        x, u = np.asarray(x), np.asarray(u)
        aim = (x, u) if stated else _at_set_point(system, x, u)
        return Margins([judged(system, *aim, goal=x)])


def _at_set_point(
    system: ClosedLoop, x: np.ndarray, u: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The plant's equilibrium at the loop's reference, if it has one; else (x, u)."""
    plant, goal = system.plant, system.policy.interface().goal
    own = system.policy.interface().set_point
    wanted = own if system.reference is None else system.reference
    if wanted is None:
        return x, u
    wanted = np.zeros(len(plant.outputs)) + wanted
    followed = np.ones(len(wanted), bool) if own is None else np.isfinite(own + 0 * wanted)
    moved = followed & (wanted != (0 if goal is None else goal.y))
    if not moved.any():
        return x, u
    picks = np.flatnonzero(moved)[: len(plant.inputs)]
    rows = np.eye(len(plant.states + plant.inputs + plant.outputs))[picks - len(wanted)]
    found = trim.search(plant, x, u, rows, wanted[picks])
    return (np.asarray(found.x), np.clip(found.u, *plant.input_limits)) if found.ok else (x, u)
