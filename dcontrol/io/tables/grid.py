"""Put time-stamped rows on a uniform grid, without inventing what was not recorded."""

from collections.abc import Callable

import numpy as np

from ...errors import InputError

# Times closer than this share of a step are the same time.
_SAME = 1e-4


def in_order(t: np.ndarray, values: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """The rows to keep, in order of time: those with a stamp, and a row written twice only once."""
    rows = np.flatnonzero(~np.isnan(t))
    if len(rows) and (np.diff(t[rows]) <= 0).all():
        rows = rows[::-1]
    steps = np.diff(t[rows])
    for i in np.flatnonzero(steps <= 0).tolist():
        here = place(int(rows[i + 1]))
        if steps[i] < 0:
            raise InputError(
                f"{here}: time runs backwards, by {-steps[i]:g} s. Correct the stamp, or split "
                "the file there if a new experiment starts."
            )
        if not np.array_equal(values[rows[i]], values[rows[i + 1]], equal_nan=True):
            raise InputError(
                f"{here}: the time stamp repeats the one before, with other values. If the clock "
                "is coarser than the sampling, give `dt` in place of `time`."
            )
    if not steps.any():
        raise InputError("`time` needs at least two different stamps. Give `dt` in place of it.")
    return rows[np.append(True, steps > 0)]


def resample(
    t: np.ndarray,
    held: np.ndarray,
    sampled: np.ndarray,
    dt: float | None,
    max_gap: float | None,
    place: Callable[[int], str],
) -> tuple[np.ndarray, np.ndarray, float]:
    """`held` and `sampled` at multiples of `dt` after the first of the rising times `t`, and `dt`.

    A grid point within the stamps' own jitter of a row stands for that row. It takes the row's
    held values even if it comes just before it, so an input stays with its output.
    """
    t = t - t[0]
    step, slots = _own_grid(t)
    dt = dt or step
    steps, skipped = np.diff(t), np.diff(slots)
    if skipped.max() > max(1e6, 10 * len(t)):
        row = int(np.argmax(steps))
        raise InputError(
            f"{place(row + 1)}: time jumps by {steps[row]:g} s, where the usual step is "
            f"{step:g} s. Correct the stamp, or split the file there."
        )
    if t[-1] / dt > max(1e7, 100 * len(t)) or t[-1] < dt / 2:
        raise InputError(
            f"dt = {dt:g} s does not suit {len(t)} rows that span {t[-1]:g} s. "
            "Check `dt`, which is in seconds, and `time_unit`."
        )
    gap = np.append(skipped > 1 if max_gap is None else steps > max_gap + _SAME * step, False)
    finer = min(dt, step)
    slack = min(np.abs(t - slots * step).max() + _SAME * finer, (0.5 - _SAME) * finer)
    grid = np.arange(int((t[-1] + slack) / dt) + 1) * dt

    latest = np.searchsorted(t, grid + slack, "right") - 1
    held = held[latest]
    held[gap[latest] & (grid + slack - t[latest] >= step)] = np.nan

    before = np.minimum(np.searchsorted(t, grid, "right") - 1, len(t) - 2)
    share = np.minimum((grid - t[before]) / steps[before], 1)
    between = sampled[before] + share[:, None] * (sampled[before + 1] - sampled[before])
    between[gap[before]] = np.nan
    nearest = before + (share > 0.5)
    distance = np.abs(grid - t[nearest])[:, None]
    own = (distance <= _SAME * finer) | (np.isnan(between) & (distance <= slack))
    return held, np.where(own, sampled[nearest], between), dt


def _own_grid(t: np.ndarray) -> tuple[float, np.ndarray]:
    """The step at which the rows were meant to come, and each row's place on that grid."""
    steps = np.diff(t)
    middle = np.quantile(steps, 0.5, method="lower")
    usual = steps[np.abs(steps - middle) < 0.5 * middle]
    counted = np.append(0, np.cumsum(np.round(steps / usual.mean())))

    def jitter(slots: np.ndarray) -> float:
        return np.abs(t - slots * t[-1] / slots[-1]).max()

    # Under heavy jitter a long step need not mean that a row is lost.
    plain = np.arange(len(t), dtype=float)
    slots = plain if jitter(plain) < min(jitter(counted), 0.75 * middle) else counted
    exact = np.ptp(usual) < _SAME * middle and len(usual) > len(steps) / 2
    step = usual.mean() if exact else t[-1] / slots[-1]
    # The roundest step that the stamps cannot tell from that one: 0.1, not 0.1000003.
    room = np.clip(0 if exact else jitter(slots), _SAME * step / 2, 0.2 * step) / slots[-1]
    rounded = (float(f"{step:.{digits}g}") for digits in range(1, 18))
    return next(value for value in rounded if abs(value - step) <= room), slots
