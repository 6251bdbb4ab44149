"""A recursive observer for the latent state, run over the logs as the policy would run it."""

from typing import NamedTuple

import numpy as np

from ..solvers.regression import blocks, coefficients, covariance, regress
from .realisation import Dynamics
from .samples import Samples

_RIDGE = 1e-7
"""Where the outputs give the state as well as the prediction does, this prefers the outputs."""


class WindowObserver(NamedTuple):
    """`z = kept @ (A z + B u + drift) + window @ taps + constant`, with `Samples.window`."""

    dynamics: Dynamics
    past: int
    kept: np.ndarray
    taps: np.ndarray
    constant: np.ndarray
    start: tuple[np.ndarray, np.ndarray]
    """The slope and constant that give the z before a run from its first output."""

    @property
    def by_lag(self) -> np.ndarray:
        """The taps as a matrix for each sample of the window."""
        return np.stack([part.T for part in np.split(self.taps, self.past + 1)])

    def prior(self, samples: Samples, z: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """What the model expects at these rows from the one before, given z at every row."""
        first = (samples.age[rows] <= 0)[:, None]
        before = np.where(first, samples.y[rows] @ self.start[0] + self.start[1], z[rows - 1])
        return self.dynamics.advance(before, samples.u[rows - 1] * ~first)

    def run(self, samples: Samples) -> np.ndarray:
        """z at every row."""
        age, rows = samples.age, np.arange(len(samples.age))
        z = self.prior(samples, np.zeros((len(rows), len(self.kept))), rows) @ self.kept.T
        for some in blocks(len(rows)):
            z[some] += samples.window(self.past, rows[some]) @ self.taps + self.constant
        # A prefix scan: each pass doubles the number of earlier rows that have been summed.
        carry, span = self.kept @ self.dynamics.A, 1
        while span <= age.max() and np.abs(carry).max(initial=0) > 1e-12:
            z[span:] += z[:-span] @ carry.T * (age[span:] >= span)[:, None]
            carry, span = carry @ carry, 2 * span
        return z


def observers(
    samples: Samples,
    rows: np.ndarray,
    z: tuple[np.ndarray, np.ndarray],
    weights: np.ndarray,
    dynamics: Dynamics,
    longest: int,
) -> list[WindowObserver]:
    """Stable observers regressed on z, given at `rows` and one later, by the length of window."""
    n, width = len(dynamics.A), samples.y.shape[1] + samples.u.shape[1]
    prior = dynamics.advance(z[0], samples.u[rows])
    mean, spread = covariance(z[1], prior, samples.window(longest, rows + 1), weights=weights)
    spread[n : 2 * n, n : 2 * n] += _RIDGE * np.eye(n)
    start = regress(samples.y[rows + 1], z[0], weights)

    def fitted(past: int, recursive: bool) -> WindowObserver:
        used = slice(n if recursive else 2 * n, 2 * n + (past + 1) * width)
        slope = coefficients(spread[used, used], spread[used, :n])
        kept = slope[:n].T if recursive else np.zeros((n, n))
        taps = slope[n * recursive :]
        return WindowObserver(dynamics, past, kept, taps, mean[:n] - mean[used] @ slope, start)

    lengths = sorted({0, longest} | {2**i for i in range(longest.bit_length())})
    found = [fitted(past, True) for past in lengths] + [fitted(longest, False)]
    poles = (np.abs(np.linalg.eigvals(each.kept @ dynamics.A)).max(initial=0) for each in found)
    return [each for each, pole in zip(found, poles, strict=True) if pole < 0.9995]
