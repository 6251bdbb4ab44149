"""Which arguments of a function can affect which of its results."""

from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from numpy.typing import ArrayLike

from .builder import Graph, counting, is_constant, value_of
from .graph import Node, Shape, Unsupported, in_order
from .lowering.lower import Lowering, avals, layout_of
from .operations import BOOL


class _Structure(Graph):
    """A graph in which a zero factor cuts a dependence, as a zero feedthrough matrix does."""

    def _folded(self, op: str, args: Sequence[Node], shape: Shape, dtype: np.dtype) -> Node:
        if op == "mul" and any(is_constant(a) and not value_of(a).any() for a in args):
            return self.zeros(shape, dtype)
        return super()._folded(op, args, shape, dtype)

    def product(self, a: Node, b: Node) -> Node:
        (kept,) = np.nonzero(_may_be_nonzero(a).any((0, 1)) & _may_be_nonzero(b).any((0, 2)))
        a, b = self.take(a, counting(a.shape)[:, :, kept]), self.take(b, counting(b.shape)[:, kept])
        return super().product(a, b)


def _may_be_nonzero(node: Node) -> np.ndarray:
    return value_of(node) != 0 if is_constant(node) else np.ones(node.shape, bool)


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
    found = [arg in need for need in needs for arg in args]
    return np.array(found, bool).reshape(len(needs), len(args))
