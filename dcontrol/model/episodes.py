"""Batches of episodes, and the goal of each."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.scalar import native
from ..errors import InputError
from ..runtime.jit import jit
from ..runtime.trees import chosen
from .task import Episode, Task
from .trim import Equilibrium, equilibrium

MOST_CORNERS = 64


@jit(brief=True)
@native
def draw(task: Task, key: jax.Array, count: int, dtype: np.dtype | type) -> Episode:
    """`count` random episodes."""
    return jax.vmap(lambda key: task.draw(key, dtype))(jax.random.split(key, count))


def goal_moves(task: Task) -> bool:
    return bool(task.vary) or ranges(task)[0] > 0


@jit(brief=True)
def goals(task: Task, episodes: Episode) -> Equilibrium:
    """The goal of each episode, which its parameters and its reference move."""
    dtype, count = episodes.x0.dtype, len(episodes.x0)
    x, u, y = (jnp.asarray(a, dtype) for a in (task.goal.x, task.goal.u, task.goal.y))
    nominal = Equilibrium(x, u, y, jnp.asarray(task.goal.ok))
    if task.tracked is None:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), nominal)
    rows = jnp.asarray(task.tracked, dtype)

    def one(episode: Episode) -> Equilibrium:
        wanted = jnp.concatenate([x, u, y if episode.reference is None else episode.reference])
        found = equilibrium(task.plant_for(episode), jnp.concatenate([x, u]), rows, rows @ wanted)
        return chosen(found.ok, found, Equilibrium(x, u, y, jnp.array(False)))

    return jax.vmap(one)(episodes)


def ranges(task: Task) -> tuple[int, Callable[[np.ndarray], Episode]]:
    """How many numbers vary, and the episode with each of them at a share of its range."""

    def end(name: str) -> Episode:
        reference = None if task.references is None else getattr(task.references, name)
        params = {key: getattr(value, name) for key, value in task.vary.items()}
        return Episode(task.goal.x, params, reference)

    leaves, structure = jax.tree.flatten(end("low"))
    cuts = np.cumsum([np.size(leaf) for leaf in leaves])[:-1]
    low, high = (np.hstack([np.ravel(a) for a in jax.tree.leaves(end(e))]) for e in ("low", "high"))

    def episode_at(shares: np.ndarray) -> Episode:
        point = low.copy()
        point[high > low] += shares * (high - low)[high > low]
        parts = zip(np.split(point, cuts), leaves, strict=True)
        return structure.unflatten([part.reshape(np.shape(leaf)) for part, leaf in parts])

    return int(np.sum(high > low)), episode_at


def corner_shares(axes: int) -> np.ndarray:
    """The corners of the unit cube; a sample of them if they are many."""
    if 2**axes <= MOST_CORNERS:
        return np.array(list(itertools.product((0.0, 1.0), repeat=axes)))
    picks = np.random.default_rng(0).integers(0, 2, (MOST_CORNERS, axes)).astype(float)
    picks[:2] = np.array([[0], [1]])
    return picks


def corners(task: Task) -> Episode:
    """Episodes at the goal, with `vary` and `references` at their ends."""
    axes, episode_at = ranges(task)
    return jax.tree.map(lambda *rows: np.stack(rows), *map(episode_at, corner_shares(axes)))


def require_goal(task: Task) -> None:
    """Raise unless the task has a goal that its input can hold."""
    if not task.goal.ok:
        raise InputError(
            "The default `goal`, x = 0, cannot be held by any input within the limits. Give the "
            "task a `goal`, such as {state name: value}. For a task that has no equilibrium, "
            "train with stabilize=False."
        )
