"""Linear models without iteration, by canonical variate analysis (Larimore, 1990)."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view


class Linear(NamedTuple):
    """`x' = dynamics @ (x, u, 1)`, `y = readout @ (x, 1)`. Each state's size is 1.

    `process` and `sensor` are the deviations of the errors, which are uncorrelated among states.
    """

    dynamics: np.ndarray
    readout: np.ndarray
    process: np.ndarray
    sensor: np.ndarray


def _regress(targets: np.ndarray, features: np.ndarray) -> np.ndarray:
    gram = features.T @ features
    ridge = 1e-9 * np.trace(gram) / len(gram) * np.eye(len(gram))
    return np.linalg.solve(gram + ridge, features.T @ targets).T


def _with_one(*columns: np.ndarray) -> np.ndarray:
    return np.column_stack([*columns, np.ones(len(columns[0]))])


class Subspace:
    """The directions of the past that tell most about the future, for pieces of scaled (u, y)."""

    def __init__(self, pieces: list[tuple[np.ndarray, np.ndarray]], most: int) -> None:
        m, p = (a.shape[1] for a in pieces[0])
        lengths = sorted(len(u) for u, _ in pieces)
        usual = min(20, sum(lengths) // (10 * (2 * m + p)), lengths[len(lengths) // 2] // 4)
        self._span = span = min(max(usual, -(-most // p) + 1), (lengths[-1] - 1) // 2)
        both = [np.hstack(piece) for piece in pieces if len(piece[0]) > 2 * span]
        windows = np.concatenate([sliding_window_view(a, 2 * span + 1, 0) for a in both])
        self._now = np.split(windows[:, :, span], [m], 1)
        self._pasts = [windows[:, :, k : k + span].reshape(len(windows), -1) for k in (0, 1)]
        u, y = (a.reshape(len(a), -1) for a in np.split(windows[:, :, span:-1], [m], 1))
        known, past = _with_one(u), self._pasts[0]
        effect = _regress(y, np.hstack([past, known]))[:, : past.shape[1]]
        future = y - known @ _regress(y, known).T
        spread = future.T @ future / len(future)
        whiten = np.linalg.cholesky(spread + 1e-8 * np.trace(spread) * np.eye(len(spread)))
        effect = scipy.linalg.solve_triangular(whiten, effect, lower=True)
        explained = (past - known @ _regress(past, known).T) @ effect.T
        self._directions = np.linalg.eigh(explained.T @ explained)[1][:, ::-1].T @ effect

    def model(self, order: int) -> Linear:
        u, y = self._now
        x, after = (past @ self._directions[:order].T for past in self._pasts)
        if x.shape[1] < order:  # Pieces too short to show so many states.
            extra = np.random.default_rng(0).normal(size=(2, len(x), order - x.shape[1]))
            x, after = np.hstack([x, extra[0]]), np.hstack([after, extra[1]])
        x, after = x - x.mean(0), after - x.mean(0)
        whiten = np.linalg.inv(np.linalg.cholesky(x.T @ x / len(x) + 1e-14 * np.eye(order))).T
        features = _with_one(x, u)
        errors = (after - features @ _regress(after, features).T) @ whiten
        variances, turn = np.linalg.eigh(errors.T @ errors / len(x))
        x, after = x @ whiten @ turn, after @ whiten @ turn
        dynamics, readout = _regress(after, _with_one(x, u)), _regress(y, _with_one(x))
        sensor = (y - _with_one(x) @ readout.T).std(0)
        return Linear(dynamics, readout, np.sqrt(np.abs(variances)) + 1e-4, sensor + 1e-4)
