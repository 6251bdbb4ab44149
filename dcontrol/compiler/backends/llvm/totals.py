"""Sums over the episodes of a batch, as the gradient of a shared parameter is.

Each chunk of the batch has its own partial sums, and those are added in order at the end. So the
result does not depend on which thread ran which chunk.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...builder import is_constant
from ...graph import Batched, Body, Node, bodies
from .arithmetic import apply
from .code import Index, Value, constant
from .frame import Frame
from .lanes import transfer
from .memory import Memory, View, aligned
from .products import product


def _tallies(body: Body) -> Iterator[Node]:
    for node in body.nodes():
        if node.op == "tally":
            yield node
        for inner in bodies(node):
            yield from _tallies(inner)


class Totals:
    """The layout of a chunk's partial sums: for each type, those of products and then the others.

    The others are kept for each lane, in scratch space, until the chunk ends. A matrix would be too
    large for that. Its factors are turned so that the lanes become the summed axis of a product.
    """

    def __init__(self, batched: Batched, lanes: int) -> None:
        self._totals, self._lanes = batched.summary.inputs, lanes
        self._products = {node.data for node in _tallies(batched.whole) if len(node.args) == 3}
        self._starts: dict[int, int] = {}
        self._regions: dict[np.dtype, tuple[int, int, int]] = {}
        """In bytes: where a type's sums begin, where those kept in lanes do, and where they end."""
        self._in_lanes: dict[np.dtype, View] = {}
        self.size = 0
        for dtype in dict.fromkeys(total.dtype for total in self._totals):
            ends = [self.size]
            for whole in (True, False):
                for i, total in enumerate(self._totals):
                    if total.dtype == dtype and (i in self._products) == whole:
                        self._starts[i], size = self.size, total.size * dtype.itemsize
                        self.size += aligned(size) if whole else size
                ends.append(self.size)
            self._regions[dtype], self.size = (ends[0], ends[1], ends[2]), aligned(self.size)

    def view(self, i: int) -> View:
        """A total among the sums at `%partial`. A matrix lies with its longer axis last."""
        total = self._totals[i]
        turned = i in self._products and total.shape[0] > total.shape[1]
        view = self._run(
            total.dtype, self._starts[i], self._starts[i] + total.size * total.dtype.itemsize
        )
        return (
            view.reshaped(total.shape[::-1]).transposed() if turned else view.reshaped(total.shape)
        )

    @staticmethod
    def _run(dtype: np.dtype, start: int, end: int) -> View:
        count = (end - start) // dtype.itemsize
        return View("%partial", dtype, 1, (count,), (1,), start // dtype.itemsize)

    def begin(self, memory: Memory) -> None:
        for dtype, (first, middle, last) in self._regions.items():
            count = (last - middle) // dtype.itemsize
            self._in_lanes[dtype] = memory.allocate((count,), dtype, self._lanes)
            for view in (self._run(dtype, first, middle), self._in_lanes[dtype]):
                zero = constant(0, dtype)
                memory.each(
                    [view], lambda at, n, z=zero: memory.store(at[0], z, n[0]), dtype.itemsize
                )

    def end(self, memory: Memory) -> None:
        def visit(cells: Sequence[View], _: object) -> None:
            memory.store(cells[1], memory.code.across("fadd", memory.load(cells[0])))

        for dtype, (_, middle, last) in self._regions.items():
            memory.each([self._in_lanes[dtype], self._run(dtype, middle, last)], visit)

    def add(self, frame: Frame, node: Node) -> None:
        memory, total = frame.context.memory, self._totals[node.data]
        if node.data in self._products:
            return self._add_product(memory, self.view(node.data), *map(frame.view, node.args[1:]))
        offset = (self._starts[node.data] - self._regions[total.dtype][1]) // total.dtype.itemsize
        sums = self._in_lanes[total.dtype]._replace(offset=offset).reshaped(total.shape)

        def added(cell: View, term: Value) -> None:
            memory.store(cell, apply(memory.code, "add", memory.load(cell), term))

        if (term := node.args[1]).op == "pack" or not term.shape:
            for i, part in enumerate(term.args if term.shape else [term]):
                if not is_constant(part, 0):
                    added(sums.element(i), frame.value(part))
        else:
            memory.each([sums, frame.view(term)], lambda at, _: added(at[0], memory.load(at[1])))

    def _add_product(self, memory: Memory, total: View, a: View, b: View) -> None:
        if total.shape[0] > total.shape[1]:
            total, a, b = total.transposed(), b.transposed(), a.transposed()
        lanes = self._lanes

        def with_lanes(view: View) -> View:
            if view.lanes == lanes and (view.is_dense or len(view.shape) > 1):
                return view
            memory.copy(view, room := memory.allocate(view.shape, view.dtype, lanes))
            return room

        if lanes == 1:
            return product(memory, a, b, total, accumulate=True)
        a = with_lanes(a)

        def term(k: Index, _: object) -> None:
            row, column = with_lanes(memory.row(b, k)), memory.row(a.transposed(), k)
            turned = memory.allocate((lanes, row.size), row.dtype, 1)
            transfer(memory, row, turned, 0, lanes - 1, to_rows=True)
            shape, strides = (column.size, lanes), (column.strides[0] * lanes, 1)
            left = column._replace(
                lanes=1, shape=shape, strides=strides, offset=column.offset * lanes
            )
            product(memory, left, turned, total, accumulate=True)

        memory.code.loop(a.shape[1], term)

    def gather(self, memory: Memory, chunks: Value) -> None:
        """Add the sums of the later chunks, which follow in memory, to those of the first."""

        def add_chunk(k: Index, _: object) -> None:
            for dtype, (first, _, last) in self._regions.items():
                width = math.gcd(memory.target.vector_bytes, 64) // dtype.itemsize
                sums = self._run(dtype, first, last)
                others = memory.shifted(
                    sums, memory.code.times(k, 1, 1), self.size // dtype.itemsize
                )

                def add_vector(i: Index, _: object, sums=sums, others=others, width=width) -> None:  # noqa: ANN001
                    cells = [memory.shifted(view, i, width) for view in (sums, others)]
                    total = apply(memory.code, "add", *(memory.load(cell, width) for cell in cells))
                    memory.store(cells[0], total, width)

                memory.code.loop(-(-sums.size // width), add_vector)

        memory.code.loop(memory.code.times(chunks, 1, -1), add_chunk)
