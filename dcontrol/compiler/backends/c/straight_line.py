"""Lower a jaxpr to straight-line code, which is all that the C back end takes.

A conditional becomes a choice between the results of all its branches, and a scan is unrolled.
What depends on no argument may use all of JAX, since only its value is written.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params
from numpy.typing import ArrayLike

from ....errors import InputError
from ...builder import counting
from ...graph import Node, Unsupported, in_order
from ...lowering import elementwise, keys, layout
from ...lowering.lower import Lowering, Nodes, avals, layout_of
from ...operations import DTYPES
from .builder import AsWritten, NeedsLoop
from .expressions import unsupported
from .fixed import FixedValues

_MOST_PASSES = 1000
"""Of one loop and those inside it. Each pass is written out, and so takes flash."""

_CHEAP = frozenset({*elementwise.RULES, *layout.MOVES, "dot_general"}) - {"erf_inv"}
"""NumPy computes these as exactly as XLA, and in less time than XLA takes to compile them."""

_FUNCTIONS = frozenset({"square", "integer_pow", "rsqrt", "logistic", "log2", "erf_inv"})
"""Their rules use arithmetic. Like other functions, they are not worth computing in pairs."""

_DRAWS = frozenset({"random_bits", "raw_bits", "threefry2x32"})
"""A float64 is drawn from other bits than a float32, and so is another number."""

_RUNNING = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}


class StraightLine(Lowering):
    """What it cannot hold becomes an input, which `check` refuses only if a result needs it."""

    unrolled = sys.maxsize

    def __init__(self, fixed: FixedValues) -> None:
        self._graph = AsWritten()
        super().__init__(self._graph)
        self._fixed, self._passes = fixed, 1
        self._refused: dict[Node, str] = {}

    def argument(self, aval: ShapedArray) -> Node:
        try:
            return self.graph.variable(*layout_of(aval))
        except Unsupported as error:
            return self._stand_in(aval, str(error))

    def check(self, results: Iterable[Node]) -> None:
        for node in in_order(results):
            if node in self._refused:
                raise unsupported(self._refused[node])

    def _stand_in(self, aval: ShapedArray, reason: str) -> Node:
        try:
            node = self.graph.input(*layout_of(aval))
        except Unsupported:
            node = Node("input", (), aval.shape, aval.dtype)
        self._refused[node] = reason
        return node

    def known(self, value: ArrayLike, atom: Var | Literal) -> Node:
        try:
            return super().known(value, atom)
        except Unsupported as error:
            (aval,) = avals([atom])
            if isinstance(value, jax.core.Tracer):
                return self._stand_in(aval, str(error))
            if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
                value = np.asarray(value, aval.dtype)
            return self._fixed.named(cast(np.ndarray, value), frozenset())

    def equation(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        name = equation.primitive.name
        if name == "jit" and "error_if" in equation.params["name"]:
            raise InputError(
                "The policy uses `eqx.error_if`, which cannot be exported: C cannot raise. Return "
                "NaN with jnp.where instead: the step then holds its input and counts a fault."
            )
        is_loop = name in ("scan", "while")
        is_fixed = (is_loop or not equation.effects) and all(arg in self._fixed for arg in args)
        if is_fixed and (is_loop or name in _DRAWS or _is_numerical(equation, args)):
            return self._by_jax(equation, args)
        try:
            return self._lowered(equation, args)
        except Unsupported as error:
            if is_fixed:
                return self._by_jax(equation, args)
            too_large = f"the operation `{name}` on so large an array"
            reason = too_large if isinstance(error, NeedsLoop) else str(error)
            reason = next((self._refused[a] for a in args if a in self._refused), reason)
            return [self._stand_in(aval, reason) for aval in avals(equation.outvars)]

    def _lowered(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        name = equation.primitive.name
        if (odd := {arg.dtype for arg in args} - DTYPES) and not _is_call(equation):
            raise Unsupported(f"values of type {odd.pop()}")
        if name in _RUNNING and args[0].size:
            return [self._running(_RUNNING[name], *args, **equation.params)]
        results = super().equation(equation, args)
        if name in _FUNCTIONS and results[0].dtype.kind == "f":
            return [self._graph.rounded(*results)]
        return results

    def _running(self, op: str, x: Node, *, axis: int, reverse: bool) -> Node:
        """Running totals of any length, written out."""
        graph, order = self.graph, np.moveaxis(counting(x.shape), axis, 0)[:: -1 if reverse else 1]
        combine = functools.partial(graph.apply, elementwise.for_type(op, x.dtype))
        totals = itertools.accumulate((graph.take(x, row) for row in order), combine)
        return graph.rearranged(list(totals), np.argsort(order, None).reshape(x.shape))

    def _by_jax(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        primitive, given = equation.primitive, map(self._fixed.value, args)
        with jax.core.eval_context():
            operands = [
                jax.random.wrap_key_data(jnp.asarray(value), impl="threefry2x32")
                if keys.is_key(aval)
                else value
                for value, aval in zip(given, avals(equation.invars), strict=True)
            ]
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        nodes = [self.known(*pair) for pair in zip(results, equation.outvars, strict=True)]
        values, sources = list(map(self._fixed.value, nodes)), self._fixed.sources(*args)
        if _draws(equation):
            is_plain = primitive.name in _DRAWS
            sources = frozenset(value.tobytes() for value in values) if is_plain else None
            return [self._fixed.named(value, sources) for value in values]
        # Integers stay constants, which the rules for indexing can use.
        return [
            self._fixed.named(value, sources) if _is_float(node) else node
            for node, value in zip(nodes, values, strict=True)
        ]

    def unknown(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        raise Unsupported(f"the operation `{equation.primitive.name}`")

    def while_loop(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        return self.unknown(equation, args)

    def scan(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        outer, passes = self._passes, self._passes * equation.params["length"]
        if passes > _MOST_PASSES:
            raise InputError(
                f"The policy has a loop (`scan`) of {passes} passes. Each would be written "
                f"out in C, so at most {_MOST_PASSES} can be exported."
            )
        self._passes = passes
        try:
            return super().scan(equation, args)
        finally:
            self._passes = outer

    def choice(
        self, index: Node, cases: Sequence[Callable[[Nodes], Nodes]], operands: Nodes
    ) -> Nodes:
        results = zip(*(case(operands) for case in cases), strict=True)
        return [elementwise.select_n(self.graph, index, *options) for options in results]


def _is_float(node: Node) -> bool:
    return jnp.issubdtype(node.dtype, np.inexact)


def _is_call(equation: JaxprEqn) -> bool:
    return any(True for _ in jaxprs_in_params(equation.params))


def _draws(equation: JaxprEqn) -> bool:
    inner = (inside for jaxpr in jaxprs_in_params(equation.params) for inside in jaxpr.eqns)
    return equation.primitive.name in _DRAWS or any(map(_draws, inner))


def _is_numerical(equation: JaxprEqn, args: Nodes) -> bool:
    """Whether it is a step such as a factorisation, of which JAX has the better implementation."""
    return any(map(_is_float, args)) and not (
        _is_call(equation) or equation.primitive.name in _CHEAP
    )
