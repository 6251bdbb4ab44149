"""Policy state that the linearised loop leaves out, but that still reaches the input."""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from .equilibrium import ClosedLoop, LoopEquilibrium, settle
from .linearization import LoopPoint

_TOLERANCE = 1e-9


class HiddenMode(NamedTuple):
    radius: float
    objection: str


def hidden_mode(system: ClosedLoop, rest: LoopEquilibrium) -> HiddenMode | None:
    """One that does not decay, if there is one.

    A constant is none, nor is a state that nothing reads, nor an adaptive gain that comes to rest.
    """
    size, basis = len(rest.basis), rest.basis
    alone = np.eye(size)[:, ~basis.any(1)]
    if basis.shape[1] + alone.shape[1] < size:
        alone = np.hstack([alone, scipy.linalg.null_space(np.hstack([basis, alone]).T)])
    J = rest.local.jacobian[:size, :size]
    if not alone.size or not np.isfinite(J).all():
        return None
    decomposition: Any = scipy.linalg.eig(alone.T @ J @ alone, left=True)
    poles, left, right = decomposition
    for i in np.argsort(-np.abs(poles)):
        radius = float(abs(poles[i]))
        if radius < 1 - _TOLERANCE:
            break
        amount, direction = (_real(alone @ vectors[:, i]) for vectors in (left, right))
        amount = -amount if amount @ direction < 0 else amount
        constant = np.abs(amount @ J - amount).max() <= 1e-12 * np.abs(amount) @ np.abs(J).max(1)
        if constant and not _drifts_away(system, rest, direction, amount):
            continue
        if _reaches_input(system, rest, direction, radius > 1 + _TOLERANCE):
            kind = "drifts away" if constant else f"has a pole of size {radius:.6g}"
            return HiddenMode(radius, f"a state of the policy that acts only nonlinearly {kind}")
    return None


def _real(mode: np.ndarray) -> np.ndarray:
    part = max(np.real(mode), np.imag(mode), key=np.linalg.norm)
    return part / np.linalg.norm(part)


def _beside(rest: LoopEquilibrium) -> LoopPoint:
    """A point near the equilibrium at which no product with a signal vanishes."""
    offset = rest.basis @ np.random.default_rng(0).normal(size=rest.basis.shape[1])
    return rest.moved(1e-3 * offset * rest.unit)


def _drifts_away(
    system: ClosedLoop, rest: LoopEquilibrium, direction: np.ndarray, amount: np.ndarray
) -> bool:
    """Whether `amount @ state`, constant to first order, moves on when the others are at rest."""

    def drift(point: LoopPoint) -> float:
        moved = system.moved(point, system.at(point).after) - system.moved(
            rest.point, rest.local.after
        )
        return float(amount @ moved)

    step = 1e-2 * (np.abs(direction) @ rest.unit) * direction
    rounding, beside = 1e-13 * np.linalg.norm(step) / 1e-2, _beside(rest)
    if abs(drift(beside._replace(vector=beside.vector + step))) <= rounding:
        return False
    ends = ((sign, settle(system, rest.moved(sign * step), rest.basis)) for sign in (1, -1))
    return any(sign * drift(point) > rounding for sign, point in ends)


def _reaches_input(
    system: ClosedLoop, rest: LoopEquilibrium, direction: np.ndarray, overflows: bool
) -> bool:
    """Whether any move along `direction` changes the next few inputs."""
    steps = min(len(rest.basis) - rest.basis.shape[1], 50) + 2

    def commands(point: LoopPoint) -> np.ndarray:
        found = []
        for _ in range(steps):
            local = system.at(point)
            found.append(local.sample.command)
            point = local.after
        return np.array(found)

    start, is_one_state = _beside(rest), bool(np.count_nonzero(direction) == 1)
    unmoved, gain = commands(start), np.abs(rest.local.command_slope).max()
    sizes = [
        *10.0 ** np.arange(-2, 13 if is_one_state else 5),
        *[np.inf] * (overflows and is_one_state),
    ]
    for size in (sign * size for size in sizes for sign in (1, -1)):
        move = np.where(direction == 0, 0, size * np.where(direction == 0, 1, direction))
        slack = 1e-12 * np.abs(unmoved) + (0 if is_one_state else 1e-11 * abs(size) * gain)
        if not np.all(
            np.abs(commands(start._replace(vector=start.vector + move)) - unmoved) <= slack
        ):
            return True
    return False
