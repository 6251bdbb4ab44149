"""A stretch of gradient steps, compiled as one loop."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..eager import Array, jit
from .coordinates import Trainable
from .look import BATCH, STRETCH, Batches
from .objective import Shaping, losses
from .prediction import prediction_loss
from .problem import Problem, take
from .stability import Resting, fast_mode_loss, loop_losses

_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(0.8, 0.97))


class Pair(NamedTuple):
    """One of something for the rollout and stability losses, and one for the prediction losses."""

    control: Any
    prediction: Any


class Demands(NamedTuple):
    """What the stability losses ask for."""

    resting: Resting
    decay: Array
    margins: dict[str, Array]
    margin_weight: Array
    fast_mode_radius: Array | None


class Summary(NamedTuple):
    """Sums over a stretch, and the true and predicted costs of its last step."""

    stability: Array = 0.0
    diverged: Array = 0
    missed: Array = 0.0
    naive: Array = 0.0
    costs: Array = 0.0

    @property
    def prediction(self) -> float:
        """The latent model's squared error, over that of guessing that the cost stays as it is."""
        return float(self.missed / self.naive) if self.naive else 0.0

    @property
    def fit(self) -> tuple[Array, Array] | None:
        return (self.costs[:, 0], self.costs[:, 1]) if np.ndim(self.costs) else None


def start_optimizer(trainable: Trainable) -> Pair:
    shapes = jax.eval_shape(_ADAM.init, eqx.filter(trainable, eqx.is_inexact_array))
    state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
    return Pair(state, state)


def _moved(numbers: Any, gradient: Any, state: Any, sizes: Any, rate: Array) -> tuple[Any, Any]:
    gradient = jax.tree.map(lambda g, s: jnp.where(jnp.isfinite(g), g * s, 0), gradient, sizes)
    direction, state = _ADAM.update(gradient, state)
    return jax.tree.map(lambda a, d, s: a - rate * s * d, numbers, direction, sizes), state


@jit
def descend(
    problem: Problem,
    trainable: Trainable,
    optimizer: Pair,
    sizes: Pair,
    rates: Pair,
    batches: Batches,
    shaping: Shaping,
    demands: Demands | None,
    seed: Array,
) -> tuple[Trainable, Pair, Summary]:
    """`STRETCH` steps. Each loss has its own Adam, so neither needs a weight against the other."""
    numbers, rest = eqx.partition(trainable, eqx.is_inexact_array)
    zero = jnp.zeros((), problem.x_scale.dtype)

    def predicting(numbers: Any, batch: Batches) -> tuple[Array, Any]:
        solved = eqx.combine(numbers, rest).resolved()
        loss, errors = prediction_loss(solved.assemble(), batch.windows)
        return loss, (solved.core.model.gain, errors)

    def controlling(numbers: Any, batch: Batches, count: Array) -> tuple[Array, Any]:
        policy, task = eqx.combine(numbers, rest).assemble(), problem.task
        key = jax.random.fold_in(jax.random.key(seed), count)
        each, ok = losses(problem, policy, batch.episodes, batch.targets, key, shaping)
        unstable = zero
        if demands is not None:
            case = take(demands.resting, count % len(demands.resting.point.vector))
            unstable, missing = loop_losses(task, policy, case, demands.decay, demands.margins)
            unstable += demands.margin_weight * missing
            if demands.fast_mode_radius is not None:
                x, u = batch.visited
                x, u = x.at[0].set(task.goal.x), u.at[0].set(task.goal.u)
                unstable += 3 * fast_mode_loss(task.plant, policy, x, u, demands.fast_mode_radius)
        # Summed, so that each episode's cotangent has the size that its clipping expects.
        return each.sum() + BATCH * unstable, (unstable, (~ok).sum())

    def step(carry: Any, row: tuple[Batches, Array]) -> tuple[Any, Summary]:
        (numbers, solvable, (control, predict)), errors = carry, (zero, zero, zero)
        if row[0].windows is not None:
            gradient, (gain, errors) = jax.grad(predicting, has_aux=True)(numbers, row[0])
            # A model that the last gain no longer stabilises is stepped back from.
            solved = jnp.isfinite(gain).all()
            model = numbers.with_model(gain=gain).core.model
            solvable = jax.tree.map(lambda a, b: jnp.where(solved, a, b), model, solvable)
            gradient = jax.tree.map(lambda g: jnp.where(solved, g, 0), gradient)
            numbers = numbers.with_core(model=solvable)
            numbers, predict = _moved(
                numbers, gradient, predict, sizes.prediction, rates.prediction
            )
            numbers = numbers.contained()
        gradient, (unstable, lost) = jax.grad(controlling, has_aux=True)(numbers, *row)
        gradient = jax.tree.map(lambda g: g / BATCH, gradient)
        numbers, control = _moved(numbers, gradient, control, sizes.control, rates.control)
        report = Summary(unstable, lost, *errors)
        return (numbers, solvable, Pair(control, predict)), report

    latent = batches.windows is not None
    carry = (numbers, numbers.core.model if latent else None, optimizer)
    (numbers, solvable, optimizer), reports = lax.scan(step, carry, (batches, jnp.arange(STRETCH)))
    numbers = numbers.with_core(model=solvable) if latent else numbers
    summary = Summary(*map(jnp.nansum, reports[:-1]), costs=reports.costs[-1])
    return eqx.combine(numbers, rest), optimizer, summary
