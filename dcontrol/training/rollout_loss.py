"""The rollout loss: the cost of a batch of episodes, with gradients that survive bad ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .. import tuning
from ..model.policy import Policy, core_of, with_core
from ..model.task import Episode
from ..runtime import devices
from ..runtime.arrays import Array, Scalar
from ..simulation.rollout import ExternalInputs, Transition, noise, rollout
from .problem import Target, TrainingProblem
from .sampling import Batches


class Shaping(NamedTuple):
    """The typical cost of an episode, then the settings that `Recipe` describes."""

    cost: Scalar
    discount: Scalar
    settling: Scalar
    leak: Scalar


def _finite(cotangent: Array) -> Array:
    return jnp.where(jnp.isfinite(cotangent), cotangent, 0)


@jax.custom_vjp
def _guarded(u: tuple[Array, ...]) -> tuple[Array, ...]:
    """The identity, which keeps a NaN in one episode's plant out of the policy's gradient."""
    return u


_guarded.defvjp(lambda u: (u, None), lambda _, cotangent: (jax.tree.map(_finite, cotangent),))


def _clipped(weights: Array, discount: Array, carry: list[list[Array]]) -> list[list[Array]]:
    """Discount an episode's cotangent, and scale it down once its weighted norm has grown large.

    Gradients through an unstable stretch grow exponentially, and the few episodes that have one
    would drown all others. The last two leaves, the running cost and its flag, pass unchanged.
    """
    x = [_finite(part) for part in carry[0]]
    if len(x) == 1:
        size = jnp.sum(x[0] ** 2 * weights)
    else:
        size = sum(part**2 * weights[i] for i, part in enumerate(x))
    factor = jnp.minimum(discount, tuning.LARGEST_COTANGENT * jax.lax.rsqrt(size + 1e-30))
    return [[_finite(part) * factor for part in parts] for parts in carry[:-2]] + carry[-2:]


def rollout_losses(
    problem: TrainingProblem, policy: Policy, batch: Batches, key: jax.Array, shaping: Shaping
) -> tuple[Array, Array]:
    """The loss of each episode, in units of the typical cost; and which did not diverge."""
    task, leaky = problem.task, with_core(policy, core_of(policy).with_leak(shaping.leak))
    external = noise(task.plant, key, len(batch.episodes.x0), task.horizon, problem.dtype)
    shared = (problem, problem.runnable(leaky, reverse=True), shaping)
    return devices.sharded(_losses, shared, batch.episodes, batch.targets, external)


def _losses(
    shared: tuple[TrainingProblem, Policy, Shaping],
    episodes: Episode,
    targets: Target,
    external: ExternalInputs,
) -> tuple[Array, Array]:
    problem, policy, shaping = shared
    task = problem.task

    def score(now: Transition) -> Array:
        away = jnp.sum(problem.error(now.before.plant.x, now.extra) ** 2)
        weight = shaping.settling * shaping.cost / task.horizon
        return problem.score(now) + weight * jnp.log(1 + away / tuning.SETTLING_RADIUS**2)

    # Near the goal the true cotangent is 2 P x, so it is measured by P.
    weights = problem.x_scale**2 / (1 + jnp.diag(problem.to_go) / shaping.cost)
    result = rollout(
        task.plant,
        policy,
        episodes,
        external,
        steps=task.horizon,
        held=task.goal.u,
        score=score,
        extra=targets,
        bound=problem.in_range,
        at_command=lambda u: jnp.stack(_guarded(tuple(u))),
        backward=jax.tree_util.Partial(_clipped, weights, shaping.discount),
    )
    error = jax.vmap(problem.error)(result.last.plant.x, targets)
    to_go = jnp.einsum("bi,ij,bj->b", error, problem.to_go, error) / shaping.cost
    knee, most = tuning.TERMINAL_KNEE, tuning.EPISODE_KNEE
    total = result.total / shaping.cost + knee * jnp.log1p(to_go / knee)
    total = jnp.where(total > most, most * (1 + jnp.log(jnp.maximum(total, most) / most)), total)
    return total, result.ok
