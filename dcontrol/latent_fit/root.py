"""The square root of the cost: signals s, linear in the features, with `cost = |s|^2 + ...`."""

from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from ..solvers.regression import blocks, covariance, moments, precision_by_level, regress, whitener

_ITERATIONS = 25


class Root(NamedTuple):
    """`cost - u'Ru = |x @ slope + shift|^2 + u @ tilt + floor`, for features x."""

    slope: np.ndarray
    shift: np.ndarray
    tilt: np.ndarray
    floor: float

    def signals(self, x: np.ndarray) -> np.ndarray:
        return x @ self.slope + self.shift

    def level(self, x: np.ndarray) -> np.ndarray:
        """The part of the cost that the state explains."""
        signals = self.signals(x)
        return np.einsum("ij,ij->i", signals, signals)

    def missed(self, x: np.ndarray, u: np.ndarray, cost: np.ndarray) -> np.ndarray:
        return self.level(x) + u @ self.tilt + self.floor - cost


def fit_root(
    x: np.ndarray, u: np.ndarray, cost: np.ndarray, lowest: float, most: int, start: Root | None
) -> tuple[Root, np.ndarray]:
    """A root of at most `most` signals, and each row's precision, by reweighted least squares.

    `cost` has `u'Ru` taken off. Signals that explain no more than noise would are dropped. The
    floor stays above `lowest`: where the outputs obey a quadratic identity, as a sine and a
    cosine do, nothing else decides the root.
    """

    def reweighted(root: Root) -> np.ndarray:
        missed = root.missed(x, u, cost)
        return precision_by_level(root.level(x), missed**2, 10 * (x.shape[1] + 10))

    if start is None:
        tilt = regress(u, cost[:, None], np.ones(len(u)))[0][:, 0]
        floor = float(np.quantile(cost - u @ tilt, 0.001))
        root = Root(np.zeros((x.shape[1], 0)), np.zeros(0), tilt, max(lowest, floor))
        above = np.maximum(cost - u @ tilt - floor, 0)
        weights = 1 / (above + np.median(above) + 1e-6) ** 2
    else:
        root, weights = start, reweighted(start)
    root = _improved(_grown(root, x, u, cost, most), x, u, cost, lowest, weights)
    for _ in range(2 if start is None else 1):
        weights = reweighted(root)
        root = _improved(_pruned(root, x, weights), x, u, cost, lowest, weights)
    return _pruned(root, x, weights), weights


def _grown(root: Root, x: np.ndarray, u: np.ndarray, cost: np.ndarray, most: int) -> Root:
    """With more signals, along which what is still unexplained curves upwards most.

    For white Gaussian features, the mean of `f(x) (x x' - I)` is the mean Hessian of f.
    """
    count = most - len(root.shift)
    if count <= 0:
        return root
    mean, spread = covariance(x, np.ones(len(x)))
    white, rest = whitener(spread), -root.missed(x, u, cost)
    rest = np.clip(rest, *np.quantile(rest, [0.02, 0.95]))
    rest += 1e-12 - rest.min()
    values, vectors = np.linalg.eigh(white.T @ covariance(x, rest)[1] @ white)
    sizes = np.maximum(values[::-1][:count] - 1, 1e-2)
    sizes *= rest.mean() * (0.5 if len(root.shift) else 1 / sizes.sum())
    slope = white @ vectors[:, ::-1][:, :count] * np.sqrt(sizes)
    shift = np.concatenate([root.shift, -mean @ slope])
    return root._replace(slope=np.hstack([root.slope, slope]), shift=shift)


def _pruned(root: Root, x: np.ndarray, weights: np.ndarray) -> Root:
    """Fitted to noise alone, one signal takes about twice the number of features off chi^2."""
    signals = root.signals(x)
    axes = np.linalg.eigh(covariance(signals, weights)[1])[1]
    squares = (signals @ axes) ** 2
    means = weights @ squares / weights.sum()
    kept = weights @ (squares - means) ** 2 > 4 * x.shape[1] + 30
    axes = axes[:, kept]
    return Root(root.slope @ axes, root.shift @ axes, root.tilt, root.floor + means[~kept].sum())


def _improved(
    root: Root, x: np.ndarray, u: np.ndarray, cost: np.ndarray, lowest: float, weights: np.ndarray
) -> Root:
    """L-BFGS, in coordinates in which a Kronecker model of the curvature is the identity."""
    signals, rank = root.signals(x), len(root.shift)
    if not rank:
        slope, floor = regress(u, cost[:, None], weights)
        return root._replace(tilt=slope[:, 0], floor=float(floor[0]))
    level = np.einsum("ij,ij->i", signals, signals)
    mean, spread = covariance(x, weights * (level + 0.1 * np.median(level) + 1e-12))
    white, share = whitener(spread), weights / weights.sum()
    sizes = 4 * moments(signals, signals, weights)
    mixing = whitener(sizes + (1e-2 * np.trace(sizes) + 1e-12) * np.eye(rank)).T
    # Single precision halves the memory traffic, which is all that an evaluation costs.
    features = np.ones((white.shape[1] + 1, len(x)), np.float32)
    for rows in blocks(len(x)):
        features[:-1, rows] = white.T @ (x[rows] - mean).T
    signals, count = np.ascontiguousarray(signals.T), rank * len(features)
    base = u @ root.tilt + root.floor - cost
    unit = np.sqrt(share @ (level + base) ** 2) + 1e-12

    def unpacked(step: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        step = unit * step
        return mixing.T @ step[:count].reshape(rank, -1), step[count:-1], float(step[-1])

    def loss(step: np.ndarray) -> tuple[float, np.ndarray]:
        change, tilt, floor = unpacked(step)
        moved = signals + change.astype(np.float32) @ features
        residual = (np.einsum("ij,ij->j", moved, moved) + base + u @ tilt + floor) / unit
        pull = share * residual
        of_slope = mixing @ (features @ (2 * pull * moved).astype(np.float32).T).T
        return pull @ residual / 2, np.concatenate([of_slope.ravel(), pull @ u, [pull.sum()]])

    low: Any = np.full(count + u.shape[1] + 1, -np.inf)
    low[-1] = (lowest - root.floor) / unit
    found = scipy.optimize.minimize(
        loss,
        np.maximum(low, 0),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(low, np.inf),
        options={"maxiter": _ITERATIONS, "ftol": 0.1 / len(x), "gtol": 0, "maxcor": 20},
    )
    change, tilt, floor = unpacked(found.x)
    slope = white @ change[:, :-1].T
    shift = root.shift + change[:, -1] - mean @ slope
    return Root(root.slope + slope, shift, root.tilt + tilt, root.floor + floor)
