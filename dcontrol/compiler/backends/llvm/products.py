"""Matrix products, blocked so that a block of the result stays in registers."""

from collections.abc import Callable, Sequence

from ...operations import BOOL
from .arithmetic import apply
from .code import Index, Value, Values, constant, lane_numbers
from .memory import Memory, View

_UNROLLED = 3
"""A sum of up to this many terms needs no loop."""

_LONG_SUM = 16
"""From this many terms, vectors along a sum repay the adding of their lanes."""


def product(memory: Memory, a: View, b: View, out: View, accumulate: bool = False) -> None:
    """`out = a @ b`, or `out += a @ b`, for matrices.

    Without lanes, the vectors run along the rows of `b` and of `out`, or else along the sum.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    width = 1
    if out.lanes == 1:
        if _runs(a.transposed(), out.transposed()) and not _runs(b, out):
            return product(memory, b.transposed(), a.transposed(), out.transposed(), accumulate)
        if rows > 2 and columns > 2 and not _runs(b, out):
            b = memory.dense(b)
        if not _runs(b, out) and _sums_run(a, b):
            return _dot_products(memory, a, b, out, accumulate)
        width = memory.target.vector_bytes // out.dtype.itemsize if _runs(b, out) else 1
    each = -(-out.lanes * out.dtype.itemsize // memory.target.vector_bytes)
    sums = max(2, memory.target.registers * 5 // 8 // each)
    across = _even(-(-columns // width), max(4 if sums > 12 else 2, sums // rows))
    down = _even(rows, max(1, sums // across))

    def block(i: Index, height: int, j: Index, length: int) -> None:
        left, right = memory.shifted(a, i, a.strides[0]), memory.shifted(b, j, b.strides[1])
        corner = memory.shifted(memory.shifted(out, i, out.strides[0]), j, out.strides[1])
        spans = [(start, min(width, length - start)) for start in range(0, length, width)]
        cells = [
            (memory.shifted(corner, r * out.strides[0] + start * out.strides[1], 1), size)
            for r in range(height)
            for start, size in spans
        ]

        def term(k: Index, totals: Sequence[Value | None]) -> Values:
            column, row = (
                memory.shifted(left, k, a.strides[1]),
                memory.shifted(right, k, b.strides[0]),
            )
            ys = [memory.load(memory.shifted(row, at, b.strides[1]), size) for at, size in spans]
            after, before = [], iter(totals)
            for r in range(height):
                x = memory.load(memory.shifted(column, r, a.strides[0]))
                for y in ys:
                    new, old = apply(memory.code, "mul", x, y), next(before)
                    after.append(new if old is None else apply(memory.code, "add", old, new))
            return after

        if accumulate:
            totals = [memory.load(cell, size) for cell, size in cells]
        else:
            zero = constant(0, out.dtype)
            totals = [memory.code.spread(zero, out.lanes * size) for _, size in cells]
        if depth > _UNROLLED:
            totals = memory.code.loop(depth, term, totals)
        else:
            for k in range(depth):
                totals = term(k, totals if accumulate or k else [None] * len(cells))
        for (cell, size), total in zip(cells, totals, strict=True):
            memory.store(cell, total, size)

    def strip(i: Index, height: int) -> None:
        _in_blocks(memory, columns, across * width, lambda j, length: block(i, height, j, length))

    _in_blocks(memory, rows, down, strip)


def _dot_products(memory: Memory, a: View, b: View, out: View, accumulate: bool) -> None:
    """Each entry is a sum of vectors, whose lanes are added last. So is a matrix times a vector."""
    code, (rows, depth) = memory.code, a.shape
    width = min(memory.target.vector_bytes // out.dtype.itemsize, 1 << depth.bit_length() - 1)
    whole, left = divmod(depth, width)

    def strip(j: Index, i: Index, height: int) -> None:
        column, top = memory.row(b.transposed(), j), memory.shifted(a, i, a.strides[0])
        corner = memory.shifted(memory.row(out.transposed(), j), i, out.strides[0])

        def terms(k: Index) -> Values:
            y, first = memory.load(memory.shifted(column, k, 1), width), memory.shifted(top, k, 1)
            xs = (memory.load(memory.row(first, r), width) for r in range(height))
            return [apply(code, "mul", x, y) for x in xs]

        def add(k: Index, totals: Values) -> Values:
            pairs = zip(totals, terms(code.times(k, width, 0 if left else width)), strict=True)
            return [apply(code, "add", *pair) for pair in pairs]

        if left:  # The last vector overlaps the one before, whose terms must count once.
            fresh = [int(k >= width - left) for k in range(width)]
            mask, zero = Value(lane_numbers(fresh, "i1"), BOOL, width), constant(0, out.dtype)
            start = [code.select(mask, term, zero) for term in terms(depth - width)]
        else:
            start = terms(0)
        for r, total in enumerate(code.loop(whole - (not left), add, start)):
            cell, total = memory.row(corner, r), code.across("fadd", total)
            memory.store(
                cell, apply(code, "add", memory.load(cell), total) if accumulate else total
            )

    def each_column(j: Index, _: object) -> None:
        _in_blocks(memory, rows, _even(rows, 8), lambda i, height: strip(j, i, height))

    code.loop(b.shape[1], each_column)


def _sums_run(a: View, b: View) -> bool:
    return a.dtype.kind == "f" and a.shape[1] >= _LONG_SUM and a.strides[1] == 1 == b.strides[0]


def _runs(b: View, out: View) -> bool:
    return b.shape[1] > 1 and b.strides[1] == 1 == out.strides[1]


def _even(extent: int, most: int) -> int:
    """A size of block that is not far below `most`, and if possible leaves no remainder."""
    sizes = range(min(most, extent), most * 2 // 5, -1)
    return next((size for size in sizes if extent % size == 0), min(most, extent))


def _in_blocks(memory: Memory, extent: int, size: int, visit: Callable[[Index, int], None]) -> None:
    whole, left = divmod(extent, size)
    if whole:
        memory.code.loop(whole, lambda i, _: visit(memory.code.times(i, size), size))
    if left:
        visit(whole * size, left)
