"""The C back end: a refined graph as C99 statements in float32, with no heap and only libm.

A scalar is a local variable, and a whole array a local array that loops fill.
"""

import math
import re
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

import numpy as np

from . import layout
from .c_operations import (
    OPERATIONS,
    PAIR,
    c_type,
    expression,
    literal,
    pair_expression,
    table,
    unsupported,
)
from .constants import words
from .graph import Node, in_order
from .lower import product_labels

_REDUCTIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")}
_REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}
_LEAST_INT_MAX = 2**15 - 1


class Output(NamedTuple):
    """A node that goes to the array `target`, whose elements may be pairs."""

    target: str
    node: Node
    paired: bool = False


def _index(labels: Sequence[str], sizes: dict[str, int]) -> str:
    """The flat index of an array whose axes run over these loop variables."""
    strides = [math.prod(sizes[k] for k in labels[i + 1 :]) for i in range(len(labels))]
    terms = [k if s == 1 else f"{s} * {k}" for k, s in zip(labels, strides, strict=True)]
    return " + ".join(terms) or "0"


def _axes(node: Node) -> dict[str, int]:
    return {f"i{axis}": size for axis, size in enumerate(node.shape)}


def _identity(operation: str, dtype: np.dtype) -> float:
    """The value that a reduction starts from."""
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        least, most = (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    return {"mul": 1, "max": least, "min": most, "and": -1 if least else most}.get(operation, 0)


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
        # No index exceeds the size of its array.
        self._counter = "int32_t" if any(n.size > _LEAST_INT_MAX for n in nodes) else "int"
        for node in nodes:
            if node.level and node not in inputs:
                self._define(node)
        for output in outputs:
            self._each(
                output.node,
                lambda at, o=output: f"{o.target}[{at}] = {self._read(o.node, at, o.paired)};",
            )
        return self._lines

    def _element(self, array: np.ndarray, index: str) -> str:
        """An element of a constant array."""
        if array.tobytes() == np.full_like(array, array.flat[0]).tobytes():
            return literal(array.flat[0], array.dtype)
        key = (array.dtype, array.tobytes())
        return f"{self._tables.setdefault(key, (f'c{len(self._tables)}', array))[0]}[{index}]"

    def _at(self, node: Node, index: str) -> str:
        """An element of a variable."""
        return f"{self._names[node]}[{index}]" if node.shape else self._names[node]

    def _read(self, node: Node, index: str, paired: bool, axes: Sequence[int] = ()) -> str:
        """An element of any node, as a pair or not. A constant is first transposed to `axes`."""
        paired = paired and node.dtype == np.float32
        if not node.level:
            order = axes or range(len(node.shape))
            high, low = (self._element(word.transpose(order), index) for word in words(node))
            return f"pair_of({high}, {low})" if paired else high
        value = self._at(node, index)
        if node in self._paired:
            return value if paired else f"{value}.hi"
        return f"pair_of({value}, 0.0f)" if paired else value

    def _operand(self, node: Node, arg: Node, index: str) -> str:
        return self._read(arg, index, node in self._paired)

    def _loops(self, sizes: dict[str, int], statement: str) -> None:
        for depth, (k, size) in enumerate(sizes.items()):
            self._lines.append(
                "    " * depth + f"for ({self._counter} {k} = 0; {k} < {size}; ++{k})"
            )
        self._lines.append("    " * len(sizes) + statement)

    def _each(self, node: Node, statement: Callable[[str], str]) -> None:
        if node.size:
            self._loops({"i": node.size} if node.size > 1 else {}, statement("0i"[node.size > 1]))

    def _define(self, node: Node) -> None:
        name = self._names[node] = f"v{len(self._names)}"
        if node.dtype is None:  # Several results: each is defined where it is picked.
            if layout.data_arguments(node.operation, len(node.args)) is None:
                raise unsupported(node.operation)
            return
        kind = PAIR if node in self._paired else c_type(node.dtype)
        if node.kind == "pack":
            parts = ", ".join(self._operand(node, arg, "0") for arg in node.args)
            self._lines.append(f"const {kind} {name}[{node.size}] = {{{parts}}};")
        elif node.kind == "element":
            value = self._operand(node, node.args[0], str(node.data))
            self._lines.append(f"const {kind} {name} = {value};")
        elif node.operation in {*OPERATIONS, "lookup"} and not node.shape:
            self._lines.append(f"const {kind} {name} = {self._elementwise(node, {})};")
        elif node.size:
            self._lines.append(f"{kind} {name}{f'[{node.size}]' * bool(node.shape)};")
            self._fill(node)

    def _fill(self, node: Node) -> None:
        if node.operation in {*OPERATIONS, "lookup"}:
            sizes = _axes(node)
            target = self._at(node, _index(list(sizes), sizes))
            self._loops(sizes, f"{target} = {self._elementwise(node, sizes)};")
        elif node.operation == "dot_general":
            self._product(node)
        elif node.operation in _REDUCTIONS:
            self._reduce(node, _REDUCTIONS[node.operation])
        else:
            self._move(node, node.args[0] if node.kind == "result" else node)

    def _elementwise(self, node: Node, sizes: dict[str, int]) -> str:
        def operand(arg: Node) -> str:
            labels = [k for k, size in zip(sizes, arg.shape, strict=False) if size == sizes[k]]
            return self._operand(node, arg, _index(labels, sizes))

        if node.operation == "lookup":
            array, index = node.args
            value = self._operand(node, array, operand(index))
            # A table of equal entries is read without its index.
            return value if "[" in value else f"((void){operand(index)}, {value})"
        args, given = list(map(operand, node.args)), node.args[0].dtype
        if node in self._paired:
            return pair_expression(node.operation, args, given)
        return expression(node.operation, node.data.params, args, given, node.dtype)

    def _combined(self, node: Node, operation: str, *args: str) -> str:
        if node in self._paired:
            return pair_expression(operation, args, node.dtype)
        return expression(operation, {}, args, node.dtype, node.dtype)

    def _start(self, node: Node, operation: str) -> None:
        value = literal(_identity(operation, node.dtype), node.dtype)
        value = f"pair_of({value}, 0.0f)" if node in self._paired else value
        self._each(node, lambda at: f"{self._at(node, at)} = {value};")

    def _product(self, node: Node) -> None:
        *labels, kept = product_labels(node)
        extents = {
            k: size
            for own, arg in zip(labels, node.args, strict=True)
            for k, size in zip(own, arg.shape, strict=True)
        }
        # The sum runs outermost, so the inner loop's steps are independent and can be vectorised.
        sizes = {k: extents[k] for k in sorted(extents, key=lambda k: k in kept)}
        factors, paired = [], node in self._paired
        for own, arg in zip(labels, node.args, strict=True):
            order = own if arg.level else [k for k in sizes if k in own]
            axes = [own.index(k) for k in order]
            factors.append(self._read(arg, _index(order, sizes), paired, axes))
        self._start(node, "add")
        total = self._at(node, _index(kept, sizes))
        if not paired:
            term = self._combined(node, "mul", *factors)
            self._loops(sizes, f"{total} = {self._combined(node, 'add', total, term)};")
            return
        self._loops(sizes, f"{total} = pair_accumulate({total}, {', '.join(factors)});")
        self._each(
            node, lambda at: "{0} = pair_normalized({0}.hi, {0}.lo);".format(self._at(node, at))
        )

    def _reduce(self, node: Node, operation: str) -> None:
        sizes = _axes(node.args[0])
        kept = [k for axis, k in enumerate(sizes) if axis not in node.data.params["axes"]]
        total = self._at(node, _index(kept, sizes))
        term = self._operand(node, node.args[0], _index(list(sizes), sizes))
        self._start(node, operation)
        self._loops(sizes, f"{total} = {self._combined(node, operation, total, term)};")

    def _move(self, node: Node, source: Node) -> None:
        moved = layout.data_arguments(source.operation, len(source.args))
        if moved is None:
            raise unsupported(source.operation)
        origins = layout.origins(source.data, source.args)
        origin = origins[node.data if node.kind == "result" else 0].ravel()
        for i in moved:
            arg = source.args[i]
            (places,) = np.nonzero((origin >= 0) & (origin < arg.size))
            if len(places):
                target = self._at(node, self._path(places))
                value = self._operand(node, arg, self._path(origin[places]))
                self._loops({"i": len(places)}, f"{target} = {value};")
            elif arg.level and arg.size:
                self._lines.append(f"(void){self._names[arg]};")
            origin = origin - arg.size

    def _path(self, indices: np.ndarray) -> str:
        """The i-th of these indices: by a formula if they are evenly spaced, else by a table."""
        steps = set(np.diff(indices).tolist()) or {0}
        if len(steps) == 1:
            return f"{indices[0]} + ({steps.pop()}) * i"
        return self._element(indices.astype(np.int32), "i")
