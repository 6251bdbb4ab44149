"""Ride out a reading that is not finite, as the exported C does."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..runtime.arrays import Array, ArrayLike
from ..runtime.jit import jit
from ..runtime.precision import full_precision
from ..runtime.trees import all_finite, chosen
from .policy import Policy, State, has_user_code
from .user_policy import keywords_for

Step = Callable[[State, Array, Array | None, Array | None], tuple[State, Array]]


class FaultTolerant(Policy[State]):
    """If an argument or the result is not finite, `step` holds its input and its state."""

    @abc.abstractmethod
    def control_law(
        self, state: State, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[State, Array]:
        """`step` without that guard."""

    @abc.abstractmethod
    def last_input(self, state: State) -> Array:
        """The input of the last good step; before the first, the one that holds the goal."""

    def step(
        self,
        state: State,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[State, Array]:
        signals = _as_array(y), *(a if a is None else _as_array(a) for a in (reference, applied))
        if has_user_code(self):  # It may have changed since the last call.
            with full_precision():
                return _guarded(self, state, *signals)
        return _compiled(self.prepared(), state, *signals)


def _as_array(value: ArrayLike) -> Array:
    return value if isinstance(value, Array) else jnp.asarray(value)


def control_law(policy: Policy[State]) -> Step[State]:
    """The policy's step as simulation and analysis take it: there a NaN must show."""
    if isinstance(policy, FaultTolerant) and type(policy).step is FaultTolerant.step:
        return policy.control_law
    return lambda state, y, *given: policy.step(state, y, **keywords_for(policy, *given))


def _guarded(
    policy: FaultTolerant[State],
    state: State,
    y: Array,
    reference: Array | None = None,
    applied: Array | None = None,
) -> tuple[State, Array]:
    # Only a faulty first measurement leaves a state that is not finite.
    state = chosen(all_finite(state), state, policy.init(y))
    after, u = policy.control_law(state, y, reference, applied)
    good = all_finite((y, reference, applied, after, u))
    held = jax.tree.map(lambda old, new: jnp.asarray(old, jnp.result_type(new)), state, after)
    return chosen(good, (after, u), (held, policy.last_input(state).astype(u.dtype)))


_compiled = jit(_guarded, brief=True)
