"""Between stretches of gradient steps: judge the policy, and draw the next stretch's data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..eager import Array, jit
from ..model.task import Episode, Task
from ..policies.derivative import unwrapped
from ..policies.latent_lqr import LatentLQR
from ..simulation.evaluate import settled
from ..simulation.program import stage_cost
from ..simulation.rollout import Moment, noise, rollout
from . import prediction
from .coordinates import Trainable
from .prediction import Windows
from .problem import Problem, Target, take

STRETCH = 25
"""Gradient steps between two looks."""

BATCH = 64
_WINDOWS = 64
_JUDGED = 384
_SHAKEN = 128


class Batches(NamedTuple):
    """The data for a stretch, a row for each step. `visited` is some (x, u) along the rollouts."""

    episodes: Episode
    targets: Target
    visited: tuple[Array, Array]
    windows: Windows | None


class Look(NamedTuple):
    """How a policy does on a fixed set of episodes."""

    cost: Array
    scores: Array
    ok: Array
    settled: Array
    close: Array
    near: Array
    """The share that settled as far as noise and the horizon allow any controller to."""


@jit
def look(
    problem: Problem, trainable: Trainable, draws: Any, spread: Array
) -> tuple[Any, Look, Batches]:
    """The policy, how it does, and data from more episodes with noise on the inputs."""
    task, dtype, steps = problem.task, problem.x_scale.dtype, problem.task.horizon
    policy, latent = trainable.assemble(), trainable.actions is not None
    rows = jnp.concatenate([jnp.arange(_JUDGED), draws["shaken"]])
    episodes, targets = take((problem.episodes, problem.targets), rows)
    shake = jnp.pad(draws["shake"] * problem.u_scale[None, None], ((_JUDGED, 0), (0, 0), (0, 0)))
    drive = noise(task.plant, jax.random.key(0), len(rows), steps, dtype)
    drive = jax.tree.map(lambda a: a * draws["loudness"] if a.dtype == dtype else a, drive)

    def record(now: Moment) -> Any:
        more = (now.before.policy, unwrapped(policy).sensed(now.sample.measured)) if latent else ()
        return now.after.plant.x, now.sample.u, stage_cost(task, now), now.alive, more

    result = rollout(
        task.plant,
        policy,
        episodes,
        drive._replace(exploration=shake),
        steps=steps,
        held=task.goal.u,
        score=problem.score,
        record=record,
        extra=targets,
        bound=problem.in_range,
    )
    x, u, cost, alive, more = result.records
    x = jnp.concatenate([episodes.x0[:, None], x], 1)
    judged, shaken = slice(_JUDGED), slice(_JUDGED, None)
    ok = result.ok[judged]
    tolerances = (problem.tolerance, problem.close, jnp.maximum(problem.close, problem.slack))
    shares = (settled(task, x[judged], targets.x[judged], ok, t).mean() for t in tolerances)
    verdict = Look(
        jnp.where(alive, cost, 0)[judged].sum(1).mean(), result.total[judged], ok, *shares
    )

    x, u, cost, alive, more, reference = take((x, u, cost, alive, more, episodes.reference), shaken)
    windows = None
    if latent and steps > prediction.STEPS:
        windows = _windows(
            draws["windows"], task.goal.u, more[0], more[1], u, cost, alive, reference
        )
    place = (draws["which"], draws["when"])
    rivals = draws["rivals"]
    costly = rows[
        jnp.take_along_axis(rivals, jnp.argmax(result.total[rivals], 2)[..., None], 2)[..., 0]
    ]
    draws = draws | {"fresh": jnp.where(jnp.arange(BATCH)[None] % 4 == 1, costly, draws["fresh"])}
    episodes, targets = _starts(problem, draws, rows[shaken][place[0]], x[place], spread)
    visited = (x[place][:, :16], jnp.nan_to_num(u[place][:, :16]))
    return policy, verdict, Batches(episodes, targets, visited, windows)


def memory_needed(task: Task, policy: Any) -> float:
    """About how many bytes the records of two looks side by side take, with their copies."""
    state = jax.eval_shape(lambda: policy.init(jnp.zeros(len(task.plant.outputs))))
    core = unwrapped(policy)
    recorded = core.frame.outputs if isinstance(core, LatentLQR) else task.plant.outputs
    signals = len(task.plant.states + task.plant.inputs + recorded) + 2
    size = signals + sum(leaf.size for leaf in jax.tree.leaves(state))
    return 16.0 * size * task.horizon * (_JUDGED + _SHAKEN)


def draw(problem: Problem, rng: Any) -> dict[str, Any]:
    """The random numbers of one look. The host draws them: in XLA that is slow to compile."""
    pool, (n, m), shape = len(problem.episodes.x0), problem.sizes, (STRETCH, BATCH)
    steps = problem.task.horizon
    level = rng.uniform(0, 0.5, (_SHAKEN, 1, 1))
    return {
        "loudness": 1.0,
        "shaken": rng.integers(pool, size=_SHAKEN),
        "shake": level * rng.standard_normal((_SHAKEN, steps, m)),
        "which": rng.integers(_SHAKEN, size=shape),
        "when": (rng.random(shape) ** 2 * steps).astype(int),
        "fresh": rng.integers(pool, size=shape),
        "rivals": rng.integers(_JUDGED + _SHAKEN, size=(*shape, 12)),
        "share": rng.random((*shape, 1)),
        "jitter": rng.uniform(-1, 1, (*shape, n)),
        "windows": rng.random((STRETCH, _WINDOWS)),
    }


def _starts(problem: Problem, draws: Any, rows: Array, visited: Array, spread: Array) -> Any:
    """Half are the task's own starts, costly ones preferred. The rest lie on the way to the goal.

    A policy that never comes near the goal would otherwise never learn what to do there.
    """
    error, kind = jax.vmap(jax.vmap(problem.error)), jnp.arange(BATCH)[None] % 4
    usable = (kind == 3) & (jnp.abs(error(visited, take(problem.targets, rows))).max(2) < 4)
    rows = jnp.where(usable, rows, draws["fresh"])
    episodes, targets = take((problem.episodes, problem.targets), rows)
    away = draws["share"] * error(episodes.x0, targets) + spread * draws["jitter"]
    x0 = jnp.where(
        (kind == 2)[..., None], targets.x + away * problem.x_scale[None, None], episodes.x0
    )
    return episodes._replace(x0=jnp.where(usable[..., None], visited, x0)), targets


def _windows(
    draws: Array,
    held: Array,
    state: Any,
    y: Array,
    u: Array,
    cost: Array,
    alive: Array,
    reference: Any,
) -> Windows:
    count, length = cost.shape[0], cost.shape[1] - prediction.STEPS
    whole = alive[:, prediction.STEPS :]
    change = jnp.where(whole, jnp.abs(cost[:, prediction.STEPS :] - cost[:, :length]), 0)
    change = jnp.minimum(change, 20 * change.mean())
    chance = (whole * (change + change.mean() + 1e-30)).ravel()
    total = jnp.cumsum(chance)
    picks = jnp.minimum(jnp.searchsorted(total, draws * total[-1], side="right"), len(total) - 1)
    row, first = picks // length, picks % length
    span = (row[..., None], first[..., None] + jnp.arange(prediction.STEPS + 1)[None, None])
    sent = jnp.concatenate([jnp.broadcast_to(held, (count, 1, len(held))), u], 1)
    weight = chance.mean() / chance[picks]
    state, reference = take(state, (row, first)), take(reference, row)
    return Windows(state, y[span], sent[span], cost[span], reference, weight)
