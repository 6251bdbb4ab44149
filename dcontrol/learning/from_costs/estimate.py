"""From scaled samples to an observer and a latent model, by least squares throughout.

The cost's root comes first, then the state that predicts it, then an observer for that state.
The first pass sees a window of the past. Each later one sees the last observer's prediction
too, so it remembers further back with fewer numbers.
"""

from typing import NamedTuple

import numpy as np

from ...errors import InputError
from .dynamics import Found, find_state
from .observer import Observer, observers
from .regression import effective_count, regress
from .root import Root, fit_root
from .samples import Samples

HORIZON = 8
"""The steps of cost by which predictions are judged."""

_FEATURES, _LONGEST, _PASSES, _JUDGED = 128, 24, 4, 16_000


class Estimate(NamedTuple):
    observer: Observer
    root: Root
    found: Found
    rows: np.ndarray
    """Those that `found` came from."""
    z: np.ndarray

    def missed(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        """The errors of the costs predicted from these rows: a column for each step, or NaN."""
        model, z = self.observer.dynamics, self.z[rows]
        errors, spread = np.full((len(rows), HORIZON), np.nan), np.zeros_like(model.A)
        for step in range(HORIZON):
            then = rows + np.minimum(step, samples.left[rows])
            u, root = samples.u[then], z @ model.F.T + model.shift
            expected = np.einsum("ij,ij->i", root, root) + u @ self.root.tilt + self.root.floor
            expected += np.sum(model.F @ spread * model.F)
            errors[:, step] = np.where(then == rows + step, expected - samples.cost[then], np.nan)
            z, spread = model.advance(z, u), model.A @ spread @ model.A.T + model.noise
        return errors


def estimate(samples: Samples, size: int) -> Estimate:
    longest = _window_length(samples, size)
    rows = samples.training(longest, 1)
    priced = ~np.isnan(samples.cost[rows])
    _check_counts(samples, size, len(rows), int(priced.sum()))
    u, cost = samples.u[rows], samples.cost[rows][priced]
    judged = np.flatnonzero(priced)[:: 1 + len(cost) // _JUDGED]
    best, score, fair, past, signals = None, np.inf, np.ones(0), longest, np.zeros((0, 0))
    for _ in range(_PASSES):
        x, after = (_features(samples, best, past, at) for at in (rows, rows + 1))
        start: Root | int = size
        if best is not None:
            start = Root(*regress(x, signals, best.found.weights), *best.root[2:])
        root, precision = fit_root(x[priced], u[priced], cost, samples.lowest, start)
        signals, weights = root.signals(x), np.ones(len(rows))
        if best is None:
            fair = precision[:: 1 + len(cost) // _JUDGED]
            order = np.argsort(levels := root.level(x)[priced])
            weights = np.interp(root.level(x), levels[order], _falling(precision[order]))
        found = find_state(x, u, after, root, size, weights if best is None else best.found.weights)
        z = (x @ found.slope + found.constant, after @ found.slope + found.constant)
        # A fit with more numbers gains this much on its own rows by chance.
        slack = 1.002 + 2 * x.shape[1] / effective_count(found.weights)
        del x, after
        options = []
        for observer in observers(samples, rows, z, found.weights, found.dynamics, past):
            option = Estimate(observer, root, found, rows, observer.run(samples))
            errors = option.missed(samples, rows[judged])
            options.append((fair @ np.nansum(errors**2, 1) / fair.sum() + 1e-7, option))
        least = min(each for each, _ in options)
        new, option = next(pair for pair in options if pair[0] <= slack * least)
        if best is not None and new > 1.01 * score:
            break
        done, best, score = new > 0.995 * score or not found.slope.size, option, new
        if done:
            break
        past = min(longest, max(1, option.observer.past))
    assert best is not None
    return best


def _falling(precision: np.ndarray) -> np.ndarray:
    """The precisions in order of level, without the zeros that mark glitches."""
    return np.maximum.accumulate(precision[::-1])[::-1] + 1e-300


def _features(samples: Samples, last: Estimate | None, past: int, rows: np.ndarray) -> np.ndarray:
    window = samples.window(past, rows)
    if last is None:
        return window
    prior = last.observer.dynamics.advance(last.z[rows - 1], samples.u[rows - 1])
    return np.hstack([window, prior])


def _window_length(samples: Samples, size: int) -> int:
    """As far back as the samples afford, while most rows have that much past, cheap ones above all.

    An unstable plant is near its goal only at the start of each run.
    """
    k, usable = samples.y.shape[1], (samples.age >= 0) & (samples.left > 0)
    count = int(usable.sum())
    afforded = min(_FEATURES, count // 100) // (k + samples.u.shape[1]) - 1
    wanted = max(min(afforded, _LONGEST), -(-size // k), 1)
    ages = samples.age[usable][np.argsort(samples.cost[usable])]
    worth = 1 / (np.arange(count) + count / 20)
    while wanted > 1 and worth @ (ages >= wanted) < 0.7 * worth.sum():
        wanted -= 1
    return wanted


def _check_counts(samples: Samples, size: int, rows: int, priced: int) -> None:
    needed = 10 * (samples.y.shape[1] + samples.u.shape[1] + size)
    if priced < needed:
        raise InputError(
            f"The logs have too few samples: {rows} of {len(samples.u)} can be learned from, "
            f"{priced} of them with a cost, and this fit needs {needed}. A sample counts where it, "
            "the one before and the one after have inputs and outputs. Record more, or longer, logs."
        )
