"""Distil an ensemble: fit one network to the median of several, on inputs that the logs lack.

Networks that fit short logs equally well differ widely on new inputs, and their median is nearer
the plant than any one can be told to be. The result is still one model of the order asked for.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..runtime import cores
from ..runtime.arrays import Array
from .data import Data, concatenated
from .fit import Fit, likeliest, optimised
from .selection import free_run, free_run_error, is_contracting, simulation_error_fits

_MOST_MEMBERS = 12
_BUDGET = 16_000
"""Samples times members. A log too long for four members needs none."""


def _surrogate(chunk: Data, rng: np.random.Generator) -> Data:
    """With inputs of the same spectrum and values at random phases, once the state is known."""
    u = chunk.acting
    spectrum = np.fft.rfft(u - u.mean(0), axis=0)
    phases = np.exp(2j * np.pi * rng.random((len(spectrum), 1)))
    ranks = np.fft.irfft(spectrum * phases, len(u), axis=0).argsort(0).argsort(0)
    new, share = np.take_along_axis(np.sort(u, 0), ranks, 0), np.clip(chunk.age / 15 - 2, 0, 1)
    return replace(chunk, acting=u + share[:, None] * (new - u))


def distilled(
    best: Fit, second: Fit, initial: Callable[[int], Fit], data: Data, rng: np.random.Generator
) -> Fit:
    """`best`, if `second` agrees with it. Else the fit to members that start at `initial(i)`."""
    count = min(_MOST_MEMBERS, _BUDGET // len(data.y))
    if count < 4 or not is_contracting(best, data):
        return best
    new = concatenated(_surrogate(chunk, rng) for chunk in data.chunks for _ in range(count // 3))
    measured = np.isfinite(new.y)

    def distance(a: Array, b: Array) -> float:
        away = np.nan_to_num(best.relative(a, b), nan=1)[measured]
        return float(np.sqrt(np.mean(np.minimum(np.abs(away), 1) ** 2)))

    disagreement = distance(free_run(best, new), free_run(second, new))
    if disagreement < 0.7 * (best_error := free_run_error(best, data)):
        return best
    starts = [initial(i) for i in range(count)]
    members = cores.each(lambda f: simulation_error_fits(likeliest(f, data, 40), data)[-1], starts)
    errors = [free_run_error(fit, data) for fit in members]
    members = [members[i] for i in np.argsort(errors)[: -(count // 4)] if errors[i] < 0.7]
    if len(members) < 3 or np.median(errors) > 2 * best_error + disagreement:
        return best
    runs = [free_run(fit, new) for fit in members]
    with np.errstate(all="ignore"):
        median = np.median(np.nan_to_num(runs, nan=np.inf), 0)
    targets = replace(new, y=np.where(measured & np.isfinite(median), median, np.nan))
    nearest = members[int(np.argmin([distance(run, median) for run in runs]))]
    return optimised(nearest, concatenated([data, targets]), 40)
