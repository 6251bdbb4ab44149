"""Tell from a part's answers to moves of every size where its slope at rest misleads.

A quantiser has no slope anywhere, and a dead zone or backlash has none at rest. Each is a straight
line plus a bounded error, and the loop acts by the slope of that line once it has moved at all.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from .perturbations import RUNGS_PER_DECADE, Links

_WINDOW = RUNGS_PER_DECADE // 2 + 1
"""A secant slope counts as a line's if it holds over this many rungs: a factor of 3."""


class Lines(NamedTuple):
    """For each link and side, the line beyond a flat spot. `slope` is NaN where there is none."""

    slope: Float[np.ndarray, "2 e"]
    error: Float[np.ndarray, "2 e"]
    """How far the part's result is from that line, at most."""


def _first(condition: np.ndarray) -> np.ndarray:
    """The first rung at which it holds, for each side and link; the last if at none."""
    return np.where(condition.any(1), condition.argmax(1), condition.shape[1] - 1)


def _at(values: np.ndarray, rung: np.ndarray) -> np.ndarray:
    both = np.broadcast_to(values, (len(rung), *values.shape[-2:]))
    return np.take_along_axis(both, rung[:, None], 1)[:, 0]


def _steadiest(secants: np.ndarray, doubt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over the windows of each side: the mean and the relative spread of the best."""
    windows = sliding_window_view(secants, _WINDOW, 1)
    mean = windows.mean(-1)
    spread = (np.ptp(windows, -1) + doubt[:, _WINDOW - 1 :]) / np.abs(mean)
    best = np.argmin(np.where(np.isnan(spread), np.inf, spread), 1)
    return _at(mean, best), _at(spread, best)


def staircases(links: Links) -> Lines:
    """Quantisers: where jumps add up to a slope of their own, the same on both sides."""
    moves, slopes = links.moves[None], links.slopes
    widths = np.diff(moves, axis=1, prepend=0)
    earlier = np.concatenate([slopes[:, :1], slopes[:, :-1]], 1)
    jumps = links.changes - np.cumsum((slopes + earlier) / 2 * widths, 1)
    doubt = np.cumsum(np.abs(slopes - earlier) * widths, 1) + links.rounding
    doubt += 1e-12 * np.abs(links.changes)
    # The first step may lie on the point itself. After it, a staircase has a tread.
    tread = _first(np.abs(jumps - jumps[:, :1]) > doubt)
    extra, spread = _steadiest(jumps / moves, doubt / moves)
    side = np.argmin(np.where(np.isnan(spread), np.inf, spread), 0)[None]
    extra, spread = (np.take_along_axis(a, side, 0) for a in (extra, spread))
    width = _at(moves, tread).max(0)
    # A wrapped angle is a line less a staircase too, but a coarse one.
    wraps = (extra * links.at_rest < 0) & (width > 0.1)
    found = (spread < 0.2) & (tread.max(0) > RUNGS_PER_DECADE) & ~wraps
    slope = np.where(found, links.at_rest + extra, np.nan)

    # Where a derivative rule passes the slope through a rounding, only the values are flat.
    moved = np.abs(links.changes - links.changes[:, :1]) > links.rounding
    flat = _at(moves, _first(moved)).max(0)
    secant, spread = _steadiest(np.where(moved, links.changes / moves, np.nan), 0 * jumps)
    passed = ((spread < 0.2) & (np.abs(secant / links.at_rest - 1) < 0.2)).any(0)
    passed &= (flat > 1e5 * links.moves[0]) & (np.abs(links.at_rest) * flat > 1e3 * links.rounding)
    slope = np.where(passed, links.at_rest, slope)
    step = np.where(passed, links.at_rest * flat, extra * _step(links, jumps, tread, doubt))
    return Lines(np.repeat(slope, 2, 0), np.repeat(np.abs(step), 2, 0))


def _step(links: Links, jumps: np.ndarray, tread: np.ndarray, doubt: np.ndarray) -> np.ndarray:
    """The width of a tread: from the first jump on one side to the first on the other."""
    widths = _at(links.moves[None], tread)
    return np.where(np.abs(jumps[:, 0]) > doubt[:, 0], 0, widths).sum(0).clip(widths.max(0))[None]


def dead_zones(links: Links) -> tuple[Lines, np.ndarray]:
    """Where the slope steps up from nothing, or to three times its size; and the rung after."""
    at_rest, slopes = links.at_rest, links.slopes
    rung = _first(np.abs(slopes - at_rest) > 0.1 * np.abs(at_rest))
    slope = _at(slopes, rung)
    found = (rung > RUNGS_PER_DECADE) & (np.abs(slope) > 3 * np.abs(at_rest))
    # A network of ReLUs has many such steps. A dead zone's slope lasts, and is alike on both sides.
    later = _at(slopes, np.minimum(rung + _WINDOW, len(links.moves) - 1))
    lasting = (np.abs(later / slope - 1) < 0.2) & (np.abs(slope[::-1] / slope - 1) < 0.5)
    found &= (at_rest == 0) | lasting
    width = _at(links.moves[None], rung)
    error = np.abs(slope) * width + np.abs(_at(links.changes, rung))
    return Lines(np.where(found, slope, np.nan), error), rung


def dead_bands(links: Links) -> Lines:
    """A relay or a coarse quantiser, by its steepest secant; a smooth dead zone, by its last."""
    secants = links.changes / links.moves[None]
    rung = np.argmax(np.nan_to_num(np.abs(secants), posinf=0), 1)
    still = (links.changes[:, :RUNGS_PER_DECADE] == 0).all((0, 1)) & (links.at_rest == 0)
    relay = still & ~(np.abs(links.slopes) > 0).any(1) & (_at(secants, rung) != 0)
    far, spread = _steadiest(secants, links.rounding / links.moves[None] + 0 * secants)
    smooth = (spread < 0.05) & (np.abs(far) > 10 * np.abs(links.at_rest))
    smooth &= np.abs(secants[:, 3 * RUNGS_PER_DECADE]) < np.abs(far) / 10
    half = _at(links.moves[None], _first(np.abs(secants) > np.abs(far)[:, None] / 2))
    slope = np.where(relay, _at(secants, rung), np.where(smooth, far, np.nan))
    return Lines(slope, np.abs(np.where(relay, _at(links.changes, rung), far * half)))


def has_infinite_slope(links: Links) -> bool:
    """Whether some slope grows without bound towards the point, as a root's does at 0."""
    near, middle, far = (np.abs(links.slopes[:, i * RUNGS_PER_DECADE]) for i in (0, 2, 4))
    # Rounding can do the same to a slope that is too small to change anything.
    matters = np.abs(links.changes[:, 4 * RUNGS_PER_DECADE]) > 100 * links.rounding
    return bool(((near > 1.5 * middle) & (middle > 1.5 * far) & (far > 0) & matters).any())
