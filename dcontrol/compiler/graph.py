"""The scalar form: a graph of scalars, with large arrays kept whole.

Building a node folds constants, drops structural zeros and reuses an equal node.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Kind = Literal["input", "constant", "outer", "pack", "element", "apply", "loop", "result"]


@dataclass(eq=False, slots=True)
class Node:
    """One value of one sample.

    | kind | meaning | `data` |
    |---|---|---|
    | input | an argument | |
    | constant | a known array | the array |
    | outer | a traced value that all samples share | the tracer |
    | pack | an array made of the scalars in `args` | |
    | element | one scalar of `args[0]` | its flat index |
    | apply | a JAX primitive | its equation |
    | loop | a counted loop | a `Loop` |
    | result | one of the several results of `args[0]` | its position |

    `level` is 0 for what all samples share, 1 for what differs by sample, and one more inside
    each loop. A back end computes a node outside everything deeper than its level.
    """

    kind: Kind
    args: tuple["Node", ...] = field(repr=False)
    shape: tuple[int, ...]
    dtype: Any
    level: int
    data: Any = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def equals(self, value: float) -> bool:
        return self.kind == "constant" and bool(np.all(self.data == value))


@dataclass(frozen=True)
class Loop:
    """`length` times, `carried` becomes `updated`. The node's first arguments start it."""

    carried: tuple[Node, ...]
    updated: tuple[Node, ...]
    length: int


def in_order(roots: Iterable[Node], known: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """All that `roots` need, arguments first, stopping at the nodes that are `known`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen and not known(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


_NUMPY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "eq": np.equal,
    "convert_element_type": lambda a: a,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
}


class Graph:
    """Builds nodes."""

    def __init__(self) -> None:
        self._built: dict[Any, Node] = {}

    def node(
        self, kind: Kind, args: Sequence[Node], shape: Any, dtype: Any, data: Any, key: Any
    ) -> Node:
        """A node, or the one that was built before from the same arguments and `key`."""
        key = (kind, tuple(args), tuple(shape), dtype, key)
        if key not in self._built:
            level = max((arg.level for arg in args), default=0)
            self._built[key] = Node(kind, tuple(args), tuple(shape), dtype, level, data)
        return self._built[key]

    def constant(self, value: Any, dtype: Any) -> Node:
        array = np.asarray(value).astype(dtype)
        return self.node("constant", (), array.shape, array.dtype, array, array.tobytes())

    def scalars(self, node: Node) -> np.ndarray:
        """The scalars of `node`, as an array of nodes of its shape."""
        if node.kind == "pack":
            parts = node.args
        elif not node.shape:
            parts = (node,)
        elif node.kind == "constant":
            parts = [self.constant(value, node.dtype) for value in node.data.flat]
        else:
            parts = [self.node("element", [node], (), node.dtype, i, i) for i in range(node.size)]
        return np.array(parts, object).reshape(node.shape)

    def pack(self, scalars: Any, dtype: Any) -> Node:
        """The inverse of `scalars`."""
        scalars = np.asarray(scalars, object)
        parts = list(scalars.flat)
        if not scalars.shape:
            return parts[0]
        if all(part.kind == "constant" for part in parts):
            return self.constant(np.reshape([part.data for part in parts], scalars.shape), dtype)
        whole = parts[0].args[0] if parts[0].kind == "element" else None
        if (
            whole is not None
            and whole.shape == scalars.shape
            and parts == list(self.scalars(whole).flat)
        ):
            return whole
        return self.node("pack", parts, scalars.shape, dtype, None, None)

    def elementwise(self, equation: Any, args: Sequence[Node], shape: Any, dtype: Any) -> Node:
        """An elementwise primitive on `args`."""
        name = equation.primitive.name
        if name in _NUMPY and all(arg.kind == "constant" for arg in args):
            with np.errstate(all="ignore"):
                value = _NUMPY[name](*(arg.data for arg in args))
                return self.constant(np.broadcast_to(value, shape), dtype)
        if name == "mul" and any(arg.equals(0) for arg in args):
            return self.constant(np.zeros(shape), dtype)
        same = _unchanged_argument(name, args)
        if same is not None and (same.shape, same.dtype) == (tuple(shape), dtype):
            return same
        return self.node("apply", args, shape, dtype, equation, (name, repr(equation.params)))


def _unchanged_argument(name: str, args: Sequence[Node]) -> Node | None:
    """The argument that the operation merely passes on, if there is one."""
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -np.inf, "min": np.inf}
    if name in ("convert_element_type", "copy"):
        return args[0]
    if name == "select_n" and args[0].kind == "constant" and not args[0].shape:
        return args[1 + int(args[0].data)]
    if name in neutral and args[1].equals(neutral[name]):
        return args[0]
    if name in ("add", "mul", "max", "min") and args[0].equals(neutral[name]):
        return args[1]
    return None
