"""An episode as three jaxprs: its beginning, its step and its end."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr

from ...runtime.trees import take
from ..kernel import replaced

Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")

_LONG = 4096


class Stage(NamedTuple):
    """The jaxpr takes the episode's fixed arguments at the places `uses`, and then its own."""

    jaxpr: ClosedJaxpr
    uses: tuple[int, ...]

    def given(self, fixed: Sequence[X]) -> list[X]:
        return [fixed[i] for i in self.uses]

    def __call__(self, *args: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *args)

    def pulled_back(self, moving: Sequence[int], seeded: Sequence[int]) -> ClosedJaxpr:
        """(*arguments, *cotangents of `seeded` results) -> (*results, *those of the `moving`)."""
        count = len(self.jaxpr.in_avals)

        def both(*given: Array) -> list[Array]:
            def function(*values: Array) -> tuple[list[Array], list[Array]]:
                results = self(*replaced(given[:count], moving, values))
                return [results[i] for i in seeded], results

            _, pull, results = jax.vjp(function, *(given[i] for i in moving), has_aux=True)
            return [*results, *pull(list(given[count:]))]

        return jax.make_jaxpr(both)(
            *self.jaxpr.in_avals, *(self.jaxpr.out_avals[i] for i in seeded)
        )


class Stages(NamedTuple):
    """An episode's arguments are `fixed` ones, and then arrays with a row for each step.

    `begin` gives the carry, `step` maps (*carry, *rows) to (*carry, *records), and `finish` maps
    the last carry to the outcomes. The results are the outcomes, and then the stacked records.
    """

    begin: Stage
    step: Stage
    finish: Stage
    fixed: int
    length: int

    @property
    def carried(self) -> int:
        return len(self.begin.jaxpr.out_avals)

    def __call__(self, *args: Array) -> list[Array]:
        """One episode in plain JAX."""
        fixed, xs = args[: self.fixed], list(args[self.fixed :])

        def step(carry: list[Array], rows: list[Array]) -> tuple[list[Array], list[Array]]:
            results = self.step(*self.step.given(fixed), *carry, *rows)
            return results[: self.carried], results[self.carried :]

        last, records = _checkpointed_scan(
            step, self.begin(*self.begin.given(fixed)), xs, self.length
        )
        return [*self.finish(*self.finish.given(fixed), *last), *records]


def _checkpointed_scan(
    body: Callable[[Carry, X], tuple[Carry, Y]], carry: Carry, xs: X, length: int
) -> tuple[Carry, Y]:
    """`lax.scan`, keeping for reverse mode each step's carry; for a long one, only each block's."""
    step = jax.checkpoint(body, prevent_cse=False)
    if length <= _LONG:
        return lax.scan(step, carry, xs, length=length)
    size = math.isqrt(length)
    blocks, remainder = divmod(length, size)
    block = jax.checkpoint(lambda c, xs: lax.scan(step, c, xs, length=size), prevent_cse=False)
    early = jax.tree.map(lambda a: a[: blocks * size].reshape(blocks, size, *a.shape[1:]), xs)
    carry, first = lax.scan(block, carry, early, length=blocks)
    carry, second = lax.scan(step, carry, take(xs, slice(blocks * size, None)), length=remainder)

    def joined(a: Array, b: Array) -> Array:
        return jnp.concatenate([a.reshape(blocks * size, *b.shape[1:]), b])

    return carry, jax.tree.map(joined, first, second)
