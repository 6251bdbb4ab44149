"""The disk margin for several signals that vary at once and independently.

It is 1 / max mu(G) over frequency, for G = S - I/2. Any diagonal scaling D bounds mu from above by
the largest singular value of D G D^-1, exactly so for up to three signals. The frequency axis is
covered by stretches in each of which one fixed D keeps that bound below the result, and the ends
of a stretch come from an eigenvalue problem. So the margin is never above the true one.
"""

from typing import Any

import numpy as np
import scipy.optimize

from ...linear.dense import module, repeat
from ...linear.frequency import Response, between, climb, largest_gain

_SLACK = 1e-3


def _even_scales(G: Any) -> Any:
    """For each matrix, the scaling of least Frobenius norm (Osborne): the best one, for two."""
    xp, size = module(G), G.shape[1]
    weights = xp.abs(G) ** 2
    precision = np.finfo(weights.dtype)
    floor = precision.eps * weights.max((1, 2), keepdims=True) + precision.tiny
    weights = (weights + floor) * (1 - np.eye(size, dtype=weights.dtype))[None]

    def sweep(_: int, squares: Any) -> Any:
        rows = (weights @ (1 / squares)[..., None])[..., 0] * squares
        columns = (squares[:, None] @ weights)[:, 0] / squares
        return squares * (columns / rows) ** (0.25 if size == 2 else 0.35)

    return xp.sqrt(repeat(1 if size == 2 else 12, sweep, xp.ones_like(weights[:, 0])))


def _scaled(G: Any, scales: Any) -> Any:
    return largest_gain(G * (scales[:, :, None] / scales[:, None, :]))


def quick_bound(G: Any) -> Any:
    """An upper bound on mu for each matrix: exact up to two signals, and differentiable."""
    return largest_gain(G) if G.shape[1] == 1 else _scaled(G, _even_scales(G))


def _best_scale(G: np.ndarray, good_enough: float = 0.0) -> tuple[float, np.ndarray]:
    """The least bound on mu for one matrix, and its scaling."""
    scale = _even_scales(G[None])
    bound = float(_scaled(G[None], scale)[0])
    if len(G) == 2 or bound <= good_enough:
        return bound, scale[0]

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        left, sizes, right = np.linalg.svd(G * np.exp(logs[:, None] - logs[None]))
        return np.log(sizes[0]), np.abs(left[:, 0]) ** 2 - np.abs(right[0]) ** 2

    logs = np.log(scale[0])
    result = scipy.optimize.minimize(
        objective,
        logs,
        jac=True,
        method="L-BFGS-B",
        bounds=np.stack([logs - 10, logs + 10], 1),
        options={"ftol": 1e-5, "gtol": 1e-3},
    )
    return min((bound, scale[0]), (float(np.exp(result.fun)), np.exp(result.x)), key=lambda r: r[0])


def multiloop_disk(half: Response) -> float:
    """The margin, for the response G of a stable loop."""

    def rough(v: np.ndarray) -> np.ndarray:
        return quick_bound(half(v))

    v = np.concatenate([[0], between(half.landmarks), [np.inf]])
    _, probe = climb(rough, v, rough(v))
    level, uncovered = 0.0, np.array([[0.0, np.inf]])
    while len(uncovered):
        bound, scale = _best_scale(half(np.array([probe]))[0], 0.97 * level)
        level = max(level, bound * (1 + _SLACK), 1e-300)
        edges = np.unique([*half.level_frequencies(level, scale), *uncovered.ravel()])
        low, high = edges[:-1], edges[1:]
        inside = np.any(
            (low[:, None] >= uncovered[None, :, 0]) & (high[:, None] <= uncovered[None, :, 1]), 1
        )
        low, high = low[inside], high[inside]
        with np.errstate(invalid="ignore"):
            middle = np.where(
                low == 0, high / 3, np.where(np.isinf(high), 3 * low, np.sqrt(low * high))
            )
        middle[np.isinf(middle)] = 1
        G = half(middle)
        above = _scaled(G, np.broadcast_to(scale, G.shape[:2])) > level
        uncovered = np.stack([low, high], 1)[above]
        if above.any():
            probe = middle[above][np.argmax(quick_bound(G[above]))]
    return 1 / level
