"""Which arguments of a function can affect which of its results."""

from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from numpy.typing import ArrayLike

from .builder import Graph, is_constant
from .graph import Node, Shape, Unsupported, in_order
from .lowering.lower import Lowering, avals, layout_of
from .operations import BOOL


class _Structure(Graph):
    """A graph in which a zero factor cuts a dependence, as a zero feedthrough matrix does."""

    def _folded(self, op: str, args: Sequence[Node], shape: Shape, dtype: np.dtype) -> Node:
        if op == "mul" and any(map(_is_zero, args)):
            return self.zeros(shape, dtype)
        return super()._folded(op, args, shape, dtype)

    def product(self, a: Node, b: Node) -> Node:
        if _is_zero(a) or _is_zero(b):
            return self.zeros((*a.shape[:2], b.shape[2]), a.dtype)
        return super().product(a, b)


def _is_zero(node: Node) -> bool:
    return is_constant(node, 0)


class _Lenient(Lowering):
    """Takes each result of what it cannot hold to depend on all the operands."""

    def known(self, value: ArrayLike, atom: Var | Literal) -> Node:
        try:
            return super().known(value, atom)
        except Unsupported:
            return self._opaque([], atom)

    def equation(self, equation: JaxprEqn, args: list[Node]) -> list[Node]:
        try:
            for aval in avals(equation.invars):
                layout_of(aval)
            return super().equation(equation, args)
        except Unsupported:
            return [self._opaque(args, var) for var in equation.outvars]

    def _opaque(self, args: Sequence[Node], atom: Var | Literal) -> Node:
        return Node("opaque", tuple(args), *_layout(*avals([atom])))


def _layout(aval: ShapedArray) -> tuple[Shape, np.dtype]:
    """A type that the graph cannot hold is passed on only between opaque nodes."""
    try:
        return layout_of(aval)
    except Unsupported:
        return getattr(aval, "shape", ()), BOOL


def reaches(closed: ClosedJaxpr) -> np.ndarray:
    """Entry (i, j) tells whether argument j can affect result i."""
    graph = _Structure()
    args = [graph.input(*_layout(aval)) for aval in avals(closed.jaxpr.invars)]
    needs = [set(in_order([result])) for result in _Lenient(graph).call(closed, args)]
    return np.array([[a in need for a in args] for need in needs], bool).reshape(-1, len(args))
