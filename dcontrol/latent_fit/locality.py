"""For a nonlinear plant: how near the goal a linear model holds, and the simplest one there.

Far from the goal, every further coordinate or sample of memory buys some of the nonlinearity, and
a gain that relies on it fails. So the fit shrinks to the cheapest rows, and takes the shortest
window and the fewest coordinates that predict those well.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from .estimate import Estimate, estimate, window_length
from .root import fit_root
from .samples import Samples

_FEWEST = 150
"""Rows in the smallest region."""

_ADEQUATE = 0.1
"""An error that needs no improving, as a share of that of guessing that the cost stays."""

_AS_GOOD, _WORTH_IT = 1.1, 1.3
"""Ratios of errors: one that counts as none, and one for which to give up most of the rows."""


class Local(NamedTuple):
    estimate: Estimate
    inside: np.ndarray
    """Which rows are in the region that the estimate is for, held out or not."""


def fitted(samples: Samples, size: int) -> Local:
    longest = window_length(samples, size)
    rows = samples.training(longest, 1)
    whole = Local(estimate(samples, size, rows, longest, spare=1), samples.age >= 0)
    regions = _regions(samples, size) if whole.estimate.found.curved else []
    if not regions:
        return whole
    settled = samples.training(min(longest, 2), 1)
    core = samples.priced(settled[regions[-1][settled]])
    if len(core) < _FEWEST // 4:
        return whole
    costs = samples.ahead(core)[1]
    # One scale a step: weighting each error by its own cost would favour low predictions.
    above = np.nan_to_num(costs - np.nanmin(costs))
    scale = above.sum(0) / np.maximum(np.sum(~np.isnan(costs), 0), 1) + 1e-12
    naive = np.nanmean(((costs - costs[:, :1]) / scale) ** 2) + 1e-12

    def error(option: Local) -> float:
        missed = option.estimate.missed(samples, core) / scale
        return float(np.sqrt(np.nanmean(missed**2) / naive))

    def within(inside: np.ndarray, past: int, size: int) -> list[tuple[float, Local, int]]:
        rows = samples.training(past, 1)
        rows = rows[inside[rows]]
        if len(samples.priced(rows)) < samples.needed(size) * (past + 2) // 2:
            return []
        option = Local(estimate(samples, size, rows, past), inside)
        chance = 2 * option.estimate.root.slope.size / len(rows)
        return [(error(option) * (1 + chance), option, past)]

    options: list[tuple[float, Local, int]] = []
    for past in (past for past in (0, 1, 2, 4, 8) if past <= longest):
        options += [found for inside in regions for found in within(inside, past, size)]
        if any(each[0] < _ADEQUATE for each in options):
            break
    least = min((each[0] for each in options), default=np.inf)
    if error(whole) < _WORTH_IT * least:
        return whole
    enough = max(_ADEQUATE, _AS_GOOD * least)
    _, best, past = next(each for each in options if each[0] <= enough)
    # A coordinate that is left out may be a slow state, so that takes a closer match. But a mode
    # that grows beyond the reach of the inputs is the nonlinearity in disguise, and had better go.
    close = min(enough, max(_ADEQUATE / 5, 2.5 * least))
    enough = max(enough, 2 * _ADEQUATE) if best.estimate.found.tamed else close
    inner = [inside for inside in regions if inside.sum() <= best.inside.sum()]
    for fewer, inside in product(range(1, len(best.estimate.observer.dynamics.A)), inner):
        for found, option, _ in within(inside, past, fewer):
            if found <= enough:
                return option
    return best


def _regions(samples: Samples, size: int) -> list[np.ndarray]:
    """Nested sets of rows, each the third of the last for which the least cost is expected.

    The measured cost would pick rows by their noise too, and bias the fit.
    """
    x = samples.window(1, np.arange(len(samples.age)))
    regions, inside, rows = [], samples.age >= 0, samples.priced(samples.training(0, 1))
    while len(rows) // 3 >= max(_FEWEST, samples.needed(size)):
        root = fit_root(x[rows], samples.u[rows], samples.cost[rows], samples.lowest, size, None)[0]
        level = root.level(x)
        inside = inside & (level < np.quantile(level[rows], 1 / 3))
        rows = rows[inside[rows]]
        regions.append(inside)
    return regions
