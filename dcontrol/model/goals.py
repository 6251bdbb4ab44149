"""Find a task's goal, and decide what stays put when a set point or a parameter moves it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from ..errors import InputError
from ..runtime import checks
from ..runtime.arrays import Array, is_eager
from ..runtime.jit import jit
from ..runtime.user_code.function import UserFunction
from . import trim
from .curvature import curvature
from .nearest import nearest_equilibrium
from .plant import Plant
from .signals import wrap


class PartialTask(NamedTuple):
    """The parts of a task that exist before its goal does."""

    plant: Plant
    cost: UserFunction | None
    output_cost: UserFunction | None
    starts: np.ndarray | None


def stage_cost(cost: Any, output_cost: Any, x: Array, u: Array, y: Array, wanted: Any) -> Array:
    return output_cost(y, u, wanted, dtype=x.dtype) if cost is None else cost(x, u, dtype=x.dtype)


def find(
    problem: PartialTask, goal: Any, references: dict[str, tuple[Any, Any]]
) -> tuple[trim.Equilibrium, np.ndarray | None]:
    """The nominal goal, and the rows of (x, u, y) that the user named for it, if any.

    A default goal that cannot be held is no error here, since not every task has an equilibrium.
    """
    plant, starts = problem.plant, problem.starts
    n, m = len(plant.states), len(plant.inputs)
    guess = None if starts is None else starts.mean(0)
    named, argument = None, "goal"
    if references:
        named = np.eye(n + m + len(plant.outputs))[n + m :][_followed(problem, references)]
    learned = plant.data is not None and is_eager()

    def search(rows: np.ndarray, targets: Any) -> trim.Equilibrium:
        if learned and (near := nearest_equilibrium(plant, rows, targets)).ok:
            return near
        return trim.search(plant, guess, None, rows, targets)

    if goal is None and named is not None:
        middle = [sum(references.get(name, (0, 0))) / 2 for name in plant.outputs]
        found = search(named, named[:, n + m :] @ checks.real(middle, "references"))
        argument = "references"
    elif isinstance(goal, Mapping):
        rows, targets = trim.selection(plant, goal, "goal")
        found = search(rows, targets)
        named = rows if named is None or len(named) < min(len(rows), m) else named
    else:
        state = np.zeros(n) if goal is None else checks.vector(goal, n, "goal")
        found = _at_state(problem, state)
        if goal is None and learned and trim.why_not_held(plant, found):
            return _amid_data(plant) or _or_zero(plant, found), named
        if goal is None:
            return _or_zero(plant, found), named
    if is_eager() and (reason := trim.why_not_held(plant, found)):
        place = "The middle of `references`" if argument == "references" else f"`goal` = {goal}"
        raise InputError(f"{place} cannot be held by any input: {reason}.")
    return found, named


def _amid_data(plant: Plant) -> trim.Equilibrium | None:
    """A fitted plant's equilibrium with all outputs zero, or else the one amid its data."""
    rows = np.eye(len(plant.states + plant.inputs + plant.outputs))[-len(plant.outputs) :]
    tries = (nearest_equilibrium(plant, named, np.zeros(len(named))) for named in (rows, rows[:0]))
    return next((found for found in tries if not trim.why_not_held(plant, found)), None)


def _at_state(problem: PartialTask, state: Any) -> trim.Equilibrium:
    """The equilibrium at `state`, or next to it if that was typed with few digits."""
    plant, starts = problem.plant, problem.starts
    rows = np.eye(len(state), len(plant.states + plant.inputs + plant.outputs))
    exact = trim.search(plant, state, None, rows, state)
    if not is_eager() or exact.ok:
        return exact
    allowed = 1e-3 * np.abs(state) + 1e-12
    if starts is not None:
        allowed = np.maximum(allowed, 1e-2 * np.ptp(starts, axis=0) * (state != 0))
    u = np.asarray(exact.u)
    scale = np.concatenate([allowed, 1e2 * (np.abs(u) + 1e-2)])
    near = trim.search(plant, state, u, rows[:0], state[:0], scale)
    return near if near.ok and np.all(np.abs(near.x - state) <= allowed) else exact


def _or_zero(plant: Plant, found: trim.Equilibrium) -> trim.Equilibrium:
    ok = found.ok & trim.within_limits(plant, found.u)
    xp: Any = np if is_eager() else jnp
    x, u = xp.zeros_like(found.x), xp.where(ok, found.u, np.clip(0, *plant.input_limits))
    return trim.Equilibrium(x, u, xp.nan_to_num(xp.asarray(plant.observe(x, u))), ok, plant.signals)


def _followed(problem: PartialTask, references: dict[str, tuple[Any, Any]]) -> np.ndarray:
    """Which outputs have a reference that the cost looks at; at most one for each input."""
    plant, cost = problem.plant, problem.output_cost
    given = np.isin(plant.outputs, list(references))
    if not is_eager() or cost is None:
        return given
    low, high = np.array([references.get(name, (0, 0)) for name in plant.outputs]).T
    middle, u = (low + high) / 2, np.clip(0, *plant.input_limits)
    moved = middle + np.diag(np.where(high > low, high - low, 1e-2 * (1 + np.abs(middle))) / 2)
    costs = jax.vmap(lambda r: cost(middle, u, r, dtype=float))(np.vstack([middle, moved]))
    followed = given & (np.asarray(costs[1:]) != np.asarray(costs[0]))
    if not followed.any():
        raise InputError("`output_cost` ignores its `reference`, so `references` has no effect.")
    # Set points that move come first: a fixed one beside them often stands for "small".
    ranked = sorted(np.flatnonzero(followed), key=lambda i: high[i] == low[i])
    keep = ranked[: max(len(plant.inputs), int(np.sum(followed & (high > low))))]
    return np.isin(np.arange(len(given)), keep)


@jit(brief=True)
def _local(problem: PartialTask, goal: trim.Equilibrium, steps: Array) -> tuple[Array, ...]:
    plant, n, m = problem.plant, len(goal.x), len(goal.u)
    point = jnp.concatenate([goal.x, goal.u])

    def cost(signals: Array) -> Array:
        x, u, y = jnp.split(signals, [n, n + m])
        return stage_cost(problem.cost, problem.output_cost, x, u, y, goal.y)

    return (
        jax.jacfwd(lambda point: plant.drift(point[:n], point[n:]))(point),
        jax.jacfwd(lambda point: trim.all_signals(plant, point))(point),
        jnp.diag(curvature(cost, trim.all_signals(plant, point), steps)),
    )


def tracked(problem: PartialTask, goal: trim.Equilibrium, named: np.ndarray | None) -> np.ndarray:
    """The rows E for which every episode's goal has `E (x, u, y)` at its wanted value.

    They are the named signals. Where the inputs are too few to hold all of those, or the goal is a
    whole state, they pick the equilibrium that is nearest by the cost's own weights.
    """
    plant, n, m = problem.plant, len(goal.x), len(goal.u)
    if named is not None and len(named) <= m:
        return named
    centre = np.concatenate([goal.x, goal.u, goal.y])
    steps = 1e-3 * (np.abs(centre) + 1e-2)
    if problem.starts is not None:
        spread = np.abs(wrap(problem.starts - goal.x, plant.signals.state_angles)).mean(0)
        steps[:n] = np.where(spread > 0, 1e-2 * spread, steps[:n])
    drift, signals, weights = map(np.asarray, _local(problem, goal, steps))
    weights = np.maximum(np.nan_to_num(weights), 0)
    weights[n : n + m] = 0
    if named is not None:
        weights = (weights + 1e-6 * weights.max() + 1e-300) * named.sum(0)
    units = steps[: n + m]
    scaled = drift * units
    scaled /= np.maximum(np.abs(scaled).max(1, keepdims=True), 1e-300)
    along = signals @ (units[:, None] * scipy.linalg.null_space(scaled))
    root = np.sqrt(weights)
    directions, sizes, _ = scipy.linalg.svd(root[:, None] * along, full_matrices=False)
    rows = directions[:, sizes > 1e-7 * np.linalg.norm(root * steps)].T[:m]
    return np.where(np.abs(rows) > 1e-9, rows, 0) * root
