"""The latent state: the fewest linear features that predict the cost's performance outputs.

It is a subspace method. The predictions for each horizon are the blocks of an observability matrix,
whose leading singular vectors are the state; A and B then follow by regression.
"""

from typing import NamedTuple, TypeVar

import jax
import numpy as np
import scipy.linalg
from jaxtyping import Float

from ..solvers import regression
from ..solvers.regression import coefficients, covariance, squared_norms, whitener
from .cost_model import CostModel

T = TypeVar("T", np.ndarray, jax.Array)

_LONGEST = 200
"""The most steps ahead that the cost is predicted."""

_UNKNOWNS = 2000
"""The largest dense system that is solved to refine the state."""

_CONTROLLABLE = 30.0
"""The chi^2 above which the logs show that the inputs move a mode."""


class Dynamics(NamedTuple):
    """`z' = A z + B u + drift + noise`, and the performance outputs are `F z + shift`."""

    A: np.ndarray
    B: np.ndarray
    drift: np.ndarray
    F: np.ndarray
    shift: np.ndarray
    noise: np.ndarray
    """The covariance of the noise."""

    def advance(self, z: T, u: T) -> T:
        return z @ self.A.T + u @ self.B.T + self.drift


class Realisation(NamedTuple):
    """`z = x @ slope + constant` for features x. It has mean 0 and covariance I."""

    slope: np.ndarray
    constant: np.ndarray
    dynamics: Dynamics
    weights: np.ndarray
    strengths: np.ndarray
    """How much each coordinate, and then one more, predicts, over the most that noise would."""
    evidence: np.ndarray
    """The chi^2 of each column of B."""
    stabilised: bool
    """Whether a mode seemed to grow beyond the reach of the inputs."""
    nonlinear: bool = False
    """Whether the model's errors vary with the cost, as those of a nonlinear plant do."""

    @property
    def used(self) -> int:
        """How many coordinates predict more than chance would."""
        return int(np.sum(self.strengths[:-1] > 0.5))


class _Moments:
    """The moments of one step of the logs, in white coordinates `x @ white` of the features.

    `mean` and `spread` are those of the features, the inputs, and the features one step later.
    `back @ v` predicts, from the features now, the signal that v reads off them a step later, and
    `innovation` is the covariance of what such predictions miss.
    """

    def __init__(
        self, x: np.ndarray, u: np.ndarray, after: np.ndarray, weights: np.ndarray
    ) -> None:
        d, m = x.shape[1], u.shape[1]
        mean, spread = covariance(x, u, after, weights=weights)
        self.white = whitener(spread[:d, :d])
        self.centre, self.unwhiten = mean[:d], self.white.T @ spread[:d, :d]
        into, d = scipy.linalg.block_diag(self.white, np.eye(m), self.white), self.white.shape[1]
        self.mean, self.spread = mean @ into, into.T @ spread @ into
        slope, self.innovation = _conditional(self.spread, d + m)
        self.back, self.weights, self.rows = slope[:d], weights, regression.effective_count(weights)


def _conditional(spread: np.ndarray, known: int) -> tuple[np.ndarray, np.ndarray]:
    """The slope of the other variables on the first `known`, and the residuals' covariance."""
    slope = coefficients(spread[:known, :known], spread[:known, known:])
    return slope, spread[known:, known:] - spread[known:, :known] @ slope


def realised(
    x: Float[np.ndarray, "rows d"],
    u: Float[np.ndarray, "rows m"],
    after: Float[np.ndarray, "rows d"],
    cost_model: CostModel,
    curvature: np.ndarray,
    size: int,
    weights: np.ndarray,
) -> Realisation:
    """At most `size` coordinates, from features `x`, the inputs, and the features one step later.

    Every regression spans one step, from what was known when the input was chosen. So feedback
    in the logs biases none of them. `curvature` is the precision of the cost model's slope on
    one white feature.
    """
    level, least, tries = cost_model.level(x), 10 * (x.shape[1] + 10), 1
    while True:
        found = _state(_Moments(x, u, after, weights), cost_model, curvature, size)
        if not found.slope.size:
            return found
        z, later = (features @ found.slope + found.constant for features in (x, after))
        importance = found.strengths[:-1] / found.strengths[0]
        squares = squared_norms((later - found.dynamics.advance(z, u)) * importance)
        new = regression.precision_by_level(level, squares, least)
        if tries == 3 or (new @ weights) ** 2 > 0.95 * (new @ new) * (weights @ weights):
            typical = [np.median(band) for band in np.array_split(squares[np.argsort(level)], 8)]
            return found._replace(nonlinear=bool(max(typical) > 1.3 * min(typical) + 1e-12))
        weights, tries = new, tries + 1


def _state(step: _Moments, cost_model: CostModel, curvature: np.ndarray, size: int) -> Realisation:
    d, m = len(step.back), len(cost_model.r)
    first = step.unwhiten @ cost_model.slope
    # Regress the outputs on the sample before, then that prediction on the one before, and so on.
    blocks, variance, chance, start = [first], 0.0, 1e-300, np.sum(first**2)
    while len(blocks) <= size or 0.05 * start < np.sum(blocks[-1] ** 2) < 20 * start:
        variance += abs(np.sum(blocks[-1] * (step.innovation @ blocks[-1])))
        chance += variance * d / step.rows
        blocks.append(step.back @ blocks[-1])
        if len(blocks) >= _LONGEST:
            break
    axes, sizes, _ = np.linalg.svd(np.hstack(blocks), full_matrices=False)
    n = min(size, int(np.sum(sizes > 1e-6 * sizes.max(initial=0))))
    axes = _refined(axes[:, :n], step, first, curvature)

    onto = scipy.linalg.block_diag(axes, np.eye(m), axes)
    spread, constant = onto.T @ step.spread @ onto, -step.mean[:d] @ axes
    both, residual = _conditional(spread, n + m)
    values, vectors = np.linalg.eigh(residual)
    noise = (vectors * np.maximum(values, 1e-12)) @ vectors.T
    excitation = spread[n : n + m, n : n + m] - spread[n : n + m, :n] @ spread[:n, n : n + m]
    A, B, information = both[:n].T, both[n:].T, step.rows * excitation
    drift = step.mean[d + m :] @ axes + constant - B @ step.mean[d : d + m]
    A, stabilised = _stabilised(A, B, noise, information)
    dynamics = Dynamics(A, B, drift, first.T @ axes, cost_model.outputs(step.centre), noise)
    uncertainty = np.diag(np.linalg.inv(information + 1e-9 * step.rows * np.eye(m)))
    evidence = np.sum(B * coefficients(noise, B), 0) / uncertainty
    strengths, slope = np.append(sizes, 0)[: n + 1] / np.sqrt(chance), step.white @ axes
    return Realisation(slope, constant, dynamics, step.weights, strengths, evidence, stabilised)


def _refined(
    axes: np.ndarray, step: _Moments, outputs: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """The axes V that best meet `outputs = V F'` and `back V = V A'`, by alternating least squares.

    A true state predicts itself, while the distractors that leak into the outputs by chance do not.
    Where chi^2 says that no state of this size does both, the axes stay as they are.
    """
    (d, n), V, back, chi = axes.shape, axes, step.back, np.inf
    if not 0 < axes.size <= _UNKNOWNS:
        return axes
    inputs = slice(d, len(step.spread) - d)
    shared = step.spread[:d, inputs]
    metric = step.rows * (np.eye(d) - shared @ coefficients(step.spread[inputs, inputs], shared.T))
    for _ in range(3):
        noise = V.T @ step.innovation @ V
        precision = np.linalg.inv(noise + (0.05 * abs(np.trace(noise)) / n + 1e-12) * np.eye(n))
        A, F = coefficients(V.T @ metric @ V, V.T @ metric @ back @ V).T, outputs.T @ V
        cross = np.kron(back.T @ metric, precision @ A)
        normal = np.kron(back.T @ metric @ back, precision) + np.kron(metric, A.T @ precision @ A)
        normal += np.kron(np.eye(d), F.T @ curvature @ F) - cross - cross.T
        normal += 1e-12 * np.trace(normal) / len(normal) * np.eye(len(normal))
        new = np.linalg.solve(normal, (outputs @ curvature @ F).ravel()).reshape(d, n)
        errors, off = back @ new - new @ A.T, outputs - new @ F.T
        chi = np.sum(metric @ errors * (errors @ precision)) + np.sum(off @ curvature * off)
        V = np.linalg.qr(new)[0]
    return V if chi < 3 * outputs.size + 30 else axes


def _stabilised(
    A: Float[np.ndarray, "n n"], B: np.ndarray, noise: np.ndarray, information: np.ndarray
) -> tuple[np.ndarray, bool]:
    """A, with growing modes that no input measurably moves made to decay; and if there were any.

    The Riccati gain would spend any input on such a mode, through a B that is only noise.
    """
    poles, right = np.linalg.eig(A)
    left = np.linalg.pinv(right)
    effects = left @ B
    evidence = np.abs(np.sum(effects @ information * effects.conj(), 1))
    evidence /= np.abs(np.sum(left @ noise * left.conj(), 1)) + 1e-300
    fixed = (np.abs(poles) > 0.999) & (evidence < _CONTROLLABLE)
    change = right[:, fixed] * (poles[fixed] * (0.99 / np.abs(poles[fixed]) - 1)) @ left[fixed]
    return A + np.real(change), bool(fixed.any())
