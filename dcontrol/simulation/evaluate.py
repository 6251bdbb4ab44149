"""Judge a policy on fresh episodes of a task."""

import functools

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..compiler.scalar import native
from ..design.tolerance import Settling, is_on_goal, settling
from ..model import episodes as drawing
from ..model.policy import Policy
from ..model.policy_snapshot import as_policy
from ..model.requirements import OF_RESPONSE, Verdict, checked, enforce, verdict
from ..model.signals import WIDE, wrap
from ..model.task import Task, check_task
from ..model.user_policy import PolicyLike
from ..runtime import checks
from ..runtime.arrays import Array
from ..runtime.jit import jit
from ..runtime.precision import default_float, precise
from .program import compile, stage_cost
from .response import step_figures
from .rollout import noise
from .simulate import Trajectory, check_size, trajectories

_SHOWN = 6

_NUDGE = 0.1
"""The share of each state's size by which a start on the goal is moved."""


class Evaluation(eqx.Module):
    """The mean `cost` of an episode, and the shares that `settled` and `diverged`.

    The cost is infinite if any episode diverged.

    Attributes:
        tolerance: how near its goal each state had to stay through the last tenth of an episode.
        offset: each state's final distance from its goal, in the episode where that is largest.
        settling_time: the seconds after which the goal's signals stayed within what `tolerance`
            allows, in the slowest episode; infinite if one ended outside.
        overshoot: how far one of those signals passed its goal, as a share of its step. It is the
            worst of the episodes whose step is at least half of the largest.
        signal_offset: the largest final error of those signals.
    """

    cost: Float[Array, ""]
    settled: Float[Array, ""]
    diverged: Float[Array, ""]
    tolerance: Float[Array, " n"]
    offset: Float[Array, " n"]
    settling_time: Float[Array, ""]
    overshoot: Float[Array, ""]
    signal_offset: Float[Array, ""]
    states: tuple[str, ...] = eqx.field(static=True)

    def figures(self) -> dict[str, float]:
        """By the keywords of `require`."""
        figures = (self.settled, self.settling_time, self.overshoot, self.signal_offset)
        return dict(zip(OF_RESPONSE, map(float, figures), strict=True))

    def verdicts(self, **required: float | None) -> list[Verdict]:
        """One for each requirement."""
        found = self.figures()
        return [verdict(k, found[k], v) for k, v in checked(required, OF_RESPONSE).items()]

    def require(
        self,
        *,
        settled: float | None = None,
        settling_time: float | None = None,
        overshoot: float | None = None,
        offset: float | None = None,
    ) -> "Evaluation":
        """Raise `MarginError` unless at least `settled` settled, and the others are at most these.

        `offset` bounds `signal_offset`. Returns itself.
        """
        given = (settled, settling_time, overshoot, offset)
        enforce(self.verdicts(**dict(zip(OF_RESPONSE, given, strict=True))))
        return self

    def __repr__(self) -> str:
        if jnp.ndim(self.cost) or isinstance(self.cost, jax.core.Tracer):
            return f"Evaluation({self.cost}, settled={self.settled}, diverged={self.diverged})"
        return (
            f"Evaluation(cost={self.cost:.6g}, settled={self.settled:.1%}, "
            f"diverged={self.diverged:.1%}, settling_time={self.settling_time:.4g}, "
            f"overshoot={self.overshoot:.1%})\n{self.final_errors()}"
        )

    def final_errors(self) -> str:
        """A line with the states that end farthest from their goals, for their tolerance."""
        offset, tolerance = np.asarray(self.offset), np.asarray(self.tolerance)
        shown = sorted(np.argsort(-np.minimum(offset, 1e300) / tolerance, kind="stable")[:_SHOWN])
        parts = (f"{self.states[i]} {offset[i]:.2g} ({tolerance[i]:.2g})" for i in shown)
        return f"Largest final error (tolerance): {', '.join(parts)}"


def settled(task: Task, x: Array, goals: Array, ok: Array, tolerance: Array) -> Array:
    """Which episodes stay within `tolerance` of their goals through the last tenth."""
    tail = x[:, -(max(1, task.horizon // 10) + 1) :]
    error = wrap(tail - goals[:, None], task.plant.signals.state_angles[None, None])
    rounding = 100 * jnp.finfo(x.dtype).eps * jnp.abs(goals[:, None])
    return ok & jnp.all(jnp.abs(error) <= tolerance[None, None] + rounding, (1, 2))


@jit
@native
def _judge(
    task: Task, policy: Policy, seed: int | Array, count: int, rule: Settling
) -> tuple[Evaluation, Trajectory, Array]:
    dtype, (first, second) = default_float(), jax.random.split(jax.random.key(seed))
    episodes = drawing.draw(task, first, count, dtype)
    external = noise(task.plant, second, count, task.horizon, dtype)
    own, resting, plant = episodes, drawing.goals(task, episodes), task.varying_plant
    goals, angles = resting.x, plant.signals.state_angles[None]
    size, tolerance = (jnp.asarray(a, dtype) for a in (rule.size, rule.tolerance))
    if rule.nudges:
        # An unstable loop stays on its goal too. The cost is still that of the task's own starts.
        push = jax.random.rademacher(jax.random.fold_in(first, 1), goals.shape, dtype) * _NUDGE
        on_goal = is_on_goal(wrap(episodes.x0 - goals, angles), size)[:, None]
        nudged = episodes._replace(x0=episodes.x0 + on_goal * push * size[None])
        episodes = jax.tree.map(lambda *both: jnp.concatenate(both), episodes, nudged)
        external = jax.tree.map(lambda a: jnp.concatenate([a, a]), external)
    score = functools.partial(stage_cost, task)
    paths, total = trajectories(plant, policy, episodes, external, task.goal.u, task.horizon, score)
    x, ok = paths.x[-count:], paths.ok[-count:]
    shares = (settled(task, x, goals, ok, tolerance), ~paths.ok[:count])
    cost = jnp.where(paths.ok, total, jnp.inf)[:count].mean()
    offset = jnp.where(ok[:, None], jnp.abs(wrap(x[:, -1] - goals, angles)), jnp.inf).max(0)
    figures = step_figures(task, own, (goals, resting.u), x, paths.u[-count:], ok, size, tolerance)
    if len(task.plant.outputs) > WIDE:  # The few run again, so that no other's outputs are kept.
        episodes, external = jax.tree.map(lambda a: a[:_SHOWN], (episodes, external))
        paths = trajectories(plant, policy, episodes, external, task.goal.u, task.horizon)[0]
    few = (a[: min(count, _SHOWN)] for a in (paths.x, paths.u, paths.y, paths.ok))
    shown = Trajectory(paths.t, *few, signals=paths.signals)
    at_goal, lost = (share.mean(dtype=dtype) for share in shares)
    return (
        Evaluation(cost, at_goal, lost, tolerance, offset, *figures, plant.states),
        shown,
        goals[:_SHOWN],
    )


@precise
def judge(
    task: Task, policy: PolicyLike, episodes: int, seed: int | Array
) -> tuple[Evaluation, Trajectory, Array]:
    """The evaluation, with a few of its episodes and their goals."""
    count = checks.count(episodes, "episodes")
    check_task(task)
    check_size(task.plant, count, task.horizon)
    policy = as_policy(policy, task.plant)
    return _judge(compile(task, policy).task, policy, checks.seed(seed), count, settling(task))


def evaluate(
    task: Task, policy: PolicyLike, *, episodes: int = 1000, seed: int | Array = 0
) -> Evaluation:
    """Play fresh episodes, with the plant's noise and the task's `vary` and `references`."""
    return judge(task, policy, episodes, seed)[0]
