"""A task as training sees it: a pool of episodes, and the cost that is minimised on each."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..design.local_design import LocalDesign, moments
from ..design.local_model import sample_episodes
from ..design.tolerance import settling
from ..eager import Array, brief_jit, cast, to_numpy
from ..model.curvature import slope
from ..model.signals import wrap
from ..model.task import Episode, Task, first_values
from ..simulation.program import stage_cost
from ..simulation.rollout import Moment

_POOL = 2048
_CLOSE = 0.1


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda a: a[index], tree)


class Target(NamedTuple):
    """An episode's goal, and the cost's value and slope there."""

    x: Array
    u: Array
    level: Array
    slope: Array


class Problem(eqx.Module):
    """`task` has its integration fixed. `to_go` is the local cost-to-go of the scaled state."""

    task: Task
    episodes: Episode
    targets: Target
    x_scale: Array
    u_scale: Array
    to_go: Array
    tolerance: Array
    close: Array
    """Near enough for the search to stop pressing. Any nearer is for the cost to decide."""
    slack: Array
    """How far from the goal noise and a short horizon leave even the local LQR."""
    tilted: bool = eqx.field(static=True)

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.x_scale), len(self.u_scale)

    def error(self, x: Array, target: Target) -> Array:
        return wrap(x - target.x, self.task.plant.signals.state_angles) / self.x_scale

    def score(self, now: Moment) -> Array:
        """The stage cost, less its value and slope at the goal.

        A cost such as u'u is least at u = 0, not at the input that holds the goal. Left in, its
        slope would pay the policy to settle beside the goal.
        """
        target = now.extra
        cost = stage_cost(self.task, now) - target.level
        if not self.tilted:
            return cost
        away = self.error(now.before.plant.x, target) * self.x_scale
        return cost - target.slope @ jnp.concatenate([away, now.sample.u - target.u])

    def in_range(self, x: Array) -> Array:
        """False once an episode has left for good. Angles may turn any number of times."""
        away = jnp.abs(x - self.task.goal.x) / self.x_scale
        return jnp.all(away < np.where(self.task.plant.signals.state_angles, np.inf, 300))


@brief_jit
def _targets(task: Task, episodes: Episode, goals: Any, steps: Array) -> Target:
    def one(episode: Episode, goal: Any) -> Target:
        plant, n = task.plant_for(episode), len(goal.x)

        def cost(point: Array) -> Array:
            x, u = point[:n], point[n:]
            return task.stage_cost(x, u, plant.measure(x, u), episode.reference)

        point = jnp.concatenate([goal.x, goal.u])
        tilt = jnp.nan_to_num(slope(cost, point, steps), posinf=0, neginf=0)
        return Target(goal.x, goal.u, cost(point), tilt)

    return jax.vmap(one)(episodes, goals)


def problem_for(task: Task, design: LocalDesign, seed: int, stabilize: bool) -> Problem:
    """The problem in float64. Without `stabilize` the cost stays as the user wrote it."""
    model, n = design.model, len(task.goal.x)
    scale = np.concatenate([model.x_scale[:n], model.u_scale])
    with jax.enable_x64(True):
        episodes, goals = sample_episodes(task, _POOL, seed)
        size, tolerance, _ = settling(task)
        targets = jax.tree.map(np.asarray, _targets(task, episodes, goals, 1e-4 * scale))
    close = tolerance if task.tolerance is not None else np.maximum(tolerance, _CLOSE * size)
    tilted = stabilize and np.abs(targets.slope * scale).max() > 1e-6 * model.cost_scale
    to_go = design.P[:n, :n] * model.cost_scale * stabilize
    sensed = model.B @ design.K @ np.linalg.pinv(model.C)
    upset = model.process + (sensed * model.sensor) @ sensed.T
    late = moments(model.A - model.B @ design.K, model.start, upset, task.horizon * 9 // 10)[-1]
    slack = np.minimum(4 * np.sqrt(np.abs(np.diag(late)[:n])), 1) * scale[:n]
    return Problem(
        task, episodes, targets, scale[:n], scale[n:], to_go, tolerance, close, slack, bool(tilted)
    )


def fits_float32(problem: Problem, pace: float) -> bool:
    """Whether single precision resolves the task's motion and cost. It is twice as fast."""
    task, scale = problem.task, np.asarray(problem.x_scale)
    if np.any(np.finfo(np.float32).eps * np.abs(task.goal.x) > 1e-3 * pace * scale):
        return False
    point = (task, problem.episodes.x0[:64], task.goal.u)
    with jax.enable_x64(True):
        exact = to_numpy(first_values(*point)[::2])
    try:
        with jax.enable_x64(False):
            rounded = to_numpy(first_values(*cast(point, np.float32))[::2])
    except OverflowError:  # An integer such as 293**4.
        return False
    errors = [np.abs(a - b).max(0) for a, b in zip(exact, rounded, strict=True)]
    moved = errors[0] * (1 if task.plant.integrator is None else task.plant.dt)
    return bool(np.all(moved <= 1e-3 * pace * scale) and errors[1] <= 1e-3 * np.abs(exact[1]).max())
