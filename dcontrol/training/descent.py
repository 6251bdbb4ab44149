"""An epoch of gradient steps, compiled as one loop: Adam (Kingma and Ba, 2015) on two losses."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import PyTree

from .. import tuning
from ..compiler.scalar import native
from ..model.training_hooks import Parametrization, PredictionErrors
from ..runtime.arrays import Array, Scalar
from ..runtime.jit import jit
from ..runtime.trees import all_finite, chosen
from ..simulation.actuator import Actuator
from .problem import TrainingProblem
from .rollout_loss import Shaping, rollout_loss
from .sampling import Batches
from .stability_loss import StabilityTargets, stability_loss

_ADAM = optax.chain(
    optax.clip_by_global_norm(tuning.LARGEST_GRADIENT),
    optax.scale_by_adam(tuning.MOMENTUM, tuning.SECOND_MOMENTUM),
)


class Steps(NamedTuple):
    """For one loss: the step size of each number, and Adam's rate."""

    sizes: Parametrization
    rate: Scalar


class Progress(NamedTuple):
    """The trained numbers, and Adam's state for the control losses and for the prediction ones."""

    numbers: Parametrization
    control: optax.OptState
    prediction: optax.OptState

    @staticmethod
    def start(parameters: Parametrization) -> "Progress":
        numbers = eqx.filter(parameters, eqx.is_inexact_array)
        shapes = jax.eval_shape(_ADAM.init, numbers)
        state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
        return Progress(numbers, state, state)


class Summary(NamedTuple):
    """Sums over an epoch, but for the `costs` in `errors`, which are those of its last step."""

    stability: Scalar = 0.0
    diverged: Scalar = 0
    errors: PredictionErrors = PredictionErrors()

    @property
    def prediction(self) -> float:
        """The model's squared error, over that of guessing that the cost stays as it is."""
        return float(self.errors.missed / self.errors.naive) if self.errors.naive else 0.0

    @property
    def fit(self) -> tuple[np.ndarray, np.ndarray] | None:
        costs = np.asarray(self.errors.costs)
        return (costs[:, 0], costs[:, 1]) if costs.ndim else None


def _moved(
    numbers: Parametrization, gradient: Parametrization, state: optax.OptState, steps: Steps
) -> tuple[Parametrization, optax.OptState]:
    sizes, rate = steps
    scaled = jax.tree.map(lambda g, s: jnp.where(jnp.isfinite(g), g * s, 0), gradient, sizes)
    direction, state = _ADAM.update(scaled, state)
    return jax.tree.map(lambda a, d, s: a - rate * s * d, numbers, direction, sizes), state


@jit
def descend(
    problem: TrainingProblem,
    fixed: Parametrization,
    progress: Progress,
    control: Steps,
    prediction: Steps,
    batches: Batches,
    actuators: Actuator | None,
    shaping: Shaping,
    targets: StabilityTargets | None,
    seed: Array,
) -> tuple[Progress, Summary]:
    """Each loss has its own Adam, so neither needs a weight against the other.

    `fixed` holds all of the parameters that is not in `progress.numbers`.
    """
    zero = jnp.zeros((), problem.dtype)

    def predicting(numbers: Parametrization, batch: Batches) -> tuple[Scalar, PyTree]:
        assert batch.segments is not None
        solved = eqx.combine(numbers, fixed).resolved()
        loss, errors = solved.prediction_loss(batch.segments)
        loss += problem.user_loss(solved.assembled()) if problem.losses else 0
        return loss, (eqx.filter(solved.model, eqx.is_inexact_array), errors)

    def controlling(
        numbers: Parametrization, batch: Batches, actuator: Actuator | None, count: Array
    ) -> tuple[Array, PyTree]:
        policy = eqx.combine(numbers, fixed).assembled()
        key = jax.random.fold_in(jax.random.key(seed), count)
        summed, ok = rollout_loss(problem, policy, batch, actuator, key, shaping)
        unstable = zero
        if targets is not None:
            unstable = stability_loss(problem.task, problem.runnable(policy), targets, batch, count)
        # Summed, so that each episode's cotangent has the size that its clipping expects.
        total = summed + tuning.BATCH * (unstable + problem.user_loss(policy))
        return total, (unstable, (~ok).sum())

    def step(carry: PyTree, row: tuple[Batches, Actuator | None, Array]) -> tuple[PyTree, Summary]:
        ((numbers, first, second), sound), errors = carry, PredictionErrors(zero, zero, zero)
        if row[0].segments is not None:
            gradient, (model, errors) = jax.grad(predicting, has_aux=True)(numbers, row[0])
            # A model that can no longer be solved is stepped back from.
            solved = all_finite(model)
            sound = chosen(solved, model, sound)
            gradient = jax.tree.map(lambda g: jnp.where(solved, g, 0), gradient)
            numbers, second = _moved(numbers.with_model(sound), gradient, second, prediction)
            numbers = numbers.projected()
        gradient, (unstable, lost) = jax.grad(controlling, has_aux=True)(numbers, *row)
        gradient = jax.tree.map(lambda g: g / tuning.BATCH, gradient)
        numbers, first = _moved(numbers, gradient, first, control)
        return (Progress(numbers, first, second), sound), Summary(unstable, lost, errors)

    rows = (batches, actuators, jnp.arange(tuning.EPOCH))
    (progress, sound), each = lax.scan(native(step), (progress, progress.numbers.model), rows)
    sums = jax.tree.map(jnp.nansum, each)
    summary = sums._replace(errors=sums.errors._replace(costs=jnp.asarray(each.errors.costs)[-1]))
    return progress._replace(numbers=progress.numbers.with_model(sound)), summary
