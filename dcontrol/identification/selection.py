"""Free runs: fit a model to them, and choose by them between that and the likeliest model.

The likeliest model of a plant that it cannot match exactly is the best one step ahead. With the
filter's corrections faded out, the same method minimises the simulation error instead.
"""

from dataclasses import replace

import numpy as np

from ..model.signals import wrap
from ..runtime.arrays import Array
from .data import Data
from .fit import Fit, likeliest, optimised, with_likeliest_noise

_CLEARLY_BETTER = 0.02
"""The fall in `score` for which a model is preferred to the likeliest one."""


def selected(initial: Fit, data: Data, iterations: int) -> tuple[float, Fit]:
    """The best of the likeliest model and the simulation-error fits, after its score."""
    training = data.training()
    best = likeliest(initial, training, iterations)
    least = score(best, data)
    for fit in simulation_error_fits(best, training)[::2] if is_contracting(best, data) else ():
        if (new := score(fit, data)) < least - _CLEARLY_BETTER:
            least, best = new, fit
    return least, best


def simulation_error_fits(fit: Fit, data: Data) -> list[Fit]:
    """Fits under ever weaker corrections. The last is to the free run itself."""
    schedule = ((0.2, 0.97), (0.1, 0.93), (0.001, 0.8))
    return [fit := optimised(faded(fit, *stage), data, 20) for stage in schedule]


def faded(fit: Fit, factor: float, fading: float) -> Fit:
    """With its process noise held at `factor` times what it was."""
    fit = fit.with_levels(fit.noise.levels + np.log(factor) * fit.is_process)
    return replace(fit, learned=~fit.is_process, noise=fit.noise._replace(fading=np.array(fading)))


def is_contracting(fit: Fit, data: Data) -> bool:
    """Whether the largest Lyapunov exponent along the filtered states is about zero or less.

    An unstable or chaotic model does not forget its state, so it cannot be fitted to a free run.
    """
    first = data.chunks[0].training()
    jacobians = fit.errors(first).A[np.isfinite(first.y).any(1)]
    change, total = np.random.default_rng(0).normal(size=jacobians.shape[1]), 0.0
    for A in jacobians:
        change = A @ change
        total += np.log(size := np.linalg.norm(change) + 1e-300)
        change /= size
    return total / max(len(jacobians), 100) < 0.004


def free_run(fit: Fit, data: Data) -> Array:
    """The outputs from the inputs, and from the outputs of each experiment's first samples."""
    return fit.errors(data.masked(data.age >= 30)).predicted


@np.errstate(all="ignore")
def free_run_error(fit: Fit, data: Data) -> float:
    """Relative to the outputs' sizes."""
    error = np.nan_to_num(fit.relative(free_run(fit, data), data.y), nan=np.inf)
    return float(np.sqrt(np.mean(error[np.isfinite(data.y)] ** 2)))


@np.errstate(all="ignore")
def held_out_errors(fit: Fit, data: Data, span: float = np.inf) -> np.ndarray:
    """Of free runs that see 10 outputs again after each `span`. They are NaN on other rows."""
    rows = (data.since_split >= 0) & (np.maximum(data.since_split, 0) % (span + 10) < span)
    error = wrap(fit.errors(data.masked(rows)).predicted - data.y, fit.plant.signals.output_angles)
    return np.where(rows[:, None] & np.isfinite(data.y), np.nan_to_num(error, nan=np.inf), np.nan)


def score(fit: Fit, data: Data) -> float:
    """The mean logarithm of the held-out error, over outputs and over short and long runs.

    The filter has the noise levels that suit the model, as it would in use. Errors past an output's
    own size count alike, so a chaotic plant is judged by its short runs.
    """
    fit, total = fit if fit.learned.all() else with_likeliest_noise(fit, data.training()), 0.0
    for span, weight in ((5, 0.25), (25, 0.25), (np.inf, 0.5)):
        error = np.minimum(np.abs(held_out_errors(fit, data, span)) / fit.sizes[~fit.is_process], 3)
        mean = np.nansum(error**2, 0) / np.maximum(np.sum(~np.isnan(error), 0), 1)
        total += weight * float(np.mean(np.log(1 / (1 / (mean + 1e-16) + 4)))) / 2
    return total
