"""Batches of episodes, and the goal of each."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError
from ..runtime.jit import jit
from .task import Episode, Task
from .trim import Equilibrium, equilibrium

MOST_CORNERS = 64


@jit(brief=True)
def draw(task: Task, key: Any, count: int, dtype: Any) -> Episode:
    """`count` random episodes."""
    return jax.vmap(lambda key: task.draw(key, dtype))(jax.random.split(key, count))


def goal_moves(task: Task) -> bool:
    low, high, _ = spans(task)
    return bool(np.any(high > low))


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
        return jax.tree.map(lambda a, b: jnp.where(found.ok, a, b), found, unheld)

    unheld = Equilibrium(x, u, y, jnp.array(False))
    return jax.vmap(one)(episodes)


def spans(task: Task) -> tuple[np.ndarray, np.ndarray, Any]:
    """The ends of all that varies, as vectors, and the map from such a vector to an episode."""

    def end(name: str) -> Episode:
        reference = None if task.references is None else getattr(task.references, name)
        params = {key: getattr(value, name) for key, value in task.vary.items()}
        return Episode(task.goal.x, params, reference)

    leaves, structure = jax.tree.flatten(end("low"))
    cuts = np.cumsum([np.size(leaf) for leaf in leaves])[:-1]

    def episode_at(point: np.ndarray) -> Episode:
        parts = zip(np.split(point, cuts), leaves, strict=True)
        return structure.unflatten([part.reshape(np.shape(leaf)) for part, leaf in parts])

    low, high = (np.hstack([np.ravel(a) for a in jax.tree.leaves(end(e))]) for e in ("low", "high"))
    return low, high, episode_at


def corner_shares(axes: int) -> np.ndarray:
    """The corners of the unit cube; a sample of them if they are many."""
    if 2**axes <= MOST_CORNERS:
        return np.array(list(itertools.product((0.0, 1.0), repeat=axes)))
    picks = np.random.default_rng(0).integers(0, 2, (MOST_CORNERS, axes)).astype(float)
    picks[:2] = np.array([[0], [1]])
    return picks


def corners(task: Task) -> Episode:
    """Episodes at the goal, with `vary` and `references` at their ends."""
    low, high, unravel = spans(task)
    free = np.flatnonzero(high > low)
    picks = corner_shares(len(free))
    points = np.tile(low, (len(picks), 1))
    points[:, free] += picks * (high - low)[free]
    return jax.tree.map(lambda *rows: np.stack(rows), *map(unravel, points))


def require_goal(task: Task) -> None:
    """Raise unless the task has a goal that its input can hold."""
    if not task.goal.ok:
        raise InputError(
            "The default `goal`, x = 0, cannot be held by any input within the limits. Give the "
            "task a `goal`, such as {state name: value}. For a task that has no equilibrium, "
            "train with stabilize=False."
        )
