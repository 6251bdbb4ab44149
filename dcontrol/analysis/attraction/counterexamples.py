"""Search for the failing start that is nearest to the origin, knowing only which starts fail.

Among many states, random starts all but never point the way in which a loop is weakest. But any
failure leads to the boundary of the region, and the side on which starts next to it fail gives its
normal, towards which the search then turns. This is the HopSkipJump method of Chen, Jordan and
Wainwright (2020).
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

Fails = Callable[[Float[np.ndarray, "*points n"]], Bool[np.ndarray, "*points"]]

_SEEDS = 6
_MOST_TURNS = 20
_TURNS = np.array([0.1, 0.3, 0.6, 1.0, 2.5, 100.0])
"""How much of the normal is added to the direction."""


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-300)


def _distinct(failures: np.ndarray) -> np.ndarray:
    """The nearest few that point in different directions."""
    chosen = []
    failures = failures[np.argsort(np.linalg.norm(failures, axis=1))]
    while len(failures) and len(chosen) < _SEEDS:
        chosen.append(failures[0])
        failures = failures[_unit(failures) @ _unit(failures[0]) < 0.7]
    return np.array(chosen)


def _nearest(fails: Fails, tries: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each known failure, the nearest among it and those of its tries that fail."""
    tries = tries.reshape(len(known), -1, known.shape[1])
    radii = np.where(fails(tries), np.linalg.norm(tries, axis=2), np.inf)
    best = tries[np.arange(len(known)), radii.argmin(1)]
    return np.where((radii.min(1) < np.linalg.norm(known, axis=1))[:, None], best, known)


def nearest_failure(
    fails: Fails,
    failures: Float[np.ndarray, "k n"],
    rng: np.random.Generator,
    report: Callable[[float], None],
) -> Float[np.ndarray, " n"]:
    """The nearest that some of these lead to. `report` is told the share of the work done."""
    points, n = _distinct(failures), failures.shape[1]
    finished = []
    for turn in range(_MOST_TURNS):
        report(turn / _MOST_TURNS)
        for shares in (1 - np.geomspace(2e-3, 0.95, 64), np.linspace(0.95, 1, 64)):
            points = _nearest(fails, points[:, None] * shares[None, :, None], points)
        if n == 1:
            break
        radii = np.linalg.norm(points, axis=1)[:, None, None]
        moves = rng.normal(size=(len(points), max(128, 8 * n), n))
        failed = fails(points[:, None] + min(0.05, 0.2 / n**0.5) * radii * moves)
        normal = _unit(np.einsum("km,kmn->kn", failed - failed.mean(1, keepdims=True), moves))
        turned = radii * _unit(_unit(points)[:, None] + _TURNS[None, :, None] * normal[:, None])
        shares = 1 - np.geomspace(2e-3, 0.95, 40)
        points = _nearest(fails, turned[:, :, None] * shares[None, None, :, None], points)
        gaining = np.linalg.norm(points, axis=1) < 0.997 * radii.ravel()
        finished += list(points[~gaining])
        points = points[gaining]
        if not len(points):
            break
    return min([*finished, *points], key=np.linalg.norm)
