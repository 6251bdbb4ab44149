"""Linear models without iteration, by canonical variate analysis (Larimore, 1990)."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
from numpy.lib.stride_tricks import sliding_window_view

from ..solvers.regression import regress


class LinearModel(NamedTuple):
    """`x' = dynamics @ (x, u, 1)`, `y = readout @ (x, 1)`. Each state's size is 1.

    `process` and `sensor` are the deviations of the errors, which are uncorrelated among states.
    """

    dynamics: np.ndarray
    readout: np.ndarray
    process: np.ndarray
    sensor: np.ndarray
    measured: bool = False
    """Whether the first states are the outputs, and are to stay so."""

    def padded(self, extra: int) -> "LinearModel":
        """With more states, which take no part."""
        places = [len(self.dynamics)] * extra
        dynamics, readout = (np.insert(M, places, 0, axis=1) for M in self[:2])
        process = np.pad(self.process, (0, extra), constant_values=1)
        return LinearModel(np.pad(dynamics, ((0, extra), (0, 0))), readout, process, *self[3:])


def _affine_fit(target: np.ndarray, *tables: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """M in `target = M @ (tables, 1)`, and the residuals."""
    slope, constant = regress(x := np.hstack(tables), target)
    return np.c_[slope.T, constant], target - x @ slope - constant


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
        past = self._pasts[0]
        effect, future = _affine_fit(y, past, u)[0][:, : past.shape[1]], _affine_fit(y, u)[1]
        spread = future.T @ future / len(future)
        whiten = np.linalg.cholesky(spread + 1e-8 * np.trace(spread) * np.eye(len(spread)))
        effect = scipy.linalg.solve_triangular(whiten, effect, lower=True)
        explained = _affine_fit(past, u)[1] @ effect.T
        self._directions = np.linalg.eigh(explained.T @ explained)[1][:, ::-1].T @ effect

    def model(self, order: int) -> LinearModel:
        u, y = self._now
        x, after = (past @ self._directions[:order].T for past in self._pasts)
        if x.shape[1] < order:  # Pieces too short to show so many states.
            extra = np.random.default_rng(0).normal(size=(2, len(x), order - x.shape[1]))
            x, after = np.hstack([x, extra[0]]), np.hstack([after, extra[1]])
        x, after = x - x.mean(0), after - x.mean(0)
        whiten = np.linalg.inv(np.linalg.cholesky(x.T @ x / len(x) + 1e-14 * np.eye(order))).T
        errors = _affine_fit(after, x, u)[1] @ whiten
        variances, axes = np.linalg.eigh(errors.T @ errors / len(x))
        x, after = x @ whiten @ axes, after @ whiten @ axes
        (readout, sensor), process = _affine_fit(y, x), np.sqrt(np.abs(variances)) + 1e-4
        return LinearModel(_affine_fit(after, x, u)[0], readout, process, sensor.std(0) + 1e-4)
