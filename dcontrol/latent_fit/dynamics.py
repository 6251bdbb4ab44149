"""The latent state: the fewest linear features that predict the cost's root, however far ahead."""

from typing import NamedTuple

import numpy as np
import scipy.linalg

from ..solvers.regression import covariance, effective_count, precision_by_level, solved, whitener
from .root import Root

_LONGEST = 200
"""The most steps ahead that the root is predicted."""

_UNKNOWNS = 2000
"""The largest dense system that is solved to polish the state."""

_MOVED = 30.0
"""The chi^2 above which the logs show that the inputs move a mode."""


class Dynamics(NamedTuple):
    """`z' = A z + B u + drift + noise`, and the cost's root is `F z + shift`."""

    A: np.ndarray
    B: np.ndarray
    drift: np.ndarray
    F: np.ndarray
    shift: np.ndarray
    noise: np.ndarray
    """The covariance of the noise."""

    def advance(self, z: np.ndarray, u: np.ndarray) -> np.ndarray:
        return z @ self.A.T + u @ self.B.T + self.drift


class Found(NamedTuple):
    """`z = x @ slope + constant` for features x. It has mean 0 and covariance I."""

    slope: np.ndarray
    constant: np.ndarray
    dynamics: Dynamics
    weights: np.ndarray
    strengths: np.ndarray
    """How much each coordinate, and then one more, predicts, over the most that noise would."""
    evidence: np.ndarray
    """The chi^2 of each column of B."""
    tamed: bool
    """Whether a mode seemed to grow beyond the reach of the inputs."""
    curved: bool
    """Whether the model's errors vary with the cost, as those of a nonlinear plant do."""


class _Step(NamedTuple):
    """One step of the logs, seen in white coordinates `x @ white` of the features."""

    centre: np.ndarray
    """The mean of the features as given."""
    mean: np.ndarray
    spread: np.ndarray
    """The moments of the white features, the inputs, and the white features one step later."""
    white: np.ndarray
    colour: np.ndarray
    back: np.ndarray
    """`back @ v` predicts, from the features now, the signal that v reads off them a step later."""
    surprise: np.ndarray
    """The covariance of what such predictions miss."""
    rows: float
    """How many rows of equal weight the moments are worth."""


def find_state(
    x: np.ndarray,
    u: np.ndarray,
    after: np.ndarray,
    root: Root,
    curvature: np.ndarray,
    size: int,
    weights: np.ndarray,
) -> Found:
    """At most `size` coordinates, from features `x`, the inputs, and the features one step later.

    Every regression spans one step, from what was known when the input was chosen. So feedback
    in the logs biases none of them. `curvature` is the precision of the root's slope on one
    white feature.
    """
    level, least = root.level(x), 10 * (x.shape[1] + 10)
    tries = 0
    while True:
        found, tries = (
            _state(_step(x, u, after, weights), root, curvature, size, weights),
            tries + 1,
        )
        if not found.slope.size:
            return found
        z, later = (features @ found.slope + found.constant for features in (x, after))
        missed = (later - found.dynamics.advance(z, u)) * found.strengths[:-1] / found.strengths[0]
        squares = np.einsum("ij,ij->i", missed, missed)
        new = precision_by_level(level, squares, least)
        if tries == 3 or (new @ weights) ** 2 > 0.95 * (new @ new) * (weights @ weights):
            typical = [np.median(band) for band in np.array_split(squares[np.argsort(level)], 8)]
            return found._replace(curved=bool(max(typical) > 1.3 * min(typical) + 1e-12))
        weights = new


def _step(x: np.ndarray, u: np.ndarray, after: np.ndarray, weights: np.ndarray) -> _Step:
    d, m = x.shape[1], u.shape[1]
    mean, spread = covariance([x, u, after], weights)
    white = whitener(spread[:d, :d])
    colour, into = white.T @ spread[:d, :d], scipy.linalg.block_diag(white, np.eye(m), white)
    spread, d = into.T @ spread @ into, white.shape[1]
    now, later = slice(0, d + m), slice(d + m, None)
    slope = solved(spread[now, now], spread[now, later])
    surprise = spread[later, later] - spread[later, now] @ slope
    centre, count = mean[: len(white)], effective_count(weights)
    return _Step(centre, mean @ into, spread, white, colour, slope[:d], surprise, count)


def _state(step: _Step, root: Root, curvature: np.ndarray, size: int, weights: np.ndarray) -> Found:
    d, m = len(step.back), len(root.tilt)
    first = step.colour @ root.slope
    # Regress the root on the sample before, then that prediction on the one before, and so on.
    blocks, missed, chance, start = [first], 0.0, 1e-300, np.sum(first**2)
    while len(blocks) <= size or 0.05 * start < np.sum(blocks[-1] ** 2) < 20 * start:
        missed += abs(np.sum(blocks[-1] * (step.surprise @ blocks[-1])))
        chance += missed * d / step.rows
        blocks.append(step.back @ blocks[-1])
        if len(blocks) >= _LONGEST:
            break
    axes, sizes, _ = np.linalg.svd(np.hstack(blocks), full_matrices=False)
    n = min(size, int(np.sum(sizes > 1e-6 * sizes.max(initial=0))))
    axes = _polished(axes[:, :n], step, first, curvature)

    onto = scipy.linalg.block_diag(axes, np.eye(m), axes)
    spread, constant = onto.T @ step.spread @ onto, -step.mean[:d] @ axes
    now, later = slice(0, n + m), slice(n + m, None)
    both = solved(spread[now, now], spread[now, later]).T
    values, vectors = np.linalg.eigh(spread[later, later] - both @ spread[now, later])
    noise = (vectors * np.maximum(values, 1e-12)) @ vectors.T
    fresh = spread[n : n + m, n : n + m] - spread[n : n + m, :n] @ spread[:n, n : n + m]
    A, B, information = both[:, :n], both[:, n:], step.rows * fresh
    drift = step.mean[d + m :] @ axes + constant - B @ step.mean[d : d + m]
    shift = root.signals(step.centre)
    A, tamed = _tamed(A, B, noise, information)
    dynamics = Dynamics(A, B, drift, first.T @ axes, shift, noise)
    uncertainty = np.diag(np.linalg.inv(information + 1e-9 * step.rows * np.eye(m)))
    evidence = np.sum(B * solved(noise, B), 0) / uncertainty
    strengths = np.append(sizes, 0)[: n + 1] / np.sqrt(chance)
    return Found(step.white @ axes, constant, dynamics, weights, strengths, evidence, tamed, False)


def _polished(axes: np.ndarray, step: _Step, root: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """The axes V that best meet both `root = V F'` and `back V = V A'`, each by its precision.

    A true state predicts itself, while the distractors that leak into the root by chance do not.
    Where chi^2 says that no state of this size does both, the axes stay as they are.
    """
    (d, n), V, back, chi = axes.shape, axes, step.back, np.inf
    if not 0 < axes.size <= _UNKNOWNS:
        return axes
    inputs = slice(d, len(step.spread) - d)
    shared = step.spread[:d, inputs]
    metric = step.rows * (np.eye(d) - shared @ solved(step.spread[inputs, inputs], shared.T))
    for _ in range(3):
        noise = V.T @ step.surprise @ V
        precision = np.linalg.inv(noise + (0.05 * abs(np.trace(noise)) / n + 1e-12) * np.eye(n))
        A, F = solved(V.T @ metric @ V, V.T @ metric @ back @ V).T, root.T @ V
        cross = np.kron(back.T @ metric, precision @ A)
        normal = np.kron(back.T @ metric @ back, precision) + np.kron(metric, A.T @ precision @ A)
        normal += np.kron(np.eye(d), F.T @ curvature @ F) - cross - cross.T
        normal += 1e-12 * np.trace(normal) / len(normal) * np.eye(len(normal))
        new = np.linalg.solve(normal, (root @ curvature @ F).ravel()).reshape(d, n)
        unforeseen, off = back @ new - new @ A.T, root - new @ F.T
        chi = np.sum(metric @ unforeseen * (unforeseen @ precision)) + np.sum(off @ curvature * off)
        V = np.linalg.qr(new)[0]
    return V if chi < 3 * root.size + 30 else axes


def _tamed(
    A: np.ndarray, B: np.ndarray, noise: np.ndarray, information: np.ndarray
) -> tuple[np.ndarray, bool]:
    """A, with growing modes that no input measurably moves made to decay; and if there were any.

    The Riccati gain would spend any input on such a mode, through a B that is only noise.
    """
    poles, right = np.linalg.eig(A)
    left = np.linalg.pinv(right)
    effects = left @ B
    moved = np.abs(np.sum(effects @ information * effects.conj(), 1))
    moved /= np.abs(np.sum(left @ noise * left.conj(), 1)) + 1e-300
    wild = (np.abs(poles) > 0.999) & (moved < _MOVED)
    change = right[:, wild] * (poles[wild] * (0.99 / np.abs(poles[wild]) - 1)) @ left[wild]
    return A + np.real(change), bool(wild.any())
