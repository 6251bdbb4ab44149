"""The closed-loop step as a map of one vector, opened at the inputs and outputs."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ..linear.dense import iterate, module
from ..model.plant import Plant
from ..model.signals import WIDE
from ..runtime.arrays import Array
from ..simulation import loop as closed

_MIXTURES = 8


class LoopPoint(NamedTuple):
    """A loop's state as a vector, the plant's part first. `rest` holds its integers and flags."""

    vector: Any
    rest: closed.LoopState


class Linearized(NamedTuple):
    """One step, and the Jacobian of (next state, u, y) by (state, added to u, added to y).

    Where the outputs are many, a few mixtures of them stand for y in the Jacobian.
    """

    after: LoopPoint
    sample: closed.Sample
    jacobian: Array
    command_slope: Array
    """The Jacobian of the policy's input before the plant's limits."""
    before: Array
    """The vector of the point that the step starts from."""


def _is_real(leaf: Any) -> bool:
    return eqx.is_inexact_array(leaf)


def as_point(loop: closed.LoopState) -> LoopPoint:
    return LoopPoint(ravel_pytree(eqx.filter(loop, _is_real))[0], loop)


def as_loop(point: LoopPoint) -> closed.LoopState:
    moving, fixed = eqx.partition(point.rest, _is_real)
    return eqx.combine(ravel_pytree(moving)[1](point.vector), fixed)


def first_point(plant: Plant, policy: Any, x: Array, u: Array) -> LoopPoint:
    return as_point(closed.begin(plant, policy.converged(), x, u))


def advance(plant: Plant, policy: Any, reference: Any, point: LoopPoint) -> Array:
    """The next state's vector."""
    after, _ = closed.step(plant, policy.converged(), as_loop(point), reference=reference)
    return as_point(after).vector


def linearized(
    plant: Plant, policy: Any, reference: Any, point: LoopPoint, mixtures: Array | None = None
) -> Linearized:
    """The step from `point`. `mixtures`, a row each, are the combinations of y to open it at."""
    size, m, p = len(point.vector), len(plant.inputs), len(plant.outputs)
    if mixtures is None and p > WIDE:
        mixtures = np.random.default_rng(0).normal(0, p**-0.5, (_MIXTURES, p))
    mixtures = None if mixtures is None else mixtures.astype(point.vector.dtype)

    def opened(moved: Array) -> tuple[tuple[Array, Array], Any]:
        state, to_input, to_output = jnp.split(moved, [size, size + m])
        to_output = to_output if mixtures is None else to_output @ mixtures
        taps = closed.Taps(sensor=lambda y: y + to_output, actuator=lambda u: u + to_input)
        loop = as_loop(LoopPoint(state, point.rest))
        after, sample = closed.step(plant, policy.converged(), loop, taps, reference=reference)
        y = sample.output if mixtures is None else mixtures @ sample.output
        signals = jnp.concatenate([as_point(after).vector, sample.u, y])
        return (signals, sample.command), (as_point(after), sample)

    nothing = jnp.zeros(m + (p if mixtures is None else len(mixtures)), point.vector.dtype)
    slopes, values = jax.jacfwd(opened, has_aux=True)(jnp.concatenate([point.vector, nothing]))
    return Linearized(*values, *slopes, before=point.vector)


def plant_size(plant: Plant) -> int:
    """How much of a point's vector is the plant's."""
    return len(plant.states) + plant.signals.held * len(plant.inputs)


def acting(plant: Plant, local: Linearized) -> Any:
    """Which states take part in the loop: the plant's, and the policy's that change and reach u."""
    xp, size = module(local.jacobian), len(local.after.vector)
    J, own = local.jacobian[:size], xp.arange(size) >= plant_size(plant)
    able = own & ~(xp.eye(*J.shape) == J).all(1)

    def widen(state: tuple[Any, Any]) -> tuple[Any, Any]:
        more = able & ~state[1] & ((J[:, :size] != 0) & state[1][:, None]).any(0)
        return more.any(), state[1] | more

    direct = able & (local.command_slope[:, :size] != 0).any(0)
    return ~own | iterate(lambda state: state[0], widen, (xp.array(True), direct))[1]
