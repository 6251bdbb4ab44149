"""The scalar form: a graph of scalars, with large arrays kept whole.

Building a node folds constants, drops structural zeros and reuses an equal node.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from numpy.typing import ArrayLike, DTypeLike

Kind = Literal["input", "constant", "outer", "pack", "element", "apply", "loop", "result"]
Shape = Sequence[int]


class Operation(NamedTuple):
    """A primitive with its parameters, where no jaxpr supplies an equation for it."""

    primitive: Primitive
    params: dict[str, object]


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
    | loop | a counted loop | a `CountedLoop` |
    | result | one of the several results of `args[0]` | its position |

    `level` is 0 for what all samples share, 1 for what differs by sample, and one more inside
    each loop. A back end computes a node outside everything deeper than its level.
    """

    kind: Kind
    args: tuple["Node", ...] = field(repr=False)
    shape: tuple[int, ...]
    dtype: Any  # A NumPy type or a key's; None for several results.
    level: int
    data: Any = field(default=None, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operation(self) -> str:
        """The name of the primitive that the node applies, or "" if it is of another kind."""
        return self.data.primitive.name if self.kind == "apply" else ""

    def equals(self, value: float) -> bool:
        return self.kind == "constant" and bool(np.all(self.data == value))


@dataclass(frozen=True)
class CountedLoop:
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


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """With +0 above -0, as in XLA. NumPy returns either."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _selection(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    """An index that is out of range takes the nearest case, as in XLA."""
    return np.select([which <= i for i in range(len(cases) - 1)] + [np.True_], cases, cases[-1])


_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": _maximum,
    "min": _minimum,
    "lt": np.less,
    "eq": np.equal,
    "convert_element_type": lambda a: a,
    "select_n": _selection,
}


class Graph:
    """Builds nodes.

    Without `simplify_floats`, arithmetic on floats stays as it was written: 0 * x is then NaN for
    an infinite x, and the graph has the same form in every precision.
    """

    def __init__(self, *, simplify_floats: bool = True) -> None:
        self._simplify_floats = simplify_floats
        self._built: dict[Hashable, Node] = {}

    def node(
        self,
        kind: Kind,
        args: Sequence[Node],
        shape: Shape,
        dtype: DTypeLike | None,
        data: object,
        key: Hashable,
    ) -> Node:
        """A node, or the one that was built before from the same arguments and `key`."""
        key = (kind, tuple(args), tuple(shape), dtype, key)
        if key not in self._built:
            level = max((arg.level for arg in args), default=0)
            self._built[key] = Node(kind, tuple(args), tuple(shape), dtype, level, data)
        return self._built[key]

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> Node:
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

    def pack(self, scalars: Iterable[Node], shape: Shape, dtype: DTypeLike) -> Node:
        """The array of these scalars, row by row."""
        parts = list(scalars)
        if not shape:
            return parts[0]
        if all(part.kind == "constant" for part in parts):
            return self.constant(np.reshape([part.data for part in parts], shape), dtype)
        whole = parts[0].args[0] if parts[0].kind == "element" else None
        if whole and whole.shape == tuple(shape) and parts == list(self.scalars(whole).flat):
            return whole
        return self.node("pack", parts, shape, dtype, None, None)

    def elementwise(
        self, equation: JaxprEqn | Operation, args: Sequence[Node], shape: Shape, dtype: DTypeLike
    ) -> Node:
        """An elementwise primitive on `args`."""
        name = equation.primitive.name
        floats = any(arg.kind == "constant" and arg.data.dtype.kind == "f" for arg in args)
        simplify = self._simplify_floats or not floats
        # NumPy's cast of a float to an integer is undefined where XLA's saturates.
        saturates = floats and name == "convert_element_type" and np.dtype(dtype).kind in "iu"
        if name in _NUMPY and all(arg.kind == "constant" for arg in args):
            moves = name in ("convert_element_type", "select_n")
            if (simplify or moves) and not saturates:
                with np.errstate(all="ignore"):
                    value = _NUMPY[name](*(arg.data for arg in args))
                    return self.constant(np.broadcast_to(value, shape), dtype)
        if simplify and name == "mul" and any(arg.equals(0) for arg in args):
            return self.constant(np.zeros(shape), dtype)
        same = _copied_argument(name, args) or (neutral_partner(name, args) if simplify else None)
        if same is not None and (same.shape, same.dtype) == (tuple(shape), dtype):
            return same
        return self.node("apply", args, shape, dtype, equation, (name, repr(equation.params)))


def _copied_argument(name: str, args: Sequence[Node]) -> Node | None:
    if name in ("convert_element_type", "copy"):
        return args[0]
    if name == "select_n" and args[0].kind == "constant" and not args[0].shape:
        return args[1 + min(max(int(args[0].data), 0), len(args) - 2)]
    return None


def neutral_partner(name: str, args: Sequence[Node]) -> Node | None:
    """The argument that the operation passes on because the other is its neutral element."""
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -np.inf, "min": np.inf}
    if name in neutral and args[1].equals(neutral[name]):
        return args[0]
    if name in ("add", "mul", "max", "min") and args[0].equals(neutral[name]):
        return args[1]
    return None
