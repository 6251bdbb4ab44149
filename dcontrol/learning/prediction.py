"""The losses that make a latent model real: it must predict its own code, and the costs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..eager import Array
from ..model.faults import control_law
from ..policies.derivative import rewrapped, unwrapped

STEPS = 8
_CONSISTENCY = 0.05


class Windows(NamedTuple):
    """Short stretches of episodes that had noise on their inputs, one a row."""

    state: Any
    """The policy's state before the first sample."""
    y: Array
    """The outputs; for pictures, the lens's readings."""
    applied: Array
    """Row k is the input that was sent before measurement k."""
    cost: Array
    reference: Array | None
    weight: Array
    """Undoes the preference for eventful stretches with which these were drawn."""


def prediction_loss(policy: Any, windows: Any) -> tuple[Array, tuple[Array, Array, Array]]:
    """The loss; the squared errors of the model and of guessing no change; the costs themselves."""
    core = unwrapped(policy).with_lens(None)
    policy = rewrapped(policy, core)

    def one(window: Windows) -> tuple[Array, ...]:
        def encode(state: Any, row: tuple[Array, Array]) -> tuple[Any, Array]:
            state, _ = control_law(policy)(state, row[0], window.reference, row[1])
            return state, policy.latent(state)

        z = lax.scan(encode, window.state, (window.y, window.applied))[1]
        inputs = core.model_inputs(window.applied[1:], window.reference)
        predicted, costs = core.model.predict(z[0], inputs)
        true, later = window.cost[:-1] / core.cost_scale, lax.stop_gradient(z[1:])
        moved = later - lax.stop_gradient(z[0])[None]
        errors = (costs - true, true - true[0], predicted - later, moved)
        return *(jnp.mean(error**2) for error in errors), jnp.stack([true, costs]) * core.cost_scale

    missed, naive, drift, moved, both = jax.vmap(one)(windows)
    tiny = jnp.finfo(missed.dtype).eps
    # Past ten times the typical error, a window counts for less: it is where a linear model ends.
    scaled = missed / (naive.mean() + tiny)
    loss = 10 * jnp.log1p(scaled / 10).mean() + _CONSISTENCY * drift.mean() / (moved.mean() + tiny)
    return loss, (windows.weight @ missed, windows.weight @ naive, both)
