"""The margins of one signal of a loop, with all the other signals closed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...linear.response.frequency import EPS, Response, peak, whole_axis

_SMALLEST_FACTOR = 1e-10
"""A gain limit below this is an integrator's 0, blurred by rounding."""


class GainCrossing(NamedTuple):
    """The loop's phase is 180 degrees here: scaling it by `factor` puts a pole at `frequency`."""

    factor: float
    frequency: float


class PhaseCrossing(NamedTuple):
    """The loop's gain is 1 here: a lag of `phase_deg`, or `delay`, puts a pole at `frequency`."""

    phase_deg: float
    frequency: float
    delay: float


@dataclass(frozen=True)
class Channel:
    """What one input or output tolerates. The fields mean what those of `Margins` do."""

    name: str
    gain: tuple[float, float]
    phase_deg: float
    delay: float
    disk: float
    disk_frequency: float
    gain_crossings: tuple[GainCrossing, ...]
    phase_crossings: tuple[PhaseCrossing, ...]


class OpenLoop:
    """One loop, by its transfer L and by G = 1 / (1 + L) - 1/2, whose poles are the closed loop's.

    L is evaluated directly where it is known: a tiny L cannot be recovered from G. There is no G
    for a loop that has no solution.
    """

    def __init__(self, G: Response | None, L: Response | None) -> None:
        base = L or G
        assert base is not None
        self.G, self.L, self.base = G, L, base
        self._evaluated = L or base.plus(-0.5)

    def with_error(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """L, and a bound on its relative rounding error."""
        value, size = (a[:, 0, 0] for a in self._evaluated.with_term_sizes(v))
        noise = 50 * EPS * size / (np.abs(value) + 1e-300)
        if self.L is not None:
            return value, noise
        sensitivity = np.where(value == -1, 1e-100, 1 + value)
        return -value / sensitivity, noise + 50 * EPS * (1 + size) / np.abs(sensitivity)

    def candidates(self) -> np.ndarray:
        """Values of v that include all where L is real or of size 1."""
        try:
            if self.G is None:
                return np.append(self.base.real_frequencies(), self.base.level_frequencies(1.0))
            # |L| = 1 exactly where G is imaginary.
            return np.append(self.G.real_frequencies(), self.G.imaginary_frequencies())
        except np.linalg.LinAlgError:  # A closed-loop pole at exactly z = -1.
            return np.zeros(0)


def _signs(L: np.ndarray) -> np.ndarray:
    """Two functions that change sign at the two kinds of crossing."""
    size = np.abs(L)
    return np.array([np.imag(L) / (size + 1e-300), (size - 1) / (size + 1)])


def _refine(loop: OpenLoop, kind: np.ndarray, ends: np.ndarray, values: np.ndarray) -> np.ndarray:
    """L's arguments and values at the sign changes between `ends`, narrowed all at once.

    SciPy's `elementwise.find_root` alone takes as long as all of a small loop's margins do.
    """
    sections, rows = np.linspace(0, 1, 9), np.arange(len(kind))
    for _ in range(40):
        wide = ends[:, 1] > ends[:, 0] * (1 + 1e-13)
        wide &= np.abs(values[:, 1] / values[:, 0] - 1) > 1e-5
        if not wide.any():
            break
        grid = ends[wide, :1] * (ends[wide, 1:] / ends[wide, :1]) ** sections[None]
        L = loop.with_error(grid.ravel())[0].reshape(grid.shape)
        L[:, [0, -1]], own = values[wide], rows[: len(grid)]
        positive = _signs(L)[kind[wide], own] > 0
        first = np.argmax(positive != positive[:, :1], axis=1)[:, None] + np.array([[-1, 0]])
        ends[wide], values[wide] = grid[own[:, None], first], L[own[:, None], first]
    signs = _signs(values)[kind, rows]
    share = (signs[:, 0] / (signs[:, 0] - signs[:, 1]))[:, None]
    blend = np.concatenate([1 - share, share], 1)
    jumped = np.abs(values[:, 1] / values[:, 0] - 1) > 0.1  # Through a pole or a zero.
    return np.array([(ends * blend).sum(1), np.where(jumped, np.nan, (values * blend).sum(1))])


def channel(loop: OpenLoop, name: str, stable: bool, up_to: float = np.inf) -> Channel:
    """Every crossing of the loop up to the frequency `up_to`, and the margins that follow."""
    base, proposed = loop.base, loop.candidates()
    marks = [base.corner_frequencies, proposed * (1 - 1e-9), proposed * (1 + 1e-9)]
    if loop.L is not None and loop.G is not None:
        marks.append(loop.G.corner_frequencies)
    v = whole_axis(np.concatenate(marks))
    L, noise = loop.with_error(v)

    signs = _signs(L[1:-1])
    kinds, places = [], []
    for kind in (0, 1):
        # A sample that rounding could flip takes no side; one that is all rounding ends the search.
        (clear,) = np.nonzero(np.abs(signs[kind]) > noise[1:-1] + 1e-14)
        (changes,) = np.nonzero(np.diff(signs[kind, clear] > 0))
        pairs = [(clear[i] + 1, clear[i + 1] + 1) for i in changes]
        pairs = [(a, b) for a, b in pairs if kind or min(np.real(L[a]), np.real(L[b])) < 0]
        kinds += [kind] * len(pairs)
        places += pairs
    found = []
    if places:
        at, values = _refine(loop, np.array(kinds), v[places], L[places])
        found = list(zip(kinds, base.frequency(at.real).tolist(), values.tolist(), strict=True))
    for i in (0, -1):
        if noise[i] < 1e-3 and abs(L[i].imag) <= 1e-6 * abs(L[i].real):  # Not on a pole.
            frequency, value = float(base.frequency(v[i])), complex(L[i].real)
            is_unit = abs(abs(value) - 1) < 1e-11
            found += [(0, frequency, value)] + [(1, frequency, value)] * is_unit
    found = sorted((c for c in found if c[1] <= up_to or c[1] == np.inf), key=lambda c: c[1])

    gains = tuple(
        GainCrossing(-1 / value.real, frequency)
        for kind, frequency, value in found
        if not kind and -1 / _SMALLEST_FACTOR < value.real < 0
    )
    phases = tuple(_phase(value, f) for kind, f, value in found if kind and value == value)
    if not stable or loop.G is None:
        return Channel(name, (1.0, 1.0), 0.0, 0.0, 0.0, math.nan, gains, phases)
    low = max((g.factor for g in gains if g.factor < 1), default=0.0)
    high = min((g.factor for g in gains if g.factor > 1), default=math.inf)
    delay = min((p.delay for p in phases), default=math.inf)
    if abs(L[-1]) >= 1:  # The least delay there is turns such a loop's sign.
        delay = min(delay, base.dt or 0.0)
    height, place = peak(loop.G, (v, np.abs((1 - L) / (1 + L)) / 2))
    phase = min((abs(p.phase_deg) for p in phases), default=math.inf)
    disk, disk_frequency = 1 / height if height else math.inf, float(base.frequency(place))
    return Channel(name, (low, high), phase, delay, disk, disk_frequency, gains, phases)


def _phase(value: complex, frequency: float) -> PhaseCrossing:
    lag = math.atan2(-value.imag + 0.0, -value.real)
    delay = lag % math.tau / frequency if frequency else math.inf
    return PhaseCrossing(math.degrees(lag), frequency, delay)
