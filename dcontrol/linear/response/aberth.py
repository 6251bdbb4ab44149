"""The poles of a system with long delay lines, by the iteration of Ehrlich and Aberth (1973).

All roots of the characteristic polynomial are improved at once, each by a Newton step that the
others repel. The polynomial is a small determinant and is never expanded, so a step costs n^2
where the QR algorithm costs n^3. The argument principle then confirms that no root was missed.
"""

import math

import numpy as np
import scipy

from .frequency import EPS, in_batches
from .lags import MatrixPolynomial, Terms

_MOST_STEPS, _MOST_ATTEMPTS = 400, 8

_CLEAR = 1e-3
"""The relative rounding error below which a value of the polynomial is trusted."""


class Characteristic:
    """`z^degree det(I - P(1/z) / z)`, for the paths P among `size` core states.

    Its roots are the poles, but for those that the pattern of P alone puts at 0.
    """

    def __init__(self, paths: Terms, size: int) -> None:
        own = np.arange(size)
        identity = Terms(own, own, 0 * own, np.ones(size))
        lagged = paths._replace(powers=paths.powers + 1, values=-paths.values)
        outside = Terms(*map(np.concatenate, zip(identity, lagged, strict=True)))
        # Inside the unit circle 1/z overflows, so rows and columns are multiplied by powers of z.
        by_row, by_column = _least_shifts(outside, size)
        shifts = by_row[outside.rows] + by_column[outside.columns]
        inside = outside._replace(powers=shifts - outside.powers)
        self.degree = int(by_row.sum() + by_column.sum())
        self._forms = [
            [
                MatrixPolynomial(terms._replace(values=values), size)
                for values in (terms.values, terms.values * terms.powers, np.abs(terms.values))
            ]
            for terms in (inside, outside)
        ]

    def __call__(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`z p'(z) / p(z)`, and the relative change in p(z) from rounding each coefficient."""
        slope, error = np.empty(len(z), complex), np.empty(len(z))
        inside = np.abs(z) < 1
        slope[inside], error[inside] = self._evaluate(self._forms[0], z[inside])
        reflected, error[~inside] = self._evaluate(self._forms[1], 1 / z[~inside])
        slope[~inside] = self.degree - reflected
        return slope, error

    @staticmethod
    def _evaluate(form: list[MatrixPolynomial], x: np.ndarray) -> tuple[np.ndarray, ...]:
        value, derivative, sizes = form

        def batch(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            matrices = value(x)
            singular = np.linalg.slogdet(matrices)[0] == 0
            matrices[singular] = np.eye(value.size)
            inverse = np.linalg.inv(matrices).transpose(0, 2, 1)
            error = EPS * (np.abs(inverse) * sizes(np.abs(x))).sum((1, 2))
            return (inverse * derivative(x)).sum((1, 2)), np.where(singular, np.inf, error)

        return in_batches(batch, x, value.width)

    def roots(self) -> np.ndarray | None:
        """Each is a root for coefficients within rounding of these. None if one may be missing.

        Where a predictor cancels a delay, rounding swamps p in a disk about 0, and any point there
        passes for a root. So the roots outside are counted, and those still missing are sought.
        """
        n, depth = self.degree, self._forms[1][0].degree
        if not n:
            return np.zeros(0, complex)
        mean = np.exp(np.linalg.slogdet(self._forms[0][0](np.zeros(1))[0])[1] / n)
        z = self._refined(_circle(mean or EPS ** (1 / depth), n, 0.37), np.zeros(0, complex))
        if len(z) < n:
            return None
        for attempt in range(_MOST_ATTEMPTS):
            z = z[np.argsort(np.abs(z))]
            blurred = ~(self(z * np.exp(-1 / depth))[1] < _CLEAR)
            swamped = int(np.flatnonzero(blurred).max(initial=-1)) + 1
            radius = abs(z[swamped - 1]) if swamped else min(abs(z[-1]), 1) * np.exp(-30 / n)
            if (clear := self._clear_circle(radius, depth)) is None:
                break
            # The trapezoid rule needs few points, as the roots that were found cancel.
            circle, slope = clear
            settled = np.concatenate([np.zeros(swamped), z[swamped:]])
            unexplained = slope - circle * _repulsion(circle, settled)
            if (missing := math.ceil(abs(unexplained.mean()) - 0.1)) == 0:
                return np.where(np.abs(np.imag(z)) < 100 * EPS * np.abs(z), np.real(z), z)
            # Start where on the circle the missing roots show most.
            share = np.cumsum(np.abs(unexplained) ** 2)
            places = np.searchsorted(share, share[-1] * (np.arange(missing) + 0.4) / missing)
            outwards = np.exp((1 + attempt + np.arange(missing) / missing) * 10 / depth)
            found = self._refined(circle[places] * outwards, settled[missing:], abs(circle[0]))
            z[: len(found)] = found
        return None

    def _refined(self, z: np.ndarray, settled: np.ndarray, least: float = 0) -> np.ndarray:
        """Those of `z` that converge, beside the `settled` roots and outside the radius `least`."""
        moving = np.arange(len(z))
        for _ in range(_MOST_STEPS):
            slope, error = self(z[moving])
            step = 1 / (slope / z[moving] - _repulsion(z[moving], np.concatenate([z, settled])))
            step[~(error < 1 / 16)] = 0
            z[moving] -= step
            z[moving] *= np.maximum(least / np.abs(z[moving]), 1)
            moving = moving[~(np.abs(step) <= 4 * EPS * np.abs(z[moving]))]
            if not len(moving) or not np.isfinite(z).all():
                break
        return np.delete(z, moving)

    def _clear_circle(self, radius: float, depth: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The first circle beyond `radius` where p is clear of rounding, and `z p' / p` on it."""
        for step in range(1, 40):
            circle = _circle(radius * np.exp(step / depth), 8 * depth + self.degree, 0.29)
            if self(circle[::16])[1].max() < _CLEAR:
                slope, error = self(circle)
                if error.max() < _CLEAR:
                    return circle, slope
        return None

    def is_stable(self, roots: np.ndarray) -> bool:
        """Whether the roots are inside the unit circle, and rounding could put none on it."""
        near = roots[np.abs(roots) > 0.5]
        inside = np.all(np.abs(near) < 1 - 8 * EPS)
        return bool(inside and np.all(self(near / np.abs(near))[1] < 1 / 200))


def _circle(radius: float, count: int, offset: float) -> np.ndarray:
    """Evenly spaced points. The offset keeps them off the real axis, and from pairing up."""
    return radius * np.exp(2j * np.pi * (np.arange(count) + offset) / count)


def _least_shifts(terms: Terms, size: int) -> tuple[np.ndarray, np.ndarray]:
    """u and v of least sum with `u[i] + v[j] >= degree[i, j]`: the dual of an assignment."""
    degrees = np.full((size, size), -np.inf)
    np.maximum.at(degrees, (terms.rows, terms.columns), terms.powers)
    _, matched = scipy.optimize.linear_sum_assignment(degrees, maximize=True)
    own = degrees[np.arange(size), matched]
    by_row, by_column = np.zeros(size), np.zeros(size)
    for _ in range(size):  # Longest paths, by Bellman and Ford.
        by_row = (degrees[:, matched] + (by_row - own)[None]).max(1)
    by_column[matched] = own - by_row
    return by_row.astype(int), by_column.astype(int)


def _repulsion(points: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """The sum of `1 / (point - root)` over the other roots. Real arithmetic is the quicker."""
    x, y = np.real(roots).copy(), np.imag(roots).copy()

    def batch(points: np.ndarray) -> tuple[np.ndarray]:
        across, up = np.real(points)[:, None] - x[None], np.imag(points)[:, None] - y[None]
        weights = across * across
        weights += up * up + 1e-300
        np.reciprocal(weights, out=weights)
        return (np.vecdot(across, weights) - 1j * np.vecdot(up, weights),)

    return in_batches(batch, points, len(roots), numbers=2**14)[0]
