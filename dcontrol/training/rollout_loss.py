"""The rollout loss: the cost of a batch of episodes, with gradients that survive bad ones."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from .. import tuning
from ..model.policy import Policy, core_of, with_core
from ..model.task import Episode
from ..runtime import devices
from ..runtime.arrays import Array, Scalar
from ..simulation.actuator import Actuator
from ..simulation.loop import LoopState
from ..simulation.rollout import (
    Actuators,
    ExternalInputs,
    Rollout,
    Rules,
    Transition,
    closed_loops,
    noise,
)
from .problem import Target, TrainingProblem
from .response_loss import response_cost
from .sampling import Batches
from .stress import is_stressed


class Shaping(NamedTuple):
    """The typical cost of an episode, the settings that `Recipe` describes, and weights.

    `response` has one for settling and for each figure that is required. `stress` is that of the
    episodes whose actuator has a gain, or a delay of less than `line` samples.
    """

    cost: Scalar
    discount: Scalar
    settling: Scalar
    leak: Scalar
    response: dict[str, Scalar]
    stress: Scalar
    line: int


def _finite(cotangent: Array) -> Array:
    return jnp.where(jnp.isfinite(cotangent), cotangent, 0)


@jax.custom_vjp
def _guarded(u: Array) -> Array:
    """The identity, which keeps a NaN in one episode's plant out of the policy's gradient."""
    return u


_guarded.defvjp(lambda u: (u, None), lambda _, cotangent: (_finite(cotangent),))


@jax.custom_vjp
def _clipped(weights: Array, discount: Scalar, floats: list[Array]) -> list[Array]:
    """The identity on the loop's state, whose first array is x. Its cotangent is discounted, and
    scaled down once its weighted norm has grown large.

    Gradients through an unstable stretch grow exponentially, and the few episodes that have one
    would drown all others.
    """
    return floats


def _clipped_back(settings: tuple[Array, Scalar], cotangents: list[Array]) -> PyTree:
    (weights, discount), finite = settings, list(map(_finite, cotangents))
    size = jnp.sum(finite[0] ** 2 * weights)
    factor = jnp.minimum(discount, tuning.LARGEST_COTANGENT * jax.lax.rsqrt(size + 1e-30))
    return None, None, [part * factor for part in finite]


_clipped.defvjp(lambda weights, discount, floats: (floats, (weights, discount)), _clipped_back)


def rollout_loss(
    problem: TrainingProblem,
    policy: Policy,
    batch: Batches,
    actuator: Actuator | None,
    key: jax.Array,
    shaping: Shaping,
) -> tuple[Array, Array]:
    """The episodes' summed loss, in units of the typical cost; and which did not diverge."""
    task, leaky = problem.task, with_core(policy, core_of(policy).with_leak(shaping.leak))
    external = noise(task.plant, key, len(batch.episodes.x0), task.horizon, problem.dtype)
    shared = (problem, problem.runnable(leaky, reverse=True), shaping)
    rows = (batch.episodes, batch.targets, external, actuator)
    total, ends = devices.summed(_summed, shared, 1.0, *rows)
    return total, ends.ok | (False if actuator is None else is_stressed(actuator))


def _summed(
    shared: tuple[TrainingProblem, Policy, Shaping],
    shares: Array,
    episodes: Episode,
    targets: Target,
    external: ExternalInputs,
    actuator: Actuator | None,
) -> tuple[Array, Rollout]:
    problem, policy, shaping = shared
    task, actuators = problem.task, None
    if actuator is not None:
        actuators, stressed = Actuators(actuator, targets.u, shaping.line), is_stressed(actuator)
        shares = shares * jnp.where(stressed, shaping.stress, 1)
        targets = targets._replace(own=targets.own * ~stressed)

    def score(now: Transition) -> Array:
        away = jnp.sum(problem.error(now.before.plant.x, now.extra) ** 2)
        weight = shaping.settling * shaping.cost / task.horizon
        shaped = weight * jnp.log(1 + away / tuning.SETTLING_RADIUS**2)
        shaped += shaping.cost * response_cost(problem, now, shaping.response)
        return problem.score(now) + shaped

    def final(target: Target, x: Array, cost: Array) -> Array:
        error, knee, most = problem.error(x, target), tuning.TERMINAL_KNEE, tuning.EPISODE_KNEE
        to_go = error @ problem.to_go @ error / shaping.cost
        total = cost / shaping.cost + knee * jnp.log1p(to_go / knee)
        return jnp.where(total > most, most * (1 + jnp.log(jnp.maximum(total, most) / most)), total)

    # Near the goal the true cotangent is 2 P x, so it is measured by P.
    weights = problem.x_scale**2 / (1 + jnp.diag(problem.to_go) / shaping.cost)

    def at_state(state: LoopState) -> LoopState:
        floats, others = eqx.partition(state, eqx.is_inexact_array)
        leaves, structure = jax.tree.flatten(floats)
        return eqx.combine(structure.unflatten(_clipped(weights, shaping.discount, leaves)), others)

    rules = Rules(
        score, bound=problem.in_range, final=final, at_state=at_state, at_command=_guarded
    )
    settings = {
        "steps": task.horizon,
        "held": task.goal.u,
        "extra": targets,
        "actuators": actuators,
    }
    loops = closed_loops(task.varying_plant, policy, episodes, external, rules, **settings)
    return loops.weighted_sum(shares * targets.weight)
