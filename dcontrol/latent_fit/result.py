"""What `fit_latent` returns: the policy, how well it predicts, and what is wrong with the data."""

from dataclasses import dataclass

import numpy as np

from ..policies.latent.lqr import LatentLQR
from .diagnostics import diagnosed
from .predictor import Predictor
from .samples import Samples


@dataclass(frozen=True, eq=False)
class LatentFit:
    """A policy that was learned from logs.

    The errors are mean squares on held-out samples, as shares of the variance of the cost, both
    without `u'Ru`. An error of 0 is perfect, and 1 is no better than a constant. It is NaN where
    no held-out sample lies in the model's region.

    Attributes:
        error: of the costs predicted 0 to 7 steps ahead, given the inputs.
        errors: the same for each of those steps.
        naive_error: of guessing that the cost keeps its last value.
        used: how many latent coordinates predict more than chance would.
        coverage: the share of the samples, the cheapest, that the model and its errors are for.
            It is below 1 where the plant is too nonlinear for one model.
        problems: why the policy should not be trusted, if there is a reason.
    """

    policy: LatentLQR
    error: float
    errors: np.ndarray
    naive_error: float
    used: int
    coverage: float
    problems: tuple[str, ...]

    def __repr__(self) -> str:
        latent = len(self.policy.model.A)
        lines = [
            f"LatentFit({type(self.policy.encoder).__name__}, latent={latent})",
            f"  held-out cost error: {self.error:.3g} over {len(self.errors)} steps, "
            f"{self.errors[0]:.3g} at once (an unchanged cost gives {self.naive_error:.3g})",
        ]
        if self.used < latent:
            lines.append(
                f"  {self.used} of the {latent} latent coordinates predict more than chance"
            )
        if self.coverage < 1:
            lines.append(
                f"  the model is local: it is for the cheapest {self.coverage:.0%} of samples"
            )
        return "\n".join(lines + [f"  problem: {problem}" for problem in self.problems])


def held_out_errors(samples: Samples, predictor: Predictor) -> tuple[np.ndarray, float]:
    """The error at each step that the logs reach, and that of guessing no change."""
    usable = samples.age >= max(1, predictor.observer.past)
    rows = samples.with_cost(np.flatnonzero(samples.held_out & predictor.region & usable))
    if len(rows) < 2:
        return np.full(1, np.nan), np.nan
    costs = samples.ahead(rows)[1]
    reached = np.sum(~np.isnan(costs), 0) > 1
    costs, errors = costs[:, reached], predictor.errors(samples, rows)[:, reached]
    everywhere = np.flatnonzero(predictor.region & usable)
    variance = np.nanvar(samples.ahead(everywhere)[1][:, reached], 0) + 1e-20
    naive = np.nanmean((costs - costs[:, :1]) ** 2, 0) / variance
    return np.nanmean(errors**2, 0) / variance, float(naive.mean())


def summarised(policy: LatentLQR, samples: Samples, predictor: Predictor) -> LatentFit:
    errors, naive = held_out_errors(samples, predictor)
    coverage = float(predictor.region.sum() / np.sum(samples.age >= 0))
    problems = diagnosed(policy, samples, predictor, errors[0], coverage < 1)
    used = predictor.realisation.used
    return LatentFit(policy, float(errors.mean()), errors, naive, used, coverage, tuple(problems))
