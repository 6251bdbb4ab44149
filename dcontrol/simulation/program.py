"""The compiled cost of a task, and its gradient."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from ..compiler.rollouts.episodes import Episodes
from ..errors import InputError
from ..model.policy import Policy, has_user_code
from ..model.policy_snapshot import as_policy, flat_policy
from ..model.task import Episode, Task, check_task
from ..model.user_policy import PolicyLike
from ..runtime import checks, cores, devices
from ..runtime.arrays import Array, ArrayLike
from ..runtime.jit import Flat, jit
from ..runtime.precision import default_float, precise
from ..runtime.trees import like
from . import loop
from .calibrate import calibrated
from .rollout import ExternalInputs, Rollout, Rules, Transition, closed_loops, noise


def stage_cost(task: Task, now: Transition) -> Array:
    return task.stage_cost(now.before.plant.x, now.sample.u, now.sample.output, now.reference)


class Program(eqx.Module):
    """A task whose integration has been fixed, ready to run on batches of starts."""

    task: Task

    # Equinox would make each method a pytree at each call, which takes as long as a small batch.
    __getattribute__ = object.__getattribute__

    def cost(self, policy: PolicyLike, x0: ArrayLike, *, seed: int | Array = 0) -> Float[Array, ""]:
        """The stage costs summed over the horizon, averaged over the rows of `x0`.

        `seed` draws the plant's noise and the task's `vary` and `references`. The result is
        differentiable with respect to the policy, `x0` and this program's plant parameters.
        """
        return _run(self.task, policy, x0, seed, gradient=False)

    def value_and_grad(
        self, policy: PolicyLike, x0: ArrayLike, *, seed: int | Array = 0
    ) -> tuple[Array, PyTree]:
        """`cost`, and its gradient with respect to the policy's floating-point arrays."""
        return _run(self.task, policy, x0, seed, gradient=True)

    def backend(self, policy: PolicyLike) -> str:
        """ "native", or "XLA, because of ..." with what in this loop the native back end lacks."""
        found = []

        def look(job: Flat) -> None:
            task, law, x0, seed = job.tree()
            found.append(_loops(task, law, *_drawn(task, x0, seed)).obstacle())

        x0 = np.zeros(len(self.task.plant.states), default_float())
        jax.eval_shape(look, Flat((self.task, as_policy(policy, self.task.plant), x0, 0)))
        return "native" if found[0] is None else f"XLA, because of {found[0]}"


def _run(
    task: Task, policy: PolicyLike, x0: ArrayLike, seed: int | Array, gradient: bool
) -> PyTree:
    plant = task.plant
    n = len(plant.signals.states)
    if not isinstance(x0, jax.Array):
        single = isinstance(x0, np.ndarray) and x0.dtype == np.float32
        x0 = checks.real(x0, "x0").astype(np.float32 if single else default_float())
    if x0.ndim not in (1, 2) or x0.shape[-1] != n or not x0.size:
        raise InputError(f"`x0` must have shape (batch, {n}), but has shape {x0.shape}.")
    if not (gradient or has_user_code(policy)):  # Only a gradient needs the arrays as given.
        return _mean_cost(task, Flat(as_policy(policy, plant)), x0, checks.seed(seed), False)
    dtype = x0.dtype if x0.dtype == np.float32 else jnp.result_type(x0, 1.0)
    result = _mean_cost(task, flat_policy(policy, plant, dtype), x0, checks.seed(seed), gradient)
    return (result[0], like(policy, result[1])) if gradient else result


def _drawn(task: Task, x0: Array, seed: int | Array) -> tuple[Episode, ExternalInputs]:
    """Keys go by row, so that an episode is the same in a batch of any size."""
    x0 = x0.reshape(-1, len(task.plant.states)).astype(jnp.result_type(x0, 1.0))
    key, dtype = jax.random.key(seed), x0.dtype
    keys = jax.vmap(lambda row: jax.random.split(jax.random.fold_in(key, row)))(jnp.arange(len(x0)))
    episodes: Episode = jax.vmap(lambda key: task.draw(key, dtype))(keys[:, 0])
    external = jax.vmap(lambda key: noise(task.plant, key, 1, task.horizon, dtype))(keys[:, 1])
    return episodes._replace(x0=x0), jax.tree.map(lambda a: a[:, 0], external)


def _loops(
    task: Task, policy: Policy, episodes: Episode, external: ExternalInputs
) -> Episodes[Rollout]:
    rules, settings = Rules(partial(stage_cost, task)), {"steps": task.horizon, "held": task.goal.u}
    return closed_loops(task.varying_plant, policy, episodes, external, rules, **settings)


def _summed(
    shared: tuple[Task, Policy], weights: Array, episodes: Episode, external: ExternalInputs
) -> tuple[Array, Rollout]:
    return _loops(*shared, episodes, external).weighted_sum(weights)


@jit
def _mean_cost(
    task: Task, flat: Flat[Policy], x0: Array, seed: int | Array, gradient: bool
) -> PyTree:
    episodes, external = _drawn(task, x0, seed)

    def cost(policy: Policy) -> Array:
        return devices.summed(_summed, (task, policy), 1 / len(episodes.x0), episodes, external)[0]

    if not gradient:
        return cost(flat.tree())
    value, slopes = eqx.filter_value_and_grad(cost)(flat.tree())
    return value, jax.tree.leaves(slopes)


def compile(task: Task, policy: PolicyLike) -> Program:
    """The tuned program for a task's cost under policies like this one.

    The integration is chosen here, by an error check on the policy's closed loop.
    """
    check_task(task)
    plant = calibrated(task, as_policy(policy, task.plant))
    return Program(eqx.tree_at(lambda task: task.plant, task, plant))


@precise
@jit(brief=True)
def may_share(task: Task, policy: Policy) -> bool:
    """Whether runs of this loop may go on in several threads at once: see `cores.may_share`.

    It is under `jit` only so that the step is traced once.
    """

    def one_step() -> tuple[loop.LoopState, Array]:
        first = loop.begin(task.plant, policy, task.goal.x, task.goal.u)
        after, sample = loop.step(task.plant, policy, first)
        return after, task.stage_cost(task.goal.x, sample.u, sample.output, None)

    # Devices must all take their calls in one order.
    return not devices.are_several() and cores.may_share(jax.make_jaxpr(one_step)().jaxpr)
