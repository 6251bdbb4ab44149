"""Whether an equilibrium is the goal's own, moved by an offset, or another one.

Two equilibria of one loop have a fold between them: a place where a real pole passes through 1,
so that det(I - A) changes its sign. An offset within one branch crosses none.
"""

import numpy as np

from ..model.signals import wrap
from .equilibrium import OperatingPoint, hold_plant

_POINTS = 33


def crosses_fold(steady: OperatingPoint, goal: np.ndarray) -> bool:
    """Whether the line from the equilibrium to the state `goal` does."""
    system, size, basis = steady.system, len(steady.basis), steady.basis
    way = wrap(goal - steady.point.vector[: len(goal)], system.plant.signals.state_angles)
    if np.all(np.abs(way) <= 1e-6 * steady.unit[: len(goal)]):
        return False
    signs = set()
    for share in np.linspace(0, 1, _POINTS):
        point = steady.point.shifted(np.pad(share * way, (0, size - len(goal))))
        local = system.at(hold_plant(system, point) if share else point)
        J = basis.T @ local.A @ basis
        # On a limit the loop is open, which says nothing about its equilibria.
        if np.isfinite(J).all() and (not share or not system.on_limit(local.sample.u).any()):
            signs.add(np.linalg.slogdet(np.eye(len(J)) - J)[0])
    return signs >= {1.0, -1.0}
