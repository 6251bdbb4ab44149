"""Reasons not to trust a policy that was learned from logs, each with the next step."""

from collections.abc import Iterator

import numpy as np

from ..policies.latent.lqr import LatentLQR
from ..solvers.regression import coefficients, covariance, precision_by_level, squared_norms
from .predictor import Predictor
from .samples import Samples

_EXCITATION = 1e-4
"""The least share of an input's variance that must not follow from what came before it."""

_EVIDENCE = 100.0
"""The chi^2 of B below which it is uncertain by more than a tenth."""


def diagnosed(
    policy: LatentLQR, samples: Samples, predictor: Predictor, error: float, is_local: bool
) -> Iterator[str]:
    """`error` is that of the present cost, on held-out rows."""
    found, names = predictor.realisation, np.array(policy.scaling.inputs)
    if dependent := names[_excitation(samples, predictor) < _EXCITATION].tolist():
        yield (
            f"The logs excite the plant too little through {', '.join(dependent)}: that input "
            "follows from the outputs and the other or earlier inputs, so its own effect cannot be "
            "told apart. Record again with independent noise added to each input."
        )
    elif found.used and (weak := names[found.evidence < _EVIDENCE].tolist()):
        yield (
            f"The logs excite the plant too little through {', '.join(weak)}: its effect on the "
            "cost hardly stands out from the noise. Record with larger inputs or for longer, or "
            "leave out an input that does nothing."
        )
    if not found.used:
        yield (
            "The latent state has collapsed: nothing in the outputs predicts the cost. Check that "
            "row k holds the cost of y[k] and u[k], and that the outputs show what is costly."
        )
    elif error > 0.9:
        yield (
            f"The model hardly predicts held-out costs: its error is {error:.2g} of their "
            'variance. Try more samples, a larger `latent`, or observer="neural".'
        )
    elif not is_local and found.strengths[-1] > max(1, 0.15 * found.strengths[0]):
        yield "A further latent coordinate would predict the cost better. Try a larger `latent`."
    if not dependent and (factor := _input_weight(samples, predictor)) is not None:
        yield (
            f"The logged costs weigh the inputs about {factor:.2g} times as much as `R` does. "
            "Pass the R that is in the logged cost, or add the difference to the costs."
        )
    low, high = policy.limits
    if beyond := names[(policy.goal.u < low) | (policy.goal.u > high)].tolist():
        yield f"The cheapest equilibrium needs {', '.join(beyond)} beyond `input_limits`."


def _input_weight(samples: Samples, predictor: Predictor) -> float | None:
    """The factor on `u'Ru` that the costs ask for, if it is clearly not 1."""
    rows = samples.with_cost(predictor.rows)
    u, errors = samples.u[rows], predictor.errors(samples, rows)[:, 0]
    level = squared_norms(predictor.z[rows] @ predictor.observer.dynamics.F.T)
    weights = precision_by_level(level, errors**2, len(rows) // 4)
    table = np.column_stack([np.einsum("ij,ij->i", u @ samples.R, u), errors])
    (size, cross), (_, variance) = covariance(table, weights=weights)[1]
    clear = cross**2 > max(0.01, 100 / len(rows)) * size * variance and abs(cross) > 0.3 * size
    return float(1 - cross / size) if clear else None


def _excitation(samples: Samples, predictor: Predictor) -> np.ndarray:
    """For each input, the share of its variance that the recent past and the others leave open."""
    rows, m = predictor.rows, samples.u.shape[1]
    past = int(min(samples.age[rows].min(), predictor.z.shape[1]))
    spread = covariance(samples.u[rows], predictor.z[rows], samples.window(past, rows))[1]
    shares = np.empty(m)
    for i in range(m):
        others = np.arange(len(spread)) != i
        explained = spread[i, others] @ coefficients(spread[others][:, others], spread[others, i])
        shares[i] = 1 - explained / spread[i, i] if spread[i, i] > 0 else 0
    return shares
