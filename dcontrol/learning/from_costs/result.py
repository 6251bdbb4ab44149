"""What `fit_latent` returns: the policy, how well it predicts, and what is wrong with the data."""

from dataclasses import dataclass

import numpy as np

from ...policies.latent_lqr import LatentLQR
from .locality import Local
from .regression import covariance, solved
from .samples import Samples

_FRESH = 1e-4
"""The least share of an input's variance that must not follow from what came before it."""

_EVIDENCE = 100.0
"""The chi^2 of B below which it is uncertain by more than a tenth."""


@dataclass(frozen=True, eq=False)
class LatentFit:
    """A policy that was learned from logs.

    The errors are mean squares on held-out samples, as shares of the variance of the cost, both
    without `u'Ru`. An error of 0 is perfect, and 1 is no better than a constant.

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
            lines.append(f"  the latent state collapsed to {self.used} of its {latent} coordinates")
        if self.coverage < 1:
            lines.append(f"  the model is local: it is for the cheapest {self.coverage:.0%} of samples")
        return "\n".join(lines + [f"  problem: {problem}" for problem in self.problems])


def held_out_errors(samples: Samples, local: Local) -> tuple[np.ndarray, float]:
    """The error at each step that the logs reach, and that of guessing no change."""
    settled = samples.age >= max(1, local.estimate.observer.past)
    rows = samples.priced(np.flatnonzero(samples.held_out & local.inside & settled))
    if len(rows) < 2:
        return np.full(1, np.nan), np.nan
    costs = samples.ahead(rows)[1]
    reached, variance = ~np.isnan(costs).all(0), np.nanvar(costs) + 1e-300
    missed = local.estimate.missed(samples, rows)[:, reached]
    naive = np.nanmean((costs - costs[:, :1]) ** 2)
    return np.nanmean(missed**2, 0) / variance, float(naive / variance)


def reported(policy: LatentLQR, samples: Samples, local: Local) -> LatentFit:
    errors, naive = held_out_errors(samples, local)
    found, problems = local.estimate.found, []
    used, names = int(np.sum(found.strengths > 1)), np.array(policy.frame.inputs)
    if stale := names[_fresh_shares(samples, local) < _FRESH].tolist():
        problems.append(
            f"The logs excite the plant too little: {', '.join(stale)} follows from the outputs "
            "and the other or earlier inputs, so its own effect cannot be told apart. Record "
            "again with independent noise added to each input."
        )
    elif used and found.evidence < _EVIDENCE:
        problems.append(
            "The logs excite the plant too little: the effect of an input on the cost hardly "
            "stands out from the noise. Record with larger inputs or for longer, or leave out an "
            "input that does nothing."
        )
    if not used:
        problems.append(
            "The latent state has collapsed: nothing in the outputs predicts the cost. Check that "
            "row k holds the cost of y[k] and u[k], and that the outputs show what is costly."
        )
    elif errors[0] > 0.9:
        problems.append(
            f"The model hardly predicts held-out costs: its error is {errors[0]:.2g} of their "
            'variance. Check `R`, or try more samples, a larger `latent` or observer="neural".'
        )
    low, high = policy.limits
    if beyond := names[(policy.goal.u < low) | (policy.goal.u > high)].tolist():
        problems.append(f"The cheapest equilibrium needs {', '.join(beyond)} beyond its limits.")
    coverage = float(local.inside.sum() / np.sum(samples.age >= 0))
    return LatentFit(policy, float(errors.mean()), errors, naive, used, coverage, tuple(problems))


def _fresh_shares(samples: Samples, local: Local) -> np.ndarray:
    """For each input, the share of its variance that the recent past and the others leave open."""
    estimate, m = local.estimate, samples.u.shape[1]
    rows = estimate.rows
    past = int(min(samples.age[rows].min(), estimate.z.shape[1]))
    table = np.hstack([samples.u[rows], estimate.z[rows], samples.window(past, rows)])
    spread, shares = covariance(table, np.ones(len(rows)))[1], np.empty(m)
    for i in range(m):
        others = np.arange(len(spread)) != i
        explained = spread[i, others] @ solved(spread[others][:, others], spread[others, i])
        shares[i] = 1 - explained / spread[i, i] if spread[i, i] > 0 else 0
    return shares
