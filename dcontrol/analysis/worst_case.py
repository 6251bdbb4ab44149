"""Search a task's `vary` and `references` for the cases with the least margin."""

from typing import Any

import jax
import numpy as np

from ..model import episodes as drawing
from ..model.linearize import exact_at_equilibria
from ..model.task import Episode, Task
from .case import case_at
from .rest import Rest, System, find_rest, warmed_up
from .result import MEASURES, Case

_INTERIOR = 24
_MOST_AXES = 8


def rest_of(task: Task, policy: Any, episode: Episode, goal: Any) -> tuple[System, Rest | None]:
    """The loop of one episode, and its equilibrium near that episode's goal."""
    system = System(exact_at_equilibria(task.plant_for(episode)), policy, episode.reference)
    return system, find_rest(system, warmed_up(system, goal.x, goal.u))


def _case(task: Task, policy: Any, episode: Episode) -> Case:
    goal = drawing.goals(task, jax.tree.map(lambda a: np.asarray(a)[None], episode))
    goal = jax.tree.map(lambda a: np.asarray(a)[0], goal)
    params = {name: np.asarray(value)[()] for name, value in episode.params.items()}
    if episode.reference is not None:
        params["reference"] = np.asarray(episode.reference)
    return case_at(*rest_of(task, policy, episode, goal), goal.x, params)


def cases(task: Task, policy: Any) -> list[Case]:
    """The nominal case, the corners, points inside, and a descent from the worst of each kind.

    This is a search, not a proof: a narrow pocket of instability can lie between its points.
    """
    low, high, episode_at = drawing.spans(task)
    free = np.flatnonzero(high > low)
    found: dict[tuple[float, ...], Case] = {}

    def visit(shares: Any) -> Case:
        key = tuple(np.clip(shares, 0, 1).round(9).tolist())
        if key not in found:
            point = low.copy()
            point[free] += np.array(key) * (high - low)[free]
            found[key] = _case(task, policy, episode_at(point))
        return found[key]

    nominal = {name: task.plant.params[name] for name in task.vary}
    reference = None if task.references is None else task.goal.y
    first = _case(task, policy, Episode(task.goal.x, nominal, reference))
    for shares in (*drawing.corner_shares(len(free)), *_spread(len(free))):
        visit(shares)
    measures: list[Any] = [lambda case: -case.spectral_radius]
    if all(case.stable for case in found.values()):
        measures += MEASURES.values()
    for measure in measures:
        best = np.array(min(found, key=lambda key, measure=measure: measure(found[key])))
        for stride in 0.5 * _INTERIOR ** (-1 / len(free)) / np.array([1, 2, 4, 8]):
            for move in np.eye(len(free))[:_MOST_AXES] * stride:
                options = [best, np.clip(best + move, 0, 1), np.clip(best - move, 0, 1)]
                best = min(options, key=lambda shares, measure=measure: measure(visit(shares)))
    within = all(
        np.all((task.vary[name].low <= value) & (value <= task.vary[name].high))
        for name, value in nominal.items()
    )
    return [first] * within + list(found.values())


def _spread(axes: int) -> np.ndarray:
    """Points that fill the unit cube evenly: multiples of powers of a generalised golden ratio."""
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (axes + 1))
    steps = ratio ** -np.arange(1.0, axes + 1)
    return (0.5 + np.arange(_INTERIOR)[:, None] * steps[None]) % 1
