"""For a nonlinear plant: how near the goal a linear model holds, and the simplest one there.

Far from the goal, every further coordinate or sample of memory fits some of the nonlinearity, and
a gain that relies on it fails. So the fit shrinks to the cheapest rows, and takes the shortest
window and the fewest coordinates that predict those well.
"""

from itertools import product

import numpy as np

from .cost_model import fit_cost_model
from .predictor import Predictor, estimated, window_length
from .samples import Samples

_FEWEST = 150
"""Rows in the smallest region."""

_ADEQUATE = 0.1
"""An error that needs no improving, as a share of that of guessing that the cost stays."""

_AS_GOOD, _CLEARLY_BETTER = 1.1, 1.3
"""Ratios of errors: one that counts as none, and one for which to give up most of the rows."""


def local_predictor(samples: Samples, size: int) -> Predictor:
    longest = window_length(samples, size)
    rows = samples.training(longest, 1)
    whole = estimated(samples, size, rows, longest, spare=1)
    regions = _regions(samples, size) if whole.realisation.nonlinear else []
    if not regions:
        return whole
    usable = samples.training(min(longest, 2), 1)
    core = samples.with_cost(usable[regions[-1][usable]])
    if len(core) < _FEWEST // 4:
        return whole
    costs = samples.ahead(core)[1]
    # One scale a step: weighting each error by its own cost would favour low predictions.
    above = np.nan_to_num(costs - np.nanmin(costs))
    scale = above.sum(0) / np.maximum(np.sum(~np.isnan(costs), 0), 1) + 1e-12
    naive = np.nanmean(((costs - costs[:, :1]) / scale) ** 2) + 1e-12

    def error(option: Predictor) -> float:
        errors = option.errors(samples, core) / scale
        return float(np.sqrt(np.nanmean(errors**2) / naive))

    def within(inside: np.ndarray, past: int, size: int) -> list[tuple[float, Predictor, int]]:
        rows = samples.training(past, 1)
        rows = rows[inside[rows]]
        if len(samples.with_cost(rows)) < samples.needed(size) * (past + 2) // 2:
            return []
        option = estimated(samples, size, rows, past)._replace(region=inside)
        chance = 2 * option.cost_model.slope.size / len(rows)
        return [(error(option) * (1 + chance), option, past)]

    options: list[tuple[float, Predictor, int]] = []
    for past in (past for past in (0, 1, 2, 4, 8) if past <= longest):
        options += [each for inside in regions for each in within(inside, past, size)]
        if any(each[0] < _ADEQUATE for each in options):
            break
    least = min((each[0] for each in options), default=np.inf)
    if error(whole) < _CLEARLY_BETTER * least:
        return whole
    enough = max(_ADEQUATE, _AS_GOOD * least)
    _, best, past = next(each for each in options if each[0] <= enough)
    # A coordinate that is left out may be a slow state, so that takes a closer match. But a mode
    # that grows beyond the reach of the inputs is an artefact of the nonlinearity, and should go.
    close = min(enough, max(_ADEQUATE / 5, 2.5 * least))
    enough = max(enough, 2 * _ADEQUATE) if best.realisation.stabilised else close
    inner = [inside for inside in regions if inside.sum() <= best.region.sum()]
    for fewer, inside in product(range(1, len(best.observer.dynamics.A)), inner):
        for own, option, _ in within(inside, past, fewer):
            if own <= enough:
                return option
    return best


def _regions(samples: Samples, size: int) -> list[np.ndarray]:
    """Nested sets of rows, each the third of the last for which the least cost is expected.

    The measured cost would pick rows by their noise too, and bias the fit.
    """
    x = samples.window(1, np.arange(len(samples.age)))
    regions, inside, rows = [], samples.age >= 0, samples.with_cost(samples.training(0, 1))
    while len(rows) // 3 >= max(_FEWEST, samples.needed(size)):
        model = fit_cost_model(samples, rows, x[rows], size)[0]
        level = model.level(x)
        inside = inside & (level < np.quantile(level[rows], 1 / 3))
        rows = rows[inside[rows]]
        regions.append(inside)
    return regions
