"""The stability losses: on the true closed loop at its equilibria, and on its fast modes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import tuning
from ..analysis.linearization import LoopPoint, linearized
from ..analysis.margins.case import fast_modes
from ..analysis.margins.smooth import AtInputs
from ..linear.spectra import spectral_radius
from ..model.linearize import local_jacobians
from ..model.policy import Policy
from ..model.task import Episode, Task
from ..runtime.arrays import Array, Scalar
from ..runtime.trees import take
from .exclusion import intrusion
from .sampling import Batches


class OperatingPoints(NamedTuple):
    """Closed loops at equilibrium, one a row: the nominal one, and some at the ends of `vary`."""

    episode: Episode
    point: LoopPoint
    angles: Array
    """The frequencies at which to watch the margins, in radians a sample."""


class StabilityTargets(NamedTuple):
    """What the stability losses ask for. `decay` is the least rate of any mode, per sample."""

    points: OperatingPoints
    decay: Scalar
    margins: dict[str, Scalar]
    margin_weight: Scalar
    fast_mode_radius: Scalar | None


def stability_loss(
    task: Task, policy: Policy, targets: StabilityTargets, batch: Batches, count: Array
) -> jax.Array:
    """The loss in gradient step `count`, which takes the operating points in turn.

    For the spectral radius r it is `log(1 + max(0, 1 + log(r) / decay)^2)`: zero for a loop that
    decays that fast. The margins add their shortfalls, and a derivative term the mean and the worst
    excess of the radius of `C B K_D` at visited states.
    """
    episode, point, angles = take(targets.points, count % len(targets.points.point.vector))
    plant = task.plant_for(episode)
    loop = AtInputs.of(plant, linearized(plant, policy, episode.reference, point))
    growth = jnp.log(spectral_radius(loop.A) + 1e-9)
    loss = jnp.log1p(jnp.maximum(0, growth / targets.decay + 1) ** 2)
    if targets.margins:
        safe = loop._replace(A=jnp.where(growth < 0, loop.A, 0))
        depth = intrusion(safe, angles, plant.dt, targets.margins, task.horizon.bit_length() + 5)
        loss += targets.margin_weight * jnp.where(growth < 0, depth, 1)
    if targets.fast_mode_radius is None:
        return loss

    def radius(x: Array, u: Array) -> Scalar:
        return spectral_radius(fast_modes(policy, local_jacobians(task.plant, x, u)))

    x, u = map(jnp.asarray, batch.visited)
    radii = jnp.asarray(jax.vmap(radius)(x.at[0].set(task.goal.x), u.at[0].set(task.goal.u)))
    excess = jnp.maximum(0, radii - targets.fast_mode_radius)
    return loss + tuning.FAST_MODE_WEIGHT * (excess.mean() + excess.max())
