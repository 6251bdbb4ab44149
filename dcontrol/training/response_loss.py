"""Costs for each sample that make a response settle in time, without overshoot or offset."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from .. import tuning
from ..runtime.arrays import Array, Scalar
from ..simulation.response import Watched
from ..simulation.rollout import Transition
from .problem import TrainingProblem


def response_cost(
    problem: TrainingProblem, now: Transition, weights: Mapping[str, Scalar]
) -> Scalar:
    """Over an episode that misses a figure by its own size, it sums to about its weight."""
    task, target, aims, x = problem.task, now.extra, problem.response, now.after.plant.x
    watched, time = Watched(task), (now.k + 1).astype(x.dtype)
    is_late = time >= 0.9 * task.horizon

    def outside(share: Array) -> Array:
        return jnp.log(1 + jnp.maximum(0, jnp.abs(share) - tuning.INSIDE_BAND)).sum()

    away = problem.error(x, target) * (problem.x_scale / problem.close)
    total = weights["settled"] * is_late * outside(away)
    if aims.keys() - {"settled"}:
        error = watched.errors(task.plant_for(now.episode), x, now.sample.u, target.signals)
        bands = watched.bands(problem.tolerance)
        if "settling_time" in aims:
            is_due = (time + 1) * task.plant.dt >= aims["settling_time"]
            total += weights["settling_time"] * is_due * outside(error / bands)
        if "offset" in aims:
            share = error * jnp.isfinite(bands) / (aims["offset"] + 1e-12)
            total += weights["offset"] * is_late * outside(share)
        if "overshoot" in aims:
            past = -error / jnp.where(target.step == 0, jnp.inf, target.step)
            past = jnp.where(watched.angles & (jnp.abs(error) > np.pi / 2), 0, past)
            total += weights["overshoot"] * outside(
                jnp.maximum(past, 0) / (aims["overshoot"] + 1e-3)
            )
    return target.own * total * 10 / task.horizon
