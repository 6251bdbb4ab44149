"""Build a graph. Small arrays become scalars, constants fold, and equal nodes are one.

Folding never changes a value, but for the sign of a zero in `x + 0`. So `0 * x` stays: it is NaN
for an infinite x.
"""

import contextlib
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .graph import Node, Shape, Unsupported, in_order
from .operations import BOOL, INDEX, OPERATIONS, evaluated, identity

SMALL = 16
"""Arrays of up to this many elements become scalars. Past it, a loop compiles faster."""

_MOST_CHOICES = 8
"""To choose among this many scalars is faster than to store them and look one up."""

_LONGEST_PACK = 1024
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "max": -np.inf, "min": np.inf}
_COMMUTATIVE = frozenset({"add", "mul", "max", "min"})


def counting(shape: Shape) -> np.ndarray:
    """The flat index of each element of an array of this shape."""
    return np.arange(math.prod(shape), dtype=INDEX).reshape(shape)


def filling(node: Node) -> Node | None:
    """The scalar that every element of the node is, if there is one."""
    if not node.shape:
        return node
    return node.args[0] if node.op == "take" and not node.args[0].shape else None


def is_constant(node: Node, value: float | None = None) -> bool:
    """Whether the node is known, and all of it equal to `value` if that is given."""
    node = filling(node) or node
    return node.op == "constant" and (value is None or (not node.shape and node.data == value))


def value_of(constant: Node) -> np.ndarray:
    return np.broadcast_to((filling(constant) or constant).data, constant.shape)


class Graph:
    """Makes nodes.

    Without `fold_floats`, arithmetic on floats stays as it was written, so that the graph has the
    same form in every precision.
    """

    def __init__(self, *, small: int = SMALL, fold_floats: bool = True) -> None:
        self.small, self._fold_floats = small, fold_floats
        self._built: dict[Hashable, Node] = {}
        self._scalars: dict[Node, Sequence[Node]] = {}

    @contextlib.contextmanager
    def scalars_up_to(self, small: int) -> Iterator[None]:
        """A context with another limit on the size of the arrays that become scalars."""
        before, self.small = self.small, small
        try:
            yield
        finally:
            self.small = before

    def node(
        self, op: str, args: Iterable[Node], shape: Shape, dtype: np.dtype, data: object = None
    ) -> Node:
        """A node as it is asked for, or the equal one that was made before."""
        args = tuple(args)
        key = (op, args, shape, dtype, data if data is None else _hashable(data))
        if (node := self._built.get(key)) is None:
            node = self._built[key] = Node(op, args, shape, dtype, data)
        return node

    def input(self, shape: Shape, dtype: DTypeLike) -> Node:
        return Node("input", (), tuple(shape), np.dtype(dtype))

    def variable(self, shape: Shape, dtype: DTypeLike) -> Node:
        """A new argument: a pack of scalar inputs if it is small, else one input."""
        if math.prod(shape) > self.small:
            return self.input(shape, dtype)
        return self.pack([self.input((), dtype) for _ in range(math.prod(shape))], shape, dtype)

    def parts(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes, each cut up as a `variable` of its shape is."""
        cut = (self.scalars(node) if node.size <= self.small else [node] for node in nodes)
        return [part for parts in cut for part in parts]

    def wholes(self, parts: Iterable[Node], likes: Iterable[Node]) -> list[Node]:
        """The inverse of `parts`."""
        parts = iter(parts)
        return [
            self.pack([next(parts) for _ in range(like.size)], like.shape, like.dtype)
            if like.size <= self.small
            else next(parts)
            for like in likes
        ]

    def constant(self, value: ArrayLike, dtype: DTypeLike) -> Node:
        array = np.asarray(value).astype(dtype)
        if array.shape and array.size and self._folds(array.dtype):
            bits = array.view(f"u{array.itemsize}")
            if (bits == bits.flat[0]).all():
                return self.broadcast(self.constant(array.flat[0], dtype), array.shape)
        return self.node("constant", (), array.shape, array.dtype, array)

    def zeros(self, shape: Shape, dtype: DTypeLike) -> Node:
        return self.broadcast(self.constant(0, dtype), shape)

    def _folds(self, dtype: np.dtype) -> bool:
        return self._fold_floats or dtype.kind != "f"

    def element(self, node: Node, index: int) -> Node:
        if not node.shape:
            return node
        if node.op == "pack":
            return node.args[index]
        if node.op == "constant":
            return self.constant(node.data.flat[index], node.dtype)
        if node.op == "take":
            return self.element(node.args[0], int(node.data.flat[index]))
        if node.op == "join":
            which, places = _sources(node)
            return self.element(node.args[which[index]], int(places[index]))
        return self.node("element", [node], (), node.dtype, index)

    def scalars(self, node: Node) -> Sequence[Node]:
        """All elements, row by row."""
        if node.op == "pack" or not node.shape:
            return node.args if node.shape else (node,)
        if node not in self._scalars:
            self._scalars[node] = [self.element(node, i) for i in range(node.size)]
        return self._scalars[node]

    def pack(self, scalars: Iterable[Node], shape: Shape, dtype: DTypeLike) -> Node:
        parts, shape = tuple(scalars), tuple(shape)
        if not shape:
            return parts[0]
        if all(part.op == "constant" for part in parts):
            return self.constant(
                np.array([part.data for part in parts], dtype).reshape(shape), dtype
            )
        whole = parts[0].args[0] if parts[0].op == "element" else None
        if whole and whole.shape == shape and parts == tuple(self.scalars(whole)):
            return whole
        return self.node("pack", parts, shape, np.dtype(dtype))

    def take(self, node: Node, indices: ArrayLike) -> Node:
        """`node.flat[indices]`."""
        indices = np.asarray(indices, INDEX)
        if not indices.shape:
            return self.element(node, int(indices))
        if not indices.size:
            return self.constant(indices, node.dtype)
        if (scalar := filling(node)) is not None:
            return self.node("take", [scalar], indices.shape, node.dtype, _nowhere(indices.shape))
        if node.op == "constant":
            return self.constant(node.data.ravel()[indices], node.dtype)
        if indices.shape == node.shape and (indices == counting(node.shape)).all():
            return node
        if indices.size <= self.small or (node.op == "pack" and indices.size <= node.size):
            parts = [self.element(node, i) for i in indices.ravel().tolist()]
            return self.pack(parts, indices.shape, node.dtype)
        if node.op == "take":
            return self.take(node.args[0], node.data.ravel()[indices])
        if node.op == "join":
            which, places = (table[indices] for table in _sources(node))
            if (which == which.flat[0]).all():
                return self.take(node.args[which.flat[0]], places)
        return self.node("take", [node], indices.shape, node.dtype, indices)

    def broadcast(self, node: Node, shape: Shape) -> Node:
        shape = tuple(shape)
        if node.shape == shape:
            return node
        return self.take(node, np.broadcast_to(counting(node.shape), shape))

    def reshape(self, node: Node, shape: Shape) -> Node:
        return node if node.shape == tuple(shape) else self.take(node, counting(tuple(shape)))

    def transpose(self, node: Node, axes: Sequence[int], shape: Shape | None = None) -> Node:
        """With its axes in this order, and then reshaped."""
        indices = counting(node.shape).transpose(axes)
        return self.take(node, indices if shape is None else indices.reshape(shape))

    def sliced(self, node: Node, *index: int | slice | EllipsisType | None) -> Node:
        """`node[index]`."""
        return self.take(node, counting(node.shape)[index])

    def stacked(self, parts: Sequence[Node], axis: int) -> Node:
        """Parts of one shape, along a new axis."""
        return self.rearranged(parts, np.moveaxis(counting((len(parts), *parts[0].shape)), 0, axis))

    def rearranged(self, sources: Sequence[Node], origins: np.ndarray) -> Node:
        """The elements that `origins` picks from the sources, laid end to end."""
        dtype, ends = sources[0].dtype, np.cumsum([source.size for source in sources])
        which = np.searchsorted(ends, origins, side="right")
        places = origins - (ends - [source.size for source in sources])[which]
        used = np.unique(which).tolist()
        if len(used) <= 1:
            return self.take(sources[used[0] if used else 0], places)
        if origins.size <= self.small or (
            origins.size <= _LONGEST_PACK and all(self._is_at_hand(sources[k]) for k in used)
        ):
            pairs = zip(which.ravel().tolist(), places.ravel().tolist(), strict=True)
            return self.pack(
                [self.element(sources[k], int(i)) for k, i in pairs], origins.shape, dtype
            )
        if all(is_constant(sources[k]) for k in used):
            pool = [value_of(s) if is_constant(s) else np.zeros(s.size, dtype) for s in sources]
            return self.constant(np.concatenate([a.ravel() for a in pool])[origins], dtype)
        parts, targets = [], []
        for k in used:
            target = _as_block(which == k)
            parts.append(self.take(sources[k], places.ravel()[target]))
            targets.append(target)
        return self.node("join", parts, origins.shape, dtype, _Targets(targets))

    def _is_at_hand(self, node: Node) -> bool:
        return node.op in ("pack", "constant") or node.size <= self.small or bool(filling(node))

    def apply(self, op: str, *args: Node, dtype: DTypeLike | None = None) -> Node:
        """An elementwise operation, which broadcasts as in NumPy. `dtype` is for a conversion."""
        operation, given = OPERATIONS[op], args[-1].dtype
        if given.kind not in operation.kinds:
            raise Unsupported(f"the operation `{op}` on {given}")
        result = BOOL if operation.result == "bool" else given if dtype is None else np.dtype(dtype)
        if not any(arg.shape for arg in args):
            return self._folded(op, args, (), result)
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        args = tuple(filling(arg) or self.broadcast(arg, shape) for arg in args)
        if not any(arg.shape for arg in args):
            return self.broadcast(self._folded(op, args, (), result), shape)
        size = math.prod(shape)
        if size <= self.small or (op == "add" and any(map(self._is_sparse, args))):
            rows = zip(*(self.scalars(a) if a.shape else [a] * size for a in args), strict=True)
            return self.pack([self._folded(op, row, (), result) for row in rows], shape, result)
        if (joined := next(filter(_is_worth_splitting, args), None)) is None:
            return self._folded(op, args, shape, result)
        parts = [
            self.apply(op, *(self.take(arg, target) for arg in args), dtype=dtype)
            for target in joined.data
        ]
        return self.node("join", parts, shape, result, joined.data)

    def _is_sparse(self, node: Node) -> bool:
        """As the derivative of `x[i]` is. Adding many of those as arrays would be quadratic."""
        if node.op != "pack":
            return False
        return node.args.count(self.constant(0, node.dtype)) >= node.size - self.small

    def _folded(self, op: str, args: Sequence[Node], shape: Shape, dtype: np.dtype) -> Node:
        known = [arg.op == "constant" for arg in args]
        same = None
        if op in ("convert", "bitcast") and args[0].dtype == dtype:
            same = args[0]
        elif op == "select" and (args[1] is args[2] or (known[0] and not args[0].shape)):
            same = args[1] if args[1] is args[2] or args[0].data else args[2]
        elif any(known) and (self._folds(args[-1].dtype) or op in ("convert", "select")):
            if all(known):
                return self.constant(evaluated(op, [arg.data for arg in args], dtype), dtype)
            same = neutral_partner(op, args)
        return self.node(op, args, shape, dtype) if same is None else self.broadcast(same, shape)

    def convert(self, node: Node, dtype: DTypeLike) -> Node:
        return node if node.dtype == dtype else self.apply("convert", node, dtype=dtype)

    def combined(self, op: str, terms: Sequence[Node]) -> Node:
        """The terms joined by an associative operation: in short chains, and those in a tree."""
        if len(terms) <= 8:
            return functools.reduce(lambda a, b: self.apply(op, a, b), terms)
        half = len(terms) // 2
        return self.apply(op, self.combined(op, terms[:half]), self.combined(op, terms[half:]))

    def reduce(self, op: str, node: Node) -> Node:
        """Along the last axis."""
        shape, depth = node.shape[:-1], node.shape[-1]
        if not node.size:
            return self.broadcast(self.constant(identity(op, node.dtype), node.dtype), shape)
        if node.size <= self.small or node.op == "pack":
            terms = self.scalars(node)
            rows = (terms[i : i + depth] for i in range(0, node.size, depth))
            return self.pack([self.combined(op, row) for row in rows], shape, node.dtype)
        if depth <= 2:
            columns = np.moveaxis(counting(node.shape), -1, 0)
            return self.combined(op, [self.take(node, column) for column in columns])
        return self.node("reduce", [node], shape, node.dtype, op)

    def product(self, a: Node, b: Node) -> Node:
        (batch, rows, depth), columns = a.shape, b.shape[2]
        shape = (batch, rows, columns)
        if not (a.size and b.size):
            return self.zeros(shape, a.dtype)
        if math.prod(shape) * depth > 4 * self.small:
            return self.node("product", (a, b), shape, a.dtype)
        left, right = (np.array(self.scalars(m), object).reshape(m.shape) for m in (a, b))
        terms = (zip(left[h, i], right[h, :, j], strict=True) for h, i, j in np.ndindex(shape))
        sums = [self.combined("add", [self.apply("mul", *pair) for pair in row]) for row in terms]
        return self.pack(sums, shape, a.dtype)

    def window(self, node: Node, offset: Node, indices: np.ndarray) -> Node:
        """`node.flat[offset + indices]`, for a scalar offset."""
        if filling(node) or not indices.size:
            return self.take(node, indices)
        if offset.op == "constant":
            return self.take(node, offset.data + indices)
        return self.node("window", (node, offset), indices.shape, node.dtype, indices)

    def row(self, node: Node, index: Node) -> Node:
        """`node[index]`."""
        offset = self.apply("mul", index, self.constant(math.prod(node.shape[1:]), INDEX))
        return self.window(node, offset, counting(node.shape[1:]))

    def lookup(self, node: Node, indices: Node) -> Node:
        """`node.flat[indices]`."""
        if filling(node) or not indices.size:
            return self.take(node, _nowhere(indices.shape))
        if is_constant(indices):
            return self.take(node, value_of(indices))
        if node.op == "pack" and node.size <= _MOST_CHOICES and indices.size <= self.small:
            return self.chosen(indices, node.args)
        return self.node("lookup", (node, indices), indices.shape, node.dtype)

    def chosen(self, index: Node, cases: Sequence[Node], first: int = 0) -> Node:
        """`cases[index - first]`, or the nearest case."""
        found = cases[-1]
        for i in reversed(range(len(cases) - 1)):
            here = self.apply("le", index, self.constant(first + i, index.dtype))
            found = self.apply("select", here, cases[i], found)
        return self.broadcast(found, np.broadcast_shapes(found.shape, index.shape))

    def scatter(self, op: str | None, node: Node, indices: Node, updates: Node) -> Node:
        """A copy of `node`, with each update in turn combined by `op` into `flat[index]`.

        Without `op` the update replaces it. An index of `node.size` drops its update.
        """
        if not (node.size and updates.size):
            return node
        if not is_constant(indices):
            if node.size > min(self.small, _MOST_CHOICES) or updates.size > _MOST_CHOICES:
                return self.node("scatter", (node, indices, updates), node.shape, node.dtype, op)
            places = self.constant(counting(node.shape), INDEX)
            for index, new in zip(self.scalars(indices), self.scalars(updates), strict=True):
                new = new if op is None else self.apply(op, node, new)
                node = self.apply("select", self.apply("eq", index, places), new, node)
            return node
        targets = value_of(indices).ravel()
        (waiting,) = np.nonzero(targets < node.size)
        if len(waiting) and np.bincount(targets[waiting]).max() > 8:
            return self.node("scatter", (node, indices, updates), node.shape, node.dtype, op)
        while len(waiting):  # A place that is named twice takes two rounds.
            places, first = np.unique(targets[waiting], return_index=True)
            new, waiting = self.take(updates, waiting[first]), np.delete(waiting, first)
            new = new if op is None else self.apply(op, self.take(node, places), new)
            origins = counting(node.shape)
            origins.flat[places] = node.size + np.arange(len(places))
            node = self.rearranged([node, new], origins)
        return node

    def substituted(self, nodes: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
        """`nodes`, as they are with these values in place of some that they are computed from."""
        new = dict(values)
        for node in in_order(nodes, values, min((old.serial for old in values), default=0)):
            if any(arg in new for arg in node.args):
                args = [new.get(arg, arg) for arg in node.args]
                new[node] = (
                    self.element(args[0], node.data)
                    if node.op == "element"
                    else self.node(node.op, args, node.shape, node.dtype, node.data)
                )
        return [new.get(node, node) for node in nodes]


def neutral_partner(op: str, args: Sequence[Node]) -> Node | None:
    """The operand that the operation passes on, because the other is its neutral element."""
    if op in _NEUTRAL:
        if is_constant(args[1], _NEUTRAL[op]):
            return args[0]
        if op in _COMMUTATIVE and is_constant(args[0], _NEUTRAL[op]):
            return args[1]
    elif op in ("and", "or") and args[0].dtype == BOOL:
        for a, b in (args, args[::-1]):
            if is_constant(a) and not a.shape:
                return b if a.data == (op == "and") else a
    return None


class _Targets(tuple[np.ndarray, ...]):
    """The `data` of a join, which remembers its inverse."""

    @functools.cached_property
    def sources(self) -> tuple[np.ndarray, np.ndarray]:
        which, places = np.zeros((2, sum(target.size for target in self)), INDEX)
        for k, target in enumerate(self):
            which[target], places[target] = k, counting(target.shape)
        return which, places


def _sources(joined: Node) -> tuple[np.ndarray, np.ndarray]:
    """For each element of a join: which part it is from, and where in that."""
    return joined.data.sources


def _is_worth_splitting(node: Node) -> bool:
    """Whether to work on each part of a join apart, so that it need never be put together."""
    return node.op == "join" and len(node.args) <= 3 and any(map(is_constant, node.args))


def _as_block(chosen: np.ndarray) -> np.ndarray:
    """The flat indices of the chosen elements: as a block with the same axes, if they form one."""
    (flat,) = np.nonzero(chosen.ravel())
    axes = range(chosen.ndim)
    shape = [chosen.any(tuple(k for k in axes if k != axis)).sum() for axis in axes]
    return flat.astype(INDEX).reshape(shape if math.prod(shape) == len(flat) else -1)


def _nowhere(shape: Shape) -> np.ndarray:
    return np.broadcast_to(np.zeros((), INDEX), shape)


def _hashable(data: object) -> Hashable:
    if isinstance(data, np.ndarray):
        return data.tobytes() if any(data.strides) else data.flat[:1].tobytes()
    return tuple((a.shape, a.tobytes()) for a in data) if isinstance(data, _Targets) else data
