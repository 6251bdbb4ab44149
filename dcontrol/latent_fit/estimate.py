"""From scaled samples to an observer and a latent model, by least squares throughout.

The cost's root comes first, then the state that predicts it, then an observer for that state.
The first pass sees a window of the past. Each later one sees the last observer's prediction
too, so it remembers further back with fewer numbers.
"""

from typing import NamedTuple

import numpy as np

from ..solvers.regression import effective_count, regress
from .dynamics import Found, find_state
from .observer import Observer, observers
from .root import Root, fit_root
from .samples import Samples

_FEATURES, _LONGEST = 128, 24
"""The numbers and the samples in a window, where the latent state needs no more."""

_PASSES = 12

_JUDGED = 16_000
"""The most rows on which observers are compared."""


class Estimate(NamedTuple):
    observer: Observer
    root: Root
    found: Found
    rows: np.ndarray
    """Those that `found` came from."""
    signals: np.ndarray
    """The root at those rows."""
    z: np.ndarray
    """The observer's state at every row."""

    def missed(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        """The errors of the costs predicted from these rows: a column for each step, or NaN."""
        model, z = self.observer.dynamics, self.z[rows]
        inputs, costs = samples.ahead(rows)
        errors, spread = -costs, np.zeros_like(model.A)
        for step in range(costs.shape[1]):
            u, root = inputs[:, step], z @ model.F.T + model.shift
            expected = np.einsum("ij,ij->i", root, root) + u @ self.root.tilt + self.root.floor
            expected += np.sum(model.F @ spread * model.F)
            errors[:, step] += expected
            z, spread = model.advance(z, u), model.A @ spread @ model.A.T + model.noise
        return errors


def estimate(
    samples: Samples, size: int, rows: np.ndarray, longest: int, spare: int = 0
) -> Estimate:
    """At most `size` coordinates, from `rows`, each of which has `longest` rows before it.

    The root may have `spare` signals more than that, which shows whether `size` is too small.
    """
    best, score, fair = _improved(samples, (size, size + spare), rows, longest, None, None)
    for _ in range(_PASSES - 1 if best.found.slope.size else 0):
        past = longest if best.observer.past else -(-longest // 3)
        option, new, _ = _improved(samples, (size, size), rows, past, best, fair)
        if new < 1.01 * score:
            best = option
        if new > 0.999 * score:
            break
        score = new
    return best


def _improved(
    samples: Samples,
    sizes: tuple[int, int],
    rows: np.ndarray,
    past: int,
    last: Estimate | None,
    fair: np.ndarray | None,
) -> tuple[Estimate, float, np.ndarray]:
    """One pass: its estimate, that one's error, and the weights `fair` of the rows in the error.

    `sizes` are the most coordinates of the state and the most signals of the root.
    """
    priced, u, (size, most) = ~np.isnan(samples.cost[rows]), samples.u[rows], sizes
    x, after = (_features(samples, last, past, at) for at in (rows, rows + 1))
    start = None
    if last is not None:
        start = Root(*regress(x, last.signals, last.found.weights), *last.root[2:])
    known = (x[priced], u[priced], samples.cost[rows[priced]])
    root, precision = fit_root(*known, samples.lowest, most, start)
    signals, level = root.signals(x), root.level(x)
    order = np.argsort(level[priced])
    weights = np.interp(level, level[priced][order], _falling(precision[order]))
    curvature = 4 * (signals[priced].T * precision) @ signals[priced]
    found = find_state(x, u, after, root, curvature, size, last.found.weights if last else weights)
    z = (x @ found.slope + found.constant, after @ found.slope + found.constant)
    # Each further sample in the window gains about this much on the fit's own rows by chance.
    chance = (samples.y.shape[1] + u.shape[1]) / effective_count(found.weights)
    del x, after, known

    stride = 1 + len(precision) // _JUDGED
    fair = np.asarray(precision[::stride] / precision[::stride].sum()) if fair is None else fair
    options = []
    for observer in observers(samples, rows, z, found.weights, found.dynamics, past):
        option = Estimate(observer, root, found, rows, signals, observer.run(samples))
        errors = option.missed(samples, rows[priced][::stride])
        scores = fair @ np.nan_to_num(errors**2) + 1e-8
        options.append((option, scores * (1 + chance * observer.past)))
    least = min(scores.sum() for _, scores in options)
    option, scores = next(pair for pair in options if pair[1].sum() <= 1.002 * least)
    # Later inputs tell of the noise if there was feedback, so later costs favour a biased model.
    return option, float(scores[:2].sum()), fair


def _falling(precision: np.ndarray) -> np.ndarray:
    """The precisions in order of level, without the zeros that mark glitches."""
    return np.maximum.accumulate(precision[::-1])[::-1] + 1e-300


def _features(samples: Samples, last: Estimate | None, past: int, rows: np.ndarray) -> np.ndarray:
    window = samples.window(past, rows)
    return np.hstack([window, last.observer.prior(samples, last.z, rows)]) if last else window


def window_length(samples: Samples, size: int) -> int:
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
