"""The stability losses: on the true closed loop at its equilibria, and on its fast modes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..analysis.case import fast_modes
from ..analysis.linearized import Point, linearized
from ..analysis.margin_loss import AtInputs, shortfalls
from ..eager import Array
from ..linear.spectra import spectral_radius
from ..model.linearize import local_jacobians
from ..model.plant import Plant
from ..model.task import Episode, Task


class Resting(NamedTuple):
    """Closed loops at rest, one a row: the nominal one, then some at the ends of what varies."""

    episode: Episode
    point: Point


def loop_losses(
    task: Task, policy: Any, case: Resting, rate: Array, required: Mapping[str, Array]
) -> tuple[Array, Array]:
    """How far the slowest mode is from decaying by `rate` a sample, and the margins' shortfall.

    The first is zero for a loop that decays that fast, and grows only with the log of the lack.
    """
    plant = task.plant_for(case.episode)
    loop = AtInputs.of(plant, linearized(plant, policy, case.episode.reference, case.point))
    lack = jnp.maximum(0, jnp.log(spectral_radius(loop.A) + 1e-9) / rate + 1)
    missing = shortfalls(loop, plant.dt, required).sum() if required else jnp.zeros_like(lack)
    return jnp.log1p(lack**2), missing


def fast_mode_loss(plant: Plant, policy: Any, x: Array, u: Array, most: Array) -> Array:
    """The excess of the radius of `C B K_D` over `most`: its mean plus its worst."""

    def radius(x: Array, u: Array) -> Array:
        return spectral_radius(fast_modes(policy, local_jacobians(plant, x, u)))

    excess = jnp.maximum(0, jax.vmap(radius)(x, u) - most)
    return excess.mean() + excess.max()
