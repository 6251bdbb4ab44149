"""The nodes that depend on no argument, and their values."""

from collections.abc import Sequence

import numpy as np

from ...graph import Body, Node, in_order
from ..reference import Interpreter

Sources = frozenset[bytes] | None
"""What a value is computed from: floats, in float32, and random bits.

None if the value depends on the floats' type. Two precisions with equal sources mean one number.
"""


class FixedValues:
    """A graph that does not fold floats leaves such nodes as they were written."""

    def __init__(self) -> None:
        self._is_fixed: dict[Node, bool] = {}
        self._values: dict[Node, np.ndarray] = {}
        self._sources: dict[Node, Sources] = {}

    def __contains__(self, node: Node) -> bool:
        for new in in_order([node], self._is_fixed):
            self._is_fixed[new] = new.op != "input" and all(self._is_fixed[a] for a in new.args)
        return self._is_fixed[node]

    def named(self, value: np.ndarray, sources: Sources) -> Node:
        """An input that stands for a value which was computed outside the graph.

        A constant would forget its `sources` as soon as it was cut up or joined to another.
        """
        node = Node("input", (), value.shape, value.dtype)
        self._is_fixed[node], self._values[node], self._sources[node] = True, value, sources
        return node

    def value(self, node: Node) -> np.ndarray:
        if new := tuple(in_order([node], self._values)):
            given = tuple({arg for n in new for arg in n.args if arg in self._values})
            values = Interpreter().run(Body(given, new), [self._values[arg] for arg in given])
            self._values.update(zip(new, values, strict=True))
        return self._values[node]

    def sources(self, *nodes: Node) -> Sources:
        for new in in_order(nodes, self._sources):
            if new.op == "constant" and new.dtype.kind == "f":
                with np.errstate(over="ignore"):
                    self._sources[new] = frozenset({new.data.astype(np.float32).tobytes()})
            elif new.op == "bitcast":
                self._sources[new] = None
            else:
                self._sources[new] = _union([self._sources[arg] for arg in new.args])
        return _union([self._sources[node] for node in nodes])


def _union(parts: Sequence[Sources]) -> Sources:
    return None if None in parts else frozenset[bytes]().union(*filter(None, parts))
