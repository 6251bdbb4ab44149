"""Give a float32 graph the float64 values of its constants.

A pole at 1 - 1e-7 does not survive rounding to float32. The float64 trace of the same function
has it whole, but cannot simply be exported instead: it differs wherever code asks for its type, as
`finfo`, `signbit` and `astype(int)` do. So the float32 graph keeps its form, the two are walked
side by side, and a constant is replaced only where both have the same one.
"""

from collections.abc import Sequence

import numpy as np

from ...builder import Graph, neutral_partner
from ...graph import Node
from ...operations import OPERATIONS
from .builder import is_rounding
from .fixed import FixedValues

Twins = tuple[Node, Node | None]
"""A node of the float32 graph, and the float64 node in its place, if there is one."""


def _have_one_form(node: Node, twin: Node) -> bool:
    if (node.op, node.shape, len(node.args)) != (twin.op, twin.shape, len(twin.args)):
        return False
    if node.op == "join":
        return all(map(np.array_equal, node.data, twin.data))
    return node.data is twin.data or np.array_equal(node.data, twin.data)


def _is_cast(node: Node) -> bool:
    """Whether the node only changes precision, which one graph may do where the other does not."""
    is_of_one_kind = node.op == "convert" and node.dtype.kind == node.args[0].dtype.kind
    return is_of_one_kind and not is_rounding(node)


class _Refinement:
    def __init__(self, roots: Sequence[Twins], fixed: FixedValues) -> None:
        self._graph, self._fixed = Graph(), fixed
        self._built: dict[Twins, Node] = {}
        # Below a difference in form, a node goes by the twin that another path finds for it.
        self._known: dict[Node, Node] = {}
        stack, seen = list(roots), set(roots)
        while stack:
            node, twin = stack.pop()
            if twin is not None and node not in fixed:
                self._known.setdefault(node, twin)
                fresh = [pair for pair in self._arguments(node, twin) if pair not in seen]
                seen.update(fresh)
                stack += fresh

    def _arguments(self, node: Node, twin: Node | None) -> list[Twins]:
        if not node.args or node in self._fixed:
            return []
        while twin is not None and _is_cast(twin) and not _is_cast(node):
            twin = twin.args[0]
        if twin is not None and twin not in self._fixed and _have_one_form(node, twin):
            return list(zip(node.args, twin.args, strict=True))
        return [(arg, twin if _is_cast(node) else None) for arg in node.args]

    def build(self, root: Twins) -> Node:
        stack = [root]
        while stack:
            node, twin = pair = stack[-1]
            if pair in self._built:
                stack.pop()
                continue
            args = [(a, b or self._known.get(a)) for a, b in self._arguments(node, twin)]
            if missing := [arg for arg in args if arg not in self._built]:
                stack += missing[::-1]
            elif node in self._fixed:
                self._built[pair] = self._constant(self._value(node, twin), node.dtype)
            else:
                self._built[pair] = self._varying(node, [self._built[arg] for arg in args])
        return self._built[root]

    def _varying(self, node: Node, args: Sequence[Node]) -> Node:
        if node.op == "input":
            return node
        if node.op in OPERATIONS:
            args = [self._as_scalar(arg) for arg in args]
        is_no_choice = node.op == "select" and args[1] is args[2]
        same = args[1] if is_no_choice else neutral_partner(node.op, args)
        if same is not None and same.shape == node.shape:
            return same
        return self._graph.node(node.op, args, node.shape, node.dtype, node.data)

    def _as_scalar(self, node: Node) -> Node:
        """One element of a constant that has only one value. Else the node itself."""
        if node.op != "constant" or not node.shape:
            return node
        first = np.array(node.data.flat[0])
        is_uniform = node.data.tobytes() == first.tobytes() * node.size
        return self._constant(first, node.dtype) if is_uniform else node

    def _constant(self, value: np.ndarray, dtype: np.dtype) -> Node:
        return self._graph.node("constant", (), value.shape, dtype, value)

    def _value(self, node: Node, twin: Node | None) -> np.ndarray:
        fixed, value = self._fixed, self._fixed.value(node)
        if node.dtype != np.float32:
            return value
        value = value.astype(np.float64)
        if twin is None or twin not in fixed or twin.shape != node.shape:
            return value
        if fixed.sources(node) is None or fixed.sources(node) != fixed.sources(twin):
            return value
        exact = fixed.value(twin).astype(np.float64)
        with np.errstate(over="ignore"):
            finite = np.isfinite(value) & np.isfinite(exact.astype(np.float32))
        return np.where(finite, exact, value)


def refined(nodes: Sequence[Node], twins: Sequence[Node | None], fixed: FixedValues) -> list[Node]:
    """`nodes` on the same inputs, with all that is fixed folded into constants.

    The `data` of a float32 constant is then a float64 array.
    """
    roots = list(zip(nodes, twins, strict=True))
    return list(map(_Refinement(roots, fixed).build, roots))


def words(constant: Node) -> tuple[np.ndarray, np.ndarray]:
    """A refined constant, rounded to its type, and what that rounding loses."""
    high = constant.data.astype(constant.dtype)
    if constant.dtype != np.float32:
        return high, np.zeros_like(high)
    with np.errstate(invalid="ignore"):
        return high, np.where(np.isfinite(high), constant.data - high, 0).astype(np.float32)
