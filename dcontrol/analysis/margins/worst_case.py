"""Search a task's `vary` and `references` for the cases with the least margin."""

from collections.abc import Callable

import jax
import numpy as np

from ...model import episodes as drawing
from ...model.linearize import exact_at_equilibria
from ...model.policy import Policy
from ...model.task import Episode, Task
from ...model.trim import Equilibrium
from ..equilibrium import ClosedLoop, OperatingPoint, find_equilibrium, warmed_up
from .case import judged
from .case_result import MEASURES, Case

_INTERIOR = 24
_MOST_SWEEPS = 4

Score = tuple[bool, float]
"""Whether a case is stable, and a measure of it. Less is worse."""


def loop_of(task: Task, policy: Policy, episode: Episode) -> ClosedLoop:
    return ClosedLoop(exact_at_equilibria(task.plant_for(episode)), policy, episode.reference)


def equilibrium_of(
    task: Task, policy: Policy, episode: Episode, goal: Equilibrium
) -> tuple[ClosedLoop, OperatingPoint | None]:
    """The loop of one episode, and its equilibrium near that episode's goal."""
    system = loop_of(task, policy, episode)
    return system, find_equilibrium(system, warmed_up(system, goal.x, goal.u))


def _case(task: Task, policy: Policy, episode: Episode) -> Case:
    goal = drawing.goals(task, jax.tree.map(lambda a: np.asarray(a)[None], episode))
    goal = jax.tree.map(lambda a: np.asarray(a)[0], goal)
    return judged(
        loop_of(task, policy, episode), goal.x, goal.u, episode=jax.tree.map(np.asarray, episode)
    )


def cases(task: Task, policy: Policy) -> list[Case]:
    """The nominal case, the corners, points inside, and a descent from the worst of each kind.

    This is a search, not a proof: a narrow pocket of instability can lie between its points.
    """
    axes, episode_at = drawing.ranges(task)
    found: dict[tuple[float, ...], Case] = {}

    def visit(shares: np.ndarray) -> Case:
        key = tuple(np.clip(shares, 0, 1).round(9).tolist())
        if key not in found:
            found[key] = _case(task, policy, episode_at(np.array(key)))
        return found[key]

    nominal = task.nominal()
    reference = None if task.references is None else task.goal.y
    first = _case(task, policy, Episode(task.goal.x, nominal, reference))
    for shares in (*drawing.corner_shares(axes), *_spread(axes)):
        visit(shares)
    measures = (_nearness, lambda case: -case.spectral_radius, *MEASURES.values())
    for measure in measures if axes else ():
        if measure in MEASURES.values() and not all(case.stable for case in found.values()):
            break

        def score(shares: np.ndarray, measure: Callable[[Case], float] = measure) -> Score:
            case = visit(shares)
            return case.stable, measure(case)

        _descend(score, np.array(min(found, key=lambda key: score(np.array(key)))))
        if 2**axes > drawing.MOST_CORNERS:
            _descend(score, _steepest_corner(score, axes))
    within = all(
        np.all((task.vary[name].low <= value) & (value <= task.vary[name].high))
        for name, value in nominal.items()
    )
    return [first] * within + list(found.values())


def _nearness(case: Case) -> float:
    """It falls as any pole nears the boundary. One slow pole hides the others from the radius."""
    if not case.stable:
        return -case.spectral_radius
    return min(float(np.log1p(-(np.abs(loop.poles) ** 2)).sum()) for loop in case.loops)


def _steepest_corner(score: Callable[[np.ndarray], Score], axes: int) -> np.ndarray:
    """The worse end of each axis, with the others in the middle: the worst, if all are monotone."""
    return np.array([float(score(0.5 + move) < score(0.5 - move)) for move in np.eye(axes) / 2])


def _descend(score: Callable[[np.ndarray], Score], best: np.ndarray) -> None:
    """Coordinate descent: to the ends of each axis for as long as that helps, then in steps."""
    axes = np.eye(len(best))

    def sweep(best: np.ndarray, stride: float) -> np.ndarray:
        for move in axes * stride:
            best = min((best, np.clip(best + move, 0, 1), np.clip(best - move, 0, 1)), key=score)
        return best

    for _ in range(_MOST_SWEEPS):
        before, best = best, sweep(best, 1.0)
        if np.array_equal(before, best):
            break
    for stride in 0.5 * _INTERIOR ** (-1 / len(best)) / np.array([1, 2, 4, 8]):
        best = sweep(best, stride)


def _spread(axes: int) -> np.ndarray:
    """Points that fill the unit cube evenly: a Kronecker sequence."""
    ratio = 2.0
    for _ in range(30):  # The generalised golden ratio.
        ratio = (1 + ratio) ** (1 / (axes + 1))
    steps = ratio ** -np.arange(1.0, axes + 1)
    return (0.5 + np.arange(_INTERIOR)[:, None] * steps[None]) % 1
