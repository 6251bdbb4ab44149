"""A finite-horizon optimal control problem, and a plan for it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ..runtime.arrays import Array, cast
from ..runtime.closures import closure_convert

_NONE = np.zeros(0, np.float32)


class ControlProblem(NamedTuple):
    """Minimise the stage costs and the terminal cost from `x0`, with `low <= u <= high`.

    `step(x, u)` gives the next state and the constraints, which should not be above zero. One whose
    multiplier would pass `most` is allowed to give way.
    """

    step: Callable[[Array, Array], tuple[Array, Array]]
    cost: Callable[[Array, Array], Array]
    terminal: Callable[[Array], Array]
    x0: Float[Array, " n"]
    low: Float[Array, " m"]
    high: Float[Array, " m"]
    u_scale: Float[Array, " m"]
    curvature: Float[Array, " m"]
    """About how the cost-to-go bends with each input."""
    g_scale: Float[Array, " c"] = _NONE
    stiffness: Float[Array, " c"] = _NONE
    """The first weight of each constraint's penalty."""
    most: Float[Array, " c"] = _NONE

    def explicit(self) -> "ControlProblem":
        """The same problem as a pytree of arrays: what its functions captured is among them."""
        x, u = self.x0, self.low
        return cast(self._replace(step=None, cost=None, terminal=None), x.dtype)._replace(
            step=closure_convert(self.step, x, u),
            cost=closure_convert(self.cost, x, u),
            terminal=closure_convert(self.terminal, x),
        )


class Plan(NamedTuple):
    """At stage k, apply `u[k] + gain[k] @ (state - x[k])`."""

    x: Float[Array, "horizon+1 n"]
    u: Float[Array, "horizon m"]
    gain: Float[Array, "horizon m n"]
    multipliers: Float[Array, "horizon c"]


class TerminalLaw(NamedTuple):
    """Where plans should end, and a law `u + gain @ (state - x)` that holds them there."""

    x: Float[Array, " n"]
    u: Float[Array, " m"]
    gain: Float[Array, "m n"]
    angles: Array
    """Which states are angles."""

    def turns(self, x: Array, towards: Array) -> Array:
        """What to add to x, in whole turns, for its angles to lie near those of `towards`."""
        return jnp.where(self.angles, math.tau * jnp.round((towards - x) / math.tau), 0)

    def from_stage(self, plan: Plan, k: Array) -> Plan:
        """The plan, with this law from stage k on."""
        x = self.x + self.turns(self.x, plan.x[k])

        def joined(early: Array, late: Array) -> Array:
            before = (jnp.arange(len(early)) < k).reshape(-1, *[1] * late.ndim)
            return jnp.where(before, early, late[None])

        return Plan(*map(joined, plan, (x, self.u, self.gain, jnp.zeros_like(plan.multipliers[0]))))
