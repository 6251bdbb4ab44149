"""Find where a closed loop rests, leaving out the policy's state that plays no part in the loop."""

from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from ..model.plant import Plant
from ..model.signals import wrap
from ..runtime.arrays import Array
from ..runtime.jit import jit
from ..solvers import roots
from .linearization import (
    Linearized,
    LoopPoint,
    acting,
    advance,
    first_point,
    linearized,
    plant_size,
)
from .margins.linear_loop import check_order

_WARM_UP = 3

_LONG_DELAY = 16


_first_point, _linearized = jit(first_point, brief=True), jit(linearized, brief=True)


def _angles(plant: Plant, size: int) -> np.ndarray:
    return np.pad(plant.signals.state_angles, (0, size - len(plant.states)))


def residual(plant: Plant, policy: Any, reference: Any, start: LoopPoint, inside: Any) -> Any:
    """Zero where the state rests along the projector `inside`, and is unmoved across it."""

    def of(vector: Array) -> Array:
        moved = advance(plant, policy, reference, LoopPoint(vector, start.rest)) - vector
        away = vector - start.vector
        return inside @ wrap(moved, _angles(plant, len(vector))) + away - inside @ away

    return of


@jit(brief=True)
def _solve(plant: Plant, policy: Any, reference: Any, start: LoopPoint, inside: Array) -> Array:
    return roots.newton(
        residual(plant, policy, reference, start, inside), start.vector, noise=jnp.abs
    )[0]


@dataclass(frozen=True)
class ClosedLoop:
    """A plant under a policy, to be evaluated on the host in float64."""

    plant: Plant
    policy: Any
    reference: Any = None

    def at(self, point: LoopPoint) -> Linearized:
        found = _linearized(self.plant, self.policy, self.reference, point)
        return jax.tree.map(lambda a: np.asarray(a) if eqx.is_inexact_array(a) else a, found)

    def moved(self, point: LoopPoint, after: LoopPoint) -> np.ndarray:
        return wrap(after.vector - point.vector, _angles(self.plant, len(point.vector)))

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The tighter of the plant's and the policy's."""
        low, high = self.plant.input_limits
        own = self.policy.interface().limits or (-np.inf, np.inf)
        return np.maximum(low, own[0]), np.minimum(high, own[1])

    def on_limit(self, u: np.ndarray) -> np.ndarray:
        return np.any([np.abs(u - limit) <= 1e-9 * np.abs(u) + 1e-14 for limit in self.limits], 0)

    def with_delay(self, steps: int, point: LoopPoint) -> tuple["ClosedLoop", LoopPoint]:
        """The loop with another delay, and the point with its newest input held throughout."""
        plant = replace(self.plant, signals=replace(self.plant.signals, delay_steps=steps))
        n, m = len(plant.states), len(plant.inputs)
        held = np.tile(point.vector[n : n + m], (plant.signals.held, 1))
        vector = np.r_[point.vector[:n], held.ravel(), point.vector[plant_size(self.plant) :]]
        loop = point.rest._replace(plant=point.rest.plant._replace(held=held))
        return replace(self, plant=plant), LoopPoint(vector, loop)

    def undelayed(self, rest: "LoopEquilibrium") -> tuple["ClosedLoop", "LoopEquilibrium"]:
        """The loop with a long delay cut short, for all that does not depend on a delay."""
        if self.plant.signals.delay_steps <= _LONG_DELAY:
            return self, rest
        system, point = self.with_delay(1, rest.point)
        return system, LoopEquilibrium.at(system, point)


@dataclass(frozen=True)
class LoopEquilibrium:
    """An equilibrium. The columns of `basis` span the state that takes part in the loop."""

    point: LoopPoint
    local: Linearized
    basis: np.ndarray

    @staticmethod
    def at(system: ClosedLoop, point: LoopPoint) -> "LoopEquilibrium":
        local = system.at(point)
        return LoopEquilibrium(point, local, acting_basis(system, local))

    @property
    def unit(self) -> np.ndarray:
        """A size for each part of the state, to nudge it by a share of."""
        return np.abs(self.point.vector) + 1e-2

    def moved(self, change: np.ndarray) -> LoopPoint:
        return self.point._replace(vector=self.point.vector + change)


def acting_basis(system: ClosedLoop, local: Linearized) -> np.ndarray:
    """All of the plant's state, and the policy's but for what is constant or never acts."""
    size, first = len(local.after.vector), plant_size(system.plant)
    basis = np.eye(size)[:, first:][:, acting(system.plant, local)[first:]]
    # Mixtures of states can be idle too, as when three errors are summed for two inputs.
    J, outside = local.jacobian[:size], np.r_[:first, size : local.jacobian.shape[1]]
    for constant in (False, True):
        drift = basis.T @ J[:, :size] @ basis - np.eye(basis.shape[1])
        if (
            not drift.size
            or not np.isfinite(J).all()
            or np.abs(np.linalg.eigvals(drift)).min() > 1e-9
        ):
            break
        links = (basis.T @ J[:, outside]).T if constant else local.command_slope[:, :size] @ basis
        links = links / np.maximum(np.abs(links).max(1, keepdims=True), 1e-300)
        drift = np.where(np.abs(drift) > 1e-14, drift, 0)
        test = np.vstack([drift.T if constant else drift, links])
        _, sizes, directions = scipy.linalg.svd(
            test / np.maximum(np.abs(test).max(1, keepdims=True), 1e-300)
        )
        if (sizes <= 1e-13).any():
            basis = basis @ directions[: len(sizes)][sizes > 1e-13].T
    return np.hstack([np.eye(size)[:, :first], basis])


def _rests(system: ClosedLoop, point: LoopPoint, local: Linearized, basis: np.ndarray) -> bool:
    size, inside = len(point.vector), basis @ basis.T
    J = inside @ (local.jacobian[:size, :size] - np.eye(size))
    moved, sizes = inside @ system.moved(point, local.after), np.abs(inside) @ np.abs(point.vector)
    return bool(np.all(roots.is_root(moved, J, point.vector, sizes)))


def warmed_up(system: ClosedLoop, x: Any, u: Any) -> LoopPoint:
    """The loop at the state x, after the input u has been held."""
    point = _first_point(system.plant, system.policy, x, u)
    check_order(len(point.vector))
    return warmed(system, point._replace(vector=np.asarray(point.vector)))


def warmed(system: ClosedLoop, point: LoopPoint) -> LoopPoint:
    """The loop after the policy has seen the plant held still for a few samples."""
    first = plant_size(system.plant)
    for _ in range(_WARM_UP if jax.tree.leaves(point.rest.policy) else 0):
        after = system.at(point).after
        point = after._replace(vector=np.concatenate([point.vector[:first], after.vector[first:]]))
    return point


def run(system: ClosedLoop, point: LoopPoint, steps: int) -> LoopPoint:
    for _ in range(steps):
        point = system.at(point).after
    return point


def settle(system: ClosedLoop, point: LoopPoint, basis: np.ndarray) -> LoopPoint:
    """Where Newton's method ends, for the part of the state that `basis` spans."""
    solved = _solve(system.plant, system.policy, system.reference, point, basis @ basis.T)
    return point._replace(vector=np.asarray(solved))


def _damped(system: ClosedLoop, point: LoopPoint) -> LoopEquilibrium | None:
    # What acts can differ between the guess and the solution, as when a limit is left behind.
    for attempt in range(4):
        local = system.at(point)
        if not np.isfinite(local.after.vector).all():
            return None
        basis = acting_basis(system, local)
        if _rests(system, point, local, basis) or not np.isfinite(local.jacobian).all():
            still = np.isfinite(local.jacobian).all() or not system.moved(point, local.after).any()
            return LoopEquilibrium(point, local, basis) if still else None
        if attempt < 3:
            point = settle(system, point, basis)
    return None


def _undamped(system: ClosedLoop, point: LoopPoint) -> LoopEquilibrium | None:
    """Whole Newton steps, which cross the steep stretches of a network that stall damped ones."""
    for _ in range(40):
        local = system.at(point)
        if not (np.isfinite(local.jacobian).all() and np.isfinite(local.after.vector).all()):
            break
        basis, size = acting_basis(system, local), len(point.vector)
        if _rests(system, point, local, basis):
            return LoopEquilibrium(point, local, basis)
        J = basis.T @ (local.jacobian[:size, :size] - np.eye(size)) @ basis
        step = np.linalg.lstsq(J, basis.T @ system.moved(point, local.after))[0]
        point = point._replace(vector=point.vector - basis @ step)
    return None


def find_equilibrium(system: ClosedLoop, guess: LoopPoint) -> LoopEquilibrium | None:
    """The equilibrium near the guess, or None.

    Newton's method finds unstable ones too, but can stall on a limit. So the loop then runs for a
    while, which brings it off the limit if it is going to leave it.
    """
    if (delay := system.plant.signals.delay_steps) > _LONG_DELAY:  # It moves no equilibrium.
        short, point = system.with_delay(1, guess)
        found = find_equilibrium(short, point)
        return found and LoopEquilibrium.at(*short.with_delay(delay, found.point))
    point = guess
    for steps in (0, 10, 100, 400):
        point = run(system, point, steps)
        if not np.isfinite(point.vector).all():
            break
        if (found := _damped(system, point) or _undamped(system, point)) is not None:
            far = roots.FARTHEST * (1 + np.abs(guess.vector))
            far[_angles(system.plant, len(far))] = np.pi / 2
            if np.all(np.abs(system.moved(guess, found.point)) < far):
                return found
    return None
