"""Maximum a posteriori parameters by Levenberg-Marquardt, in turn with the noise and the prior."""

import dataclasses
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from ..estimation.belief import Belief
from ..model.plant import Plant
from ..model.signals import wrap
from ..runtime.arrays import to_numpy
from . import likelihood
from .data import Chunk, Data
from .likelihood import Errors, Noise

_PATIENCE = 15


@dataclass(frozen=True)
class Prior:
    """For the free leaves of the parameters, end to end. A `scale` of zero holds a number fixed.

    Numbers that share a `group` of zero or more share a precision, which the evidence sets.
    """

    free: tuple[bool, ...]
    centre: np.ndarray
    scale: np.ndarray
    precision: np.ndarray
    """In units of `scale`."""
    group: np.ndarray


@dataclass(frozen=True)
class Fit:
    plant: Plant
    noise: Noise
    sizes: np.ndarray
    """Of each state and output: the noise levels stay within some decades of these."""
    prior: Prior
    learned: np.ndarray
    """Which noise levels are being learned."""
    steps: int = 0

    @property
    def values(self) -> np.ndarray:
        pairs = zip(jax.tree.leaves(self.plant.params), self.prior.free, strict=True)
        return np.concatenate([np.ravel(leaf) for leaf, free in pairs if free])

    @property
    def offset(self) -> np.ndarray:
        """The moving numbers, from the prior's centre and in units of its scale."""
        moving = self.prior.scale > 0
        return (self.values - self.prior.centre)[moving] / self.prior.scale[moving]

    def as_params(self, values: np.ndarray) -> Any:
        """The parameters, with these values in their free leaves."""
        leaves, structure = jax.tree.flatten(self.plant.params)
        for i in np.flatnonzero(self.prior.free):
            own, values = np.split(values, [np.size(leaves[i])])
            leaves[i] = own.reshape(np.shape(leaves[i]))
        return structure.unflatten(leaves)

    def with_values(self, values: np.ndarray) -> "Fit":
        return replace(self, plant=dataclasses.replace(self.plant, params=self.as_params(values)))

    def with_levels(self, levels: np.ndarray) -> "Fit":
        levels = np.clip(levels, np.log(1e-7 * self.sizes), np.log(3 * self.sizes))
        return replace(self, noise=self.noise._replace(levels=levels))

    def errors(self, data: Data) -> Errors:
        """On all chunks, end to end."""
        parts = [to_numpy(likelihood.errors(self.plant, self.noise, c)) for c in data.chunks]
        return Errors(*map(np.concatenate, zip(*parts, strict=True)))

    def relative(self, y: np.ndarray, other: np.ndarray) -> np.ndarray:
        """`y - other`, in units of the outputs' sizes."""
        return wrap(y - other, self.plant.signals.output_angles) / self.sizes[-y.shape[1] :]

    def growth(self, data: Data) -> float:
        """The largest Lyapunov exponent along the filtered states, for each sample."""
        first = data.sample(1)
        slopes = self.errors(first).A[np.isfinite(first.joined("y")).any(1)]
        change, total = np.random.default_rng(0).normal(size=slopes.shape[1]), 0.0
        for A in slopes:
            change = A @ change
            total += np.log(size := np.linalg.norm(change) + 1e-300)
            change /= size
        return float(total / max(len(slopes), 100))

    def with_states(self, x: np.ndarray) -> "Fit":
        """With the first state's prior as wide as these states."""
        angles = self.plant.signals.state_angles
        spread = np.maximum(x.std(0), 0.03 * self.sizes[: len(angles)])
        prior = Belief(np.where(angles, 0, x.mean(0)), np.diag(np.where(angles, 2, spread)))
        return replace(self, noise=self.noise._replace(prior=prior))


@dataclass(frozen=True)
class Quadratic:
    """The negative log-likelihood near a fit, by the moving numbers in units of their scales."""

    information: np.ndarray
    gradient: np.ndarray
    weights: np.ndarray
    """Of each squared error."""
    value: float

    @staticmethod
    def at(fit: Fit, data: Data) -> "Quadratic":
        moving = fit.prior.scale > 0
        information, gradient, parts = 0, 0, []
        for chunk in data.chunks:
            found, J = likelihood.slopes(fit.plant, fit.prior.free, fit.noise, chunk)
            found, J = to_numpy(found), np.asarray(J)
            J = J if moving.all() else J[:, moving]
            information += J.T @ J
            gradient += (found.error / np.sqrt(found.variance)).ravel() @ J
            parts.append(found[:2])
        error, variance = map(np.concatenate, zip(*parts, strict=True))
        share, scale = 1 / _alike(error / np.sqrt(variance)), fit.prior.scale[moving]
        return Quadratic(
            share * information * np.outer(scale, scale),
            share * gradient * scale,
            share / variance,
            share * float(np.sum(error**2 / variance)) / 2,
        )


def _alike(whitened: np.ndarray) -> float:
    """How many errors in a row count as one, as they are correlated. It is 1 for a right model."""
    likeness = np.sum(whitened[1:] * whitened[:-1]) / (np.sum(whitened**2) + 1e-300)
    likeness = float(np.clip(likeness, 0, 0.98))
    return (1 + likeness) / (1 - likeness)


def noise_step(fit: Fit, data: Data) -> tuple[Fit, float]:
    """One step of Fisher scoring on the noise levels, and about what it gains."""
    parts = [to_numpy(likelihood.noise_slopes(fit.plant, fit.noise, c)) for c in data.chunks]
    information, gradient = (sum(each) for each in zip(*parts, strict=True))
    if not (np.isfinite(information).all() and np.isfinite(gradient).all()):
        return fit, 0.0
    information = information * np.outer(fit.learned, fit.learned)
    added = np.diag(1 + 0.05 * np.diag(information) + np.abs(gradient) / 2)
    step = np.clip(np.linalg.solve(information + added, -gradient * fit.learned), -0.7, 0.7)
    moved = fit.with_levels(fit.noise.levels + step)
    return moved, float(gradient @ (fit.noise.levels - moved.noise.levels) / 2)


def _by_evidence(prior: Prior, offset: np.ndarray, information: np.ndarray) -> Prior:
    """MacKay's update: a group's precision is its well-determined numbers over its squared size."""
    moving = prior.scale > 0
    group, precision = prior.group[moving], prior.precision[moving]
    inverse = np.linalg.inv(information + np.diag(precision + 1e-12 * np.diag(information)))
    determined = np.clip(1 - precision * np.diag(inverse), 0, 1)
    wanted = (np.bincount(group + 1, determined) + 0.1) / (np.bincount(group + 1, offset**2) + 1e-9)
    wanted = np.clip(np.clip(wanted[group + 1], precision / 2, 2 * precision), 1e-2, 1e6)
    everywhere = prior.precision.copy()
    everywhere[moving] = np.where(group >= 0, wanted, precision)
    return replace(prior, precision=everywhere)


def _step(fit: Fit, data: Data, local: Quadratic, damping: float) -> tuple[Fit, float, float]:
    """One step of Levenberg-Marquardt, if one helps; what it gains; and the next damping."""
    prior, offset = fit.prior, fit.offset
    moving = prior.scale > 0
    precision = prior.precision[moving]
    gradient, before = local.gradient + precision * offset, local.value + precision @ offset**2 / 2
    for _ in range(8):
        damping = max(damping, 1e-13 * np.trace(local.information))
        step = np.linalg.solve(local.information + np.diag(precision + damping), -gradient)
        values = fit.values
        values[moving] += step * prior.scale[moving]
        trial = fit.with_values(values)
        with np.errstate(all="ignore"):
            after = np.sum(trial.errors(data).error ** 2 * local.weights) / 2
        actual = before - after - precision @ (offset + step) ** 2 / 2
        expected = step @ (damping * step - gradient) / 2
        if actual > 0:
            return trial, actual, damping * max(0.2, 1 - (2 * min(actual / expected, 1) - 1) ** 3)
        if expected < 1e-3:
            break
        damping *= 4
    return fit, 0.0, damping


def descend(fit: Fit, data: Data, iterations: int) -> Fit:
    """Up to so many steps of the parameters, and between them of the noise and the prior."""
    damping, quiet, grouped = None, 0, fit.prior.group >= 0
    for count in range(iterations):
        gained = 0.0
        if fit.learned.any() and (count < 10 or count % 2):
            fit, gained = noise_step(fit, data)
        local = Quadratic.at(fit, data)
        if not (np.isfinite(local.information).all() and np.isfinite(local.value)):
            break
        # A network's weights are held near their first values until it has found some use. Drawn
        # towards zero from the start, it would stay silent.
        if fit.steps == _PATIENCE:
            centre = np.where(grouped, 0, fit.prior.centre)
            fit = replace(fit, prior=replace(fit.prior, centre=centre))
        fit = replace(fit, steps=fit.steps + 1)
        if grouped.any() and fit.steps > _PATIENCE and count % 2:
            fit = replace(fit, prior=_by_evidence(fit.prior, fit.offset, local.information))
        damping = damping or 1e-2 * (np.diag(local.information).mean() + 1e-9)
        fit, step_gain, damping = _step(fit, data, local, damping)
        quiet = quiet + 1 if step_gain + gained < 0.02 + 2e-5 * local.value else 0
        if quiet >= 3 and not (grouped.any() and fit.steps <= _PATIENCE + 4):
            break
    return fit


def misses(fit: Fit, data: Data, span: float = np.inf) -> np.ndarray:
    """The errors on held-out rows, of free runs that see 10 outputs again after each `span`."""

    def hidden(chunk: Chunk) -> np.ndarray:
        return (chunk.left_out >= 0) & (np.maximum(chunk.left_out, 0) % (span + 10) < span)

    expected, y = fit.errors(data.hiding(hidden)).expected, data.joined("y")
    with np.errstate(all="ignore"):
        error = np.nan_to_num(wrap(expected - y, fit.plant.signals.output_angles), nan=np.inf)
    asked = np.concatenate([hidden(chunk) for chunk in data.chunks])
    return np.where(asked[:, None] & np.isfinite(y), error, np.nan)


def score(fit: Fit, data: Data) -> float:
    """The mean logarithm of the held-out error, over outputs and over short and long runs.

    Errors past an output's own size count alike, so a chaotic plant is judged by its short runs.
    """
    size, total = fit.sizes[len(fit.plant.states) :], 0.0
    for span, weight in ((5, 0.25), (25, 0.25), (np.inf, 0.5)):
        error = np.minimum(np.abs(misses(fit, data, span)) / size, 3)
        seen = ~np.isnan(error)
        mean = np.sum(np.where(seen, error, 0) ** 2, 0) / np.maximum(seen.sum(0), 1)
        total += weight * float(np.mean(np.log(1 / (1 / (mean + 1e-16) + 4)))) / 2
    return total
