"""The C back end: a refined graph as C99 statements in float32, with no heap and only libm.

A scalar is a local variable, and a whole array a local array that loops fill. An `element` or a
`take` has no variable: whatever uses it reads the array that it names.

Inside a nest of loops, what differs from pass to pass is given as a NumPy array with an axis for
each loop, of size 1 where it does not depend on that loop.
"""

import re
from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from ...builder import counting
from ...graph import FREE, Node, Shape, in_order
from ...operations import OPERATIONS, identity
from .builder import is_rounding
from .constants import words
from .expressions import PAIR, c_type, expression, literal, pair_expression, table, unsupported

_LEAST_INT_MAX = 2**15 - 1


class Output(NamedTuple):
    """A node that goes to the array `target`, whose elements may be pairs."""

    target: str
    node: Node
    paired: bool = False


def _formula(indices: np.ndarray) -> str | None:
    """The indices as an affine function of the loop variables, if they are one."""
    first, grid = int(indices.flat[0]), np.indices(indices.shape, sparse=True)
    steps = [
        int(indices.take(1, axis).flat[0]) - first if size > 1 else 0
        for axis, size in enumerate(indices.shape)
    ]
    if not (indices == first + sum(step * i for step, i in zip(steps, grid, strict=True))).all():
        return None
    terms = [f"{step} * i{axis}" for axis, step in enumerate(steps) if step]
    text = " + ".join([str(first)] * (first != 0 or not terms) + terms)
    return re.sub(r"\b1 \* ", "", text.replace("+ -", "- "))


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """With size 1 along each axis on which it does not change."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if array.tobytes() == np.broadcast_to(first, array.shape).tobytes():
            array = first
    return array


class Writer:
    """Writes function bodies that share one set of constant arrays.

    The nodes in `paired` are held and computed as pairs of floats.
    """

    def __init__(self, paired: Set[Node]) -> None:
        self._tables: dict[tuple[np.dtype, bytes], tuple[str, np.ndarray]] = {}
        self._paired = paired

    def constants(self, code: str) -> list[str]:
        """The definitions of the constant arrays that `code` uses."""
        used = set(re.findall(r"\bc\d+\b", code))
        return [table(name, array) for name, array in self._tables.values() if name in used]

    def body(self, inputs: dict[Node, str], outputs: Sequence[Output]) -> list[str]:
        """Statements that compute the outputs.

        `inputs` gives the C expression for a scalar input, and the array's name for a whole one.
        """
        self._names, self._lines = dict(inputs), []
        nodes = in_order(output.node for output in outputs)
        for node in nodes:
            c_type(node.dtype)  # Refuses a type before any form is sought for it.
        # No index exceeds the size of its array.
        self._counter = "int32_t" if any(n.size > _LEAST_INT_MAX for n in nodes) else "int"
        for node in nodes:
            if not (node.op in FREE or is_rounding(node) or node in inputs):
                self._define(node)
        for target, node, paired in outputs:
            if node.size:
                each = counting(node.shape)
                value = self._read(node, each, paired)
                self._loops(node.shape, f"{target}[{self._index(each)}] = {value};")
        return self._lines

    def _table(self, array: np.ndarray) -> str:
        key = (array.dtype, array.tobytes())
        return self._tables.setdefault(key, (f"c{len(self._tables)}", array))[0]

    def _known(self, values: np.ndarray) -> str:
        """A number for each pass. Its table is in the order in which the loops read it."""
        values = _without_repeats(values)
        if values.size == 1:
            return literal(values.flat[0], values.dtype)
        return f"{self._table(values)}[{_formula(counting(values.shape))}]"

    def _index(self, indices: np.ndarray) -> str:
        """An index for each pass: by a formula if they are evenly spaced, else by a table."""
        return _formula(indices) or self._known(indices.astype(np.min_scalar_type(indices.max())))

    def _at(self, node: Node, indices: np.ndarray) -> str:
        """An element of a variable."""
        return f"{self._names[node]}[{self._index(indices)}]" if node.shape else self._names[node]

    def _held(self, node: Node, value: str, paired: bool) -> str:
        """An element of a variable, converted to a pair or from one."""
        if node in self._paired:
            return value if paired else f"{value}.hi"
        return f"pair_of({value}, 0.0f)" if paired and node.dtype == np.float32 else value

    def _read(self, node: Node, indices: np.ndarray, paired: bool = False) -> str:
        """`node.flat[indices]`, as a pair or not. A scalar is the same at every index."""
        indices = np.asarray(indices if node.shape else 0)
        if node.op in ("element", "take"):
            return self._read(node.args[0], np.ravel(node.data)[indices], paired)
        if is_rounding(node):
            return self._held(node, self._read(node.args[0], indices), paired)
        if node.op != "constant":
            return self._held(node, self._at(node, indices), paired)
        high, low = (np.asarray(word.ravel()[indices]) for word in words(node))
        if paired and node.dtype == np.float32:
            return f"pair_of({self._known(high)}, {self._known(low)})"
        return self._known(high)

    def _looked_up(self, node: Node, index: str, paired: bool) -> str:
        """`node.flat[index]`, for an index that is computed. A `take` must then be laid out."""
        if not node.shape:
            return f"((void)({index}), {self._read(node, counting(()), paired)})"
        if is_rounding(node):
            return self._held(node, self._looked_up(node.args[0], index, False), paired)
        if node.op == "take":
            if np.array_equal(node.data.ravel(), np.arange(node.size)):
                return self._looked_up(node.args[0], index, paired)
            if node not in self._names:
                self._define(node)
        if node.op != "constant":
            return self._held(node, f"{self._names[node]}[{index}]", paired)
        high, low = words(node)
        if not paired:
            return f"{self._table(high)}[{index}]"
        rest = f"{self._table(low)}[{index}]" if low.any() else "0.0f"
        return f"pair_of({self._table(high)}[{index}], {rest})"

    def _loops(self, shape: Shape, statement: str) -> None:
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        for depth, axis in enumerate(axes):
            header = f"for ({self._counter} i{axis} = 0; i{axis} < {shape[axis]}; ++i{axis})"
            self._lines.append("    " * depth + header)
        self._lines.append("    " * len(axes) + statement)

    def _assign(self, node: Node, indices: np.ndarray, value: str) -> None:
        self._loops(indices.shape, f"{self._at(node, indices)} = {value};")

    def _define(self, node: Node) -> None:
        name = self._names[node] = f"v{len(self._names)}"
        paired, each = node in self._paired, counting(node.shape)
        kind = PAIR if paired else c_type(node.dtype)
        is_elementwise = node.op in OPERATIONS or node.op in ("window", "lookup")
        if node.op == "pack":
            parts = ", ".join(self._read(arg, counting(()), paired) for arg in node.args)
            self._lines.append(f"const {kind} {name}[{node.size}] = {{{parts}}};")
            return
        if is_elementwise and not node.shape:
            self._lines.append(f"const {kind} {name} = {self._element(node)};")
            return
        self._lines.append(f"{kind} {name}{f'[{node.size}]' * bool(node.shape)};")
        if is_elementwise:
            self._assign(node, each, self._element(node))
        elif node.op == "take":
            self._assign(node, each, self._read(node, each, paired))
        elif node.op == "join":
            for target, part in zip(node.data, node.args, strict=True):
                self._assign(node, target, self._read(part, counting(target.shape), paired))
        elif node.op == "scatter":
            self._scatter(node)
        elif node.op == "reduce":
            self._reduce(node)
        elif node.op == "product":
            self._product(node)
        else:
            raise unsupported(f"the operation `{node.op}`")

    def _element(self, node: Node) -> str:
        """The value of each element, where the loops run over the node's axes."""
        paired, each = node in self._paired, counting(node.shape)
        if node.op in OPERATIONS:
            return self._applied(node, node.op, *(self._read(a, each, paired) for a in node.args))
        array, index = node.args[0], self._read(node.args[1], each)
        if node.op == "window" and node.data.any():
            index += f" + {self._index(node.data)}"
        return self._looked_up(array, index, paired)

    def _applied(self, node: Node, op: str, *args: str) -> str:
        if node in self._paired:
            return pair_expression(op, args)
        return expression(op, args, node.args[-1].dtype, node.dtype)

    def _start(self, node: Node, op: str) -> None:
        value = literal(identity(op, node.dtype).item(), node.dtype)
        value = f"pair_of({value}, 0.0f)" if node in self._paired else value
        self._assign(node, counting(node.shape), value)

    def _scatter(self, node: Node) -> None:
        (array, indices, updates), paired = node.args, node in self._paired
        self._assign(node, counting(node.shape), self._read(array, counting(node.shape), paired))
        each = counting(updates.shape)
        index, new = self._read(indices, each), self._read(updates, each, paired)
        place = f"{self._names[node]}[{index}]" if node.shape else self._names[node]
        new = new if node.data is None else self._applied(node, node.data, place, new)
        self._loops(updates.shape, f"if ({index} < {node.size}) {place} = {new};")

    def _reduce(self, node: Node) -> None:
        (array,) = node.args
        total = self._at(node, counting(node.shape)[..., None])
        term = self._read(array, counting(array.shape), node in self._paired)
        self._start(node, node.data)
        self._loops(array.shape, f"{total} = {self._applied(node, node.data, total, term)};")

    def _product(self, node: Node) -> None:
        (a, b), paired, each = node.args, node in self._paired, counting(node.shape)
        # The sum runs outside the rows and columns, so the inner loop's steps are independent and
        # can be vectorised.
        shape = (*b.shape[:2], *node.shape[1:])
        left = self._read(a, counting(a.shape).swapaxes(1, 2)[..., None], paired)
        right = self._read(b, counting(b.shape)[:, :, None], paired)
        total = self._at(node, each[:, None])
        self._start(node, "add")
        if paired:
            self._loops(shape, f"{total} = pair_accumulate({total}, {left}, {right});")
            self._assign(node, each, "pair_normalized({0}.hi, {0}.lo)".format(self._at(node, each)))
        else:
            term = self._applied(node, "mul", left, right)
            self._loops(shape, f"{total} = {self._applied(node, 'add', total, term)};")
