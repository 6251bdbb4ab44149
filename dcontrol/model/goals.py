"""Find a task's goal, and decide what stays put when a set point or a parameter moves it."""

from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from ..errors import InputError
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, Scalar, is_eager
from ..runtime.jit import jit
from ..runtime.trees import changed
from ..runtime.user_code.function import UserFunction
from . import trim
from .curvature import curvature
from .nearest import nearest_equilibrium
from .plant import Plant
from .signals import wrap

if TYPE_CHECKING:
    from .task import Task

Ranges = dict[str, tuple[Scalar, Scalar]]


def find(
    plant: Plant,
    goal: Mapping[str, ArrayLike] | ArrayLike | None,
    references: Ranges,
    output_cost: UserFunction | None,
    starts: np.ndarray | None,
) -> tuple[trim.Equilibrium, np.ndarray | None]:
    """The nominal goal, and the rows of (x, u, y) that the user named for it, if any.

    A default goal that cannot be held is no error here, since not every task has an equilibrium.
    """
    n, m = len(plant.states), len(plant.inputs)
    guess = None if starts is None else starts.mean(0)
    place, named = f"`goal` = {goal}", None
    if references:
        named = trim.output_rows(plant)[_followed(plant, output_cost, references)]
    learned = plant.data is not None and is_eager()

    def search(rows: np.ndarray, targets: Array) -> trim.Equilibrium:
        if learned and (near := nearest_equilibrium(plant, rows, targets)).ok:
            return near
        return trim.search(plant, guess, None, rows, targets)

    if goal is None and named is not None:
        middle = [sum(references.get(name, (0, 0))) / 2 for name in plant.outputs]
        found = search(named, named[:, n + m :] @ checks.real(middle, "references"))
        place = "The middle of `references`"
    elif isinstance(goal, Mapping):
        rows, targets = trim.selection(plant, goal, "goal")
        found = search(rows, targets)
        named = rows if named is None or len(named) < min(len(rows), m) else named
    else:
        state = np.zeros(n) if goal is None else checks.vector(goal, n, "goal")
        found = _at_state(plant, state, starts)
        if goal is None:
            amid = _amid_data(plant) if learned and trim.why_not_held(plant, found) else None
            return amid or _or_zero(plant, found), named
    if is_eager() and (reason := trim.why_not_held(plant, found)):
        raise InputError(f"{place} cannot be held by any input: {reason}.")
    return found, named


def _amid_data(plant: Plant) -> trim.Equilibrium | None:
    """A fitted plant's equilibrium with all outputs zero, or else the one amid its data."""
    rows = trim.output_rows(plant)
    tries = (nearest_equilibrium(plant, named, np.zeros(len(named))) for named in (rows, rows[:0]))
    return next((found for found in tries if not trim.why_not_held(plant, found)), None)


def _at_state(plant: Plant, state: Array, starts: np.ndarray | None) -> trim.Equilibrium:
    """The equilibrium at `state`, or next to it if that was typed with few digits."""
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
    xp: ModuleType = np if is_eager() else jnp
    x, u = xp.zeros_like(found.x), xp.where(ok, found.u, np.clip(0, *plant.input_limits))
    return trim.Equilibrium(x, u, xp.nan_to_num(xp.asarray(plant.observe(x, u))), ok, plant.signals)


def _followed(plant: Plant, cost: UserFunction | None, references: Ranges) -> np.ndarray:
    """Which outputs have a reference that the cost looks at; at most one for each input."""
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
def _local(task: "Task", steps: Array) -> tuple[Array, ...]:
    plant, goal, n, m = task.plant, task.goal, len(task.goal.x), len(task.goal.u)
    point = jnp.concatenate([goal.x, goal.u])

    def cost(signals: Array) -> Array:
        return task.stage_cost(signals[:n], signals[n : n + m], signals[n + m :], None)

    return (
        jax.jacfwd(lambda point: plant.drift(point[:n], point[n:]))(point),
        jax.jacfwd(lambda point: trim.all_signals(plant, point))(point),
        jnp.diag(curvature(cost, trim.all_signals(plant, point), steps)),
    )


def tracked(task: "Task", named: np.ndarray | None, starts: np.ndarray | None) -> np.ndarray:
    """The rows E for which every episode's goal has `E (x, u, y)` at its wanted value.

    They are the named signals. Where the inputs are too few to hold all of those, or the goal is a
    whole state, they pick the equilibrium that is nearest by the cost's own weights.
    """
    plant, goal, n, m = task.plant, task.goal, len(task.goal.x), len(task.goal.u)
    if named is not None and len(named) <= m:
        return named
    centre = np.concatenate([goal.x, goal.u, goal.y])
    steps = 1e-3 * (np.abs(centre) + 1e-2)
    if starts is not None:
        spread = np.abs(wrap(starts - goal.x, plant.signals.state_angles)).mean(0)
        steps[:n] = np.where(spread > 0, 1e-2 * spread, steps[:n])
    # Without what plays no part, tasks that differ only in that share a compiled program.
    bare = changed(
        task, horizon=0, start=None, references=None, vary={}, named=None, longest_delay=None
    )
    drift, signals, weights = map(np.asarray, _local(bare, steps))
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
