"""A task as training sees it: a pool of episodes, and the cost that is minimised on each."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from .. import tuning
from ..design.local_design import LocalDesign, moments
from ..design.local_model import sample_episodes
from ..design.tolerance import settling
from ..model import episodes as drawing
from ..model.curvature import slope
from ..model.policy import Policy
from ..model.policy_snapshot import snapshot_of
from ..model.signals import wrap
from ..model.task import Episode, Task, first_values
from ..model.trim import Equilibrium
from ..model.user_policy import as_given
from ..runtime.arrays import Array, Scalar, cast, to_numpy
from ..runtime.jit import jit
from ..runtime.user_code.function import UserFunction
from ..runtime.user_code.snapshot import Mode
from ..simulation.program import stage_cost
from ..simulation.response import Watched
from ..simulation.rollout import Transition


class Target(NamedTuple):
    """An episode's goal, and the cost's value and slope there.

    `signals` are the `Watched` ones at the goal, and `step` is their error at the start. `own` is 1
    if that start is one of the task's, and else 0. `weight` is the episode's in the loss.
    """

    x: Array
    u: Array
    level: Array
    slope: Array
    signals: Array
    step: Array
    own: Array
    weight: Array


class TrainingProblem(eqx.Module):
    """A task whose integration is fixed, with what training has worked out about it.

    Attributes:
        to_go: the local cost-to-go of the scaled state.
        size: how far from its goal each state gets.
        tolerance, close, slack: the distances within which an episode has settled; is near enough
            for the search to stop pressing; and has arrived, given what noise and a short horizon
            leave even under the local LQR.
        tilted: whether the cost has a slope at the goal.
        loaded: whether `vary` moves the goal, as a load does.
        response: what is aimed for of the figures of `Evaluation`.
        losses: the user's further terms, each a function of the policy.
        code: the first policy's snapshot, if it has user's code. It is never run: it makes
            compiled code and checkpoints depend on that code.
    """

    task: Task
    episodes: Episode
    targets: Target
    x_scale: Float[Array, " n"]
    u_scale: Float[Array, " m"]
    to_go: Float[Array, "n n"]
    size: Float[Array, " n"]
    tolerance: Float[Array, " n"]
    close: Float[Array, " n"]
    slack: Float[Array, " n"]
    tilted: bool = eqx.field(static=True)
    loaded: bool = eqx.field(static=True, default=False)
    response: dict[str, Array] = eqx.field(default_factory=dict)
    losses: tuple[UserFunction, ...] = ()
    code: Policy | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.x_scale.dtype

    def runnable(self, policy: Policy, reverse: bool = False) -> Policy:
        """The policy as it enters a rollout. For `reverse`, see `Mode`."""
        plant, mode = self.task.plant, Mode(only=self.dtype, reverse=reverse)
        return snapshot_of(policy, len(plant.outputs), len(plant.inputs), mode)

    def user_loss(self, policy: Policy) -> Scalar:
        return sum((loss(as_given(policy), dtype=self.dtype) for loss in self.losses), 0.0)

    def error(self, x: Array, target: Target) -> Array:
        return wrap(x - target.x, self.task.plant.signals.state_angles) / self.x_scale

    def score(self, now: Transition) -> Array:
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

    def in_range(self, x: Array) -> jax.Array:
        """False once an episode has left for good. Angles may turn any number of times."""
        away, angles = jnp.abs(x - self.task.goal.x), self.task.plant.signals.state_angles
        return jnp.all(away / self.x_scale < np.where(angles, np.inf, tuning.DIVERGED))


@jit(brief=True)
def _targets(
    task: Task, episodes: Episode, goals: Equilibrium, steps: Array, size: Array
) -> Target:
    def one(episode: Episode, goal: Equilibrium) -> Target:
        plant, n = task.plant_for(episode), len(goal.x)

        def cost(point: Array) -> Array:
            x, u = point[:n], point[n:]
            return task.stage_cost(x, u, plant.measure(x, u), episode.reference)

        point = jnp.concatenate([goal.x, goal.u])
        tilt = jnp.nan_to_num(slope(cost, point, steps), posinf=0, neginf=0)
        signals = Watched(task).values(plant, goal.x, goal.u)
        step = Watched(task).errors(plant, episode.x0, goal.u, signals)
        one = jnp.ones((), step.dtype)
        return Target(goal.x, goal.u, cost(point), tilt, signals, step, one, one)

    found = jax.vmap(one)(episodes, goals)
    return found._replace(
        step=jnp.where(Watched(task).is_full(jnp.abs(found.step), size), found.step, 0)
    )


def _pool(task: Task, seed: int) -> tuple[Episode, Equilibrium]:
    """Random episodes seldom come near a corner of `vary`, where margins are least."""
    episodes, goals = sample_episodes(task, tuning.POOL, seed)
    if not task.vary:
        return episodes, goals
    ends, params = drawing.corners(task).params, jax.tree.map(np.array, episodes.params)
    for name, values in params.items():
        values[-tuning.CORNERS :] = ends[name][np.arange(tuning.CORNERS) % len(ends[name])]
    episodes = episodes._replace(params=params)
    return episodes, to_numpy(drawing.goals(task, episodes))


def problem_for(
    task: Task, design: LocalDesign, seed: int, stabilize: bool, settles: bool
) -> TrainingProblem:
    """The problem in float64, with the task's integration as it is.

    Without `stabilize` the cost stays as the user wrote it. The search presses for episodes to
    settle if that is required, as `settles` says, or if they do under the local LQR.
    """
    model, n = design.model, len(task.goal.x)
    scale = np.concatenate([model.x_scale[:n], model.u_scale])
    with jax.enable_x64(True):
        episodes, goals = _pool(task, seed)
        size, tolerance, _ = settling(task)
        targets = jax.tree.map(np.asarray, _targets(task, episodes, goals, 1e-4 * scale, size))
    near = tolerance if task.tolerance is not None else np.maximum(tolerance, tuning.CLOSE * size)
    tilted = stabilize and np.abs(targets.slope * scale).max() > 1e-6 * model.cost_scale
    to_go = design.P[:n, :n] * model.cost_scale * stabilize
    sensed = model.B @ design.K @ np.linalg.pinv(model.C)
    upset = model.process + (sensed * model.sensor) @ sensed.T
    late = moments(model.A - model.B @ design.K, model.start, upset, task.horizon * 9 // 10)[-1]
    slack = np.minimum(tuning.NOISE_DEVIATIONS * np.sqrt(np.abs(np.diag(late)[:n])), 1) * scale[:n]
    close = tolerance if settles or np.all(slack <= tolerance) else near
    slack = np.maximum(slack, near)
    return TrainingProblem(
        task,
        episodes,
        targets,
        scale[:n],
        scale[n:],
        to_go,
        size,
        tolerance,
        close,
        slack,
        bool(tilted),
    )


def fits_float32(problem: TrainingProblem, pace: float) -> bool:
    """Whether single precision resolves the task's motion and cost. It is twice as fast."""
    task, resolved = problem.task, tuning.FLOAT32_ERROR * pace * np.asarray(problem.x_scale)
    if np.any(np.finfo(np.float32).eps * np.abs(task.goal.x) > resolved):
        return False
    point = (task, problem.episodes.x0[: tuning.BATCH], task.goal.u)
    with jax.enable_x64(True):
        exact = to_numpy(first_values(*point)[::2])
    try:
        with jax.enable_x64(False):
            rounded = to_numpy(first_values(*cast(point, np.float32))[::2])
    except OverflowError:  # An integer such as 293**4.
        return False
    errors = [np.abs(a - b).max(0) for a, b in zip(exact, rounded, strict=True)]
    moved = errors[0] * (1 if task.plant.integrator is None else task.plant.dt)
    return bool(
        np.all(moved <= resolved) and errors[1] <= tuning.FLOAT32_ERROR * np.abs(exact[1]).max()
    )
