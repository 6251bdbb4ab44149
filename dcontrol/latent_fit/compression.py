"""Many outputs as a bounded number of white components, with gaps filled in."""

from typing import NamedTuple

import numpy as np

from ..errors import InputError
from ..solvers.regression import whitener

_MOST = 256
"""The most components that are kept, however many outputs there are."""

_SCREENED = 24
"""Of those, how many may be single outputs, chosen because they move with the cost."""

_FILLING = 64
"""The components from which the gaps in many outputs are filled."""

_CHUNK = 2**21
"""Numbers in a temporary array."""


class Compression(NamedTuple):
    """The components are `(y - mean) / scale @ basis`."""

    mean: np.ndarray
    scale: np.ndarray
    basis: np.ndarray
    loadings: np.ndarray
    """The covariance of the components with the scaled outputs."""


def compressed(
    tables: list[np.ndarray], cost: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, Compression]:
    """The components, which rows have them, and the map that gives them."""
    y, mean, scale = _standardised(tables)
    count, p = y.shape
    most = int(np.clip(count // 40, 2 * _SCREENED, _MOST))
    seen = _fill(y, rng)
    basis = np.eye(p) if p <= most else _subspace(y, cost, most, rng)
    parts = (y @ basis.astype(y.dtype)).astype(float)
    white = whitener(parts.T @ parts / max(seen.sum(), 1))
    if not white.size:
        raise InputError("Every output is constant or missing, so the logs do not show the plant.")
    parts = parts @ white
    loadings = (parts.T.astype(y.dtype) @ y).astype(float) / max(seen.sum(), 1)
    return parts, seen, Compression(mean, scale, basis @ white, loadings)


def _chunks(y: np.ndarray) -> list[np.ndarray]:
    step = max(1, _CHUNK // y.shape[1])
    return [y[i : i + step] for i in range(0, len(y), step)]


def _standardised(tables: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One copy of the outputs, each of mean 0 and deviation 1; those that never move are 0."""
    chunks = [chunk for table in tables for chunk in _chunks(table)]
    known = np.maximum(sum((~np.isnan(chunk)).sum(0) for chunk in chunks), 1)
    mean = sum(np.nansum(chunk, 0) for chunk in chunks) / known
    scale = np.sqrt(sum(np.nansum((chunk - mean) ** 2, 0) for chunk in chunks) / known)
    moves = scale > 1e-12 * np.abs(mean)
    scale, p = np.where(moves, scale, 1.0), len(mean)
    y, row = np.empty((sum(map(len, chunks)), p), float if p <= _MOST else np.float32), 0
    for chunk in chunks:
        y[row : row + len(chunk)] = (chunk - mean) / scale
        row += len(chunk)
    y[:, ~moves] = 0
    return y, mean, scale


def _principal(y: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """The `rank` leading principal components, by randomised subspace iteration."""
    basis = rng.standard_normal((y.shape[1], rank))
    for _ in range(2):
        scores = np.linalg.qr(y @ basis.astype(y.dtype))[0]
        basis = np.linalg.qr((scores.T @ y).T.astype(float))[0]
    return basis


def _subspace(y: np.ndarray, cost: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """The principal components, and the outputs that move most with the coming costs."""
    known = ~np.isnan(cost)
    ranks = np.where(known, np.argsort(np.argsort(cost)) - (known.sum() - 1) / 2, 0)
    soon = np.convolve(ranks, np.ones(8))[7:]
    moments, row = np.zeros((2, y.shape[1])), 0
    for chunk in _chunks(y):
        part = soon[row : row + len(chunk)].astype(y.dtype)
        moments += np.stack([part @ chunk, part @ np.minimum(chunk**2, 9)])
        row += len(chunk)
    single = np.zeros((y.shape[1], _SCREENED))
    single[np.argsort(-(moments**2).sum(0))[:_SCREENED], np.arange(_SCREENED)] = 1
    return np.hstack([_principal(y, most - _SCREENED, rng), single])


def _fill(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fill gaps in place with their expected values, given the rest of the row. Which rows count?

    The mean would not do: its error in an output of large variance can swamp a small state. A row
    that lacks over a quarter of its outputs is left out, unless most rows do.
    """
    gaps = np.isnan(y)
    share = gaps.mean(1)
    seen = share <= 0.25
    if seen.sum() < 0.5 * np.sum(share < 1):
        seen = share < 1
    y[gaps] = 0
    y[~seen], gaps[~seen] = 0, False
    p = y.shape[1]
    for _ in range(10 if gaps.any() else 0):
        basis = np.eye(p) if p <= 2 * _FILLING else _principal(y, _FILLING, rng)
        parts = y @ basis.astype(y.dtype)
        values, vectors = np.linalg.eigh(parts.T.astype(float) @ parts)
        values = np.maximum(values, 1e-8 * values[-1] + 1e-30)
        total = sum(float(np.vdot(chunk, chunk)) for chunk in _chunks(y))
        # Probabilistic PCA: the components that are left out count as noise of one variance.
        noise = max((total - values.sum()) / max(p - len(values), 1), 1e-8 * values[-1])
        noise = values[0] if len(values) == p else min(noise, values[0])
        shrink = ((basis @ vectors) * np.sqrt(1 - noise / values)).astype(y.dtype)
        for chunk, missing in zip(_chunks(y), _chunks(gaps), strict=True):
            rows = missing.any(1)
            chunk[rows] = _imputed(chunk[rows], missing[rows], shrink)
    return seen


def _imputed(y: np.ndarray, missing: np.ndarray, shrink: np.ndarray) -> np.ndarray:
    """Conjugate gradients in each row, on `|y|^2 - |y @ shrink|^2` over the missing entries.

    SciPy's `cg` would solve one row at a time.
    """

    def hessian_times(a: np.ndarray) -> np.ndarray:
        return (a - a @ shrink @ shrink.T) * missing

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", a, b)[:, None]

    residual = direction = -hessian_times(y)
    for _ in range(4):
        product, size = hessian_times(direction), dot(residual, residual)
        step = size / (np.abs(dot(direction, product)) + 1e-30)
        y, residual = y + step * direction, residual - step * product
        direction = residual + dot(residual, residual) / (size + 1e-30) * direction
    return y
