"""Move a tile of episodes between rows, where each has its own, and lanes."""

import numpy as np

from .code import Code, Index, Value, Values, lane_numbers, long
from .memory import Memory, View


def transfer(
    memory: Memory, lanes: View, rows: View, first: Index, last: Index, to_rows: bool
) -> None:
    """Copy between lane k of a dense array and row `min(first + k, last)` of `rows`.

    So the lanes past the end of a batch repeat its last episode.
    """
    size, count = lanes.dtype.itemsize, lanes.lanes
    name = f"@{'rows' if to_rows else 'lanes'}.{size}.{count}"
    name += ".short" * (lanes.size < _square(memory, size, count))
    if name not in memory.code.declarations:
        memory.code.declarations[name] = _definition(memory, name, size, count, to_rows)
    numbers = ", ".join(str(long(n)) for n in (lanes.size, first, last))
    pointers = memory.address(lanes), memory.address(rows)
    memory.code.lines.append(f"call void {name}(ptr {pointers[0]}, ptr {pointers[1]}, {numbers})")


def _square(memory: Memory, itemsize: int, lanes: int) -> int:
    """The side of the blocks that are transposed in registers."""
    return min(lanes, 16, memory.target.vector_bytes // itemsize)


def _definition(outer: Memory, name: str, itemsize: int, count: int, to_rows: bool) -> str:
    memory, dtype = Memory(outer.target), np.dtype(f"u{itemsize}")
    code, side = memory.code, 1 if name.endswith("short") else _square(outer, itemsize, count)
    size, first, last = (Value(f"%{n}", np.dtype(np.int64)) for n in ("size", "first", "last"))
    lanes, rows = (View.dense(pointer, dtype, 1, ()) for pointer in ("%lanes", "%rows"))

    def group(g: Index, _: object) -> None:
        start = code.times(g, side, first)
        episodes = (
            code.intrinsic("smin", long(code.times(start, 1, k)), last) for k in range(side)
        )
        starts = [memory.shifted(rows, code.binary("mul", e, size), 1) for e in episodes]

        def block(b: Index, _: object) -> None:
            end = code.binary("sub", size, long(side))
            at = code.intrinsic("smin", long(code.times(b, side)), end)
            corner = memory.shifted(memory.shifted(lanes, g, side), at, count)
            ends = [
                [memory.shifted(corner, k, count) for k in range(side)],
                [memory.shifted(row, at, 1) for row in starts],
            ]
            sources, targets = ends if to_rows else ends[::-1]
            turned = _transposed(code, [memory.load(source, side) for source in sources])
            for target, value in zip(targets, turned, strict=True):
                memory.store(target, value, side)

        code.loop(code.binary("udiv", long(code.times(size, 1, side - 1)), long(side)), block)

    code.loop(count // side, group)
    code.lines.append("ret void")
    return code.function(f"internal void {name}(ptr %lanes, ptr %rows, {size}, {first}, {last})")


def _transposed(code: Code, rows: Values) -> Values:
    """By perfect shuffles: log2(n) of them transpose n vectors of n."""
    n = len(rows)
    masks = [lane_numbers([half + k // 2 + n * (k % 2) for k in range(n)]) for half in (0, n // 2)]
    for _ in range(n.bit_length() - 1):
        rows = [
            code.value(
                f"shufflevector {rows[i]}, {rows[i + n // 2]}, <{n} x i32> {mask}", rows[i].dtype, n
            )
            for i in range(n // 2)
            for mask in masks
        ]
    return rows
