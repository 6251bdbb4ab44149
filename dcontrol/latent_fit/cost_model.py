"""The stage cost as the squared norm of performance outputs s that are linear in the features."""

from typing import NamedTuple

import numpy as np
import scipy

from ..solvers import regression
from ..solvers.regression import covariance, regress, squared_norms, whitener
from .samples import Samples

_ITERATIONS = 25


class CostModel(NamedTuple):
    """`cost - u'Ru = |x @ slope + shift|^2 + u @ r + floor`, for features x."""

    slope: np.ndarray
    shift: np.ndarray
    r: np.ndarray
    floor: float

    def outputs(self, x: np.ndarray) -> np.ndarray:
        return x @ self.slope + self.shift

    def level(self, x: np.ndarray) -> np.ndarray:
        """The part of the cost that the state explains."""
        return squared_norms(self.outputs(x))


class _Table(NamedTuple):
    x: np.ndarray
    u: np.ndarray
    cost: np.ndarray
    lowest: float

    def errors(self, model: CostModel) -> np.ndarray:
        return model.level(self.x) + self.u @ model.r + model.floor - self.cost

    def precisions(self, model: CostModel) -> np.ndarray:
        least = 10 * (self.x.shape[1] + 10)
        return regression.precision_by_level(model.level(self.x), self.errors(model) ** 2, least)


def fit_cost_model(
    samples: Samples, rows: np.ndarray, x: np.ndarray, most: int, start: CostModel | None = None
) -> tuple[CostModel, np.ndarray]:
    """At most `most` outputs, and each row's precision, by iteratively reweighted least squares.

    `x` holds the features of `rows`. Outputs that explain no more than noise would are dropped. The
    floor stays above `samples.lowest`: where the features obey a quadratic identity, as a sine and
    a cosine do, nothing else decides s.
    """
    u, cost = samples.u[rows], samples.cost[rows]
    table = _Table(x, u, cost, samples.lowest)
    if start is None:
        r = regress(u, cost[:, None])[0][:, 0]
        floor = float(np.quantile(cost - u @ r, 0.001))
        model = CostModel(np.zeros((x.shape[1], 0)), np.zeros(0), r, max(table.lowest, floor))
        above = np.maximum(cost - u @ r - floor, 0)
        weights = 1 / (above + np.median(above) + 1e-6) ** 2
    else:
        model, weights = start, table.precisions(start)
    model = _optimised(_grown(model, table, most), table, weights)
    for _ in range(2 if start is None else 1):
        weights = table.precisions(model)
        model = _optimised(_pruned(model, x, weights), table, weights)
    return _pruned(model, x, weights), weights


def _grown(model: CostModel, table: _Table, most: int) -> CostModel:
    """With more outputs, along the principal Hessian directions of the residual (Li, 1992).

    For white Gaussian features, the mean of `f(x) (x x' - I)` is the mean Hessian of f.
    """
    x, count = table.x, most - len(model.shift)
    if count <= 0:
        return model
    mean, spread = covariance(x)
    white, excess = whitener(spread), -table.errors(model)
    excess = np.clip(excess, *np.quantile(excess, [0.02, 0.95]))
    excess += 1e-12 - excess.min()
    values, vectors = np.linalg.eigh(white.T @ covariance(x, weights=excess)[1] @ white)
    sizes = np.maximum(values[::-1][:count] - 1, 1e-2)
    sizes *= excess.mean() * (0.5 if len(model.shift) else 1 / sizes.sum())
    slope = white @ vectors[:, ::-1][:, :count] * np.sqrt(sizes)
    shift = np.concatenate([model.shift, -mean @ slope])
    return model._replace(slope=np.hstack([model.slope, slope]), shift=shift)


def _pruned(model: CostModel, x: np.ndarray, weights: np.ndarray) -> CostModel:
    """Fitted to noise alone, one output takes about twice the number of features off chi^2."""
    s = model.outputs(x)
    axes = np.linalg.eigh(covariance(s, weights=weights)[1])[1]
    squares = (s @ axes) ** 2
    means = weights @ squares / weights.sum()
    kept = weights @ (squares - means) ** 2 > 4 * x.shape[1] + 30
    axes, floor = axes[:, kept], model.floor + means[~kept].sum()
    return CostModel(model.slope @ axes, model.shift @ axes, model.r, floor)


def _optimised(model: CostModel, table: _Table, weights: np.ndarray) -> CostModel:
    """L-BFGS, in coordinates in which a Kronecker model of the curvature is the identity.

    Gauss-Newton would need a Jacobian with a column for each feature times each output.
    """
    x, u, cost, lowest = table
    s, rank = model.outputs(x), len(model.shift)
    if not rank:
        slope, floor = regress(u, cost[:, None], weights)
        return model._replace(r=slope[:, 0], floor=float(floor[0]))
    level = squared_norms(s)
    mean, spread = covariance(x, weights=weights * (level + 0.1 * np.median(level) + 1e-12))
    white, share = whitener(spread), weights / weights.sum()
    sizes = 4 * (s.T * share) @ s
    mixing = whitener(sizes + (1e-2 * np.trace(sizes) + 1e-12) * np.eye(rank)).T
    # Single precision halves the memory traffic, which is all that an evaluation costs.
    features = np.ones((white.shape[1] + 1, len(x)), np.float32)
    for rows in regression.blocks(len(x)):
        features[:-1, rows] = white.T @ (x[rows] - mean).T
    s, count = np.ascontiguousarray(s.T), rank * len(features)
    base = u @ model.r + model.floor - cost
    unit = np.sqrt(share @ (level + base) ** 2) + 1e-12

    def unpacked(step: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        step = unit * step
        return mixing.T @ step[:count].reshape(rank, -1), step[count:-1], float(step[-1])

    def loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        change, r, floor = unpacked(step)
        moved = s + change.astype(np.float32) @ features
        residual = (np.einsum("ij,ij->j", moved, moved) + base + u @ r + floor) / unit
        weighted = share * residual
        of_slope = mixing @ (features @ (2 * weighted * moved).astype(np.float32).T).T
        return weighted @ residual / 2, np.r_[of_slope.ravel(), weighted @ u, weighted.sum()]

    low = np.full(count + u.shape[1] + 1, -np.inf)
    low[-1] = (lowest - model.floor) / unit
    found = scipy.optimize.minimize(
        loss,
        np.maximum(low, 0),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(low, np.inf),  # pyright: ignore[reportArgumentType]
        options={"maxiter": _ITERATIONS, "ftol": 0.1 / len(x), "gtol": 0, "maxcor": 20},
    )
    change, r, floor = unpacked(found.x)
    slope = white @ change[:, :-1].T
    shift = model.shift + change[:, -1] - mean @ slope
    return CostModel(model.slope + slope, shift, model.r + r, model.floor + floor)
