"""From scaled samples to an observer and a latent model, by least squares throughout.

The cost model comes first, then the state that predicts it, then an observer for that state.
The first pass sees a window of the past. Each later one sees the last observer's prediction
too, so it remembers further back with fewer numbers.
"""

from typing import NamedTuple

import numpy as np

from ..solvers.regression import effective_count, regress, squared_norms
from .cost_model import CostModel, fit_cost_model
from .observer import WindowObserver, observers
from .realisation import Realisation, realised
from .samples import Samples

_FEATURES, _LONGEST = 128, 24
"""The numbers and the samples in a window, where the latent state needs no more."""

_PASSES = 12

_MOST_SCORED = 16_000
"""The most rows on which observers are compared."""


class Predictor(NamedTuple):
    """An observer and a model, which together predict the coming costs."""

    observer: WindowObserver
    cost_model: CostModel
    realisation: Realisation
    rows: np.ndarray
    """Those that the realisation came from."""
    outputs: np.ndarray
    """The cost model's outputs at those rows."""
    z: np.ndarray
    """The observer's state at every row."""
    region: np.ndarray
    """Which rows it is for, held out or not."""
    shares: np.ndarray
    """The weights of the rows in `score`. All passes keep the first one's, to be comparable."""
    score: float = np.inf

    def errors(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        """The errors of the costs predicted from these rows: a column for each step, or NaN."""
        model, z = self.observer.dynamics, self.z[rows]
        inputs, costs = samples.ahead(rows)
        errors, spread = -costs, np.zeros_like(model.A)
        for step in range(costs.shape[1]):
            u, of_noise = inputs[:, step], np.sum(model.F @ spread * model.F)
            errors[:, step] += squared_norms(z @ model.F.T + model.shift) + of_noise
            errors[:, step] += u @ self.cost_model.r + self.cost_model.floor
            z, spread = model.advance(z, u), model.A @ spread @ model.A.T + model.noise
        return errors


def estimated(
    samples: Samples, size: int, rows: np.ndarray, longest: int, spare: int = 0
) -> Predictor:
    """At most `size` coordinates, from `rows`, each of which has `longest` rows before it.

    The cost model may have `spare` outputs more than that, which shows whether `size` is too small.
    """
    best = _one_pass(samples, rows, longest, size, spare, None)
    for _ in range(_PASSES - 1 if best.realisation.slope.size else 0):
        past = longest if best.observer.past else -(-longest // 3)
        new = _one_pass(samples, rows, past, size, 0, best)
        if new.score > 0.999 * best.score:
            return new if new.score < 1.01 * best.score else best
        best = new
    return best


def _one_pass(
    samples: Samples, rows: np.ndarray, past: int, size: int, spare: int, last: Predictor | None
) -> Predictor:
    costed, u, start = ~np.isnan(samples.cost[rows]), samples.u[rows], None
    x, after = (_features(samples, last, past, at) for at in (rows, rows + 1))
    if last is not None:
        start = CostModel(*regress(x, last.outputs, last.realisation.weights), *last.cost_model[2:])
    model, precision = fit_cost_model(samples, rows[costed], x[costed], size + spare, start)
    outputs, level = model.outputs(x), model.level(x)
    order = np.argsort(level[costed])
    # The precisions in order of level, without the zeros that mark outliers.
    falling = np.maximum.accumulate(precision[order][::-1])[::-1] + 1e-300
    weights = last.realisation.weights if last else np.interp(level, level[costed][order], falling)
    curvature = 4 * (outputs[costed].T * precision) @ outputs[costed]
    found = realised(x, u, after, model, curvature, size, weights)
    z = (x @ found.slope + found.constant, after @ found.slope + found.constant)
    # Each further sample in the window gains about this much on the fit's own rows by chance.
    chance = (samples.y.shape[1] + u.shape[1]) / effective_count(found.weights)
    del x, after

    stride, options = 1 + len(precision) // _MOST_SCORED, []
    shares = last.shares if last else precision[::stride] / precision[::stride].sum()
    for observer in observers(samples, rows, z, found.weights, found.dynamics, past):
        states, region = observer.run(samples), samples.age >= 0
        option = Predictor(observer, model, found, rows, outputs, states, region, shares)
        scores = shares @ np.nan_to_num(option.errors(samples, rows[costed][::stride]) ** 2) + 1e-8
        options.append((option, scores * (1 + chance * observer.past)))
    least = min(scores.sum() for _, scores in options)
    option, scores = next(pair for pair in options if pair[1].sum() <= 1.002 * least)
    # Later inputs tell of the noise if there was feedback, so later costs favour a biased model.
    return option._replace(score=scores[:2].sum())


def _features(samples: Samples, last: Predictor | None, past: int, rows: np.ndarray) -> np.ndarray:
    window = samples.window(past, rows)
    return np.hstack([window, last.observer.prior(samples, last.z, rows)]) if last else window


def window_length(samples: Samples, size: int) -> int:
    """As far back as the samples afford, while most rows have that much past, cheap ones above all.

    An unstable plant is near its goal only at the start of each run.
    """
    k, usable = samples.y.shape[1], (samples.age >= 0) & (samples.remaining > 0)
    count = int(usable.sum())
    afforded = min(_FEATURES, count // 100) // (k + samples.u.shape[1]) - 1
    wanted = max(min(afforded, _LONGEST), -(-size // k), 1)
    ages = samples.age[usable][np.argsort(samples.cost[usable])]
    worth = 1 / (np.arange(count) + count / 20)
    while wanted > 1 and worth @ (ages >= wanted) < 0.7 * worth.sum():
        wanted -= 1
    return wanted
