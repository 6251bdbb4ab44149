"""From a first guess to a model that predicts well over long runs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .data import Data
from .fit import Fit, descend, noise_step, score
from .likelihood import Noise

_CLEARLY = 0.02
"""The gain in `score` for which a model is preferred to the likeliest one."""


class Judged(NamedTuple):
    score: float
    fit: Fit


def visited(data: Data) -> np.ndarray:
    """Which rows of the chunks have a state that outputs have just pinned down."""
    return np.isfinite(data.joined("y")).any(1) & (data.joined("age") >= 3)


def likeliest(fit: Fit, data: Data, iterations: int) -> Fit:
    """Maximum likelihood."""
    fit = descend(fit, data, iterations)
    x = fit.errors(data).x[visited(data)]
    return fit.with_states(x) if np.isfinite(x).all() else fit


def unaided(fit: Fit, data: Data) -> Iterator[Fit]:
    """Fit again and again, while the filter corrects the model less and less.

    The likeliest model of a plant that it cannot match exactly is the best one step ahead. With no
    corrections left, the fit is to the free run itself.
    """
    for factor, doubt in ((0.2, 0.97), (0.1, 0.93), (0.001, 0.8)):
        yield (fit := descend(trusted(fit, factor, doubt), data, 20))


def trusted(fit: Fit, factor: float, doubt: float) -> Fit:
    """With its process noise held at `factor` times what it was."""
    on_states = np.arange(len(fit.sizes)) < len(fit.plant.states)
    fit = fit.with_levels(fit.noise.levels + np.log(factor) * on_states)
    return replace(fit, learned=~on_states, noise=fit.noise._replace(doubt=np.array(doubt)))


def judged(guess: Fit, data: Data, iterations: int) -> Judged:
    """The likeliest model, or an unaided one if that does clearly better on the held-out rows."""
    best = graded(likeliest(guess, data.fitted(), iterations), data)
    if runs_free(best.fit, data):
        for fit in list(unaided(best.fit, data.fitted()))[::2]:
            if (new := graded(fit, data)).score < best.score - _CLEARLY:
                best = new
    return best


def graded(fit: Fit, data: Data) -> Judged:
    """With its score as it would be used, under a filter with the noise levels that suit it."""
    return Judged(
        score(fit if fit.learned.all() else with_its_noise(fit, data.fitted()), data), fit
    )


def free_run(fit: Fit, data: Data) -> np.ndarray:
    """The outputs from the inputs, and from the outputs of each experiment's first samples."""
    return fit.errors(data.hiding(lambda chunk: chunk.age >= 30)).expected


def free_run_error(fit: Fit, data: Data) -> float:
    """Relative to the outputs' sizes."""
    with np.errstate(all="ignore"):
        error = np.nan_to_num(fit.relative(free_run(fit, data), data.joined("y")), nan=np.inf)
        return float(np.sqrt(np.mean(error[np.isfinite(data.joined("y"))] ** 2)))


def runs_free(fit: Fit, data: Data) -> bool:
    """Whether the model forgets its state. An unstable or chaotic one cannot be fitted unaided."""
    return fit.growth(data.fitted()) < 0.004


def with_its_noise(fit: Fit, data: Data) -> Fit:
    """The same model, with the noise levels under which it is likeliest."""
    on_states = np.arange(len(fit.sizes)) < len(fit.plant.states)
    relative = np.mean((fit.noise.levels - np.log(fit.sizes))[~on_states])
    # From a level near zero, the likelihood has too little slope to climb.
    levels = np.maximum(fit.noise.levels, np.log(0.1 * fit.sizes) + relative)
    fit = replace(fit, learned=np.ones_like(on_states), noise=Noise(levels, fit.noise.prior))
    for _ in range(30):
        fit, gained = noise_step(fit, data)
        if gained < 0.05:
            break
    return fit


def on_all_data(fit: Fit, data: Data) -> Fit:
    """With the held-out rows fitted too, and the chunks that the search did not look at."""
    few = data.sample()
    fit = descend(fit, few, 30)
    return descend(fit, data, 6) if len(data.chunks) > len(few.chunks) else fit
