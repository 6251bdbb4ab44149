"""Weighted linear least squares on features that may be nearly dependent.

It works from covariances, which many regressions on the same rows can share. `lstsq` would factor
the whole table for each.
"""

import numpy as np
from jaxtyping import Float

_DEPENDENT = 1e-11
"""A direction with less than this share of the largest variance holds only rounding."""

_OUTLIER = 100.0
"""A squared residual of this many variances marks an outlier, which is left out."""


def covariance(
    *tables: np.ndarray, weights: Float[np.ndarray, " rows"] | None = None
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n n"]]:
    """The weighted mean and covariance of the rows of some tables, put side by side."""
    weights = np.ones(len(tables[0])) if weights is None else weights
    share = weights / weights.sum()
    mean = np.concatenate([share @ table for table in tables])
    spread = np.zeros((len(mean), len(mean)))
    for rows in blocks(len(share)):
        scaled = np.hstack([table[rows] for table in tables])
        scaled -= mean
        scaled *= np.sqrt(share[rows, None])
        spread += scaled.T @ scaled
    return mean, spread


def squared_norms(table: np.ndarray) -> np.ndarray:
    """Of each row."""
    return np.einsum("ij,ij->i", table, table)


def blocks(count: int) -> list[slice]:
    """Runs of rows that stay in the cache while they are worked on."""
    return [slice(i, i + 1024) for i in range(0, count, 1024)]


def whitener(spread: Float[np.ndarray, "n n"]) -> Float[np.ndarray, "n rank"]:
    """W with `W' spread W = I`, largest variance first, without the directions that have none."""
    values, vectors = np.linalg.eigh(spread)
    kept = values > max(_DEPENDENT * values.max(initial=0), 1e-200)
    return (vectors[:, kept] / np.sqrt(values[kept]))[:, ::-1]


def coefficients(spread: np.ndarray, cross: np.ndarray) -> np.ndarray:
    """The least-squares coefficients of least norm, from the covariances."""
    white = whitener(spread)
    return white @ (white.T @ cross)


def regress(
    x: Float[np.ndarray, "rows n"],
    target: Float[np.ndarray, "rows k"],
    weights: np.ndarray | None = None,
) -> tuple[Float[np.ndarray, "n k"], Float[np.ndarray, " k"]]:
    """The slope and the constant of `target = x @ slope + constant`."""
    size = x.shape[1]
    mean, spread = covariance(x, target, weights=weights)
    slope = coefficients(spread[:size, :size], spread[:size, size:])
    return slope, mean[size:] - mean[:size] @ slope


def effective_count(weights: np.ndarray) -> float:
    """How many rows of equal weight would be worth as much."""
    return float(weights.sum() ** 2 / (weights @ weights))


def precision_by_level(level: np.ndarray, squares: np.ndarray, least: int) -> np.ndarray:
    """One over the variance of each residual, taken to grow with the level of the cost.

    The error of a quadratic grows with its value, and that of a linear model with the distance
    from the goal. So these weights make the fit efficient, and local where the plant is nonlinear.
    The lowest band of levels has at least `least` rows, and each further one twice as many.
    """
    order, count = np.argsort(level), len(level)
    edges, least = [count], max(least, count // 64)
    while edges[-1] >= 2 * least:
        edges.append(edges[-1] // 2 if edges[-1] <= count // 2 else edges[-1] - count // 4)
    bands = np.split(squares[order], edges[:0:-1])
    variances = [np.minimum(band, 10 * np.quantile(band, 0.95)).mean() for band in bands]
    variances = np.maximum.accumulate(variances) + 1e-14
    centres = np.cumsum([len(band) for band in bands]) - np.array([len(b) / 2 for b in bands])
    variance = np.empty(count)
    variance[order] = np.exp(np.interp(np.arange(count), centres, np.log(variances)))
    return (squares < _OUTLIER * variance) / variance
