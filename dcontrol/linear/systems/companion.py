"""The realisation of one ratio of polynomials. Every root of the denominator is a state."""

import math
from fractions import Fraction

import numpy as np

from ...errors import InputError
from ...runtime.arrays import Array, is_concrete
from ..dense import module
from ..response.frequency import EPS
from .connections import Realization


def companion(num: Array, den: Array, sampled: bool) -> Realization:
    """The controllable canonical form, for coefficients from the highest power down."""
    num, den = (np.trim_zeros(np.asarray(c), "f") if is_concrete(c) else c for c in (num, den))
    if not len(den):
        raise InputError("`den` must have a coefficient that is not zero.")
    xp, n, improper = module(num, den), len(den) - 1, []
    while len(num) > len(den):  # Long division.
        quotient = num[0] / den[0]
        num = (num - quotient * xp.pad(den, (0, len(num) - len(den))))[1:]
        improper.insert(0, quotient.reshape(1, 1))
    num = xp.pad(num, (n + 1 - len(num), 0))
    # Fast sampling puts poles near z = 1, where powers of z - 1 keep digits that those of z lose.
    about_one = sampled and is_concrete((num, den)) and n > 0 and -den[1] / den[0] > n / 2
    if about_one:
        cancelled = _vanishes_at_one(num) and _vanishes_at_one(den)
        num, den = _about_one(num), _about_one(den)
        if cancelled:  # Rounding must not move a hidden integrator inside the unit circle.
            num[-1] = den[-1] = 0
    num, den = num / den[0], den / den[0]
    A = np.eye(n, k=-1) + np.eye(n) * about_one - np.eye(n, 1) * den[None, 1:]
    C = (num[1:] - num[0] * den[1:])[None]
    return Realization(A.astype(C.dtype), np.eye(n, 1), C, num[:1, None], tuple(improper))


def _vanishes_at_one(coefficients: Array) -> bool:
    return abs(math.fsum(coefficients)) <= 2 * EPS * np.abs(coefficients).sum()


def _about_one(coefficients: Array) -> np.ndarray:
    """The same polynomial in powers of z - 1, computed exactly."""
    exact, n = [Fraction(float(c)) for c in coefficients], len(coefficients) - 1
    shifted = [sum(c * math.comb(n - i, k) for i, c in enumerate(exact)) for k in range(n, -1, -1)]
    return np.array(shifted, float)
