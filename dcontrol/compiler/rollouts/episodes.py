"""Run a batch of episodes: `vmap` of `scan`, as one kernel where it can be."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree

from ..jaxprs import obstacle
from ..kernel import is_float
from .hoisting import hoisted
from .kernels import Backward, Forward
from .stages import Stage, Stages

Own = TypeVar("Own")
Carry = TypeVar("Carry")
X = TypeVar("X")
Outcome = TypeVar("Outcome")


class Episodes(Generic[Outcome]):
    """For each row of `own` and `xs`: `begin`, then `step` `length` times, then `finish`.

    `xs` has time as its second axis. What the functions close over is shared by the batch.
    """

    def __init__(
        self,
        begin: Callable[[Own], Carry],
        step: Callable[[Own, Carry, X], tuple[Carry, PyTree]],
        finish: Callable[[Own, Carry], Outcome],
        own: Own,
        xs: X,
        length: int,
    ) -> None:
        def one(tree: PyTree, axes: int) -> PyTree:
            return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[axes:], a.dtype), tree)

        mine, rows = jax.tree.leaves(own), jax.tree.leaves(xs)
        first, carry = jax.make_jaxpr(begin, return_shape=True)(one(own, 1))
        each, (_, record) = jax.make_jaxpr(step, return_shape=True)(
            one(own, 1), one(carry, 0), one(xs, 2)
        )
        last, outcome = jax.make_jaxpr(finish, return_shape=True)(one(own, 1), one(carry, 0))
        self._structure = jax.tree.structure((outcome, record))
        self._obstacle = next(filter(None, (obstacle(c.jaxpr) for c in (first, each, last))), None)
        fixed, parts = list(mine), list[Stage]()
        for closed in (first, each, last):
            jaxpr, shared = (closed, []) if self._obstacle else hoisted(closed)
            fixed += [
                a
                for a in {id(a): a for a in shared}.values()
                if not any(a is b for b in fixed[len(mine) :])
            ]
            places = {id(a): i for i, a in enumerate(fixed)}
            parts.append(Stage(jaxpr, (*(places[id(a)] for a in shared), *range(len(mine)))))
        flags = [i < len(mine) for i in range(len(fixed))] + [True] * len(rows)
        self._args = [*fixed, *rows]
        avals = [jax.typeof(a) for a in self._args]
        stages = Stages(parts[0], parts[1], parts[2], len(fixed), length)
        self._kernel = Forward(stages, avals, flags, len(mine[0]))

    def run(self) -> tuple[Outcome, PyTree]:
        """The outcomes, and the records with time as their second axis."""
        kernel = self._kernel.plain if self._obstacle else self._kernel
        return self._structure.unflatten(kernel(*self._args))

    def weighted_sum(self, weights: Array | np.ndarray) -> tuple[Array, Outcome]:
        """The weighted sum of the outcomes' first leaf, and the outcomes with no derivative.

        The sum and its gradient take one pass forwards and one backwards, with nothing stored
        beyond a thread's own episodes.
        """
        forward, count = self._kernel, self._structure.children()[0].num_leaves

        def summed(weights: Array, results: Sequence[Array]) -> tuple[Array, list[Array]]:
            return jnp.sum(weights * results[0]), jax.lax.stop_gradient(list(results[:count]))

        @jax.custom_jvp
        def total(weights: Array, *args: Array) -> tuple[Array, list[Array]]:
            return summed(weights, forward(*args))

        def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[PyTree, PyTree]:
            (weights, *args), changes = primals, tangents[1:]
            moving = [
                i
                for i, t in enumerate(changes)
                if not isinstance(t, SymbolicZero) and is_float(args[i])
            ]
            backward = Backward(forward, moving, [0])
            if not backward.exists():
                return jax.jvp(
                    lambda *a: summed(weights, forward.plain(*a)), args, list(map(_dense, changes))
                )
            outcomes, gradients = backward.split(backward(*args, weights))
            value, outcomes = summed(weights, outcomes)
            terms = (
                jnp.sum(g * changes[i]).astype(value.dtype)
                for i, g in zip(moving, gradients, strict=True)
            )
            zeros = [SymbolicZero(jax.typeof(a).to_tangent_aval()) for a in outcomes]
            return (value, outcomes), (sum(terms, jnp.zeros_like(value)), zeros)

        total.defjvp(jvp, symbolic_zeros=True)
        weights = jax.lax.stop_gradient(jnp.asarray(weights, forward.results[0].dtype))
        value, outcomes = (
            summed(weights, forward.plain(*self._args))
            if self._obstacle
            else total(weights, *self._args)
        )
        return value, self._structure.children()[0].unflatten(outcomes)

    def obstacle(self) -> str | None:
        """Why XLA runs these episodes, if it does."""
        if self._obstacle:
            return self._obstacle
        found = self._kernel.graph_or_obstacle()
        return found if isinstance(found, str) else None


def _dense(tangent: Array | SymbolicZero) -> Array | np.ndarray:
    if isinstance(tangent, SymbolicZero):
        return np.zeros(tangent.aval.shape, tangent.aval.dtype)  # pyright: ignore
    return tangent
