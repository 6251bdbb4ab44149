"""How far from its goal a plant is linear, limits aside."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.scalar import native
from ..model.task import Episode, Task
from ..runtime.arrays import Array
from ..runtime.jit import jit
from .local_model import EPISODES, LocalModel, sample_episodes

_SIZES = 2.0 ** np.arange(-8, 2)
_BENT, _STRAIGHT = 0.2, 0.01
"""The relative errors of a straight line beyond which it is wrong, and below which it is right."""


@jit(brief=True)
@native
def _values(task: Task, episodes: Episode, points: Array) -> Array:
    def one(episode: Episode, point: Array) -> Array:
        plant, (x, u) = task.plant_for(episode), jnp.split(point, [len(episode.x0)])
        return jnp.concatenate([plant.drift(x, u) * plant.dt, plant.measure(x, u)])

    return jax.vmap(one)(episodes, points)


def linear_range(task: Task, model: LocalModel) -> float:
    """In units of the signals' scales. It is infinite if the plant is linear at twice those."""
    (episodes, goals), n, count = sample_episodes(task, EPISODES), len(task.goal.x), 24
    scale, sizes = np.r_[model.x_scale[:n], model.u_scale], np.r_[0, _SIZES]
    moves = np.random.default_rng(0).uniform(-1, 1, (count, len(scale))) * scale
    points = np.hstack([goals.x, goals.u])[None, :count] + sizes[:, None, None] * moves[None]
    rows = jax.tree.map(lambda a: a[np.arange(len(sizes) * count) % count], episodes)
    values = np.asarray(_values(task, rows, points.reshape(-1, len(scale))))
    values = values.reshape(len(sizes), count, -1) / np.r_[scale[:n], model.y_scale]
    with np.errstate(all="ignore"):
        slopes = (values[1:] - values[0]) / _SIZES[:, None, None]
        error, size = (np.sqrt(np.mean(a**2, 1)) for a in (slopes[2:] - slopes[:-2], slopes[2:]))
        # A state that hardly moves is judged by the speed of the others.
        size[:, :n] += 0.1 * np.median(size[:, :n], 1, keepdims=True)
        size[:, n:] += 0.3  # And an output that is flat at the goal, by its scale.
        bend = np.max(error / (size + 1e-12), 1)
    if np.all(bend <= _STRAIGHT):
        return math.inf
    return float(_SIZES[2:][~(bend <= _BENT)].min(initial=2 * _SIZES[-1]) / 2)
