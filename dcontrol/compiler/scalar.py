"""Many operations on small arrays as one kernel, such as an iterative solver or a gradient step.

XLA would launch each of them apart, and take far longer to compile them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, TypeVarTuple, cast

import jax
import jax.core
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxprs_in_params

from ..runtime.jit import Flat
from .builder import Graph
from .graph import Batched, Body
from .jaxprs import Atom, Inlined, assembled, needed, obstacle, reads
from .kernel import Axes, Kernel, inputs_of, kernel_p
from .lowering.keys import is_key
from .lowering.lower import Lowering, avals, has_rule

Args = TypeVarTuple("Args")
T = TypeVar("T")

_LARGEST = 2**19
"""XLA is better at an array of more elements than this, as it shares that between threads."""

_MOST_PRODUCTS = 2**21
"""The same for a matrix product or a convolution, in multiplications."""

_FEWEST = 8
"""Fewer equations than this are not worth a kernel."""

_SMALL = 8
"""Without lanes, a larger array than this is better as vectors along its rows than as scalars."""


class Function(Kernel):
    """A jaxpr. If some arguments are `own`, they and all results have a row for each call."""

    def __init__(self, closed: ClosedJaxpr, own: Sequence[bool], batch: int) -> None:
        self._closed, self._own = closed, tuple(own)

        def rows(aval: ShapedArray, own: bool) -> ShapedArray:
            return ShapedArray((batch, *aval.shape) if own else aval.shape, aval.dtype)

        results = [rows(aval, any(own)) for aval in closed.out_avals]
        super().__init__(list(map(rows, closed.in_avals, own)), results, batch)

    def plain(self, *args: Array) -> Sequence[Array]:
        one = functools.partial(jax.core.eval_jaxpr, self._closed.jaxpr, self._closed.consts)
        axes = tuple(0 if own else None for own in self._own)
        return jax.vmap(one, axes)(*args) if any(self._own) else one(*args)

    @functools.cached_property
    def jaxpr(self) -> ClosedJaxpr:
        return super().jaxpr if any(self._own) else self._closed

    def graph(self) -> Batched:
        graph = Graph() if any(self._own) else Graph(small=_SMALL)
        inputs = inputs_of(graph, self.args, self._own)
        outputs = Lowering(graph).call(self._closed, inputs)
        return Batched(Body(tuple(inputs), tuple(outputs)), self._own)

    def vmapped(self, args: Sequence[Array], axes: Axes) -> Sequence[Array]:
        results = self.merged(args, axes, self._own, functools.partial(Function, self._closed))
        return results if any(self._own) else [result[:, 0] for result in results]


def native(function: Callable[[*Args], T]) -> Callable[[*Args], T]:
    """`function` in as few kernels as can be, for use under `jit`.

    What the graph cannot hold stays with XLA, between them. Under `vmap`, a kernel's lanes are the
    calls. A derivative goes through XLA, so a solver should have its own rule around this.
    """

    def on_flat(given: Flat[tuple[*Args]]) -> Flat[T]:
        return Flat(function(*given.tree()))

    @functools.wraps(function)
    def wrapped(*args: *Args) -> T:
        given = Flat(args)
        closed, shapes = jax.make_jaxpr(on_flat, return_shape=True)(given)
        if obstacle(closed.jaxpr):
            results = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *given.arrays)
        else:
            results = _in_stages(closed, cast(list[Array], given.arrays))
        return jax.tree.structure(shapes).unflatten(map(jnp.asarray, results)).tree()

    return wrapped


def as_one_graph(closed: ClosedJaxpr) -> Batched | None:
    """The graph of a whole jaxpr, if `native` would leave nothing of it to XLA."""
    if obstacle(closed.jaxpr) or not all(map(_suits, closed.jaxpr.eqns)):
        return None
    found = Function(closed, [False] * len(closed.in_avals), 1).graph_or_obstacle()
    return None if isinstance(found, str) else found


def _suits(equation: JaxprEqn) -> bool:
    """Whether an equation belongs in a kernel."""
    if equation.primitive is kernel_p:
        kernel = equation.params["kernel"]
        return isinstance(kernel, Function) and kernel.batch == 1
    name, values = equation.primitive.name, avals((*equation.invars, *equation.outvars))
    sizes = [getattr(aval, "size", 0) for aval in values]
    if name in ("dot_general", "conv_general_dilated") and math.prod(sizes) > _MOST_PRODUCTS**2:
        return False
    return (
        has_rule(equation)
        and (max(sizes, default=0) <= _LARGEST or name in ("scan", "while"))
        and all(_suits(e) for inner in jaxprs_in_params(equation.params) for e in inner.eqns)
    )


def _in_stages(closed: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    """Evaluate a jaxpr: a kernel, then what XLA can do after that, then a kernel, and so on."""
    inlined, inputs = Inlined(), [Var(var.aval) for var in closed.jaxpr.invars]
    outputs = inlined.call(closed, inputs)
    traced = {var: a for var, a in inlined.constants.items() if isinstance(a, jax.core.Tracer)}
    known = {var: a for var, a in inlined.constants.items() if var not in traced}
    values = traced | dict(zip(inputs, args, strict=True))
    # Even stages are kernels. What is computed from constants alone is in each that needs it.
    stage_of, stages, fixed = dict.fromkeys(values, 0), dict[int, list[JaxprEqn]](), []
    for equation in needed(inlined.equations, reads((), outputs)):
        stage = max((stage_of.get(var, -1) for var in reads([equation])), default=-1)
        suits = _suits(equation)
        if stage < 0 and suits:
            fixed.append(equation)
            continue
        stage = max(stage, 0) + (max(stage, 0) % 2 == suits)
        stages.setdefault(stage, []).append(equation)
        stage_of.update(dict.fromkeys(equation.outvars, stage))

    def evaluate(equations: list[JaxprEqn], wanted: Sequence[Atom], as_kernel: bool) -> list[Array]:
        sources = reads(equations, wanted)
        given = [var for var in values if var in sources]
        part = assembled(closed.jaxpr, given, wanted, needed(fixed, sources) + equations, known)
        args = [values[var] for var in given]
        if not as_kernel:
            return jax.core.eval_jaxpr(part.jaxpr, part.consts, *args)
        if any(map(is_key, (*part.in_avals, *part.out_avals))):
            return _with_keys_as_words(part, args)
        return Function(part, [False] * len(given), 1)(*args)

    for stage in sorted(stages):
        equations = stages.pop(stage)
        later = reads([equation for others in stages.values() for equation in others], outputs)
        wanted = [var for equation in equations for var in equation.outvars if var in later]
        is_worth = len(equations) >= _FEWEST or any(map(_has_body, equations))
        results = evaluate(equations, wanted, stage % 2 == 0 and is_worth)
        values.update(zip(wanted, results, strict=True))
    return evaluate([], outputs, False)


def _with_keys_as_words(closed: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    """A kernel takes and gives random keys as their integers."""

    def unwrapped(arrays: Sequence[Array]) -> list[Array]:
        return [jax.random.key_data(a) if is_key(jax.typeof(a)) else a for a in arrays]

    def wrapped(arrays: Sequence[Array], likes: Sequence[ShapedArray]) -> list[Array]:
        wrap = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
        return [wrap(a) if is_key(like) else a for a, like in zip(arrays, likes, strict=True)]

    def on_words(*words: Array) -> list[Array]:
        given = wrapped(words, closed.in_avals)
        return unwrapped(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *given))

    words = unwrapped(args)
    kernel = Function(jax.make_jaxpr(on_words)(*words), [False] * len(words), 1)
    return wrapped(kernel(*words), closed.out_avals)


def _has_body(equation: JaxprEqn) -> bool:
    return equation.primitive is kernel_p or any(True for _ in jaxprs_in_params(equation.params))
