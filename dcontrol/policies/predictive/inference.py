"""Optimistic inference control: assume that the goal will be seen, and infer the inputs."""

import jax.numpy as jnp
import numpy as np

from ...estimation.disturbed import Disturbed
from ...estimation.estimator import Estimate
from ...linear import matrices
from ...linear.factors import times
from ...model import sampled
from ...model.policy import Scales
from ...model.task import Task, check_task
from ...planning.problem import ControlProblem
from ...planning.receding import Planner
from ...runtime.arrays import Array, ArrayLike, cast
from ...runtime.registry import stored
from ...runtime.trees import changed, filled
from .base import Predictive, SteadyTarget


@stored("InferenceControl")
class InferenceControl(Predictive):
    """Pretend to observe the goal after `horizon` missing samples, and apply the likeliest input.

    The inputs and the process noise are both unknowns with Gaussian priors, so the noise is
    credited with part of the work. The mode of their posterior, which an iterated smoother
    converges to, is found here by the planner of `MPC`, with the inputs within their limits.

    Args:
        input_precision: of the inputs' prior about the input that holds the goal. By default the
            cost's weight R.
        goal_precision: of the pretended observation of the state. By default the Riccati weight P.
        iterations, tolerance: as for `MPC`.
    """

    input_precision: Array
    goal_precision: Array

    def __init__(
        self,
        task: Task,
        *,
        horizon: int,
        input_precision: ArrayLike | None = None,
        goal_precision: ArrayLike | None = None,
        iterations: int = 20,
        tolerance: float = 1e-4,
    ) -> None:
        plant = check_task(task).plant
        n, m = len(plant.states), len(plant.inputs)
        super().__init__(task, Planner.of(horizon, iterations, tolerance, None, m, plant.dt), False)
        self.input_precision, self.goal_precision = self.regulator.R, self.regulator.P
        if input_precision is not None:
            self.input_precision = matrices.weight(input_precision, "input_precision", m)
        if goal_precision is None:
            self.require_regulator(task, "goal_precision")
        else:
            embed = np.eye(len(self.regulator.P), n)
            self.goal_precision = (
                embed @ matrices.weight(goal_precision, "goal_precision", n) @ embed.T
            )

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.plant.inputs) + int(np.count_nonzero(self.plant.signals.process_noise)), 0

    def step_sizes(self, scales: Scales) -> "InferenceControl":
        return changed(filled(self, 0.0), input_precision=np.diag(np.diag(self.input_precision)))

    def problem(self, model: Disturbed, estimate: Estimate, target: SteadyTarget) -> ControlProblem:
        plant, m, dtype = self.plant, len(target.u), target.u.dtype
        deviations = plant.signals.process_noise
        noise = cast(np.diag(deviations)[:, deviations > 0], dtype)

        def step(z: Array, unknowns: Array) -> tuple[Array, Array]:
            after = model.advance(sampled.from_vector(plant, z), unknowns[:m])
            if noise.size:
                after = after._replace(x=after.x + times(noise, unknowns[m:]))
            return after.vector, z[:0]

        def prior_cost(z: Array, unknowns: Array) -> Array:
            away = unknowns[:m] - target.u
            return jnp.sum(away * times(self.input_precision, away)) + jnp.sum(unknowns[m:] ** 2)

        def padded(of_inputs: Array, of_noise: float) -> Array:
            return jnp.append(of_inputs.astype(dtype), jnp.full(noise.shape[1], of_noise, dtype))

        return ControlProblem(
            step,
            prior_cost,
            lambda z: self.cost_to_go(z, target, self.goal_precision)[0],
            sampled.Sampled(estimate.mean, estimate.held).vector,
            padded(plant.signals.low, -np.inf),
            padded(plant.signals.high, np.inf),
            padded(self.input_range(), 10),
            padded(2 * jnp.diagonal(self.input_precision), 2),
        )
