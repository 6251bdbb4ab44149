"""The fixed part of a trained policy: between the plant's raw signals and scaled deviations."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..design.local_design import LocalDesign
from ..errors import InputError
from ..model.faults import FaultTolerant
from ..model.policy import Goal, Interface, State
from ..model.signals import WIDE, Constants, Signals, clip, wrap
from ..model.task import Task
from ..runtime.arrays import Array, ArrayLike, Scalar
from ..runtime.registry import stored
from ..runtime.trees import changed
from .leak import leaky_clip


class Deviation(NamedTuple):
    """A measurement, relative to the equilibrium that the reference asks for, and scaled."""

    error: Array
    smooth: Array
    """The error with each angle as a sine and a cosine: it has no jump at half a turn."""
    holding: Array
    """The input that holds the reference, relative to the one that holds the goal."""
    shift: Array
    """The output of that equilibrium, relative to the goal's."""
    set_point: Array


@stored("Frame")
@dataclass(frozen=True, eq=False)
class Scaling(Constants):
    dt: float
    goal: Goal
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    y_scale: np.ndarray
    u_scale: np.ndarray
    low: np.ndarray
    high: np.ndarray
    angles: np.ndarray
    moves: np.ndarray
    """From a scaled change of the reference to that of the equilibrium's (u, y)."""
    set_points: np.ndarray
    """From a scaled change of the reference to the network's inputs for it."""

    @staticmethod
    def of(task: Task, design: LocalDesign) -> "Scaling":
        plant, model = task.plant, design.model
        x, u, y = (np.asarray(a, float) for a in (task.goal.x, task.goal.u, task.goal.y))
        set_points = np.zeros((0, len(y)))
        if task.references is not None:
            half = np.asarray(task.references.high - task.references.low) / 2 / model.y_scale
            set_points = np.eye(len(y))[half > 0] / half[half > 0, None]
        moves = design.moves if len(y) > WIDE else design.moves @ design.held
        moves = np.where(np.abs(moves) > 1e-10, moves, 0)
        plain = Scaling.unscaled(plant.signals, plant.dt, Goal(x, u, y, plant.states), moves)
        scaling = replace(
            plain, y_scale=model.y_scale, u_scale=model.u_scale, set_points=set_points
        )
        return WideScaling(**vars(scaling), held=design.held) if len(y) > WIDE else scaling

    @staticmethod
    def unscaled(signals: Signals, dt: float, goal: Goal, moves: np.ndarray) -> "Scaling":
        names, p = (signals.inputs, signals.outputs), len(goal.y)
        scales, limits = (np.ones(p), np.ones(len(goal.u))), (signals.low, signals.high)
        return Scaling(
            dt, goal, *names, *scales, *limits, signals.output_angles, moves, np.zeros((0, p))
        )

    def retimed(self, dt: float) -> "Scaling":
        return replace(self, dt=dt)

    @property
    def smooth_size(self) -> int:
        return len(self.angles) + int(self.angles.sum())

    def measurement(self, y: ArrayLike, name: str = "y") -> jax.Array:
        return as_outputs(y, self.outputs, name)

    def difference(self, y: Array, other: Array) -> Array:
        """`y - other`, with angles wrapped, scaled."""
        return wrap(y - _like(other, y), self.angles) * _like(1 / self.y_scale, y)

    def deviation_of(self, y: Array, reference: ArrayLike | None) -> Deviation:
        m, wanted = len(self.u_scale), self.goal.y
        holding, set_point = jnp.zeros(m, y.dtype), jnp.zeros(len(self.set_points), y.dtype)
        shift = jnp.zeros_like(y)
        if reference is not None:
            moved = self.difference(_like(self.measurement(reference, "reference"), y), wanted)
            holding, shift = jnp.split(self._equilibrium(moved), [m])
            set_point = _like(self.set_points, y) @ moved
            wanted = _like(wanted, y) + shift * _like(self.y_scale, y)
        error = smooth = self.difference(y, wanted)
        if self.angles.any():
            raw, unit = y - _like(wanted, y), np.minimum(self.y_scale, 1).tolist()
            parts = [
                jnp.sin(raw[i]) / unit[i] if a else error[i] for i, a in enumerate(self.angles)
            ]
            parts += [(1 - jnp.cos(raw[i])) / unit[i] for i in np.flatnonzero(self.angles).tolist()]
            smooth = jnp.stack(parts)
        return Deviation(error, smooth, holding, shift, set_point)

    def _equilibrium(self, moved: Array) -> Array:
        return _like(self.moves, moved) @ moved

    def scaled_input(self, u: Array) -> Array:
        """An input as a scaled deviation from the one that holds the goal."""
        return (u - _like(self.goal.u, u)) * _like(1 / self.u_scale, u)

    def wanted_input(self, deviation: Array) -> Array:
        return _like(self.goal.u, deviation) + deviation * _like(self.u_scale, deviation)

    def resting_input(self, dtype: np.dtype) -> Array:
        return jnp.asarray(np.clip(self.goal.u, self.low, self.high).astype(dtype))

    def limit(self, u: Array) -> Array:
        return clip(u, self.low, self.high)


@stored("WideFrame")
@dataclass(frozen=True, eq=False)
class WideScaling(Scaling):
    """For many outputs: `moves` has a column for each combination of them that can be held."""

    held: np.ndarray

    def _equilibrium(self, moved: Array) -> Array:
        return super()._equilibrium(_like(self.held, moved) @ moved)


class ScaledPolicy(FaultTolerant[State]):
    """A policy that was made for a task."""

    scaling: Scaling = eqx.field(static=True, kw_only=True)
    leak: Scalar | None = eqx.field(default=None, kw_only=True)
    """Set only during training: see `with_leak`."""

    @property
    def dt(self) -> float:
        return self.scaling.dt

    @property
    def goal(self) -> Goal:
        return self.scaling.goal

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.scaling.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.scaling.outputs

    @property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        return self.scaling.low.copy(), self.scaling.high.copy()

    @property
    def angles(self) -> np.ndarray:
        return self.scaling.angles

    def interface(self) -> Interface:
        return super().interface()._replace(output_scale=self.scaling.y_scale)

    def with_leak(self, share: Scalar) -> Self:
        return changed(self, leak=share)

    def limited(self, wanted: Array) -> Array:
        own = self.scaling
        if self.leak is None:
            return own.limit(wanted)
        return leaky_clip(wanted, own.low, own.high, own.u_scale, self.leak)


def as_outputs(y: ArrayLike, outputs: tuple[str, ...], name: str) -> jax.Array:
    """`y` as a vector of floats, once it is known to have a value for each output."""
    y = jnp.asarray(y)
    if y.shape != (len(outputs),) and (y.shape, len(outputs)) != ((), 1):
        wanted = f"the outputs {outputs}"
        wanted = wanted if len(outputs) <= WIDE else f"{len(outputs)} outputs as one vector"
        raise InputError(f"`{name}` must hold {wanted}, but has shape {y.shape}.")
    return y.reshape(-1).astype(jnp.result_type(y, 1.0))


def _like(value: Array, other: Array) -> Array:
    return value.astype(other.dtype)
