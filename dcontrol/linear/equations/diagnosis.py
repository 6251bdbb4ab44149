"""Say why a Riccati equation has no stabilising solution."""

import numpy as np
import scipy.linalg

from ...runtime.arrays import Array
from ..balancing import equilibration

_NEAR = 1e-5
"""How near the boundary a computed pole counts as on it: a triple pole is only this accurate."""


def _growth(poles: np.ndarray, discrete: bool) -> np.ndarray:
    """Positive for an unstable pole, relative to the size of the poles."""
    return np.abs(poles) - 1 if discrete else np.real(poles) / (np.abs(poles).max() + 1)


def _uncontrollable(A: Array, B: Array, poles: np.ndarray) -> complex | None:
    """One of `poles` that B cannot move, by the rank of [A - pole, B] (Hautus, 1969)."""
    for pole in poles:
        shift = pole * np.eye(len(A))
        rows, columns = equilibration(np.hstack([np.abs(A) + np.abs(shift), np.abs(B)]))
        if scipy.linalg.svdvals(np.hstack([A - shift, B]) / rows / columns)[-1] < 1e-7:
            return pole
    return None


def _name(pole: complex) -> str:
    return f"{pole.real:.4g}" if abs(pole.imag) <= _NEAR * abs(pole) else f"{pole:.4g}"


def unreachable_mode(A: Array, B: Array, discrete: bool) -> str | None:
    """The eigenvalue, as text, of a mode that is not stable and that B cannot move."""
    poles = np.linalg.eigvals(A)
    pole = _uncontrollable(A, B, poles[_growth(poles, discrete) > -_NEAR])
    return None if pole is None else _name(pole)


def why_no_solution(A: Array, B: Array, Q: Array, R: Array, S: Array, discrete: bool) -> str:
    """The cause and the next step, for an equation that the solver has refused."""
    start = "The Riccati equation has no stabilising solution: "
    if not discrete and np.linalg.matrix_rank(R) < len(R):
        return start + "R is singular, which needs infinite gain in continuous time. Add to R."
    if mode := unreachable_mode(A, B, discrete):
        return start + (
            f"(A, B) is not stabilisable. The input cannot reach the mode at {mode}, which is not "
            "stable. Add an input that acts on it, or remove it from the model."
        )
    free = np.linalg.pinv(R) @ S.T
    A, Q = A - B @ free, Q - S @ free
    poles = np.linalg.eigvals(A)
    pole = _uncontrollable(A.T, Q, poles[np.abs(_growth(poles, discrete)) < _NEAR])
    if pole is not None:
        return start + (
            f"the mode at {_name(pole)} is on the stability boundary and Q does not weight it "
            "(it is not detectable), so the optimum leaves it there. Give it a weight in Q."
        )
    return start + (
        "the optimal loop has a pole on the stability boundary, or the problem is too "
        "ill-conditioned to tell. Check that the weights are positive semidefinite, that R is not "
        "singular in a direction that B ignores, and that no mode is almost out of reach."
    )
