"""The disk margin (Seiler and others, 2020) for signals that vary at once and independently.

It is 1 / max mu(G) over frequency, for G = S - I/2. Any diagonal scaling D bounds mu from above by
the largest singular value of D G D^-1, exactly so for up to three signals. The frequency axis is
covered by stretches in each of which one fixed D keeps that bound below the result, and the ends
of a stretch come from an eigenvalue problem. So the margin is never above the true one.
"""

from typing import cast

import numpy as np
import scipy
from jaxtyping import Complex, Float

from ...linear.balancing import balancing
from ...linear.dense import M, module
from ...linear.response.frequency import Response, largest_gain, local_peak, whole_axis
from ...runtime.arrays import Array

_SLACK = 1e-3


def _even_scales(G: Complex[Array, "k m m"]) -> Float[Array, "k m"]:
    """For each matrix, the scaling of least Frobenius norm: the best one, for two."""
    xp, size = module(G), G.shape[1]
    weights = xp.abs(G) ** 2
    precision = np.finfo(weights.dtype)
    floor = precision.eps * weights.max((1, 2), keepdims=True) + precision.tiny
    weights = (weights + floor) * (1 - np.eye(size, dtype=weights.dtype))[None]
    return 1 / xp.sqrt(balancing(weights, 1) if size == 2 else balancing(weights, 12, 0.35))


def _scaled(G: Array, scales: Array) -> Array:
    return largest_gain(G * (scales[:, :, None] / scales[:, None, :]))


def quick_bound(G: M) -> M:
    """An upper bound on mu for each matrix: exact up to two signals, and differentiable."""
    return largest_gain(G) if G.shape[1] == 1 else cast(M, _scaled(G, _even_scales(G)))


def _best_scale(G: np.ndarray, good_enough: float = 0.0) -> tuple[float, np.ndarray]:
    """The least bound on mu for one matrix, and its scaling."""
    scale = np.asarray(_even_scales(G[None])[0])
    bound = float(_scaled(G[None], scale[None])[0])
    if len(G) == 2 or bound <= good_enough:
        return bound, scale

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        left, sizes, right = np.linalg.svd(G * np.exp(logs[:, None] - logs[None]))
        return np.log(sizes[0]), np.abs(left[:, 0]) ** 2 - np.abs(right[0]) ** 2

    logs, options = np.log(scale), {"ftol": 1e-5, "gtol": 1e-3}
    box = np.stack([logs - 10, logs + 10], 1)
    best = scipy.optimize.minimize(
        objective, logs, jac=True, method="L-BFGS-B", bounds=box, options=options
    )
    return (float(np.exp(best.fun)), np.exp(best.x)) if np.exp(best.fun) < bound else (bound, scale)


def multiloop_disk(response: Response) -> float:
    """The margin, for the response G of a stable loop."""

    def rough(v: np.ndarray) -> np.ndarray:
        return quick_bound(response(v))

    v = whole_axis(response.corner_frequencies)
    _, probe = local_peak(rough, v, rough(v))
    level, uncovered = 0.0, np.array([[0.0, np.inf]])
    while len(uncovered):
        bound, scale = _best_scale(response(np.array([probe]))[0], 0.97 * level)
        level = max(level, bound * (1 + _SLACK), 1e-300)
        edges = np.unique([*response.level_frequencies(level, scale), *uncovered.ravel()])
        low, high = edges[:-1], edges[1:]
        inside = ((low[None] >= uncovered[:, :1]) & (high[None] <= uncovered[:, 1:])).any(0)
        low, high = low[inside], high[inside]
        with np.errstate(invalid="ignore"):
            middle = np.select([low == 0, np.isinf(high)], [high / 3, 3 * low], np.sqrt(low * high))
        middle[np.isinf(middle)] = 1
        G = response(middle)
        above = _scaled(G, np.broadcast_to(scale, G.shape[:2])) > level
        uncovered = np.stack([low, high], 1)[above]
        if above.any():
            probe = middle[above][np.argmax(quick_bound(G[above]))]
    return 1 / level
