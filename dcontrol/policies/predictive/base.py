"""What the controllers that plan on a plant's model share: estimate, target, plan, act."""

import abc
from typing import Generic, NamedTuple, TypeVar, overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...compiler.packed import packed
from ...errors import InputError
from ...estimation.disturbed import Disturbed
from ...estimation.estimator import Estimate, Estimator
from ...linear.factors import times
from ...model import sampled
from ...model.plant import Plant
from ...model.policy import Goal, Interface, Policy
from ...model.signals import wrap
from ...model.task import Task
from ...planning.ilqr import Status
from ...planning.problem import ControlProblem, Plan, TerminalLaw
from ...planning.receding import Outcome, Planner
from ...runtime import checks
from ...runtime.arrays import Array, ArrayLike, cast, is_concrete, is_eager
from ...runtime.jit import jit
from ...runtime.precision import precise
from ...runtime.trees import changed
from ...solvers import roots
from .design import GoalRegulator, design, planning_plant

Seen = TypeVar("Seen")


class PlanningState(NamedTuple, Generic[Seen]):
    """`seen` is what the policy knows of the plant, and `u` is its last input."""

    seen: Seen
    outcome: Outcome
    u: Array

    @property
    def status(self) -> Status | Array:
        """How the last solve ended: 0 converged, 1 unfinished, 2 failed."""
        status = self.outcome.status
        return Status(int(status)) if is_concrete(status) and not np.ndim(status) else status

    @property
    def ok(self) -> Array:
        """Whether the last solve gave a plan."""
        return self.outcome.status != Status.FAILED.value

    @property
    def iterations(self) -> Array:
        return self.outcome.iterations

    @property
    def plan(self) -> Plan | None:
        """The predicted states `.x` and inputs `.u`."""
        return self.outcome.plan


class SteadyTarget(NamedTuple):
    """The equilibrium at which the disturbed model meets the reference."""

    x: Array
    u: Array
    y: Array
    reference: Array | None


class Predictive(Policy[PlanningState[Estimate]]):
    plant: Plant
    regulator: GoalRegulator
    estimator: Estimator
    planner: Planner = eqx.field(static=True)
    goal: Goal | None = eqx.field(static=True)

    # Equinox would make each method a pytree at each call, which takes as long as a solve.
    __getattribute__ = object.__getattribute__

    def __init__(self, task: Task, planner: Planner, offset_free: bool) -> None:
        plant, steps = task.plant, planner.horizon
        size = len(plant.states) + (1 + plant.signals.held) * len(plant.inputs)
        checks.fits(10 * steps * size**2, f"A plan of {steps} steps", "Shorten `horizon`.")
        self.plant, self.planner = planning_plant(task, steps), planner
        self.regulator, self.estimator = design(changed(task, plant=self.plant), offset_free)
        place, self.goal = (task.goal.x, task.goal.u, task.goal.y), None
        if is_concrete(place):
            self.goal = Goal(*map(np.asarray, place), states=plant.states)

    @property
    def dt(self) -> float:
        return self.plant.dt

    @property
    def horizon(self) -> int:
        return self.planner.horizon

    def interface(self) -> Interface:
        plant, signals = self.plant, self.plant.signals
        names = (plant.inputs, plant.outputs)
        return Interface(self.dt, *names, self.goal, plant.input_limits, signals.output_angles)

    @abc.abstractmethod
    def problem(self, model: Disturbed, estimate: Estimate, target: SteadyTarget) -> ControlProblem:
        """What to solve at this sample. The plant's inputs come first among the problem's."""

    @property
    @abc.abstractmethod
    def sizes(self) -> tuple[int, int]:
        """How many inputs and constraints that problem has."""

    def converged(self) -> "Predictive":
        return changed(self, planner=self.planner.converged())

    def export_obstacle(self) -> str:
        return not_exportable(self, "runs a solver")

    @precise
    def init(self, y: ArrayLike) -> PlanningState:
        return _init(self, signal(y, self.plant.outputs, "y"))

    def step(
        self,
        state: PlanningState,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[PlanningState, Array]:
        signals = self.plant.signals
        outputs, inputs = signals.outputs, signals.inputs
        given = signal(reference, outputs, "reference"), signal(applied, inputs, "applied")
        return _step(self, state, signal(y, outputs, "y"), *given)

    def require_regulator(self, task: Task, argument: str) -> None:
        """Raise, if that can be known now, unless an LQR holds the task's goal."""
        if is_eager() and not (task.goal.ok and self.regulator.ok):
            cause = "be stabilised" if task.goal.ok else "be held by any input within the limits"
            raise InputError(
                f"The task's goal, x = {task.goal.x}, cannot {cause}, so it has no Riccati "
                f"terminal cost. Give the task another `goal`, or pass `{argument}`."
            )

    def input_range(self) -> jax.Array:
        """Half the room between each input's limits; for one that lacks a limit, its scale."""
        low, high = self.plant.input_limits
        scale = self.regulator.u_scale
        return jnp.where(np.isfinite(high - low), ((high - low) / 2).astype(scale.dtype), scale)

    def state_angles(self) -> np.ndarray:
        """Which of the planner's states are angles."""
        signals = self.plant.signals
        return np.pad(signals.state_angles, (0, signals.held * len(signals.inputs)))

    def cost_to_go(self, z: Array, target: SteadyTarget, weight: Array) -> tuple[Array, Array]:
        """`e'weight e` and e, for the error e of z, bent so that both are smooth in its angles."""
        error = z - sampled.steady(self.plant, target.x, target.u).vector
        if not (angles := self.state_angles()).any():
            return jnp.sum(error * times(weight, error)), error
        near = jnp.where(angles, jnp.sin(error), error)
        far = jnp.where(angles, jnp.diagonal(weight) * (1 - jnp.cos(error)) ** 2, 0)
        return jnp.sum(near * times(weight, near)) + jnp.sum(far), near

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(horizon={self.horizon}, dt={self.dt:g}, "
            f"outputs={self.plant.outputs}, inputs={self.plant.inputs})"
        )


def not_exportable(policy: Policy, reason: str) -> str:
    return (
        f"{type(policy).__name__} {reason} at each sample, and cannot be exported to C. "
        "Train a LatentLQR on its task, and export that."
    )


@overload
def signal(value: ArrayLike, names: tuple[str, ...] | None, argument: str) -> Array: ...
@overload
def signal(value: None, names: tuple[str, ...] | None, argument: str) -> None: ...
def signal(value: ArrayLike | None, names: tuple[str, ...] | None, argument: str) -> Array | None:
    """A vector, for these signals if they are given; or None. Called eagerly, it is float64."""
    if value is None:
        return None
    value = np.asarray(value, float) if is_eager() else jnp.asarray(value) * 1.0
    if names and value.shape != (len(names),) and (value.shape, len(names)) != ((), 1):
        raise InputError(f"`{argument}` must hold {names}, but has shape {value.shape}.")
    return value.reshape(-1)


def last_applied(own: Array, applied: Array | None) -> Array:
    """The input of the last sample: the policy's own, where it is not told another."""
    return own if applied is None else jnp.where(jnp.isfinite(applied), applied, own)


@jit(brief=True)
def _init(policy: Predictive, y: Array) -> PlanningState:
    policy = cast(policy, y.dtype)
    plant, planner = policy.plant, policy.planner
    u = plant.limit(jnp.asarray(policy.regulator.u))
    estimate = policy.estimator.init(plant, y, u)
    if not planner.warm:  # The loop is to be analysed as it runs, not as it starts.
        estimate = estimate._replace(begun=jnp.array(True))
    outcome = planner.blank(len(policy.regulator.P), *policy.sizes, y.dtype)
    return PlanningState(estimate, outcome, u)


@packed
def _step(
    policy: Predictive,
    state: PlanningState,
    y: Array,
    reference: Array | None,
    applied: Array | None,
) -> tuple[PlanningState, Array]:
    policy, state, reference, applied = cast((policy, state, reference, applied), y.dtype)
    plant, regulator = policy.plant, policy.regulator
    last = last_applied(state.u, applied)
    estimate = policy.estimator.update(plant, state.seen, plant.limit(last), y)
    model = policy.estimator.model(plant, estimate.mean)
    target = _steady_target(model, regulator, reference)
    problem, extra = policy.problem(model, estimate, target), policy.sizes[0] - len(last)
    terminal = TerminalLaw(
        sampled.steady(plant, target.x, target.u).vector,
        jnp.pad(target.u, (0, extra)),
        jnp.pad(-regulator.K, ((0, extra), (0, 0))),
        jnp.asarray(policy.state_angles()),
    )
    outcome, u = policy.planner.replan(problem, state.outcome, terminal, last)
    return PlanningState(estimate, outcome, plant.limit(u)), plant.limit(u)


def _steady_target(
    model: Disturbed, regulator: GoalRegulator, reference: Array | None
) -> SteadyTarget:
    if reference is None and model.offsets is None:
        return SteadyTarget(regulator.x, regulator.u, regulator.y, None)
    plant, n = model.plant, len(regulator.x)
    wanted = regulator.y if reference is None else reference
    wanted = jnp.where(jnp.isfinite(wanted), wanted, regulator.y)
    scale = jnp.concatenate([regulator.x_scale[:n], regulator.u_scale])

    def missed(y: Array) -> Array:
        return times(regulator.held, wrap(y - wanted, plant.signals.output_angles))

    def residual(point: Array) -> Array:
        state = sampled.steady(plant, point[:n], point[n:])
        moved = wrap(model.advance(state, point[n:]).x - state.x, plant.signals.state_angles)
        return jnp.concatenate([moved, missed(model.measure(state))])

    def noise(point: Array) -> Array:
        sizes = jax.lax.stop_gradient((scale[:n], jnp.abs(regulator.held) @ jnp.abs(wanted) + 1))
        return jnp.concatenate([jnp.abs(point[:n]) + sizes[0], sizes[1]])

    guess = jnp.concatenate([regulator.x, regulator.u]) - times(
        regulator.moves, missed(regulator.y)
    )
    start, units = jax.lax.stop_gradient((guess, scale))
    point, found = roots.newton(roots.frozen(residual, start), start, scale=units, noise=noise)
    point = roots.implicit(residual, jnp.where(found, point, start), units)
    point = jnp.where(found, point, guess)
    y = model.measure(sampled.steady(plant, point[:n], point[n:]))
    return SteadyTarget(point[:n], point[n:], y, wanted)
