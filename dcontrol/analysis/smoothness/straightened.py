"""A loop with straight lines in place of its flat spots."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float, PyTree

from ...model.faults import control_law
from ...model.plant import Plant
from ...model.policy import Policy
from ...model.policy_snapshot import PolicySnapshot
from ...model.signals import WIDE
from ...runtime.arrays import Array, ArrayLike
from ...runtime.registry import self_contained
from ...runtime.user_code.function import UserFunction
from ..equilibrium import ClosedLoop
from ..linearization import LoopPoint, plant_size, ravel_floats, reachable
from . import flat_spots
from .discontinuities import NO_SLOPE
from .perturbations import Perturbations, PolicyPart, Responses

Rule = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Which dead zones matter, given the Jacobian, those that act on both sides, and all."""


class Line(NamedTuple):
    """`g(v) + slopes (v - centre)`, in which `g` sees the `frozen` arguments at the centre."""

    centre: Float[np.ndarray, " k"]
    frozen: Bool[np.ndarray, " k"]
    slopes: Float[np.ndarray, "rows k"]

    def parts(self, v: Array) -> tuple[Array, Array]:
        return jnp.where(self.frozen, self.centre, v), jnp.dot(self.slopes, v - self.centre)


@self_contained
class _StraightFunction(eqx.Module):
    function: UserFunction
    line: Line

    def __call__(self, x: Array, u: Array, params: PyTree) -> Array:
        seen, added = self.line.parts(jnp.concatenate([x, u]))
        return self.function(seen[: len(x)], seen[len(x) :], params, dtype=x.dtype) + added


@self_contained
class _StraightPolicy(Policy):
    policy: Policy
    line: Line

    def init(self, y: ArrayLike) -> PyTree:
        return self.policy.init(y)

    def step(
        self,
        state: PyTree,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[PyTree, Array]:
        vector, unravel = ravel_floats(state)
        size = len(vector)
        seen, added = self.line.parts(jnp.concatenate([vector, jnp.asarray(y)]))
        given = (a if a is None else jnp.asarray(a) for a in (reference, applied))
        after, u = control_law(self.policy)(unravel(seen[:size]), seen[size:], *given)
        vector, unravel = ravel_floats(after)
        return unravel(vector + added[:size]), jnp.ravel(u) + added[size:]


@dataclass(frozen=True)
class PartFlatSpots:
    """The flat spots of one part."""

    centre: np.ndarray
    jacobian: Float[np.ndarray, "rows k"]
    found: Bool[np.ndarray, "rows k"]
    quantised: Bool[np.ndarray, "rows k"]
    slopes: Float[np.ndarray, "2 rows k"]
    """The Jacobian beyond them, on each side."""
    errors: Float[np.ndarray, " rows"]
    has_infinite_slope: bool

    def line(self, rows: slice, side: int | None) -> Line:
        """With `side` None, only the quantisers are straightened."""
        frozen = np.count_nonzero((self.quantised if side is None else self.found)[rows], 0) > 0
        slopes = self.slopes[side or 0][rows]
        if side is None:
            slopes = np.where(self.quantised[rows], slopes, self.jacobian[rows])
        return Line(self.centre, frozen, slopes - self.jacobian[rows] * ~frozen)


def _matter_in_plant(n: int, J: np.ndarray, odd: np.ndarray, any_side: np.ndarray) -> np.ndarray:
    """Which dead zones interrupt the loop. An end stop is one too in form, but does not.

    `odd` are those that act on both sides. Between two states they count if they are a gap between
    two bodies, or if the inputs reach a state, or a state the outputs, only through them.
    """
    keep = odd.copy()
    keep[:n, n:] |= any_side[:n, n:] & ~J[:n, n:].any(0)
    keep[n:] |= any_side[n:] & ~J[n:].any(1, keepdims=True)
    if len(J) - n > WIDE:  # A dark pixel is no dead sensor.
        keep[n:] &= ~J[n:].any(0)
    between = odd[:n, :n] & (J[:n, :n] == 0)
    paths = (J != 0) | keep
    paths[:n, :n] = J[:n, :n] != 0
    driven = reachable(paths[:n, :n], paths[:n, n:].any(1))
    seen = reachable(paths[:n, :n].T, paths[n:, :n].any(0))
    gap = odd[:n, :n].sum(1, keepdims=True) > 1
    keep[:n, :n] = between & (gap | ~driven[:, None] | ~seen[None])
    return keep


def _saturates(J: np.ndarray, inner: np.ndarray, outer: np.ndarray, states: int) -> bool:
    """Whether an edge cuts a path from the part's inputs, as a limit does and a dead zone does not.

    Past a rate limit, or with anti-windup at work, new slopes appear too. Backlash that engages
    cuts only the slope of a state that no input had reached.
    """
    driven = reachable(J[:states, :states] != 0, np.count_nonzero(J[:states, states:], 1) > 0)
    cut = (np.abs(inner) > 0.5 * np.abs(J)) & (np.abs(outer) < 0.1 * np.abs(J))
    return bool(cut[:, np.r_[driven, np.ones(J.shape[1] - states, bool)]].any())


def _classified(moves: Perturbations, sweep: Responses, matter: Rule, states: int) -> PartFlatSpots:
    _, J = moves.jacobian(moves.point)
    where = (sweep.rows, sweep.columns)

    def table(entries: np.ndarray) -> np.ndarray:
        full = np.zeros((*entries.shape[:-1], *J.shape), entries.dtype)
        full[(..., *where)] = entries
        return full

    stairs, bands = flat_spots.quantisers(sweep), flat_spots.dead_bands(sweep)
    zones, indices = flat_spots.dead_zones(sweep)
    quantised, sharp = np.isfinite(stairs.slope[0]), np.isfinite(zones.slope)
    beyond = flat_spots.Lines(*(np.where(sharp, a, b) for a, b in zip(zones, bands, strict=True)))
    odd, any_side = beyond.slope[0] * beyond.slope[1] > 0, np.isfinite(beyond.slope).any(0)
    dead = matter(J, table(odd & ~quantised), table(any_side & ~quantised))[where]
    dead = dead[None] & np.isfinite(beyond.slope)

    @functools.cache
    def jacobian_at(side: int, column: int, index: int) -> np.ndarray:
        size = (1 - 2 * side) * sweep.moves[0, index, np.argmax(sweep.columns == column)]
        return np.nan_to_num(moves.jacobian(moves.point + size * np.eye(J.shape[1])[column])[1])

    steps = []
    for side, entry in zip(*np.nonzero(dead), strict=True):
        column, is_sharp = int(sweep.columns[entry]), sharp[side, entry]
        engaged = np.abs(sweep.slopes[side, :, entry]) >= 0.95 * abs(beyond.slope[side, entry])
        if engaged.any():  # A relay has no slope to engage.
            index = int(indices[side, entry] if is_sharp else np.argmax(engaged))
            inner = jacobian_at(side, column, index - 1) if is_sharp else J
            outer = jacobian_at(side, column, index)
            dead[side, entry] = not _saturates(J, inner, outer, states)
            steps += [(side, outer - inner)] if dead[side, entry] and is_sharp else []

    # A kink on a frozen argument shows only here, so each side starts from its own slopes.
    change = table(np.nan_to_num(sweep.slopes[:, 0] - sweep.nominal))
    change *= np.abs(change) > 1e-6 * np.abs(J).max(1, keepdims=True)
    change *= table(quantised | dead.any(0)).any(0)
    for side, step in steps:  # Backlash that engages changes other slopes too.
        change[side] = np.where(np.abs(step) > np.abs(change[side]), step, change[side])
    own = np.where(quantised, stairs.slope, np.where(dead & ~sharp, beyond.slope, np.nan))
    slopes = np.where(table(np.isfinite(own)), table(np.nan_to_num(own)), J + change)
    errors = np.where(quantised, stairs.error, np.where(dead, beyond.error, 0)).max(0)
    found = table(quantised | dead.any(0))
    infinite = flat_spots.has_infinite_slope(sweep)
    return PartFlatSpots(
        moves.point, J, found, table(quantised), slopes, table(errors).sum(1), infinite
    )


def _scanned(moves: Perturbations, matter: Rule, states: int) -> PartFlatSpots | None:
    if moves.is_polynomial:
        return None
    with np.errstate(all="ignore"):
        sweep = moves.responses()
        return _classified(moves, sweep, matter, states) if len(sweep.rows) else None


@dataclass(frozen=True)
class FlatSpots:
    """Those of a whole loop, round one point. A part that is smooth for certain has None."""

    system: ClosedLoop
    plant: PartFlatSpots | None
    policy: PartFlatSpots | None

    @staticmethod
    def of(system: ClosedLoop, point: LoopPoint) -> "FlatSpots":
        plant, first, local = system.plant, plant_size(system.plant), system.at(point)
        n, m, own = len(plant.states), len(plant.inputs), len(point.vector) - first
        low, high = np.c_[np.tile([[-np.inf], [np.inf]], n), np.array(plant.input_limits)]
        centre = np.r_[point.vector[:n], local.sample.u]
        moves = Perturbations(Partial(Plant.f_and_y, plant), centre, low, high)
        of_plant = _scanned(moves, functools.partial(_matter_in_plant, n), n)
        if not isinstance(system.policy, PolicySnapshot):
            return FlatSpots(system, of_plant, None)

        def matter(J: np.ndarray, odd: np.ndarray, any_side: np.ndarray) -> np.ndarray:
            """A law that acts on one side only counts where the input would otherwise be dead."""
            idle = np.zeros(len(J), bool)
            idle[own : own + m] = ~J[own : own + m].any(1) & ~system.on_limit(local.sample.u)
            return odd | (any_side & idle[:, None])

        part = PolicyPart(system.policy, point.template.policy, system.reference)
        centre = np.r_[point.vector[first:], local.sample.measured]
        moves = Perturbations(
            part, centre, np.full(len(centre), -np.inf), np.full(len(centre), np.inf)
        )
        return FlatSpots(system, of_plant, _scanned(moves, matter, own))

    @property
    def _parts(self) -> list[PartFlatSpots]:
        return [part for part in (self.plant, self.policy) if part is not None]

    def __bool__(self) -> bool:
        return any(part.found.any() for part in self._parts)

    @property
    def description(self) -> str:
        kinds = ["a quantiser"] * self.has_quantiser
        return " and ".join(kinds + ["a dead zone or backlash"] * self.has_dead_zone)

    @property
    def has_quantiser(self) -> bool:
        return any(part.quantised.any() for part in self._parts)

    @property
    def has_dead_zone(self) -> bool:
        return any((part.found & ~part.quantised).any() for part in self._parts)

    @property
    def is_symmetric(self) -> bool:
        return all(np.allclose(part.slopes[0], part.slopes[1], 1e-9, 0) for part in self._parts)

    @property
    def _policy_rows(self) -> int:
        assert self.policy is not None
        plant = self.system.plant
        return len(self.policy.centre) - len(plant.outputs) + len(plant.inputs)

    @property
    def objection(self) -> str | None:
        if any(part.has_infinite_slope for part in self._parts):
            return NO_SLOPE
        if self.policy is not None and self.policy.quantised[self._policy_rows :].any():
            return "the policy keeps a signal as an integer, which has no slope. Keep it as a float"
        return None

    def straightened(self, side: int | None) -> ClosedLoop:
        """The loop as it acts above its flat spots (0) or below them (1).

        With `side` None it is inside its dead zones, and only its quantisers are straightened.
        """
        plant, policy = self.system.plant, self.system.policy
        n, functions = len(plant.states), {}
        for name, rows in (("dynamics", np.s_[:n]), ("output", np.s_[n:])):
            if self.plant is not None and self.plant.found[rows].any():
                own = getattr(plant, name)
                straight = _StraightFunction(own, self.plant.line(rows, side))
                functions[name] = UserFunction.untraced(straight, own.shape)
        if self.policy is not None and self.policy.found.any():
            policy = _StraightPolicy(policy, self.policy.line(np.s_[: self._policy_rows], side))
        return ClosedLoop(dataclasses.replace(plant, **functions), policy, self.system.reference)

    def errors(self, size: int) -> np.ndarray:
        """Bounds on what the lines leave out, as additions to (the loop's state, u, y)."""
        plant = self.system.plant
        n, m, first = len(plant.states), len(plant.inputs), plant_size(plant)
        errors = np.zeros(size + m + len(plant.outputs))
        if self.plant is not None:
            errors[:n] = self.plant.errors[:n] * (1 if plant.integrator is None else plant.dt)
            errors[size + m :] = self.plant.errors[n:]
        if self.policy is not None:
            errors[first : size + m] = self.policy.errors[: self._policy_rows]
        return errors
