"""Nonlinear model-predictive control."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ...errors import InputError
from ...estimation.belief import with_slope
from ...estimation.disturbed import Disturbed
from ...estimation.estimator import Estimate
from ...linear.dense import product
from ...linear.factors import root, times, triangular
from ...model import sampled, signals
from ...model.plant import Plant
from ...model.policy import Scales
from ...model.task import Task, check_task
from ...planning.problem import ControlProblem
from ...planning.receding import Planner
from ...runtime import checks
from ...runtime.arrays import Array, ArrayLike, Scalar, is_eager
from ...runtime.precision import default_float
from ...runtime.registry import stored
from ...runtime.trees import changed, filled
from ...runtime.user_code.function import UserFunction
from .base import Predictive, SteadyTarget

_BACK_OFF = 2.0
"""Standard deviations of the estimate by which a plan stays inside a limit."""


@stored("SoftLimits")
@dataclass(frozen=True, eq=False)
class SoftLimits(signals.Constants):
    """`sign * (outputs, states)[index] <= bound`. `width` is the room between a pair."""

    index: np.ndarray
    sign: np.ndarray
    bound: np.ndarray
    width: np.ndarray

    @staticmethod
    def of(plant: Plant, limits: Mapping[str, signals.Limits]) -> "SoftLimits":
        if not isinstance(limits, Mapping):
            raise InputError("`limits` must be a dict from state or output names to (low, high).")
        names, rows = plant.outputs + plant.states, []
        checks.known(limits, names, "limits")
        for name, pair in limits.items():
            (low,), (high,) = signals.limits(pair, 1, f"limits[{name!r}]")
            sides = [(-1, -low), (1, high)]
            rows += [(names.index(name), *s, high - low) for s in sides if np.isfinite(s[1])]
        index, *others = np.reshape(rows, (-1, 4)).T
        return SoftLimits(index.astype(np.int32), *others)


@stored("MPC")
class MPC(Predictive):
    """At each sample, minimise the expected cost over `horizon` steps and apply the first input.

    The state that `step` returns has the solve's `.status`, `.iterations` and `.plan`.

    Args:
        limits: `{state or output name: (low, high)}`. They give way only where they cannot be met.
        rate_limits: how fast the inputs may change, per second: a size, or `(low, high)`.
        terminal: `terminal(x)`, the final cost. By default the Riccati one at the goal.
        offset_free: estimate constant disturbances, and target at the equilibrium that meets the
            reference under them. By default on for a task with an `output_cost`.
        iterations: the budget of each solve. The first has five times that, for several guesses.
        tolerance: a solve has converged when no input moves by this share of its range.
    """

    cost: UserFunction | None
    output_cost: UserFunction | None
    terminal: UserFunction | None
    input_weight: Array
    """For `train`: the logarithm of a factor on each input's deviation, inside the cost."""
    terminal_shape: Array
    """For `train`: a linear distortion of the scaled error, inside the terminal cost."""
    soft_limits: SoftLimits = eqx.field(static=True)

    def __init__(
        self,
        task: Task,
        *,
        horizon: int,
        limits: Mapping[str, signals.Limits] | None = None,
        rate_limits: ArrayLike | None = None,
        terminal: Callable[[jax.Array], Scalar] | None = None,
        offset_free: bool | None = None,
        iterations: int = 20,
        tolerance: float = 1e-4,
    ) -> None:
        plant = check_task(task).plant
        m, x = len(plant.inputs), np.zeros(len(plant.states))
        planner = Planner.of(horizon, iterations, tolerance, rate_limits, m, plant.dt)
        self.soft_limits = SoftLimits.of(plant, {} if limits is None else limits)
        self.cost, self.output_cost = task.cost, task.output_cost
        self.terminal = None if terminal is None else UserFunction.of(terminal, "terminal", [x], ())
        offset_free = task.cost is None if offset_free is None else bool(offset_free)
        super().__init__(task, planner, offset_free)
        if terminal is None:
            self.require_regulator(task, "terminal")
        dtype = np.float64 if is_eager() else default_float()
        self.input_weight = np.zeros(m, dtype)
        self.terminal_shape = np.zeros(self.regulator.P.shape, dtype)

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.plant.inputs), len(self.soft_limits.index)

    def step_sizes(self, scales: Scales) -> "MPC":
        def own(tree: PyTree, share: float) -> PyTree:
            numbers = eqx.filter(tree, eqx.is_inexact_array)
            return jax.tree.map(lambda a: share * (np.abs(a) + np.abs(a).mean()), numbers)

        sizes, params = filled(self, 0.0), self.plant.params
        if isinstance(params, Mapping):  # Not a learned network's weights.
            sizes = changed(sizes, plant=changed(sizes.plant, params=own(params, 0.2)))
        costs = {name: own(getattr(self, name), 1) for name in ("cost", "output_cost", "terminal")}
        tuning = filled((self.input_weight, self.terminal_shape), 2.0)
        return changed(sizes, **costs, input_weight=tuning[0], terminal_shape=tuning[1])

    def problem(self, model: Disturbed, estimate: Estimate, target: SteadyTarget) -> ControlProblem:
        plant, regulator, dtype = self.plant, self.regulator, estimate.mean.dtype
        x = estimate.mean[: len(plant.states)]
        spread = None
        if estimate.root is not None:
            C = with_slope(lambda x: self.estimator.output(plant, x, estimate.held), estimate.mean)
            spread = jnp.concatenate([product(C[1], estimate.root), estimate.root[: len(x)]])
        past, scale = self._constraints(model, spread)
        typical_cost = jnp.sum(jnp.diagonal(regulator.P) * regulator.x_scale**2)

        def step(z: Array, u: Array) -> tuple[Array, Array]:
            after = model.advance(sampled.from_vector(plant, z), u)
            return after.vector, past(after)

        return ControlProblem(
            step,
            self._stage_cost(model, spread, target),
            lambda z: self._terminal_cost(z, target),
            sampled.Sampled(x, estimate.held).vector,
            jnp.asarray(plant.signals.low.astype(dtype)),
            jnp.asarray(plant.signals.high.astype(dtype)),
            self.input_range(),
            regulator.curvature,
            scale,
            3 * typical_cost / scale**2,
            10 * typical_cost / scale,
        )

    def _constraints(
        self, model: Disturbed, spread: Array | None
    ) -> tuple[Callable[[sampled.Sampled], Array], Array]:
        """How far a state is past each soft limit, and the scale of each."""
        limits, regulator, own = self.soft_limits, self.regulator, self.plant.signals
        sign, bound, width = (
            a.astype(regulator.u.dtype) for a in (limits.sign, limits.bound, limits.width)
        )
        scale = jnp.concatenate([regulator.y_scale, regulator.x_scale])[limits.index]
        if spread is not None:
            deviation = root(jnp.sum(spread**2, 1))[limits.index]
            bound = bound - jnp.minimum(_BACK_OFF * deviation, width / 4)
        angles = np.concatenate([own.output_angles, own.state_angles])[limits.index]
        angles &= np.abs(limits.bound) < np.pi

        def past(state: sampled.Sampled) -> Array:
            values = jnp.concatenate([model.measure(state), state.x])[limits.index]
            return sign * signals.wrap(values, angles) - bound

        return past, jnp.minimum(scale, width)

    def _stage_cost(
        self, model: Disturbed, spread: Array | None, target: SteadyTarget
    ) -> Callable[[Array, Array], Array]:
        """The mean of the cost over the estimate's cubature points."""
        plant, regulator, dtype = self.plant, self.regulator, target.x.dtype
        on_state, p = self.cost is not None, len(target.y)
        centre = target.x if on_state else target.y
        angles = plant.signals.state_angles if on_state else plant.signals.output_angles
        moves = None
        if spread is not None:
            moves = triangular(spread[p:] if on_state else spread[:p]).T * len(centre) ** 0.5
            moves = jnp.concatenate([moves, -moves])

        def certain(seen: Array, u: Array) -> Array:
            u = u + jnp.expm1(self.input_weight) * (u - target.u)
            if self.cost is not None:
                shifted = seen + (regulator.x - target.x), u + (regulator.u - target.u)
                return self.cost(*shifted, dtype=dtype)
            assert self.output_cost is not None
            wanted = regulator.y if target.reference is None else target.reference
            return self.output_cost(seen, u, wanted, dtype=dtype)

        def expected(seen: Array, u: Array) -> Array:
            if moves is None:
                return certain(seen, u)
            return jax.vmap(certain, (0, None))(seen[None] + moves, u).mean()

        # A cost such as u'u is least at u = 0, not at the input that holds the reference. Left
        # in, its slope there would pay the plan to settle beside the reference.
        tilt = None
        if target.reference is not None:
            tilt = jax.tree.map(jnp.nan_to_num, jax.grad(expected, (0, 1))(centre, target.u))

        def cost(z: Array, u: Array) -> Array:
            state = sampled.from_vector(plant, z)
            seen = state.x if on_state else model.measure(state)
            if tilt is None:
                return expected(seen, u)
            away = jnp.where(angles, jnp.sin(seen - centre), seen - centre)
            return expected(seen, u) - jnp.sum(tilt[0] * away) - jnp.sum(tilt[1] * (u - target.u))

        return cost

    def _terminal_cost(self, z: Array, target: SteadyTarget) -> Array:
        regulator, scale = self.regulator, self.regulator.x_scale
        z = z + scale * times(
            self.terminal_shape, self.cost_to_go(z, target, regulator.P)[1] / scale
        )
        if self.terminal is not None:
            return self.terminal(z[: len(target.x)] + (regulator.x - target.x), dtype=z.dtype)
        total, error = self.cost_to_go(z, target, regulator.P)
        return total + jnp.sum(regulator.tilt * error) if target.reference is None else total
