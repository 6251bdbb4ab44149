"""The latent state: the fewest linear features that predict the cost's root, however far ahead."""

from typing import NamedTuple

import numpy as np

from .regression import covariance, effective_count, precision_by_level, solved, whitener
from .root import Root

_LONGEST = 200
"""The most steps ahead that the root is predicted."""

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
    """How much each coordinate predicts, over what a fit to noise would."""
    evidence: float
    """The chi^2 of B, in the direction of the inputs for which it is least."""


def find_state(
    x: np.ndarray, u: np.ndarray, after: np.ndarray, root: Root, size: int, weights: np.ndarray
) -> Found:
    """At most `size` coordinates, from features `x`, the inputs, and the features one step later.

    Every regression spans one step, from what was known when the input was chosen. So feedback
    in the logs biases none of them.
    """
    level, least = root.level(x), 10 * (x.shape[1] + 10)
    for _ in range(3):
        found, used = _weighted(x, u, after, root, size, weights), weights
        if not found.slope.size:
            break
        z, later = (features @ found.slope + found.constant for features in (x, after))
        missed = (later - found.dynamics.advance(z, u)) * found.strengths / found.strengths[0]
        weights = precision_by_level(level, np.einsum("ij,ij->i", missed, missed), least)
        if (weights @ used) ** 2 > 0.95 * (weights @ weights) * (used @ used):
            break
    return found  # pyright: ignore[reportPossiblyUnboundVariable]


def _weighted(
    x: np.ndarray, u: np.ndarray, after: np.ndarray, root: Root, size: int, weights: np.ndarray
) -> Found:
    d, m, count = x.shape[1], u.shape[1], effective_count(weights)
    mean, spread = covariance(np.hstack([x, u, after]), weights)
    now, later = slice(0, d + m), slice(d + m, None)
    white = whitener(spread[:d, :d])
    colour = white.T @ spread[:d, :d]
    explain = whitener(spread[now, now])
    cross = explain.T @ spread[now, later]

    # Regress the root on the last sample, then that prediction on the sample before, and so on.
    blocks, slope, surprise, chance = [colour @ root.slope], root.slope, 0.0, 1e-300
    first = np.sum(blocks[0] ** 2)
    while len(blocks) < _LONGEST and slope.size:
        explained = cross @ slope
        surprise += max(np.sum(slope * (spread[later, later] @ slope)) - np.sum(explained**2), 0)
        chance += surprise * d / count
        slope = (explain @ explained)[:d]
        blocks.append(colour @ slope)
        if len(blocks) > size and not 0.05 * first < np.sum(blocks[-1] ** 2) < 20 * first:
            break
    axes, sizes, _ = np.linalg.svd(np.hstack(blocks), full_matrices=False)
    size = min(size, int(np.sum(sizes > 1e-6 * sizes.max(initial=0))))
    slope = white @ axes[:, :size]

    onto = np.zeros((len(spread), 2 * size + m))
    onto[:d, :size], onto[d : d + m, size:-size or None] = slope, np.eye(m)
    onto[later, size + m :] = slope
    constant = -mean[:d] @ slope
    centre = mean @ onto + np.concatenate([constant, np.zeros(m), constant])
    A, B, drift, noise, information = _stepped(centre, onto.T @ spread @ onto, size, count)
    F = blocks[0].T @ axes[:, :size]
    dynamics = Dynamics(_tamed(A, B, noise, information), B, drift, F, root.signals(mean[:d]), noise)
    seen = np.linalg.eigvals(information @ B.T @ solved(noise, B)).real.min() if size else 0.0
    return Found(slope, constant, dynamics, weights, sizes[:size] / np.sqrt(chance), float(seen))


def _stepped(mean: np.ndarray, spread: np.ndarray, n: int, count: float) -> tuple[np.ndarray, ...]:
    """A, B, the drift, the noise and what the logs say of B, from the moments of (z, u, z')."""
    cut = len(mean) - n
    both = solved(spread[:cut, :cut], spread[:cut, cut:]).T
    noise = spread[cut:, cut:] - both @ spread[:cut, cut:]
    values, vectors = np.linalg.eigh(noise)
    noise = (vectors * np.maximum(values, 1e-12)) @ vectors.T
    fresh = spread[n:cut, n:cut] - spread[n:cut, :n] @ spread[:n, n:cut]
    return both[:, :n], both[:, n:], mean[cut:] - both @ mean[:cut], noise, count * fresh


def _tamed(A: np.ndarray, B: np.ndarray, noise: np.ndarray, information: np.ndarray) -> np.ndarray:
    """A, with each growing mode that the inputs do not measurably move made to decay.

    The Riccati gain would spend any input on such a mode, through a B that is only noise.
    """
    poles, right = np.linalg.eig(A)
    change = np.zeros_like(right)
    for pole, column, row in zip(poles, right.T, np.linalg.pinv(right), strict=True):
        effect = row @ B
        moved = np.abs(effect @ information @ effect.conj()) / np.abs(row @ noise @ row.conj())
        if abs(pole) > 0.999 and moved < _MOVED:
            change += pole * (0.99 / abs(pole) - 1) * np.outer(column, row)
    return A + change.real
