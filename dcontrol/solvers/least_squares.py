"""Nonlinear least squares in NumPy, for callers that supply their own derivatives.

SciPy's `least_squares` and optimistix's solvers factor the whole Jacobian of one fixed objective.
A fit to logs has only the sum of J'J over its chunks, and changes its weights between steps.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from ..runtime.arrays import Array


def levenberg_marquardt_step(
    curvature: Float[np.ndarray, "n n"],
    gradient: Float[np.ndarray, " n"],
    decrease: Callable[[np.ndarray], float],
    damping: float,
) -> tuple[Float[np.ndarray, " n"], float, float]:
    """Solve `(J'J + damping I) step = -J'r`, raising the damping until `decrease(step)` > 0.

    Returns the step, its decrease, and the next damping by the rule of Nielsen (1999). The first
    two are zero if no step helps. The objective's unit is that of a log-likelihood.
    """
    for _ in range(8):
        damping = max(damping, 1e-13 * np.trace(curvature))
        step = np.linalg.solve(curvature + damping * np.eye(len(gradient)), -gradient)
        actual, expected = decrease(step), float(step @ (damping * step - gradient)) / 2
        if actual > 0:
            return step, actual, damping * max(0.2, 1 - (2 * min(actual / expected, 1) - 1) ** 3)
        if expected < 1e-3:
            break
        damping *= 4
    return np.zeros_like(gradient), 0.0, damping


def gauss_newton(
    linearised: Callable[[np.ndarray], tuple[Array, Array]],
    x: Float[np.ndarray, " n"],
    steps: int,
    cutoff: float = 1e-15,
) -> Float[np.ndarray, " n"]:
    """Undamped steps of least norm on a residual r, where `linearised(x)` gives (r, J).

    x stays as it is along singular values of J below `cutoff` times the largest.
    """
    for _ in range(steps):
        residual, J = linearised(x)
        step = np.linalg.pinv(np.nan_to_num(J, posinf=0, neginf=0), cutoff) @ residual
        x = x - step if np.isfinite(step).all() else x
    return x
