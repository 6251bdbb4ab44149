"""Draw an epoch's data: starts for the rollout loss, and segments for the prediction losses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from .. import tuning
from ..model.task import Episode
from ..model.training_hooks import Segments
from ..runtime.arrays import Array, Scalar
from ..runtime.trees import take
from .problem import Target, TrainingProblem


class Draws(NamedTuple):
    """The random numbers of one epoch. The host draws them: in XLA that is slow to compile.

    Attributes:
        explored, exploration: the pool's episodes that run with noise on their inputs; that noise.
        episode, time: where among those to take a visited state.
        fresh, rivals: episodes of the pool; sets of validated ones, of which to take the costliest.
        share, jitter: how far along the line from the goal to a start, and how far beside it.
        noise_level: a factor on the plant's own noise.
    """

    explored: Array
    exploration: Array
    episode: Array
    time: Array
    fresh: Array
    rivals: Array
    share: Array
    jitter: Array
    segments: Array
    noise_level: Scalar = 1.0

    @staticmethod
    def of(problem: TrainingProblem, rng: np.random.Generator) -> "Draws":
        pool, steps, count = len(problem.episodes.x0), problem.task.horizon, tuning.EXPLORATION
        level, shape = (
            rng.uniform(0, tuning.EXPLORATION_NOISE, (count, 1, 1)),
            (tuning.EPOCH, tuning.BATCH),
        )
        is_stressed = np.arange(tuning.BATCH) >= tuning.BATCH - tuning.STRESSED
        return Draws(
            rng.integers(pool, size=count),
            level * rng.standard_normal((count, steps, len(problem.u_scale))),
            rng.integers(count, size=shape),
            (rng.random(shape) ** 2 * steps).astype(int),
            rng.integers(np.where(is_stressed, pool - 2 * tuning.CORNERS, 0), pool, shape),
            rng.integers(tuning.VALIDATION + count, size=(*shape, tuning.TOURNAMENT)),
            rng.random((*shape, 1)),
            rng.uniform(-1, 1, (*shape, len(problem.x_scale))),
            rng.random((tuning.EPOCH, tuning.SEGMENTS)),
        )


class Batches(NamedTuple):
    """The data for an epoch, a row for each step. `visited` is some (x, u) along the rollouts."""

    episodes: Episode
    targets: Target
    visited: tuple[Array, Array]
    segments: Segments | None


def starts(
    problem: TrainingProblem,
    draws: Draws,
    rows: Array,
    costs: Array,
    visited: Array,
    spread: Scalar,
) -> tuple[Episode, Target]:
    """A quarter each: the task's own, costly ones, ones between those and the goal, visited ones.

    A policy that never comes near the goal would otherwise never learn what to do there. `rows` are
    the pool's episodes that have just run, and `costs` what they cost.
    """
    error, kind = jax.vmap(jax.vmap(problem.error)), jnp.arange(tuning.BATCH)[None] % 4
    winners = jnp.take_along_axis(draws.rivals, jnp.argmax(costs[draws.rivals], 2)[..., None], 2)
    sources = rows[tuning.VALIDATION + draws.episode]
    distance = jnp.abs(error(visited, take(problem.targets, sources))).max(2)
    usable = (kind == 3) & (distance < tuning.FARTHEST_START)
    picks = jnp.where(usable, sources, jnp.where(kind == 1, rows[winners[..., 0]], draws.fresh))
    episodes, targets = take((problem.episodes, problem.targets), picks)
    away = draws.share * error(episodes.x0, targets) + spread * draws.jitter
    between = targets.x + away * problem.x_scale[None, None]
    x0 = jnp.where((kind == 2)[..., None], between, episodes.x0)
    if problem.loaded:  # Large starts would drown the cost of a load, and weaken the integral.
        weight = jnp.where(kind == 2, 1 / (draws.share[..., 0] ** 2 + tuning.LOAD_SHARE**2), 1)
        targets = targets._replace(weight=weight / weight.mean())
    targets = targets._replace(own=targets.own * ~(usable | (kind == 2)))
    return episodes._replace(x0=jnp.where(usable[..., None], visited, x0)), targets


def segments(
    draws: Array,
    state: PyTree,
    y: Array,
    sent: Array,
    cost: Array,
    alive: Array,
    reference: Array | None,
) -> Segments:
    """Importance sampling, by how much the cost changes. Row k of `sent` precedes output k."""
    steps = tuning.SEGMENT_LENGTH
    length, whole = cost.shape[1] - steps, alive[:, steps:]
    change = jnp.where(whole, jnp.abs(cost[:, steps:] - cost[:, :length]), 0)
    change = jnp.minimum(change, tuning.SEGMENT_PREFERENCE * change.mean())
    chance = (whole * (change + change.mean() + 1e-30)).ravel()
    total = jnp.cumsum(chance)
    picks = jnp.minimum(jnp.searchsorted(total, draws * total[-1], side="right"), len(total) - 1)
    row, first = picks // length, picks % length
    span = (row[..., None], first[..., None] + jnp.arange(steps + 1)[None, None])
    y, sent, cost = (jnp.asarray(a)[span] for a in (y, sent, cost))
    weight = chance.mean() / chance[picks]
    return Segments(take(state, (row, first)), y, sent, cost, take(reference, row), weight)
