"""Arrays in memory: strided views, and the scratch space that a kernel's temporaries share.

No array is on the stack. An element that differs between episodes is a vector of lanes.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...builder import counting
from ...graph import Shape
from ...operations import BOOL
from .code import LONG, Code, Index, Value, lane_numbers, long, type_of
from .machine import Target

_BYTE = np.dtype(np.uint8)
ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(eq=False)
class Buffer:
    """Scratch space that is needed from one line of code to another, and through some loops."""

    name: str
    size: int
    first: int
    last: int
    loops: list[list[int]] = field(default_factory=list)

    @property
    def end(self) -> int:
        return max([self.last, *(span[1] for span in self.loops)])


class View(NamedTuple):
    """An array at `pointer`. `offset` and `strides` count elements, each of `lanes` numbers."""

    pointer: str
    dtype: np.dtype
    lanes: int
    shape: Shape
    strides: Shape
    offset: int = 0
    owner: Buffer | None = None

    @staticmethod
    def dense(
        pointer: str, dtype: np.dtype, lanes: int, shape: Shape, owner: Buffer | None = None
    ) -> "View":
        return View(pointer, dtype, lanes, shape, dense_strides(shape), 0, owner)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        rows = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(extent == 1 or stride == wanted for extent, stride, wanted in rows)

    def reshaped(self, shape: Shape) -> "View":
        assert self.is_dense
        return self._replace(shape=shape, strides=dense_strides(shape))

    def transposed(self) -> "View":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def places(self, indices: np.ndarray | int) -> np.ndarray:
        """The offsets of the elements that have these flat indices."""
        if self.is_dense:
            return np.asarray(indices) + self.offset
        axes = np.unravel_index(indices, self.shape)
        return np.asarray(sum(i * s for i, s in zip(axes, self.strides, strict=True)) + self.offset)

    def element(self, index: int) -> "View":
        return self._replace(shape=(), strides=(), offset=int(self.places(index)))

    def taken(self, indices: np.ndarray) -> "View | None":
        """`flat[indices]`, if strides can describe that."""
        places = self.places(indices)
        first, shape = int(places.flat[0]), places.shape
        steps = zip(shape, dense_strides(shape), strict=True)
        strides = tuple(int(places.flat[step]) - first if n > 1 else 0 for n, step in steps)
        grid = np.indices(shape, sparse=True)
        if not np.array_equal(
            places, sum((i * s for i, s in zip(grid, strides, strict=True)), first)
        ):
            return None
        return self._replace(shape=shape, strides=strides, offset=first)


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _stored(dtype: np.dtype) -> np.dtype:
    return _BYTE if dtype == BOOL else dtype


class Memory:
    """The loads and stores of one function, which gets its scratch space as `%scratch`."""

    def __init__(self, target: Target) -> None:
        self.code, self.target = Code(), target
        self._buffers: list[Buffer] = []

    def allocate(self, shape: Shape, dtype: np.dtype, lanes: int) -> View:
        size, now = math.prod(shape) * dtype.itemsize * lanes, len(self.code.lines)
        self._buffers.append(buffer := Buffer(self.code.name("%b"), aligned(size), now, now))
        return View.dense(buffer.name, dtype, lanes, shape, buffer)

    def constant(self, array: np.ndarray) -> View:
        data = array.tobytes()
        name = "@c" + hashlib.sha256(data).hexdigest()[:24]
        text = "\\" + data.hex("\\")
        self.code.declarations[name] = (
            f'{name} = private constant [{len(data)} x i8] c"{text}", align 64'
        )
        return View.dense(name, array.dtype, 1, array.shape)

    def layout(self) -> tuple[list[str], int]:
        """The lines that define the buffers, and the bytes that they take. Lowest gap first."""
        lines, total = [], 0
        placed: list[tuple[int, int, int]] = []
        for buffer in self._buffers:
            placed = sorted(other for other in placed if other[2] >= buffer.first)
            start = 0
            for begins, ends, _ in placed:
                if begins - start >= buffer.size:
                    break
                start = ends
            placed.append((start, start + buffer.size, buffer.end))
            total = max(total, start + buffer.size)
            lines.append(f"{buffer.name} = getelementptr inbounds i8, ptr %scratch, i64 {start}")
        return lines, total

    def _moved(self, view: View, offset: Index) -> str:
        if offset == 0:
            return view.pointer
        kind = f"[{view.lanes * view.dtype.itemsize} x i8]"
        return self.code.pure(f"getelementptr {kind}, ptr {view.pointer}, {long(offset)}")

    def shifted(self, view: View, index: Index, stride: int) -> View:
        """The view that starts `index * stride` elements further on."""
        if isinstance(index, int) or not stride:
            return view._replace(
                offset=view.offset + (index * stride if isinstance(index, int) else 0)
            )
        return view._replace(pointer=self._moved(view, self.code.times(index, stride)))

    def row(self, view: View, index: Index) -> View:
        rest = view._replace(shape=view.shape[1:], strides=view.strides[1:])
        return self.shifted(rest, index, view.strides[0])

    def address(self, view: View) -> str:
        """Of the first element, which is about to be used."""
        if (buffer := view.owner) is not None:
            buffer.last = len(self.code.lines) + 1
            span = next((span for span in self.code.open_loops if span[0] >= buffer.first), None)
            if span is not None and not (buffer.loops and buffer.loops[-1] is span):
                buffer.loops.append(span)
        return self._moved(view, view.offset)

    def load(self, view: View, width: int = 1) -> Value:
        """The first element; or, of a view without lanes, the first `width` in memory."""
        dtype, lanes = _stored(view.dtype), view.lanes * width
        text = f"load {type_of(dtype, lanes)}, ptr {self.address(view)}, align {dtype.itemsize}"
        return self._as(view.dtype, Value(self.code.impure(text), dtype, lanes))

    def store(self, view: View, value: Value, width: int = 1) -> None:
        value = self._as(_stored(view.dtype), self.code.spread(value, view.lanes * width))
        self.code.lines.append(
            f"store {value}, ptr {self.address(view)}, align {view.dtype.itemsize}"
        )

    def _as(self, dtype: np.dtype, value: Value) -> Value:
        if value.dtype == dtype:
            return value
        return self.code.cast("trunc" if dtype == BOOL else "zext", value, dtype)

    def _pointers(self, view: View, index: Value) -> str:
        """In each lane, the address of that lane's part of the element with this flat index."""
        code, lanes = self.code, index.lanes
        if view.lanes > 1:
            own = Value(lane_numbers(range(lanes), type_of(LONG)), LONG, lanes)
            index = code.binary("add", code.binary("mul", index, long(lanes)), own)
        text = f"getelementptr {type_of(_stored(view.dtype))}, ptr {self.address(view)}, {index}"
        return f"<{lanes} x ptr> align {view.dtype.itemsize} {code.pure(text)}"

    def load_at(self, view: View, index: Value) -> Value:
        """`flat[index]` of a dense view, for an index that may differ between lanes."""
        if index.lanes == 1:
            return self.load(self.shifted(view, index, 1))
        dtype, lanes = _stored(view.dtype), index.lanes
        kind, every = type_of(dtype, lanes), f"<{lanes} x i1> splat (i1 true)"
        pointers = self._pointers(view, index)
        text = f"call {kind} @llvm.masked.gather({pointers}, {every}, {kind} poison)"
        return self._as(view.dtype, Value(self.code.impure(text), dtype, lanes))

    def store_at(self, view: View, index: Value, value: Value) -> None:
        if index.lanes == 1:
            return self.store(self.shifted(view, index, 1), value)
        value = self._as(_stored(view.dtype), self.code.spread(value, index.lanes))
        every = f"<{index.lanes} x i1> splat (i1 true)"
        self.code.lines.append(
            f"call void @llvm.masked.scatter({value}, {self._pointers(view, index)}, {every})"
        )

    def each(
        self,
        views: Sequence[View],
        visit: Callable[[Sequence[View], Sequence[int]], None],
        wide: int = 0,
    ) -> None:
        """Call `visit(elements, widths)` for each index of some views of one shape.

        With `wide`, the size in bytes of the widest number, views without lanes are visited a
        vector of neighbours at a time, and each has the width to load or store. The last vector
        may overlap the one before, so nothing that is read may be written.
        """
        if not views[0].size:
            return None
        views = _merged(views)
        if not views[0].shape:
            return visit(views, [1] * len(views))
        extent = views[0].shape[0]
        runs = len(views[0].shape) == 1 and all(
            v.lanes == 1 and v.strides[0] in (0, 1) for v in views
        )
        width = min(extent, self.target.vector_bytes // wide) if wide and runs else 1

        def step(i: Index, _: object) -> None:
            if width == 1:
                return self.each([self.row(view, i) for view in views], visit, wide)
            start = self.code.times(i, width)
            if extent % width:
                start = self.code.intrinsic("smin", long(start), long(extent - width))
            visit(
                [self.row(v, start) for v in views], [width if v.strides[0] else 1 for v in views]
            )

        self.code.loop(-(-extent // width), step)

    def copy(self, source: View, target: View) -> None:
        def visit(cells: Sequence[View], widths: Sequence[int]) -> None:
            self.store(cells[1], self.load(cells[0], widths[0]), widths[1])

        if source != target:
            self.each([source, target], visit, source.dtype.itemsize)

    def dense(self, view: View) -> View:
        """The view, or a copy of it, whose elements lie in order."""
        if view.is_dense:
            return view
        self.copy(view, room := self.allocate(view.shape, view.dtype, view.lanes))
        return room

    def permute(self, source: View, read: np.ndarray, target: View, written: np.ndarray) -> None:
        """`target.flat[written] = source.flat[read]`, by tables where strides will not do."""
        views, tabled = [], []
        for view, indices in ((source, read), (target, written)):
            taken = view.taken(indices)
            tabled.append(taken is None)
            views.append(
                taken or self.constant((view.places(indices) - view.offset).astype(np.int32))
            )
        if not any(tabled):
            return self.copy(*views)

        def visit(cells: Sequence[View], _: object) -> None:
            first, second = (
                self.shifted(view, self.code.cast("sext", self.load(cell), LONG), 1)
                if table
                else cell
                for view, cell, table in zip((source, target), cells, tabled, strict=True)
            )
            self.store(second, self.load(first))

        self.each(views, visit)

    def take(self, source: View, indices: np.ndarray) -> View:
        if (view := source.taken(indices)) is None:
            view = self.allocate(indices.shape, source.dtype, source.lanes)
            self.permute(source, indices, view, counting(indices.shape))
        return view


def _merged(views: Sequence[View]) -> list[View]:
    """The same elements with as few axes as will do."""
    shape: list[int] = []
    columns: list[list[int]] = []
    for axis, extent in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if extent == 1:
            continue
        if columns and columns[-1] == [extent * stride for stride in strides]:
            shape[-1], columns[-1] = shape[-1] * extent, strides
        else:
            shape.append(extent)
            columns.append(strides)
    return [
        view._replace(shape=tuple(shape), strides=tuple(column[k] for column in columns))
        for k, view in enumerate(views)
    ]
