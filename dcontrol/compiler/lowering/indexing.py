"""Reads and writes at computed indices, as integer arithmetic and flat lookups.

An index that is out of range is clamped, filled in or dropped, as the primitive's mode says.
"""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from ..builder import Graph, counting, filling
from ..graph import Node, Shape, Unsupported
from ..operations import BOOL, INDEX


def clamped(graph: Graph, start: Node, most: int) -> tuple[Node, Node]:
    """The nearest index from 0 to `most`, and whether that is `start` itself."""
    low, high = (
        graph.constant(end, start.dtype) for end in (0, min(most, np.iinfo(start.dtype).max))
    )
    nearest = graph.apply("min", graph.apply("max", start, low), high)
    return graph.convert(nearest, INDEX), graph.apply("eq", nearest, start)


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _plus(graph: Graph, total: Node, index: Node, stride: int) -> Node:
    return graph.apply("add", total, graph.apply("mul", index, graph.constant(stride, INDEX)))


def _block(
    graph: Graph, array: Node, starts: Sequence[Node], sizes: Shape
) -> tuple[Node, np.ndarray]:
    """The flat index of a block's corner, and those of its elements from there."""
    corner = graph.constant(0, INDEX)
    for start, size, extent, stride in zip(
        starts, sizes, array.shape, _strides(array.shape), strict=True
    ):
        first = clamped(graph, start, extent - size)[0] if size < extent else graph.zeros((), INDEX)
        corner = _plus(graph, corner, first, stride)
    return corner, np.asarray(counting(array.shape)[(*map(slice, sizes), ...)])


def dynamic_slice(graph: Graph, array: Node, *starts: Node, slice_sizes: Shape) -> Node:
    return graph.window(array, *_block(graph, array, starts, slice_sizes))


def dynamic_update_slice(graph: Graph, array: Node, update: Node, *starts: Node) -> Node:
    if update.shape == array.shape:
        return update
    corner, offsets = _block(graph, array, starts, update.shape)
    indices = graph.apply("add", corner, graph.constant(offsets, INDEX))
    return graph.scatter(None, array, indices, update)


def _windows(
    graph: Graph,
    array: Node,
    indices: Node,
    shape: Shape,
    sizes: Sequence[int],
    numbers: lax.GatherDimensionNumbers,
) -> tuple[Node, np.ndarray, Node]:
    """For each element that a gather of this `shape` reads: its flat index, and if it is valid.

    The index comes in two terms: that of its window's corner, and a fixed one.
    """
    batch = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(array.shape)) if axis not in dropped]
    along = dict(zip(kept, numbers.offset_dims, strict=True))
    shared = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    along |= {axis: batch[own] for axis, own in shared}
    strides, grid = _strides(array.shape), np.indices(shape, INDEX, sparse=True)
    fixed = sum((strides[axis] * grid[own] for axis, own in along.items()), np.zeros(shape, INDEX))
    corner, valid = graph.constant(0, INDEX), graph.constant(True, BOOL)
    for k, axis in enumerate(numbers.start_index_map):
        start = graph.take(indices, counting(indices.shape)[..., k])
        start, inside = clamped(graph, start, array.shape[axis] - sizes[axis])
        corner, valid = (
            _plus(graph, corner, start, strides[axis]),
            graph.apply("and", valid, inside),
        )
    spread = np.expand_dims(counting(indices.shape[:-1]), numbers.offset_dims)
    corner, valid = (graph.take(a, np.broadcast_to(spread, shape)) for a in (corner, valid))
    return corner, np.asarray(fixed), valid


def gather(
    graph: Graph,
    array: Node,
    indices: Node,
    *,
    shape: Shape,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    **_: object,
) -> Node:
    corner, fixed, valid = _windows(graph, array, indices, shape, slice_sizes, dimension_numbers)
    if (offset := filling(corner)) is not None:
        found = graph.window(array, offset, fixed)
    else:
        found = graph.lookup(array, graph.apply("add", corner, graph.constant(fixed, INDEX)))
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return graph.apply("select", valid, found, graph.constant(np.array(fill_value), array.dtype))


def scatter(
    op: str | None,
    graph: Graph,
    array: Node,
    indices: Node,
    updates: Node,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: object,
    **_: object,
) -> Node:
    """The updates land in order, where the gather with the same indices would read."""
    if op is None and update_jaxpr is not None:
        raise Unsupported("the operation `at[...].apply`")
    if not updates.size:
        return array
    numbers = lax.GatherDimensionNumbers(*map(tuple, dimension_numbers))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    extents = iter(updates.shape[axis] for axis in numbers.offset_dims)
    sizes = [1 if axis in dropped else next(extents) for axis in range(len(array.shape))]
    corner, fixed, valid = _windows(graph, array, indices, updates.shape, sizes, numbers)
    flat = graph.apply("add", corner, graph.constant(fixed, INDEX))
    if mode != lax.GatherScatterMode.CLIP:
        flat = graph.apply("select", valid, flat, graph.constant(array.size, INDEX))
    if op == "sub":
        op, updates = "add", graph.apply("neg", updates)
    batch = [axis for axis in range(len(updates.shape)) if axis not in numbers.offset_dims]
    flat, updates = (graph.transpose(a, (*batch, *numbers.offset_dims)) for a in (flat, updates))
    return graph.scatter(op, array, flat, updates)
