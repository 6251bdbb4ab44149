"""Policy state that the linearised loop leaves out, but that still reaches the input."""

from typing import NamedTuple, cast

import numpy as np
import scipy.linalg

from .equilibrium import OperatingPoint, solve
from .linearization import LoopPoint

_TOLERANCE = 1e-9


class HiddenMode(NamedTuple):
    radius: float = 0.0
    objection: str | None = None


def hidden_mode(steady: OperatingPoint) -> HiddenMode:
    """One that does not decay, if there is one.

    A constant is none, nor is a state that nothing reads, nor an adaptive gain that converges.
    """
    size, basis, J = len(steady.basis), steady.basis, steady.local.A
    alone = np.eye(size)[:, ~basis.any(1)]
    if basis.shape[1] + alone.shape[1] < size:
        alone = np.hstack([alone, scipy.linalg.null_space(np.hstack([basis, alone]).T)])
    if not alone.size or not np.isfinite(J).all():
        return HiddenMode()
    poles, left, right = cast(tuple, scipy.linalg.eig(alone.T @ J @ alone, left=True))
    for i in np.argsort(-np.abs(poles)):
        radius = float(abs(poles[i]))
        if radius < 1 - _TOLERANCE:
            break
        weights, direction = (_real(alone @ vectors[:, i]) for vectors in (left, right))
        weights = -weights if weights @ direction < 0 else weights
        constant = np.abs(weights @ J - weights).max() <= 1e-12 * np.abs(weights) @ np.abs(J).max(1)
        if constant and not _drifts_away(steady, direction, weights):
            continue
        if _reaches_input(steady, direction, radius > 1 + _TOLERANCE):
            kind = "drifts away" if constant else f"has a pole of size {radius:.6g}"
            return HiddenMode(radius, f"a state of the policy that acts only nonlinearly {kind}")
    return HiddenMode()


def _real(mode: np.ndarray) -> np.ndarray:
    part = max(np.real(mode), np.imag(mode), key=np.linalg.norm)
    return part / np.linalg.norm(part)


def _beside(steady: OperatingPoint) -> LoopPoint:
    """A point near the equilibrium at which no product with a signal vanishes."""
    offset = steady.basis @ np.random.default_rng(0).normal(size=steady.basis.shape[1])
    return steady.point.shifted(1e-3 * offset * steady.unit)


def _drifts_away(steady: OperatingPoint, direction: np.ndarray, weights: np.ndarray) -> bool:
    """Whether `weights @ state`, constant to first order, moves on when the others are steady."""
    system = steady.system
    baseline = system.change(steady.point, steady.local.after)

    def drift(point: LoopPoint) -> float:
        return float(weights @ (system.change(point, system.at(point).after) - baseline))

    step = 1e-2 * (np.abs(direction) @ steady.unit) * direction
    rounding, beside = 1e-13 * np.linalg.norm(step) / 1e-2, _beside(steady)
    if abs(drift(beside.shifted(step))) <= rounding:
        return False
    ends = ((s, solve(system, steady.point.shifted(s * step), steady.basis)) for s in (1, -1))
    return any(sign * drift(point) > rounding for sign, point in ends)


def _reaches_input(steady: OperatingPoint, direction: np.ndarray, overflows: bool) -> bool:
    """Whether any move along `direction` changes the next few inputs."""
    steps = min(len(steady.basis) - steady.basis.shape[1], 50) + 2

    def commands(point: LoopPoint) -> np.ndarray:
        found = []
        for _ in range(steps):
            local = steady.system.at(point)
            found.append(local.sample.command)
            point = local.after
        return np.array(found)

    start, is_one_state = _beside(steady), bool(np.count_nonzero(direction) == 1)
    unmoved, gain = commands(start), np.abs(steady.local.command_slope).max()
    sizes = list(10.0 ** np.arange(-2, 13 if is_one_state else 5))
    sizes += [np.inf] * (overflows and is_one_state)
    for size in (sign * size for size in sizes for sign in (1, -1)):
        move = np.where(direction == 0, 0, size * np.where(direction == 0, 1, direction))
        slack = 1e-12 * np.abs(unmoved) + (0 if is_one_state else 1e-11 * abs(size) * gain)
        if not np.all(np.abs(commands(start.shifted(move)) - unmoved) <= slack):
            return True
    return False
