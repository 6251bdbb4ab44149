"""The one closed-loop step. It is what is simulated, trained and linearised."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ..model import sampled
from ..model.faults import control_law
from ..model.plant import Plant
from ..model.policy import Policy
from ..runtime.arrays import Array

Tap = Callable[[Array], Array]


class LoopState(NamedTuple):
    """The whole state of a closed loop."""

    plant: sampled.Sampled
    policy: PyTree


class Sample(NamedTuple):
    """The signals of one sample, in the order in which they arise."""

    output: Array
    measured: Array
    command: Array
    u: Array


class Taps(NamedTuple):
    """The places where a caller may change a signal: to add noise, or to open the loop."""

    sensor: Tap = lambda y: y
    command: Tap = lambda u: u
    actuator: Tap = lambda u: u
    state: Tap = lambda x: x


def begin(plant: Plant, policy: Policy, x: Array, u: Array, sensor: Tap = lambda y: y) -> LoopState:
    """The loop before its first step: at `x`, with `u` held so far."""
    state = sampled.steady(plant, x, u)
    y = sensor(sampled.measure(plant, state))
    first = jax.tree.map(jnp.asarray, policy.init(y))
    return LoopState(state, jax.tree.map(lambda a: _like(a, x), first))


def step(
    plant: Plant,
    policy: Policy,
    loop: LoopState,
    taps: Taps = Taps(),
    *,
    reference: Array | None = None,
    applied: Array | None = None,
) -> tuple[LoopState, Sample]:
    """Measure, let the policy act, clip its input to the plant's limits, and hold it for `dt`."""
    output = sampled.measure(plant, loop.plant)
    measured = taps.sensor(output)
    state, command = control_law(policy)(loop.policy, measured, reference, applied)
    state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, loop.policy)
    command = jnp.asarray(command, output.dtype).reshape(len(plant.inputs))
    u = plant.limit(taps.command(command))
    after = sampled.advance(plant, loop.plant, taps.actuator(u))
    after = after._replace(x=taps.state(after.x))
    return LoopState(after, state), Sample(output, measured, command, u)


def _like(leaf: Array, x: Array) -> Array:
    floating = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.asarray(leaf, x.dtype if floating else leaf.dtype)
