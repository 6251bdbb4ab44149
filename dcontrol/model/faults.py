"""Ride out a reading that is not finite, as the exported C does."""

import abc
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import ArrayLike, PyTree

from ..eager import full_precision, jit
from .policy import Policy, prepared
from .user_policy import has_user_code

Step = Callable[[PyTree, Array, Array | None, Array | None], tuple[PyTree, Array]]


class FaultTolerant(Policy):
    """If an argument or the result is not finite, `step` holds its input and its state."""

    @abc.abstractmethod
    def control_law(
        self, state: PyTree, y: Array, reference: Array | None, applied: Array | None
    ) -> tuple[PyTree, Array]:
        """`step` without that guard."""

    @abc.abstractmethod
    def last_input(self, state: PyTree) -> Array:
        """The input of the last good step; before the first, the one that holds the goal."""

    def step(
        self,
        state: PyTree,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[PyTree, Array]:
        signals: list[PyTree] = [
            a if a is None or eqx.is_array(a) else jnp.asarray(a) for a in (y, reference, applied)
        ]
        if has_user_code(self):  # It may have changed since the last call.
            with full_precision():
                return _guarded(self, state, *signals)
        return _compiled(prepared(self), state, *signals)


def control_law(policy: Policy) -> Step:
    """The policy's step as simulation and analysis take it: there a NaN must show."""
    return policy.control_law if isinstance(policy, FaultTolerant) else policy.step


def all_finite(tree: PyTree) -> Array:
    numbers = (a for a in jax.tree.leaves(tree) if isinstance(a, float) or eqx.is_inexact_array(a))
    return jnp.all(jnp.array([jnp.isfinite(a).all() for a in numbers], bool))


def chosen(condition: Array, first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def _guarded(
    policy: FaultTolerant, state: PyTree, y: Array, reference: Array | None, applied: Array | None
) -> tuple[PyTree, Array]:
    # Only a faulty first measurement leaves a state that is not finite.
    state = chosen(all_finite(state), state, policy.init(y))
    after, u = policy.control_law(state, y, reference, applied)
    good = all_finite((y, reference, applied, after, u))
    held = jax.tree.map(lambda old, new: jnp.asarray(old, jnp.result_type(new)), state, after)
    return chosen(good, (after, u), (held, policy.last_input(state).astype(u.dtype)))


_compiled = jit(_guarded)
