"""What the rules for whole arrays share: a pass for each index, written out or as a loop."""

from collections.abc import Callable, Sequence

import numpy as np

from .. import control
from ..builder import Graph, counting
from ..graph import Node
from ..operations import INDEX

Nodes = list[Node]

WRITTEN_OUT = 36
"""Passes over arrays of up to this many elements are written out in scalars."""


def repeated(
    graph: Graph,
    count: int,
    step: Callable[[Node, Nodes], Nodes],
    start: Sequence[Node],
    reads: int = 0,
) -> Nodes:
    """`for k in range(count): carried = step(k, carried)`.

    A step works on whole arrays, and masks them by comparing indices with k. Written out, k is a
    constant, so the masks fold and the work that they discard is dropped. `reads` is the size of
    an array that the steps read but do not carry.
    """
    if max(reads, *(array.size for array in start)) > WRITTEN_OUT:
        return control.scan(graph, lambda k, carried: (step(k, carried), []), start, count)[0]
    carried = list(start)
    with graph.scalars_up_to(max(graph.small, WRITTEN_OUT)):
        for k in range(count):
            carried = step(graph.constant(k, INDEX), carried)
    return carried


def positions(graph: Graph, array: Node, axis: int) -> Node:
    """The indices along an axis, in a shape that broadcasts against the array."""
    return graph.constant(np.indices(array.shape, sparse=True)[axis], INDEX)


def at(graph: Graph, array: Node, k: Node, axis: int) -> Node:
    """The slice with index k along an axis, which stays as one of length 1.

    `k` is a scalar, or it broadcasts against that slice.
    """
    stride = graph.constant(np.prod(array.shape[axis:][1:]), INDEX)
    offset, first = graph.apply("mul", k, stride), counting(array.shape).take([0], axis)
    if not k.shape:
        return graph.window(array, offset, first)
    return graph.lookup(array, graph.apply("add", offset, graph.constant(first, INDEX)))


def reduced(graph: Graph, op: str, array: Node, axis: int) -> Node:
    """Along an axis, which stays as one of length 1."""
    indices = counting(array.shape)
    totals = graph.reduce(op, graph.take(array, np.moveaxis(indices, axis, -1)))
    return graph.reshape(totals, indices.sum(axis, keepdims=True).shape)
