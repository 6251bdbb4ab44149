"""From a first guess to a model that predicts well over long runs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .data import Data
from .fit import Fit, descend, noise_step, score

_CLEARLY = 0.02
"""The gain in `score` for which one model is preferred to a simpler or a likelier one."""


class Judged(NamedTuple):
    score: float
    fit: Fit

    def beats(self, other: "Judged") -> bool:
        return self.score < other.score - _CLEARLY


def visited(fit: Fit, data: Data) -> np.ndarray:
    """Which rows of the chunks have a state that outputs have just pinned down."""
    return np.concatenate([np.isfinite(c.y).any(1) & (c.age >= min(3, c.age.max())) for c in data.chunks])


def likeliest(fit: Fit, data: Data, iterations: int, patience: int = 0) -> Judged:
    """Maximum likelihood on all but the held-out rows."""
    fitted = data.fitted()
    fit = descend(fit, fitted, iterations, patience)
    x = fit.errors(fitted).x[visited(fit, fitted)]
    fit = fit.with_states(x) if np.isfinite(x).all() else fit
    return Judged(score(fit, data), fit)


def far_sighted(best: Judged, data: Data, iterations: int) -> Judged:
    """Fit again with less and less process noise, as far as held-out runs get better.

    The likeliest model of a plant that it cannot match exactly is the best one step ahead. With no
    process noise the filter stops correcting it, and the fit is to the free run itself.
    """
    fit, n, misses = best.fit, len(best.fit.plant.states), 0
    on_states = np.arange(len(fit.sizes)) < n
    for factor in (0.2, 0.1, 0.001):
        levels = fit.noise.levels + np.log(factor) * on_states
        fit = replace(fit.with_levels(levels), learned=~on_states)
        fit = descend(fit, data.fitted(), iterations)
        new = Judged(score(fit, data), fit)
        misses = 0 if new.beats(best) else misses + 1
        if new.score > best.score + 0.3 or misses == 2:
            break
        best = new if new.beats(best) else best
    return best


def with_its_noise(fit: Fit, data: Data) -> Fit:
    """The same model, with the noise levels under which it is likeliest."""
    if fit.learned.all():
        return fit
    n = len(fit.plant.states)
    relative = np.mean(fit.noise.levels[n:] - np.log(fit.sizes[n:]))
    levels = np.r_[np.log(0.1 * fit.sizes[:n]) + relative, fit.noise.levels[n:]]
    fit = replace(fit.with_levels(levels), learned=np.ones_like(fit.learned))
    for _ in range(30):
        fit, gained = noise_step(fit, data)
        if gained < 0.05:
            break
    return fit
