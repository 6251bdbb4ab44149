"""Between epochs: judge the policy on fixed episodes, and draw the next epoch's data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .. import tuning
from ..compiler.scalar import native
from ..model.policy import Policy
from ..model.task import Task
from ..model.training_hooks import Parametrization
from ..runtime.arrays import Array, Scalar
from ..runtime.jit import jit
from ..runtime.trees import take
from ..simulation.evaluate import settled
from ..simulation.program import stage_cost
from ..simulation.response import step_figures
from ..simulation.rollout import Rules, Transition, noise, rollout
from . import sampling
from .problem import TrainingProblem
from .sampling import Batches, Draws


class Validation(NamedTuple):
    """How a policy does. `settled` to `limited` are shares of episodes: see `TrainingProblem`."""

    cost: Array
    scores: Array
    ok: Array
    user_loss: Scalar
    settled: Array
    close: Array
    arrived: Array
    limited: Array
    """Those in which an input reached a limit."""
    response: dict[str, Array]
    """The figures of `Evaluation`, if any is required."""


@jit
@native
def validate(
    problem: TrainingProblem, parameters: Parametrization, draws: Draws, spread: Scalar
) -> tuple[Policy, Validation, Batches]:
    """The policy, how it does, and data from more episodes with noise on their inputs."""
    task, dtype, steps = problem.task, problem.dtype, problem.task.horizon
    policy, count = parameters.assembled(), tuning.VALIDATION
    rows = jnp.concatenate([jnp.arange(count), draws.explored])
    episodes, targets = take((problem.episodes, problem.targets), rows)
    exploration = jnp.pad(
        draws.exploration * problem.u_scale[None, None], ((count, 0), (0, 0), (0, 0))
    )
    external = noise(task.plant, jax.random.key(0), len(rows), steps, dtype)
    external = jax.tree.map(lambda a: a * draws.noise_level if a.dtype == dtype else a, external)

    def record(now: Transition) -> PyTree:
        own = parameters.recorded(now.before.policy, now.sample.measured)
        return now.after.plant.x, now.sample.u, stage_cost(task, now), now.alive, own

    result = rollout(
        task.varying_plant,
        problem.runnable(policy),
        episodes,
        external._replace(exploration=exploration),
        Rules(problem.score, record, problem.in_range),
        steps=steps,
        held=task.goal.u,
        extra=targets,
    )
    x, u, cost, alive, own = result.records
    x, ok = jnp.concatenate([episodes.x0[:, None], x], 1), result.ok[:count]
    tolerances = (problem.tolerance, problem.close, problem.slack)
    within = [settled(task, x[:count], targets.x[:count], ok, t) for t in tolerances]
    shares = [each.mean() for each in within]
    low, high = (limit.astype(dtype)[None, None] for limit in task.plant.input_limits)
    shares.append(((u <= low) | (u >= high))[:count].any((1, 2)).mean())
    response = {}
    if problem.response:
        judged = take((episodes, (targets.x, targets.u), x, u), slice(count))
        response = step_figures(task, *judged, ok, problem.size, problem.tolerance)._asdict() | {
            "settled": shares[0]
        }
    mean = jnp.where(alive, cost, 0)[:count].sum(1).mean()
    first = (mean, result.total[:count], ok, problem.user_loss(policy))
    validation = Validation._make((*first, *shares, response))

    explored = take((x, u, cost, alive, own, episodes.reference), slice(count, None))
    (x, u, cost, alive, own, reference), segments = explored, None
    if parameters.model is not None and steps > tuning.SEGMENT_LENGTH:
        sent = jnp.concatenate([jnp.broadcast_to(task.goal.u, u[:, :1].shape), u], 1)
        segments = sampling.segments(draws.segments, own[0], own[1], sent, cost, alive, reference)
    x, u = take((x, jnp.nan_to_num(u)), (draws.episode, draws.time))
    # An episode that arrives but is slow to close in costs little, yet needs the most work.
    slow = jnp.pad(within[2] & ~within[1], (0, len(rows) - count))
    costs = jnp.where(slow, jnp.inf, result.total)
    episodes, targets = sampling.starts(problem, draws, rows, costs, x, spread)
    visited = (x[:, : tuning.FAST_MODE_POINTS], u[:, : tuning.FAST_MODE_POINTS])
    return policy, validation, Batches(episodes, targets, visited, segments)


def memory_needed(task: Task, policy: Policy, parameters: Parametrization) -> float:
    """About how many bytes the records of two validations side by side take, with their copies."""
    y = jax.ShapeDtypeStruct((len(task.plant.outputs),), jnp.float32)
    own = jax.eval_shape(lambda y: parameters.recorded(policy.init(y), y), y)
    size = (
        len(task.plant.states + task.plant.inputs) + 2 + sum(a.size for a in jax.tree.leaves(own))
    )
    return 16.0 * size * task.horizon * (tuning.VALIDATION + tuning.EXPLORATION)
