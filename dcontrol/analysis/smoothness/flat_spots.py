"""Find quantisers, dead zones and backlash from a function's responses to moves of every size.

A quantiser has no slope anywhere, and a dead zone or backlash has none at its centre. Each is a
straight line plus a bounded error, and once the loop has moved at all it acts by that line's slope.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from .perturbations import PER_DECADE, Responses

_WINDOW = PER_DECADE // 2 + 1
"""A secant slope counts as a line's if it holds over this many sizes of move: a factor of 3."""


class Lines(NamedTuple):
    """For each entry and side, the line beyond a flat spot. `slope` is NaN where there is none."""

    slope: Float[np.ndarray, "2 e"]
    error: Float[np.ndarray, "2 e"]
    """How far the part's result is from that line, at most."""


def _first(condition: np.ndarray) -> np.ndarray:
    """The first move at which it holds, for each side and entry; the last if at none."""
    return np.where(condition.any(1), condition.argmax(1), condition.shape[1] - 1)


def _at(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, index[:, None], 1)[:, 0]


def _steadiest(secants: np.ndarray, uncertainty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over the windows of each side: the mean and the relative spread of the best."""
    windows = sliding_window_view(secants, _WINDOW, 1)
    mean = windows.mean(-1)
    spread = (np.ptp(windows, -1) + uncertainty[:, _WINDOW - 1 :]) / np.abs(mean)
    best = np.argmin(np.where(np.isnan(spread), np.inf, spread), 1)
    return _at(mean, best), _at(spread, best)


def quantisers(sweep: Responses) -> Lines:
    """Quantisers: where jumps add up to a slope of their own, the same on both sides."""
    moves, slopes = sweep.moves, sweep.slopes
    widths = np.diff(moves, axis=1, prepend=0)
    earlier = np.concatenate([slopes[:, :1], slopes[:, :-1]], 1)
    jumps = sweep.changes - np.cumsum((slopes + earlier) / 2 * widths, 1)
    uncertainty = np.cumsum(np.abs(slopes - earlier) * widths, 1) + sweep.rounding
    uncertainty += 1e-12 * np.abs(sweep.changes)
    # The first step may lie on the point itself. After it, a staircase has a tread.
    tread = _first(np.abs(jumps - jumps[:, :1]) > uncertainty)
    extra, spread = _steadiest(jumps / moves, uncertainty / moves)
    side = np.argmin(np.where(np.isnan(spread), np.inf, spread), 0)[None]
    extra, spread = (np.take_along_axis(a, side, 0) for a in (extra, spread))
    width = _at(moves, tread).max(0)
    # A wrapped angle is a line less a staircase too, but a coarse one.
    wraps = (extra * sweep.nominal < 0) & (width > 0.1)
    found = (spread < 0.2) & (tread.max(0) > PER_DECADE) & ~wraps
    slope = np.where(found, sweep.nominal + extra, np.nan)

    # Where a derivative rule passes the slope through a rounding, only the values are flat.
    moved = np.abs(sweep.changes - sweep.changes[:, :1]) > sweep.rounding
    flat = _at(moves, _first(moved)).max(0)
    secant, spread = _steadiest(np.where(moved, sweep.changes / moves, np.nan), 0 * jumps)
    passed = ((spread < 0.2) & (np.abs(secant / sweep.nominal - 1) < 0.2)).any(0)
    passed &= (flat > 1e5 * moves[0, 0]) & (np.abs(sweep.nominal) * flat > 1e3 * sweep.rounding)
    slope = np.where(passed, sweep.nominal, slope)
    # A tread reaches from the first jump on one side to the first on the other.
    across = np.where(np.abs(jumps[:, 0]) > uncertainty[:, 0], 0, _at(moves, tread)).sum(0)
    step = np.where(passed, sweep.nominal * flat, extra * across.clip(width)[None])
    return Lines(np.repeat(slope, 2, 0), np.repeat(np.abs(step), 2, 0))


def dead_zones(sweep: Responses) -> tuple[Lines, np.ndarray]:
    """Where the slope steps up from nothing, or to three times its size; and the next move."""
    nominal, slopes = sweep.nominal, sweep.slopes
    index = _first(np.abs(slopes - nominal) > 0.1 * np.abs(nominal))
    slope = _at(slopes, index)
    found = (index > PER_DECADE) & (np.abs(slope) > 3 * np.abs(nominal))
    # A network of ReLUs has many such steps. A dead zone's slope lasts, and is alike on both sides.
    later = _at(slopes, np.minimum(index + _WINDOW, slopes.shape[1] - 1))
    lasting = (np.abs(later / slope - 1) < 0.2) & (np.abs(slope[::-1] / slope - 1) < 0.5)
    found &= (nominal == 0) | lasting
    width = _at(sweep.moves, index)
    error = np.abs(slope) * width + np.abs(_at(sweep.changes, index))
    return Lines(np.where(found, slope, np.nan), error), index


def dead_bands(sweep: Responses) -> Lines:
    """A relay or a coarse quantiser, by its steepest secant; a smooth dead zone, by its last."""
    secants = sweep.changes / sweep.moves
    index = np.argmax(np.nan_to_num(np.abs(secants), posinf=0), 1)
    still = (sweep.changes[:, :PER_DECADE] == 0).all((0, 1)) & (sweep.nominal == 0)
    relay = still & ~(np.abs(sweep.slopes) > 0).any(1) & (_at(secants, index) != 0)
    far, spread = _steadiest(secants, sweep.rounding / sweep.moves + 0 * secants)
    smooth = (spread < 0.05) & (np.abs(far) > 10 * np.abs(sweep.nominal))
    smooth &= np.abs(secants[:, 3 * PER_DECADE]) < np.abs(far) / 10
    half = _at(sweep.moves, _first(np.abs(secants) > np.abs(far)[:, None] / 2))
    slope = np.where(relay, _at(secants, index), np.where(smooth, far, np.nan))
    return Lines(slope, np.abs(np.where(relay, _at(sweep.changes, index), far * half)))


def has_infinite_slope(sweep: Responses) -> bool:
    """Whether some slope grows without bound towards the point, as a root's does at 0."""
    near, middle, far = (np.abs(sweep.slopes[:, i * PER_DECADE]) for i in (0, 2, 4))
    # Rounding can do the same to a slope that is too small to change anything.
    matters = np.abs(sweep.changes[:, 4 * PER_DECADE]) > 100 * sweep.rounding
    return bool(((near > 1.5 * middle) & (middle > 1.5 * far) & (far > 0) & matters).any())
