"""The compiled cost of a task, and its gradient."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, PyTree

from ..errors import InputError
from ..model.policy import Policy, has_user_code
from ..model.policy_snapshot import as_policy
from ..model.task import Episode, Task, check_task
from ..model.user_policy import PolicyLike
from ..runtime import checks, cores, devices
from ..runtime.arrays import Array, ArrayLike, is_eager
from ..runtime.jit import Flat, jit
from ..runtime.precision import default_float, precise
from ..runtime.trees import like
from ..runtime.user_code.snapshot import Mode
from . import loop
from .calibrate import calibrated
from .rollout import ExternalInputs, Transition, noise, rollout

_TILE = 128
"""Episodes that run together on a CPU: enough to fill its vectors, few enough for its cache."""

_WORTH_A_THREAD = 5e6
"""Roughly how many operations outweigh handing a share of them to another thread."""


def stage_cost(task: Task, now: Transition) -> Array:
    return task.stage_cost(now.before.plant.x, now.sample.u, now.sample.output, now.reference)


class Program(eqx.Module):
    """A task whose integration has been fixed, ready to run on batches of starts."""

    task: Task
    side_by_side: bool = eqx.field(static=True)
    """Whether calls may run on several threads at once. Devices must all take them in one order."""

    def cost(self, policy: PolicyLike, x0: ArrayLike, *, seed: int | Array = 0) -> Float[Array, ""]:
        """The stage costs summed over the horizon, averaged over the rows of `x0`.

        `seed` draws the plant's noise and the task's `vary` and `references`. The result is
        differentiable with respect to the policy, `x0` and this program's plant parameters.
        """
        return self._run(policy, x0, seed, gradient=False)

    def value_and_grad(
        self, policy: PolicyLike, x0: ArrayLike, *, seed: int | Array = 0
    ) -> tuple[Array, PyTree]:
        """`cost`, and its gradient with respect to the policy's floating-point arrays."""
        return self._run(policy, x0, seed, gradient=True)

    def _run(self, policy: PolicyLike, x0: ArrayLike, seed: int | Array, gradient: bool) -> PyTree:
        n = len(self.task.plant.states)
        if not isinstance(x0, jax.Array):
            single = isinstance(x0, np.ndarray) and x0.dtype == np.float32
            x0 = checks.real(x0, "x0").astype(np.float32 if single else default_float())
        if x0.ndim not in (1, 2) or x0.shape[-1] != n or not x0.size:
            raise InputError(f"`x0` must have shape (batch, {n}), but has shape {x0.shape}.")
        given, dtype = policy, jnp.result_type(x0, 1.0)
        if gradient or has_user_code(policy):  # A gradient is taken of the arrays as given.
            policy = as_policy(policy, self.task.plant, Mode(only=dtype))
        else:
            policy = as_policy(policy, self.task.plant)
        count, tiles, groups = x0.size // n, 1, 1
        if jax.default_backend() == "cpu" and not devices.are_several():
            size = 50 * n + sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(policy))
            if (
                self.side_by_side
                and is_eager()
                and count * self.task.horizon * size > _WORTH_A_THREAD
            ):
                groups = min(cores.COUNT, max(1, count // 32))
            tiles = groups * -(-count // (groups * _TILE))
        job = Flat((self.task, policy, x0, checks.seed(seed), gradient, groups, tiles))
        parts = cores.each(lambda group: _share(job, np.int32(group)), range(groups))
        result = (parts[0] if groups == 1 else _sum(parts)).tree()
        return (result[0], like(given, result[1])) if gradient and policy is not given else result


@jit
def _sum(parts: list[Flat]) -> Flat:
    return jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts)


def _totals(shared: tuple[Task, Policy], episodes: Episode, external: ExternalInputs) -> Array:
    task, policy = shared
    settings = {"steps": task.horizon, "held": task.goal.u, "score": partial(stage_cost, task)}
    return rollout(task.plant, policy, episodes, external, **settings).total


@jit
def _share(job: Flat, group: Array | np.integer) -> Flat:
    """What one of the equal shares of the batch adds to the mean, a tile at a time."""
    task, policy, x0, seed, gradient, groups, tiles = job.tree()
    x0 = x0.reshape(-1, len(task.plant.states)).astype(jnp.result_type(x0, 1.0))
    count, dtype, plant = len(x0), x0.dtype, task.plant
    size = -(-count // tiles)

    def cost(policy: Policy, tile: Array | np.integer) -> Array:
        rows = tile * size + jnp.arange(size)
        # Keys go by row, so that the result does not depend on how the batch is cut.
        keys = jax.vmap(lambda row: jax.random.split(jax.random.fold_in(key, row)))(rows)
        episodes: Episode = jax.vmap(lambda key: task.draw(key, dtype))(keys[:, 0])
        external = jax.vmap(lambda key: noise(plant, key, 1, task.horizon, dtype))(keys[:, 1])
        episodes = episodes._replace(x0=x0[jnp.minimum(rows, count - 1)])
        external = jax.tree.map(lambda a: a[:, 0], external)
        totals = devices.sharded(_totals, (task, policy), episodes, external)
        return jnp.where(rows < count, totals, 0).sum() / count

    key, each = jax.random.key(seed), tiles // groups
    one = eqx.filter_value_and_grad(cost) if gradient else cost
    if each == 1:
        return Flat(one(policy, group))
    parts = lax.map(lambda tile: one(policy, tile), group * each + jnp.arange(each))
    return Flat(jax.tree.map(lambda a: a.sum(0), parts))


def compile(task: Task, policy: PolicyLike) -> Program:
    """The tuned program for a task's cost under policies like this one.

    The integration is chosen here, by an error check on the policy's closed loop.
    """
    check_task(task)
    policy = as_policy(policy, task.plant)
    plant = calibrated(task, policy)
    task = eqx.tree_at(lambda task: task.plant, task, plant)
    return Program(task, is_eager() and not devices.are_several() and _may_share(task, policy))


@precise
@jit(brief=True)
def _may_share(task: Task, policy: Policy) -> bool:
    """Under `jit` only so that the step is traced once."""

    def one_step() -> tuple[loop.LoopState, Array]:
        first = loop.begin(task.plant, policy, task.goal.x, task.goal.u)
        after, sample = loop.step(task.plant, policy, first)
        return after, task.stage_cost(task.goal.x, sample.u, sample.output, None)

    return cores.may_share(jax.make_jaxpr(one_step)().jaxpr)
