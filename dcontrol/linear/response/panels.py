"""Every root of a function of the frequency response, by piecewise Chebyshev interpolation.

The half circle is cut into panels, each short beside its distance from the nearest pole. There the
response is analytic, so its interpolant converges geometrically, and the interpolant's roots are
the eigenvalues of a small colleague matrix (Boyd, 2002). The panels shrink to any resonance.
"""

import numpy as np
from numpy.polynomial import chebyshev
from scipy.spatial import KDTree

_DEGREE = 16
_NODES = chebyshev.chebpts1(_DEGREE + 1)
_TO_COEFFICIENTS = np.linalg.inv(chebyshev.chebvander(_NODES, _DEGREE)).T

_CLEARANCE = 2.5
"""Poles stay so many half-widths from a panel's middle. The error is then about 1e-11."""

_MOST_TURN = 3.0
"""The most radians that a delay of the system's whole order may turn over half a panel."""


class Panels:
    """Angles from 0 to pi. `poles` are logarithms of the poles in z, and `order` their number."""

    def __init__(self, poles: np.ndarray, order: int) -> None:
        poles = poles[np.isfinite(poles)]
        tree = KDTree(np.column_stack([np.abs(np.imag(poles)), np.real(poles)]))
        count = int(np.pi * order / (2 * _MOST_TURN)) + 8
        half = np.pi / count / 2
        waiting, middles, halves = (2 * np.arange(count) + 1) * half, [], []
        while len(waiting):
            distance = tree.query(np.column_stack([waiting, 0 * waiting]))[0]
            clear = (distance >= _CLEARANCE * half) | (half < 1e-14 * waiting + 1e-17)
            middles.append(waiting[clear])
            halves.append(np.full(clear.sum(), half))
            half /= 2
            waiting = np.concatenate([waiting[~clear] - half, waiting[~clear] + half])
        ascending = np.argsort(np.concatenate(middles))
        self.middles, self.halves = (
            np.concatenate(middles)[ascending],
            np.concatenate(halves)[ascending],
        )
        self.nodes = (self.middles[:, None] + self.halves[:, None] * _NODES[None]).ravel()

    def roots(self, values: np.ndarray) -> np.ndarray:
        """Angles that include all where the function with these values at `nodes` is 0."""
        series = values.reshape(len(self.middles), -1) @ _TO_COEFFICIENTS
        sizes = np.abs(series)
        (which,) = np.nonzero(
            (sizes[:, 0] < 1.01 * sizes[:, 1:].sum(1)) & np.isfinite(sizes).all(1)
        )
        series = series[which] / sizes[which].max(1, keepdims=True)
        last = np.where(np.abs(series[:, -1:]) < 1e-14, 1e-14, series[:, -1:])
        recurrence = (np.eye(_DEGREE, k=1) + np.eye(_DEGREE, k=-1)) / 2
        recurrence[0, 1] = 1
        colleague = np.tile(recurrence, (len(which), 1, 1))
        colleague[:, -1] -= series[:, :-1] / (2 * last)
        found = np.linalg.eigvals(colleague.transpose(0, 2, 1))
        # Rounding may have moved a close pair of roots off the real line, or one over an end.
        panel, k = np.nonzero((np.abs(found.real) < 1.001) & (np.abs(found.imag) < 0.02))
        angles = self.middles[which[panel]] + self.halves[which[panel]] * found.real[panel, k]
        return angles[(angles > 0) & (angles < np.pi)]
