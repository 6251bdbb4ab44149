"""Learn a latent LQR from logged inputs, outputs and costs."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from ..errors import InputError
from ..linear import matrices
from ..model import signals
from ..model.log import Log, as_logs
from ..runtime import checks
from ..runtime.arrays import ArrayLike, is_eager
from .assemble import as_latent_lqr
from .locality import local_predictor
from .network import learn_features
from .result import LatentFit, summarised
from .samples import tabulated


def fit_latent(
    logs: Log | Sequence[Log],
    *,
    latent: int,
    R: ArrayLike,
    seed: int = 0,
    observer: str = "linear",
    input_limits: signals.Limits | None = None,
    hidden: Sequence[int] = (64, 64),
) -> LatentFit:
    """A `LatentLQR` whose model predicts the logged costs. It needs no plant and no states.

    The model is `z' = A z + B u` with the cost `z'Qz + u'Ru`, around the equilibrium of least
    cost, which it finds. It is fitted to the costs several steps ahead (Tian and others, 2023).
    Each of the result's `problems` is also given as a warning.

    Args:
        logs: one `Log` or several, with costs. They may be recorded under feedback, if noise was
            added to the inputs. NaN marks what is missing.
        latent: the size of z. Coordinates that nothing needs stay at zero.
        R: the weight on the inputs in the logged cost: a matrix, its diagonal, or one number.
        observer: "linear", or "neural" for outputs that are a nonlinear function of the state.
        input_limits: `(low, high)`, which the policy keeps to.
        hidden: the widths of the neural observer's hidden layers.
    """
    if not is_eager():
        raise InputError("`fit_latent` cannot run under jit, vmap or grad.")
    logs = as_logs(logs)
    fitter = LatentFitter(len(logs[0].inputs), latent, R, observer, hidden)
    fit = fitter.fit(logs, input_limits, seed)
    for problem in fit.problems:
        warnings.warn(problem, stacklevel=2)
    return fit


class LatentFitter:
    """The settings of `fit_latent`, which are checked before there need be any logs."""

    def __init__(
        self, inputs: int, latent: int, R: ArrayLike, observer: str, hidden: Sequence[int]
    ) -> None:
        self.latent, self.observer = checks.count(latent, "latent"), observer
        checks.known([observer], ("linear", "neural"), "observer")
        if not isinstance(hidden, Sequence) or not hidden:
            raise InputError(
                f"`hidden` must list the widths of one or more layers, not {hidden!r}."
            )
        given = checks.real(R, "R")
        given = np.diag(checks.for_each(given, inputs, "R")) if given.ndim < 2 else given
        R = np.asarray(matrices.weight(given, "R", inputs))
        size = np.sqrt(np.abs(np.diag(R))) + 1e-150
        if np.linalg.eigvalsh(R / np.outer(size, size)).min() <= 1e-12:
            raise InputError(
                "`R` must be positive definite. If the logged cost has no term in the inputs, "
                "choose a small R and add u'Ru to the costs."
            )
        self.R, self.hidden = (R + R.T) / 2, [checks.count(width, "hidden") for width in hidden]

    def fit(self, logs: list[Log], input_limits: signals.Limits | None, seed: int) -> LatentFit:
        rng, latent = np.random.default_rng(checks.count(seed, "seed", least=0)), self.latent
        limits = signals.limits(input_limits, len(self.R), "input_limits")
        samples = tabulated(logs, self.R, rng)
        usable, needed = len(samples.with_cost(samples.training(1, 1))), samples.needed(latent)
        if usable < needed:
            raise InputError(
                f"The logs have too few samples: {usable} of {len(samples.u)} can be learned from, "
                f"and this fit needs {needed}. A sample counts if it has a cost, and it and its "
                "two neighbours have inputs and outputs. Record more or longer logs."
            )
        predictor, features = local_predictor(samples, latent), None
        if self.observer == "neural":
            features = learn_features(samples, predictor, latent, self.hidden, rng)
            samples = dataclasses.replace(samples, y=features.extended(samples.y))
            predictor = local_predictor(samples, latent)
        policy = as_latent_lqr(predictor, samples, features, logs[0], latent, limits)
        policy.model.solved()  # A model that has no stabilising gain raises here, not at first use.
        return summarised(policy, samples, predictor)
