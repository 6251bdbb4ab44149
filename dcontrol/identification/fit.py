"""The prediction-error method: the parameters, noise levels and prior of a model, fitted in turn.

The parameters take Levenberg-Marquardt steps to their maximum a posteriori, the noise levels take
steps of Fisher scoring, and the prior's precisions follow the evidence (MacKay, 1992).
"""

from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree

from ..estimation.belief import Belief
from ..model.plant import Plant
from ..model.signals import wrap
from ..runtime.arrays import Array, to_numpy
from ..solvers.least_squares import levenberg_marquardt_step
from . import likelihood
from .data import Data, concatenated
from .likelihood import Errors, Noise

_WARM_UP = 15
"""The steps for which a network's weights decay towards their first values, and not to zero."""


@dataclass(frozen=True)
class Prior:
    """For the free leaves of the parameters, end to end. A `scale` of zero holds a number fixed.

    Numbers that share a `group` of zero or more share a precision, which the evidence sets.
    """

    free: tuple[bool, ...]
    centre: Float[np.ndarray, " k"]
    scale: Float[np.ndarray, " k"]
    precision: Float[np.ndarray, " k"]
    """In units of `scale`."""
    group: Int[np.ndarray, " k"]


@dataclass(frozen=True)
class Fit:
    plant: Plant
    noise: Noise
    sizes: Float[np.ndarray, " levels"]
    """Of each state and output: the noise levels stay within some decades of these."""
    prior: Prior
    learned: Bool[np.ndarray, " levels"]
    """Which noise levels are being learned."""
    steps: int = 0

    @property
    def values(self) -> np.ndarray:
        leaves = compress(jax.tree.leaves(self.plant.params), self.prior.free)
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    @property
    def offset(self) -> np.ndarray:
        """The moving numbers, from the prior's centre and in units of its scale."""
        moving = self.prior.scale > 0
        return (self.values - self.prior.centre)[moving] / self.prior.scale[moving]

    @property
    def is_process(self) -> np.ndarray:
        """Which noise levels are on the states."""
        return np.arange(len(self.sizes)) < len(self.plant.states)

    def as_params(self, values: np.ndarray, others: PyTree) -> PyTree:
        """The parameters `others`, with these values in their free leaves."""
        leaves, structure = jax.tree.flatten(others)
        for i in np.flatnonzero(self.prior.free):
            own, values = np.split(values, [np.size(leaves[i])])
            leaves[i] = own.reshape(np.shape(leaves[i]))
        return structure.unflatten(leaves)

    def with_values(self, values: np.ndarray) -> "Fit":
        params = self.as_params(values, self.plant.params)
        return replace(self, plant=replace(self.plant, params=params))

    def with_levels(self, levels: Array) -> "Fit":
        levels = np.clip(levels, np.log(1e-7 * self.sizes), np.log(3 * self.sizes))
        return replace(self, noise=self.noise._replace(levels=levels))

    def errors(self, data: Data) -> Errors:
        return concatenated(likelihood.errors(self.plant, self.noise, c) for c in data.chunks)

    def relative(self, y: Array, other: Array) -> Array:
        """`y - other`, in units of the outputs' sizes."""
        return wrap(y - other, self.plant.signals.output_angles) / self.sizes[~self.is_process]


class Quadratic(NamedTuple):
    """The negative log-likelihood near a fit, by the moving numbers in units of their scales."""

    information: np.ndarray
    gradient: np.ndarray
    weights: np.ndarray
    """Of each squared error."""
    value: float


def quadratic_model(fit: Fit, data: Data) -> Quadratic:
    moving, information, gradient, parts = fit.prior.scale > 0, 0, 0, []
    for chunk in data.chunks:
        found, J = likelihood.jacobian(fit.plant, fit.prior.free, fit.noise, chunk)
        found, J = to_numpy(found), np.asarray(J)
        J = J if moving.all() else J[:, moving]
        information += J.T @ J
        gradient += (found.error / np.sqrt(found.variance)).ravel() @ J
        parts.append(found[:2])
    error, variance = concatenated(parts)
    # Correlated errors are worth fewer independent ones: this share, for an AR(1) process.
    white, scale = error / np.sqrt(variance), fit.prior.scale[moving]
    correlation = np.clip(np.sum(white[1:] * white[:-1]) / (np.sum(white**2) + 1e-300), 0, 0.98)
    share = (1 - correlation) / (1 + correlation)
    information, gradient = share * information * np.outer(scale, scale), share * gradient * scale
    return Quadratic(information, gradient, share / variance, share * np.sum(white**2) / 2)


def _noise_step(fit: Fit, data: Data) -> tuple[Fit, float]:
    """One step of Fisher scoring on the noise levels, and about what it gains."""
    parts = [to_numpy(likelihood.noise_information(fit.plant, fit.noise, c)) for c in data.chunks]
    information, gradient = (np.sum(each, 0) for each in zip(*parts, strict=True))
    if not (np.isfinite(information).all() and np.isfinite(gradient).all()):
        return fit, 0.0
    information = information * np.outer(fit.learned, fit.learned)
    added = np.diag(1 + 0.05 * np.diag(information) + np.abs(gradient) / 2)
    step = np.clip(np.linalg.solve(information + added, -gradient * fit.learned), -0.7, 0.7)
    moved = fit.with_levels(fit.noise.levels + step)
    return moved, float(gradient @ (fit.noise.levels - moved.noise.levels) / 2)


def with_likeliest_noise(fit: Fit, data: Data) -> Fit:
    """The same model, with the noise levels under which it is likeliest."""
    relative = np.mean((fit.noise.levels - np.log(fit.sizes))[~fit.is_process])
    # From a level near zero, the likelihood has too little slope to climb.
    levels = np.maximum(fit.noise.levels, np.log(0.1 * fit.sizes) + relative)
    fit = replace(fit, learned=np.ones_like(fit.learned), noise=Noise(levels, fit.noise.prior))
    for _ in range(30):
        fit, gained = _noise_step(fit, data)
        if gained < 0.05:
            break
    return fit


def _by_evidence(fit: Fit, information: np.ndarray) -> Prior:
    """MacKay's update: a group's precision is its well-determined numbers over its squared size."""
    prior, offset, moving = fit.prior, fit.offset, fit.prior.scale > 0
    group, precision = prior.group[moving], prior.precision[moving]
    inverse = np.linalg.inv(information + np.diag(precision + 1e-12 * np.diag(information)))
    determined = np.clip(1 - precision * np.diag(inverse), 0, 1)
    wanted = (np.bincount(group + 1, determined) + 0.1) / (np.bincount(group + 1, offset**2) + 1e-9)
    wanted = np.clip(np.clip(wanted[group + 1], precision / 2, 2 * precision), 1e-2, 1e6)
    everywhere = prior.precision.copy()
    everywhere[moving] = np.where(group >= 0, wanted, precision)
    return replace(prior, precision=everywhere)


def _step(fit: Fit, data: Data, local: Quadratic, damping: float) -> tuple[Fit, float, float]:
    """One step of the parameters, if one helps; what it gains; and the next damping."""
    offset, moving = fit.offset, fit.prior.scale > 0
    precision = fit.prior.precision[moving]

    def moved(step: np.ndarray) -> Fit:
        values = fit.values
        values[moving] += step * fit.prior.scale[moving]
        return fit.with_values(values)

    @np.errstate(all="ignore")
    def decrease(step: np.ndarray) -> float:
        after = np.sum(moved(step).errors(data).error ** 2 * local.weights)
        return local.value - (after + precision @ ((offset + step) ** 2 - offset**2)) / 2

    normal = local.information + np.diag(precision), local.gradient + precision * offset
    step, gained, damping = levenberg_marquardt_step(*normal, decrease, damping)
    return moved(step), gained, damping


def optimised(fit: Fit, data: Data, iterations: int) -> Fit:
    """After up to so many steps of the parameters, and between them of the noise and the prior."""
    damping, stalled, grouped = None, 0, fit.prior.group >= 0
    for count in range(iterations):
        gained = 0.0
        if fit.learned.any() and (count < 10 or count % 2):
            fit, gained = _noise_step(fit, data)
        local = quadratic_model(fit, data)
        if not (np.isfinite(local.information).all() and np.isfinite(local.value)):
            break
        # Drawn towards zero from the start, a network would never come to affect the outputs.
        if fit.steps == _WARM_UP:
            centre = np.where(grouped, 0, fit.prior.centre)
            fit = replace(fit, prior=replace(fit.prior, centre=centre))
        fit = replace(fit, steps=fit.steps + 1)
        if grouped.any() and fit.steps > _WARM_UP and count % 2:
            fit = replace(fit, prior=_by_evidence(fit, local.information))
        damping = damping or 1e-2 * (np.diag(local.information).mean() + 1e-9)
        fit, step_gain, damping = _step(fit, data, local, damping)
        stalled = stalled + 1 if step_gain + gained < 0.02 + 2e-5 * local.value else 0
        if stalled >= 3 and not (grouped.any() and fit.steps <= _WARM_UP + 4):
            break
    return fit


def filtered_rows(data: Data) -> Array:
    """Which rows have a state that outputs have just determined."""
    return np.isfinite(data.y).any(1) & (data.age >= 3)


def likeliest(fit: Fit, data: Data, iterations: int) -> Fit:
    """The `optimised` fit, with the first state's prior as wide as the filtered states."""
    fit = optimised(fit, data, iterations)
    x, angles = fit.errors(data).x[filtered_rows(data)], fit.plant.signals.state_angles
    if not np.isfinite(x).all():
        return fit
    spread = np.maximum(x.std(0), 0.03 * fit.sizes[fit.is_process])
    prior = Belief(np.where(angles, 0, x.mean(0)), np.diag(np.where(angles, 2, spread)))
    return replace(fit, noise=fit.noise._replace(prior=prior))


def on_all_data(fit: Fit, data: Data) -> Fit:
    """With the held-out rows fitted too, and the chunks that the search did not use."""
    few = data.subset()
    fit = optimised(fit, few, 30)
    return optimised(fit, data, 6) if len(data.y) > len(few.y) else fit
