"""A function of a few small arrays as one kernel, such as an iterative solver.

XLA would launch each of its many operations apart, and take far longer to compile them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
import jax.core
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from ..runtime.jit import Flat
from .builder import Graph
from .graph import Batched, Body
from .jaxprs import assembled, obstacle
from .kernel import Axes, Kernel, inputs_of
from .lowering.lower import Lowering

P = ParamSpec("P")
T = TypeVar("T")


class Function(Kernel):
    """A jaxpr, for each row of the arguments that are `own`. Each result has a row, even if none is."""

    def __init__(self, closed: ClosedJaxpr, own: Sequence[bool], batch: int) -> None:
        self._closed, self._own = closed, tuple(own)

        def rows(aval: ShapedArray, own: bool = True) -> ShapedArray:
            return ShapedArray((batch, *aval.shape) if own else aval.shape, aval.dtype)

        args = list(map(rows, closed.in_avals, own))
        super().__init__(args, list(map(rows, closed.out_avals)), batch)

    def plain(self, *args: Array) -> Sequence[Array]:
        one = functools.partial(jax.core.eval_jaxpr, self._closed.jaxpr, self._closed.consts)
        if not any(self._own):
            return [jnp.broadcast_to(a, (self.batch, *jnp.shape(a))) for a in one(*args)]
        return jax.vmap(one, tuple(0 if own else None for own in self._own))(*args)

    def graph(self) -> Batched:
        graph = Graph()
        inputs = inputs_of(graph, self.args, self._own)
        outputs = Lowering(graph).call(self._closed, inputs)
        return Batched(Body(tuple(inputs), tuple(outputs)), self._own)

    def vmapped(self, args: Sequence[Array], axes: Axes) -> Sequence[Array]:
        return self.merged(args, axes, self._own, functools.partial(Function, self._closed))


def call(closed: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    """A jaxpr that holds no tracer, as a kernel."""
    return [result[0] for result in Function(closed, [False] * len(args), 1)(*args)]


def native(function: Callable[P, T]) -> Callable[P, T]:
    """`function` as one kernel where it can be, for use under `jit`. No keywords.

    Under `vmap`, the lanes are its calls. A derivative goes through XLA, so a solver should have
    its own rule around this.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **_: P.kwargs) -> T:
        given = Flat(args)
        closed, shapes = jax.make_jaxpr(lambda a: Flat(function(*a.tree())), return_shape=True)(
            given
        )
        if obstacle(closed.jaxpr):
            results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *given.arrays)
        else:
            closed, traced = without_tracers(closed)
            results = call(closed, [*traced, *given.arrays])
        return jax.tree.structure(shapes).unflatten(results).tree()

    return wrapped


def without_tracers(closed: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Array]]:
    """The jaxpr with the tracers that it captured as its first arguments, and those."""
    values = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    traced = {var: a for var, a in values.items() if isinstance(a, jax.core.Tracer)}
    parts = ([*traced, *closed.jaxpr.invars], closed.jaxpr.outvars, closed.jaxpr.eqns)
    known = {var: a for var, a in values.items() if var not in traced}
    return assembled(closed.jaxpr, *parts, known), list(traced.values())
