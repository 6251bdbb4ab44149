"""Judge a policy on fresh episodes of a task."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Float

from .. import checks
from ..eager import Array, default_float, jit, precise
from ..model import episodes as drawing
from ..model.signals import WIDE, wrap
from ..model.task import Task
from ..model.user_policy import as_policy
from .program import compile, stage_cost
from .rollout import noise
from .simulate import Trajectory, check_size, traced

_SHOWN = 6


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


@jit
def _judge(task: Task, policy: Any, seed: Any, count: int) -> tuple[Evaluation, Trajectory, Array]:
    dtype, (first, second) = default_float(), jax.random.split(jax.random.key(seed))
    episodes = drawing.draw(task, first, count, dtype)
    drive, goals = (
        noise(task.plant, second, count, task.horizon, dtype),
        drawing.goals(task, episodes).x,
    )
    score = functools.partial(stage_cost, task)
    paths, total = traced(task.plant, policy, episodes, drive, task.goal.u, task.horizon, score)
    shares = (settled(task, paths.x, goals, paths.ok), ~paths.ok)
    cost = jnp.where(paths.ok, total, jnp.inf).mean()
    if len(task.plant.outputs) > WIDE:  # The few run again, so that no other's outputs are kept.
        episodes, drive = jax.tree.map(lambda a: a[:_SHOWN], (episodes, drive))
        paths = traced(task.plant, policy, episodes, drive, task.goal.u, task.horizon)[0]
    few = (a[:_SHOWN] for a in (paths.x, paths.u, paths.y, paths.ok))
    shown = Trajectory(paths.t, *few, signals=paths.signals)
    return Evaluation(cost, *(share.mean(dtype=dtype) for share in shares)), shown, goals[:_SHOWN]


@precise
def judge(task: Task, policy: Any, episodes: int, seed: Any) -> tuple[Evaluation, Trajectory, Any]:
    """The evaluation, with a few of its episodes and their goals."""
    count = checks.count(episodes, "episodes")
    if isinstance(task, Task):
        check_size(task.plant, count, task.horizon)
    task = compile(task, policy).task
    return _judge(task, as_policy(policy, task.plant), checks.seed(seed), count)


def evaluate(task: Task, policy: Any, *, episodes: int = 1000, seed: Any = 0) -> Evaluation:
    """Play fresh episodes, with the plant's noise and the task's `vary` and `references`."""
    return judge(task, policy, episodes, seed)[0]
