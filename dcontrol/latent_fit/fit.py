"""Learn a latent LQR from logged inputs, outputs and costs."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..linear import matrices
from ..model import signals
from ..model.log import as_logs
from ..runtime import checks
from ..runtime.arrays import is_eager
from .assemble import as_latent_lqr
from .locality import fitted
from .network import learn_features, with_features
from .result import LatentFit, reported
from .samples import tabulated


def fit_latent(
    logs: Any,
    *,
    latent: int,
    R: Any,
    seed: int = 0,
    observer: str = "linear",
    input_limits: Any = None,
    hidden: Sequence[int] = (64, 64),
) -> LatentFit:
    """A `LatentLQR` whose model predicts the logged costs. It needs no plant and no states.

    The model is `z' = A z + B u` with the cost `z'Qz + u'Ru`, around the equilibrium of least
    cost, which it finds. Each of the result's `problems` is also given as a warning.

    Args:
        logs: one `Log` or several, with costs. They may be recorded under feedback, if noise was
            added to the inputs. NaN marks what is missing.
        latent: the size of z. Coordinates that nothing needs stay at zero.
        R: the weight on the inputs in the logged cost: a matrix, its diagonal, or one number.
        observer: "linear", or "neural" for outputs that are a nonlinear function of the state.
        input_limits: `(low, high)`, which the policy keeps to.
        hidden: the widths of the neural observer's hidden layers.
    """
    fit = quiet_fit(logs, latent, R, seed, observer, input_limits, hidden)
    for problem in fit.problems:
        warnings.warn(problem, stacklevel=2)
    return fit


def quiet_fit(
    logs: Any, latent: int, R: Any, seed: int, observer: str, limits: Any, hidden: Sequence[int]
) -> LatentFit:
    if not is_eager():
        raise InputError("`fit_latent` cannot run under jit, vmap or grad.")
    logs = as_logs(logs)
    m, rng = len(logs[0].inputs), np.random.default_rng(checks.count(seed, "seed", least=0))
    R, widths = check_settings(m, latent, R, observer, hidden)
    limits = signals.limits(limits, m, "input_limits")
    samples, units = tabulated(logs, R, rng)
    usable, needed = len(samples.priced(samples.training(1, 1))), samples.needed(latent)
    if usable < needed:
        raise InputError(
            f"The logs have too few samples: {usable} of {len(samples.u)} can be learned from, and "
            f"this fit needs {needed}. A sample counts if it has a cost, and it and its two "
            "neighbours have inputs and outputs. Record more or longer logs."
        )
    local, features = fitted(samples, latent), None
    if observer == "neural":
        features = learn_features(samples, local.estimate, latent, widths, rng)
        samples = with_features(samples, features)
        local = fitted(samples, latent)
    policy = as_latent_lqr(
        local.estimate, samples, units, features, log=logs[0], latent=latent, limits=limits
    )
    policy.model.solved()  # A model that has no stabilising gain raises here, not at first use.
    return reported(policy, samples, local)


def check_settings(
    inputs: int, latent: int, R: Any, observer: str, hidden: Sequence[int]
) -> tuple[np.ndarray, tuple[int, ...]]:
    """R as a matrix, and the widths."""
    checks.count(latent, "latent")
    checks.known([observer], ("linear", "neural"), "observer")
    if not isinstance(hidden, Sequence) or not hidden:
        raise InputError(f"`hidden` must list the widths of one or more layers, not {hidden!r}.")
    R = checks.real(R, "R")
    R = matrices.weight(np.diag(checks.for_each(R, inputs, "R")) if R.ndim < 2 else R, "R", inputs)
    size = np.sqrt(np.abs(np.diag(R))) + 1e-150
    if np.linalg.eigvalsh(R / np.outer(size, size)).min() <= 1e-12:
        raise InputError(
            "`R` must be positive definite. If the logged cost has no term in the inputs, choose "
            "a small R and add u'Ru to the costs."
        )
    return (R + R.T) / 2, tuple(checks.count(width, "hidden") for width in hidden)
