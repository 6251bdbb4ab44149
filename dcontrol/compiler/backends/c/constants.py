"""Give a float32 graph the float64 values of its constants.

A pole at 1 - 1e-7 does not survive rounding to float32. The float64 trace of the same function
has it whole, but cannot simply be exported instead: it differs wherever code asks for its type, as
`finfo`, `signbit` and `astype(int)` do. So the float32 graph keeps its form, the two are walked
side by side, and a constant is replaced only where both have the same one.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .graph import Graph, Node, in_order, neutral_partner
from .xla import BatchEvaluator

Twins = tuple[Node, Node | None]
"""A node of the float32 graph, and the float64 node in its place, if there is one."""


def _form(node: Node) -> object:
    return node.kind, node.operation or node.data, node.shape, len(node.args)


def _is_cast(node: Node) -> bool:
    """Whether the node only changes precision, which one graph may do where the other does not."""
    return node.operation == "convert_element_type" and node.dtype.kind == node.args[0].dtype.kind


def _arguments(node: Node, twin: Node | None) -> list[Twins]:
    if not (node.level and node.args):
        return []
    while twin is not None and _is_cast(twin) and not _is_cast(node):
        twin = twin.args[0]
    if twin is not None and twin.level and _form(twin) == _form(node):
        return list(zip(node.args, twin.args, strict=True))
    return [(arg, twin if _is_cast(node) else None) for arg in node.args]


def _sources(node: Node) -> set[bytes] | None:
    """The floats that a constant is computed from, in float32. None if it depends on their type."""
    nodes = in_order([node])
    if any(n.operation in ("nextafter", "bitcast_convert_type") for n in nodes):
        return None
    floats = (n.data for n in nodes if n.kind == "constant" and n.dtype.kind == "f")
    return {value.astype(np.float32).tobytes() for value in floats}


class _Refinement:
    def __init__(self, roots: Sequence[Twins]) -> None:
        self._graph, self._single, self._double = Graph(), BatchEvaluator(1), BatchEvaluator(1)
        self._built: dict[Twins, Node] = {}
        # Below a difference in form, a node goes by the twin that another path finds for it.
        self._known: dict[Node, Node] = {}
        stack, seen = list(roots), set(roots)
        while stack:
            node, twin = stack.pop()
            if twin is not None and node.level:
                self._known.setdefault(node, twin)
                fresh = [pair for pair in _arguments(node, twin) if pair not in seen]
                seen.update(fresh)
                stack += fresh

    def build(self, root: Twins) -> Node:
        stack = [root]
        while stack:
            node, twin = pair = stack[-1]
            args = [(a, b or self._known.get(a)) for a, b in _arguments(node, twin)]
            if missing := [arg for arg in args if arg not in self._built]:
                stack += missing
            elif stack.pop() not in self._built:
                built = [self._built[arg] for arg in args]
                self._built[pair] = self._varying(node, built) if node.level else self._fixed(*pair)
        return self._built[root]

    def _varying(self, node: Node, args: Sequence[Node]) -> Node:
        if node.kind == "input":
            return node
        same = neutral_partner(node.operation, args)
        if same is not None and same.shape == node.shape:
            return same
        return self._graph.node(node.kind, args, node.shape, node.dtype, node.data, node)

    def _fixed(self, node: Node, twin: Node | None) -> Node:
        if jnp.issubdtype(node.dtype, jax.dtypes.extended):
            return node
        value = self._single.value(node)
        if node.dtype != np.float32:
            return self._graph.constant(value, node.dtype)
        value = value.astype(np.float64)
        with np.errstate(over="ignore"), jax.enable_x64(True):
            alike = twin is not None and not twin.level and twin.shape == node.shape
            if twin is not None and alike and _sources(twin) == _sources(node) is not None:
                exact = self._double.value(twin).astype(np.float64)
                finite = np.isfinite(value) & np.isfinite(exact.astype(np.float32))
                value = np.where(finite, exact, value)
        return self._graph.node("constant", (), node.shape, node.dtype, value, value.tobytes())


def refined(nodes: Sequence[Node], twins: Sequence[Node | None]) -> list[Node]:
    """`nodes` on the same inputs, with all that is fixed folded into constants.

    The `data` of a float32 constant is then a float64 array.
    """
    roots = list(zip(nodes, twins, strict=True))
    return list(map(_Refinement(roots).build, roots))


def words(constant: Node) -> tuple[np.ndarray, np.ndarray]:
    """A refined constant, rounded to its type, and what that rounding loses."""
    high = constant.data.astype(constant.dtype)
    if constant.dtype != np.float32:
        return high, np.zeros_like(high)
    with np.errstate(invalid="ignore"):
        return high, np.where(np.isfinite(high), constant.data - high, 0).astype(np.float32)
