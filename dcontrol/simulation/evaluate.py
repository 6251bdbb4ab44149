"""Judge a policy on fresh episodes of a task."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .. import checks
from ..eager import default_float, precise
from ..model import episodes as drawing
from ..model.policy import as_policy
from ..model.signals import wrap
from ..model.task import Episode, Task
from .program import compile, stage_cost
from .rollout import Drive, Moment, Rollout, finite_and_bounded, noise, rollout


class Evaluation(eqx.Module):
    """The mean `cost` of an episode, and the shares that `settled` and `diverged`.

    The cost is infinite if any episode diverged.
    """

    cost: Float[Array, ""]
    settled: Float[Array, ""]
    diverged: Float[Array, ""]

    def __repr__(self) -> str:
        if jnp.ndim(self.cost) or isinstance(self.cost, jax.core.Tracer):
            return f"Evaluation({self.cost}, settled={self.settled}, diverged={self.diverged})"
        return (
            f"Evaluation(cost={self.cost:.6g}, settled={self.settled:.1%}, "
            f"diverged={self.diverged:.1%})"
        )


def settled(task: Task, x: Array, goals: Array, ok: Array, slack: Any = 0.0) -> Array:
    """Which episodes stay within tolerance, or `slack`, of their goals through the last tenth."""
    angles = task.plant.signals.state_angles[None, None]
    error = wrap(x - goals[:, None], angles)
    tolerance = task.tolerance
    if tolerance is None:
        centre = jnp.asarray(task.goal.x, x.dtype)[None, None]
        seen = jnp.where(ok[:, None, None], wrap(x - centre, angles), jnp.nan)
        rounding = 100 * jnp.finfo(x.dtype).eps * (jnp.abs(centre[0, 0]) + 1e-3)
        tolerance = 0.05 * (jnp.nanmax(seen, (0, 1)) - jnp.nanmin(seen, (0, 1))) + rounding
    tail = error[:, -(max(1, task.horizon // 10) + 1) :]
    return ok & jnp.all(jnp.abs(tail) <= jnp.maximum(tolerance, slack)[None, None], (1, 2))


def play(task: Task, policy: Any, episodes: Episode, drive: Drive, score: Any = None) -> Rollout:
    """Episodes of the task, with all their states as the records."""

    def record(now: Moment) -> Array:
        return now.after.plant.x

    result = rollout(
        task.plant,
        policy,
        episodes,
        drive,
        steps=task.horizon,
        held=task.goal.u,
        score=score or (lambda now: stage_cost(task, now)),
        record=record,
        bound=finite_and_bounded(episodes.x0),
    )
    return result._replace(records=jnp.concatenate([episodes.x0[:, None], result.records], 1))


@eqx.filter_jit
def _evaluate(task: Task, policy: Any, key: Any, count: int) -> Evaluation:
    dtype, (first, second) = default_float(), jax.random.split(key)
    episodes = drawing.draw(task, first, count, dtype)
    result = play(task, policy, episodes, noise(task.plant, second, count, task.horizon, dtype))
    at_goal = settled(task, result.records, drawing.goals(task, episodes).x, result.ok)
    cost = jnp.where(result.ok, result.total, jnp.inf).mean()
    return Evaluation(cost, at_goal.mean(dtype=dtype), (~result.ok).mean(dtype=dtype))


@precise
def evaluate(task: Task, policy: Any, *, episodes: int = 1000, seed: Any = 0) -> Evaluation:
    """Play fresh episodes, with the plant's noise and the task's `vary` and `references`."""
    count, task = checks.count(episodes, "episodes"), compile(task, policy).task
    return _evaluate(task, as_policy(policy, task.plant), jax.random.key(seed), count)
