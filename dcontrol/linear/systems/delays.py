"""A delay of several signals, as states."""

import functools
import math

import numpy as np

from .connections import Realization, series


def shift_register(samples: int, signals: int) -> Realization:
    """The exact model of a sampled delay, with the newest values first."""
    n = samples * signals
    out = np.eye(signals, n, n - signals)
    return Realization(np.eye(n, k=-signals), np.eye(n, signals), out, np.zeros((signals, signals)))


def all_pass(delay: float, sections: int, signals: int) -> Realization:
    """A continuous delay as so many Pade approximants in series."""
    one = functools.reduce(series, [_pade(delay / sections)] * sections)
    A, B, C, D = (np.kron(M, np.eye(signals)) for M in one[:4])
    return Realization(A, B, C, D)


def _pade(delay: float) -> Realization:
    """The Pade approximant of order 8, as a lossless ladder, which is well conditioned."""
    odd = 2.0 * np.arange(8) + 1
    coupling = 1 / np.sqrt(odd[1:] * odd[:-1])
    # The continued fraction of tanh(s * delay / 2) gives the system in the variable 1/s.
    A = (np.diag(coupling, 1) - np.diag(coupling, -1) - np.diag(np.eye(8)[0])) * delay / 2
    inverse, b = np.linalg.inv(A), np.eye(8, 1) * math.sqrt(delay)
    return Realization(inverse, inverse @ b, b.T @ inverse, 1 + b.T @ inverse @ b)
