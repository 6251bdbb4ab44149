"""The equilibrium of a closed loop, leaving out the policy's state that plays no part in it.

The search is the same called eagerly, in NumPy float64, as under a transformation.
"""

from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jaxtyping import Float

from ..compiler.scalar import native
from ..linear.dense import module
from ..model.plant import Plant
from ..model.policy import Policy
from ..model.signals import wrap
from ..runtime.arrays import Array, is_eager
from ..runtime.jit import jit
from ..simulation import loop as closed
from ..solvers import roots
from .linearization import Linearized, LoopPoint, acting, linearized, plant_size
from .margins.linear_loop import check_order

T = TypeVar("T")

_WARM_UP = 3
_LONG_DELAY = 16
_FOLDS = 2
_SCHEDULE = np.array([0, 0, 0, 10, 0, 0, 0, 100, 0, 0, 0, 400, 0, 0, 0], np.int32)
"""The stages of the search: 0 is Newton's method, and a number is that many samples of simulation.

Newton's method is repeated since the states that act can change, as when a limit is left behind.
"""

_linearized = jit(native(linearized), brief=True)


def _on_host(tree: T) -> T:
    if not is_eager():
        return tree
    return jax.tree.map(lambda a: np.asarray(a) if eqx.is_inexact_array(a) else a, tree)


class ClosedLoop(NamedTuple):
    """A plant under a policy."""

    plant: Plant
    policy: Policy
    reference: Array | None = None

    def at(self, point: LoopPoint) -> Linearized:
        return _on_host(_linearized(*self, point, None))

    def advance(self, point: LoopPoint) -> LoopPoint:
        """`at(point).after`, for code that is traced."""
        state, _ = closed.step(
            self.plant, self.policy.converged(), point.state, reference=self.reference
        )
        return LoopPoint.of(state)

    def angles(self, point: LoopPoint) -> np.ndarray:
        return np.pad(
            self.plant.signals.state_angles, (0, len(point.vector) - len(self.plant.states))
        )

    def change(self, point: LoopPoint, after: LoopPoint) -> Array:
        return wrap(after.vector - point.vector, self.angles(point))

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The tighter of the plant's and the policy's."""
        low, high = self.plant.input_limits
        own = self.policy.interface().limits or (-np.inf, np.inf)
        return np.maximum(low, own[0]), np.minimum(high, own[1])

    def on_limit(self, u: Array) -> np.ndarray:
        return np.any([np.abs(u - limit) <= 1e-9 * np.abs(u) + 1e-14 for limit in self.limits], 0)

    def with_delay(self, steps: int, point: LoopPoint) -> tuple["ClosedLoop", LoopPoint]:
        """The loop with another delay, and the point with its newest input held throughout."""
        plant = self.plant.with_signals(delay_steps=steps)
        n, m = len(plant.states), len(plant.inputs)
        held = np.tile(point.vector[n : n + m], (plant.signals.held, 1))
        vector = np.r_[point.vector[:n], held.ravel(), point.vector[plant_size(self.plant) :]]
        template = point.template._replace(plant=point.template.plant._replace(held=held))
        return self._replace(plant=plant), LoopPoint(vector, template)


class OperatingPoint(NamedTuple):
    """A loop linearised at a point. The columns of `basis` span the state that takes part in it."""

    system: ClosedLoop
    point: LoopPoint
    local: Linearized
    basis: Array

    @staticmethod
    def at(system: ClosedLoop, point: LoopPoint) -> "OperatingPoint":
        local = system.at(point)
        return OperatingPoint(system, point, local, acting_basis(system.plant, local))

    @property
    def unit(self) -> np.ndarray:
        """A size for each part of the state, to perturb it by a share of."""
        return np.abs(self.point.vector) + 1e-2

    @property
    def is_equilibrium(self) -> Array:
        xp, point, inside = module(self.basis), self.point.vector, self.basis @ self.basis.T
        change = self.system.change(self.point, self.local.after)
        with np.errstate(invalid="ignore"):
            J = inside @ (self.local.A - xp.eye(len(point), dtype=point.dtype))
            still = roots.is_root(inside @ change, J, point, abs(inside) @ abs(point)).all()
        if self.system.plant.integrator is not None:  # A whole turn in each sample is motion.
            n = len(self.system.plant.states)
            still &= (abs(self.local.after.vector - point - change)[:n] < np.pi).all()
        finite = xp.isfinite(self.local.jacobian).all()
        return xp.isfinite(change).all() & xp.where(finite, still, ~change.any())

    def undelayed(self) -> "OperatingPoint":
        """With a long delay cut short, for all that does not depend on a delay."""
        if self.system.plant.signals.delay_steps <= _LONG_DELAY:
            return self
        return OperatingPoint.at(*self.system.with_delay(1, self.point))


def acting_basis(plant: Plant, local: Linearized) -> Float[Array, "size k"]:
    """All of the plant's state, and the policy's but for what is constant or never acts."""
    size, first, acts = len(local.before), plant_size(plant), acting(plant, local)
    if not is_eager():  # Shapes are fixed, so an idle state keeps a column of zeros.
        return jnp.diag(acts).astype(local.before.dtype)
    basis = np.eye(size)[:, first:][:, acts[first:]]
    # Mixtures of states can be idle too, as when three errors are summed for two inputs.
    J, outside = local.jacobian[:size], np.r_[:first, size : local.jacobian.shape[1]]
    for constant in (False, True) if np.isfinite(J).all() else ():
        drift = basis.T @ local.A @ basis - np.eye(basis.shape[1])
        if not drift.size or np.abs(np.linalg.eigvals(drift)).min() > 1e-9:
            break
        links = (basis.T @ J[:, outside]).T if constant else local.command_slope[:, :size] @ basis
        drift = np.where(np.abs(drift) > 1e-14, drift, 0)
        test = np.vstack([drift.T if constant else drift, links])
        test /= np.maximum(np.abs(test).max(1, keepdims=True), 1e-300)
        _, sizes, directions = scipy.linalg.svd(test)
        if (sizes <= 1e-13).any():
            basis = basis @ directions[: len(sizes)][sizes > 1e-13].T
    return np.hstack([np.eye(size)[:, :first], basis])


@jit(brief=True)
def first_point(plant: Plant, policy: Policy, x: Array, u: Array) -> LoopPoint:
    return LoopPoint.of(closed.begin(plant, policy.converged(), x, u))


def warmed_up(system: ClosedLoop, x: Array, u: Array) -> LoopPoint:
    """The loop at the state x, after the input u has been held."""
    point = first_point(system.plant, system.policy, x, u)
    check_order(len(point.vector))
    return hold_plant(system, _on_host(point))


def hold_plant(system: ClosedLoop, point: LoopPoint) -> LoopPoint:
    """The loop after a few samples in which only the policy's state may change."""
    first = plant_size(system.plant)
    for _ in range(_WARM_UP if jax.tree.leaves(point.template.policy) else 0):
        after = system.at(point).after
        point = after._replace(vector=np.concatenate([point.vector[:first], after.vector[first:]]))
    return point


def run(system: ClosedLoop, point: LoopPoint, steps: Array | int) -> LoopPoint:
    if not is_eager():
        return lax.fori_loop(0, steps, lambda _, point: system.advance(point), point)
    for _ in range(int(steps)):
        point = system.at(point).after
    return point


def residual(system: ClosedLoop, start: LoopPoint, inside: Float[Array, "n n"]) -> roots.Residual:
    """Zero where the state is steady along the projector `inside`, and as at `start` across it."""

    def of(vector: Array) -> Array:
        point, away = start._replace(vector=vector), vector - start.vector
        return inside @ system.change(point, system.advance(point)) + away - inside @ away

    return of


@jit(brief=True)
def _newton(system: ClosedLoop, start: LoopPoint, inside: Array, folds: Array) -> Array:
    change = residual(system, start, inside)
    return roots.newton(change, start.vector, noise=jnp.abs, folds=folds)[0]


def solve(system: ClosedLoop, start: LoopPoint, basis: Array, folds: int = 0) -> LoopPoint:
    """Where Newton's method ends, for the part of the state that `basis` spans."""
    vector = _newton(system, start, basis @ basis.T, np.array(folds, np.int32))
    return start._replace(vector=_on_host(vector))


def search(system: ClosedLoop, guess: LoopPoint, turn: float) -> tuple[OperatingPoint, Array]:
    """An equilibrium with each angle within `turn` of the guess's, and whether it is one.

    Newton's method finds unstable ones too. But on a limit the Jacobian is blind to what an
    integrator will do, so it starts again from points along the loop's own trajectory.
    """
    xp = module(guess.vector)
    reach = xp.where(system.angles(guess), turn, roots.FARTHEST * (1 + abs(guess.vector)))

    def examined(point: LoopPoint) -> tuple[Array, tuple]:
        """The loop itself is left out, as `lax.while_loop` carries only arrays."""
        there = OperatingPoint.at(system, point)
        return there.is_equilibrium & (abs(system.change(guess, point)) < reach).all(), there[1:]

    def goes_on(state: tuple) -> Array:
        stage, simulated, found, _ = state
        return ~found & xp.isfinite(simulated.vector).all() & (stage < len(_SCHEDULE))

    def advance(state: tuple) -> tuple:
        stage, simulated, _, (point, _, basis) = state
        steps = xp.asarray(_SCHEDULE)[stage]
        simulated = run(system, simulated, steps)
        ways = (lambda: simulated, lambda: solve(system, point, basis, _FOLDS))
        after = ways[int(steps == 0)]() if is_eager() else lax.cond(steps > 0, *ways)
        return stage + 1, simulated, *examined(after)

    state = (0, guess, *examined(guess))
    while is_eager() and goes_on(state):
        state = advance(state)
    *_, found, there = state if is_eager() else lax.while_loop(goes_on, advance, state)
    return OperatingPoint(system, *there), found


def find_equilibrium(system: ClosedLoop, guess: LoopPoint) -> OperatingPoint | None:
    """The equilibrium near the guess, with each angle within a quarter turn of it; or None."""
    if (delay := system.plant.signals.delay_steps) > _LONG_DELAY:  # It moves no equilibrium.
        found = find_equilibrium(*system.with_delay(1, guess))
        return found and OperatingPoint.at(*found.system.with_delay(delay, found.point))
    candidate, found = search(system, guess, np.pi / 2)
    return candidate if found else None
