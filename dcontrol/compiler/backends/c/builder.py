"""Build a graph for C: with the same form in every precision, no loop node, and little code."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...builder import Graph
from ...graph import Node, Shape, Unsupported, in_order

_SMALL = 12
"""Arrays of up to this many elements become scalars. Past it, a loop takes less flash."""


class NeedsLoop(Unsupported):
    """A lowering rule asked for a loop, as some do for a large array."""


def is_rounding(node: Node) -> bool:
    """Whether the node is one that `AsWritten.rounded` made."""
    return node.op == "convert" and node.dtype == node.args[0].dtype


class AsWritten(Graph):
    """A graph that does not fold floats."""

    def __init__(self) -> None:
        super().__init__(small=_SMALL, fold_floats=False)
        self._follows_product: dict[Node, bool] = {}

    def node(
        self, op: str, args: Iterable[Node], shape: Shape, dtype: np.dtype, data: object = None
    ) -> Node:
        if op in ("scan", "while", "branch"):
            raise NeedsLoop(f"the operation `{op}`")
        return super().node(op, args, shape, dtype, data)

    def rounded(self, node: Node) -> Node:
        """The same floats, converted to their own type. That drops the low word of a pair."""
        return self.apply("convert", node)

    def _folded(self, op: str, args: Sequence[Node], shape: Shape, dtype: np.dtype) -> Node:
        # Two poles that are one number in float32 must still be chosen between.
        is_choice = op == "select" and args[1] is args[2] and args[0].op != "constant"
        if dtype.kind == "f" and (is_choice or (op == "convert" and args[0].dtype == dtype)):
            return self.node(op, args, shape, dtype)
        return super()._folded(op, args, shape, dtype)

    def product(self, a: Node, b: Node) -> Node:
        """A network's layers stay whole, which is how `compensated` knows them."""
        shape, follows = (*a.shape[:2], b.shape[2]), self._follows_product
        for node in in_order((a, b), follows):
            follows[node] = node.op == "product" or any(follows[arg] for arg in node.args)
        is_short = max(a.shape[2], np.prod(shape)) <= self.small
        if not (a.size and b.size) or (is_short and not (follows[a] or follows[b])):
            return super().product(a, b)
        return self.node("product", (a, b), shape, a.dtype)
