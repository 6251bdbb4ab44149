"""Lower a jaxpr to straight-line code, which is all that the C back end takes.

A conditional becomes a choice between the results of all its branches, and a scan is unrolled.
What depends on no argument may use all of JAX, since only its value is written.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import jax.core
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var, jaxprs_in_params
from numpy.typing import ArrayLike

from ....errors import InputError
from ...builder import Graph
from ...graph import Node, Shape, Unsupported, in_order
from ...lowering import elementwise, layout
from ...lowering.lower import Lowering, Nodes, avals, layout_of
from .expressions import unsupported
from .fixed import FixedValues

_SMALL = 12
"""Arrays of up to this many elements become scalars. Past it, a loop takes less flash."""

_MOST_PASSES = 1000
"""Of one loop and those inside it. Each pass is written out, and so takes flash."""

_CHEAP = frozenset({*elementwise.RULES, *layout.MOVES, "dot_general"})
"""NumPy computes these in less time than XLA takes to compile them."""


class _AsWritten(Graph):
    """A graph that has the same form in every precision."""

    def __init__(self) -> None:
        super().__init__(small=_SMALL, fold_floats=False)

    def _folded(self, op: str, args: Sequence[Node], shape: Shape, dtype: np.dtype) -> Node:
        # Two poles that are one number in float32 must still be chosen between.
        if op == "select" and dtype.kind == "f" and args[1] is args[2] and args[0].op != "constant":
            return self.node(op, args, shape, dtype)
        return super()._folded(op, args, shape, dtype)


class StraightLine(Lowering):
    """What it cannot hold becomes an input, which `check` refuses only if a result needs it."""

    unrolled = sys.maxsize

    def __init__(self, fixed: FixedValues) -> None:
        super().__init__(_AsWritten())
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
            return self._fixed.named(_array(value, aval))

    def equation(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        name = equation.primitive.name
        if name == "jit" and "error_if" in equation.params["name"]:
            raise InputError(
                "The policy uses `eqx.error_if`, which cannot be exported: C cannot raise. Return "
                "NaN with jnp.where instead: the step then holds its input and counts a fault."
            )
        is_loop = name in ("scan", "while")
        is_fixed = (is_loop or not equation.effects) and all(arg in self._fixed for arg in args)
        if is_fixed and (is_loop or _is_numerical(equation, args)):
            return self._by_jax(equation, args)
        try:
            # The scan in a running sum takes no more flash than an elementwise sum of scalars.
            with self._repeated(0 if name.startswith("cum") else 1):
                return super().equation(equation, args)
        except Unsupported as error:
            if is_fixed:
                return self._by_jax(equation, args)
            reason = next((self._refused[a] for a in args if a in self._refused), str(error))
            return [self._stand_in(aval, reason) for aval in avals(equation.outvars)]

    def _by_jax(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        primitive, values = equation.primitive, [self._fixed.value(arg) for arg in args]
        with jax.core.eval_context():
            results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
        results = results if primitive.multiple_results else [results]
        return [
            self._fixed.named(np.asarray(result), args)
            if jax.dtypes.issubdtype(result.dtype, np.inexact)
            else self.known(result, var)
            for result, var in zip(results, equation.outvars, strict=True)
        ]

    def unknown(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        raise Unsupported(f"the operation `{equation.primitive.name}`")

    def while_loop(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        return self.unknown(equation, args)

    def scan(self, equation: JaxprEqn, args: Nodes) -> Nodes:
        with self._repeated(equation.params["length"]):
            return super().scan(equation, args)

    @contextlib.contextmanager
    def _repeated(self, times: int) -> Iterator[None]:
        outer, passes = self._passes, self._passes * times
        if passes > _MOST_PASSES:
            raise InputError(
                f"The policy has a loop (`scan`) of {passes} passes. Each would be written "
                f"out in C, so at most {_MOST_PASSES} can be exported."
            )
        self._passes = passes
        try:
            yield
        finally:
            self._passes = outer

    def choice(
        self, index: Node, cases: Sequence[Callable[[Nodes], Nodes]], operands: Nodes
    ) -> Nodes:
        results = zip(*(case(operands) for case in cases), strict=True)
        return [elementwise.select_n(self.graph, index, *options) for options in results]


def _is_numerical(equation: JaxprEqn, args: Nodes) -> bool:
    """Whether it is a step such as a factorisation, of which JAX has the better implementation."""
    is_call = any(True for _ in jaxprs_in_params(equation.params))
    has_floats = any(jax.dtypes.issubdtype(arg.dtype, np.inexact) for arg in args)
    return has_floats and not (is_call or equation.primitive.name in _CHEAP)


def _array(value: ArrayLike, aval: ShapedArray) -> np.ndarray:
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended):
        return value
    return np.asarray(value, aval.dtype)
