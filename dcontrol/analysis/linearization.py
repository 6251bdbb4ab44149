"""The closed-loop step as a map of one vector, opened at the inputs and outputs."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Bool

from ..linear.dense import iterate, module
from ..model.plant import Plant
from ..model.policy import Policy
from ..model.signals import WIDE
from ..runtime.arrays import Array, Scalar
from ..simulation import loop as closed

T = TypeVar("T")

_MIXTURES = 8


def ravel_floats(tree: T) -> tuple[jax.Array, Callable[[Array], T]]:
    """The floating-point arrays of a tree as one vector, and the map from one to such a tree."""
    floats, others = eqx.partition(tree, eqx.is_inexact_array)
    vector, unravel = ravel_pytree(floats)
    return vector, lambda new: eqx.combine(unravel(jnp.asarray(new, vector.dtype)), others)


class LoopPoint(NamedTuple):
    """A loop's state as a vector, the plant's part first. `template` has its integers and flags."""

    vector: Array
    template: closed.LoopState

    @staticmethod
    def of(state: closed.LoopState) -> "LoopPoint":
        return LoopPoint(ravel_floats(state)[0], state)

    @property
    def state(self) -> closed.LoopState:
        return ravel_floats(self.template)[1](self.vector)

    def shifted(self, change: Array) -> "LoopPoint":
        return self._replace(vector=self.vector + change)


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

    @property
    def A(self) -> Array:
        """The Jacobian of the next state by the state."""
        return self.jacobian[: len(self.before), : len(self.before)]


def linearized(
    plant: Plant,
    policy: Policy,
    reference: Array | None,
    point: LoopPoint,
    mixtures: Array | None = None,
) -> Linearized:
    """The step from `point`. `mixtures`, a row each, are the combinations of y to open it at."""
    size, m, p = len(point.vector), len(plant.inputs), len(plant.outputs)
    if mixtures is None and p > WIDE:
        mixtures = np.random.default_rng(0).normal(0, p**-0.5, (_MIXTURES, p))
    mixtures = None if mixtures is None else mixtures.astype(point.vector.dtype)

    def opened(moved: Array) -> tuple[tuple[Array, Array], tuple[LoopPoint, closed.Sample]]:
        vector, to_input, to_output = jnp.split(moved, [size, size + m])
        to_output = to_output if mixtures is None else to_output @ mixtures
        taps = closed.Taps(sensor=lambda y: y + to_output, actuator=lambda u: u + to_input)
        state = point._replace(vector=vector).state
        state, sample = closed.step(plant, policy.converged(), state, taps, reference=reference)
        after, y = (
            LoopPoint.of(state),
            sample.output if mixtures is None else mixtures @ sample.output,
        )
        return (jnp.concatenate([after.vector, sample.u, y]), sample.command), (after, sample)

    nothing = jnp.zeros(m + (p if mixtures is None else len(mixtures)), point.vector.dtype)
    slopes, values = jax.jacfwd(opened, has_aux=True)(jnp.concatenate([point.vector, nothing]))
    return Linearized(*values, *slopes, before=point.vector)


def plant_size(plant: Plant) -> int:
    """How much of a point's vector is the plant's."""
    return len(plant.states) + plant.signals.held * len(plant.inputs)


def reachable(links: Bool[Array, "n n"], start: Bool[Array, " n"]) -> Bool[Array, " n"]:
    """The nodes that paths from `start` lead to, where `links[i, j]` leads from j to i."""

    def widen(state: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
        more = ~state[1] & (links & state[1][None]).any(1)
        return more.any(), state[1] | more

    return iterate(lambda state: state[0], widen, (start.any(), start))[1]


def acting(plant: Plant, local: Linearized) -> Array:
    """Which states take part in the loop: the plant's, and the policy's that change and reach u."""
    xp, size = module(local.jacobian), len(local.before)
    J, own = local.jacobian[:size], xp.arange(size) >= plant_size(plant)
    changes = own & ~(xp.eye(*J.shape) == J).all(1)
    direct = changes & (local.command_slope[:, :size] != 0).any(0)
    return ~own | reachable((local.A.T != 0) & changes[:, None], direct)
