"""Sorting, the places of extremes, and running totals."""

import functools

import numpy as np

from .. import control
from ..builder import Graph, counting
from ..graph import Node, Shape, Unsupported
from ..operations import INDEX
from .elementwise import for_type, rank
from .passes import Nodes, positions, reduced, repeated

LONGEST_SORT = 512
"""The work grows with the square of the length."""


def first_extreme(graph: Graph, op: str, x: Node, axis: int) -> Node:
    """Where the first "max" or "min" is, along an axis that stays. The first NaN wins."""
    apply, last = graph.apply, graph.constant(x.shape[axis] - 1, INDEX)
    best = apply("eq", x, reduced(graph, for_type(op, x.dtype), x, axis))
    best = apply("or", best, apply("ne", x, x))
    return reduced(graph, "min", apply("select", best, positions(graph, x, axis), last), axis)


def _arg(op: str, graph: Graph, x: Node, *, axes: Shape, index_dtype: np.dtype) -> Nodes:
    (axis,) = axes
    place = graph.convert(first_extreme(graph, op, x, axis), index_dtype)
    return [graph.reshape(place, x.shape[:axis] + x.shape[axis + 1 :])]


def _cumulative(op: str, graph: Graph, x: Node, *, axis: int, reverse: bool) -> Nodes:
    order = np.moveaxis(counting(x.shape), axis, 0)[:: -1 if reverse else 1]
    op, totals = for_type(op, x.dtype), [graph.take(x, order[0])]
    if x.size <= graph.small or len(order) <= 2:
        for row in order[1:]:
            totals.append(graph.apply(op, totals[-1], graph.take(x, row)))
    else:
        rows = graph.take(x, order[1:])

        def step(k: Node, total: Nodes) -> tuple[Nodes, Nodes]:
            after = [graph.apply(op, *total, graph.row(rows, k))]
            return after, after

        totals += control.scan(graph, step, totals, len(order) - 1)[1]
    return [graph.rearranged(totals, np.argsort(order, None).reshape(x.shape))]


def _sorting_key(graph: Graph, x: Node) -> Node:
    """The two zeros are equal, and so are all NaNs, which come last."""
    if x.dtype.kind != "f":
        return x
    apply, zero, ranks = graph.apply, graph.constant(0, x.dtype), rank(graph, x)
    ranks = apply("select", apply("eq", x, zero), graph.constant(0, ranks.dtype), ranks)
    last = graph.constant(np.iinfo(ranks.dtype).max, ranks.dtype)
    return apply("select", apply("ne", x, x), last, ranks)


def _sorted(graph: Graph, keys: Nodes, arrays: Nodes, axis: int) -> Nodes:
    """Odd-even transposition sort. Only neighbours change places, so it is stable."""
    apply, shape, length = graph.apply, keys[0].shape, keys[0].shape[axis]
    if length > LONGEST_SORT:
        raise Unsupported(f"the operation `sort` on {length} elements, more than {LONGEST_SORT}")
    indices, distinct = np.moveaxis(counting(shape), axis, 0), list(dict.fromkeys(keys + arrays))

    def exchanged(values: Nodes, first: int) -> Nodes:
        low, high = indices[first : length - 1 : 2], indices[first + 1 : length : 2]
        pairs = [(graph.take(a, low), graph.take(a, high)) for a in values]
        swaps = graph.constant(False, bool)
        for a, b in (pairs[distinct.index(key)] for key in reversed(keys)):
            swaps = apply("or", apply("lt", b, a), apply("and", apply("eq", a, b), swaps))
        origins = counting(shape)
        origins.flat[np.stack([low, high])] = indices.size + counting((2, *low.shape))
        return [
            graph.rearranged(
                [whole, apply("select", swaps, b, a), apply("select", swaps, a, b)], origins
            )
            for whole, (a, b) in zip(values, pairs, strict=True)
        ]

    def step(_: Node, values: Nodes) -> Nodes:
        return exchanged(exchanged(values, 0), 1)

    found = repeated(graph, (length + 1) // 2, step, distinct)
    return [found[distinct.index(array)] for array in arrays]


def _sort(graph: Graph, *arrays: Node, dimension: int, num_keys: int, **_: object) -> Nodes:
    keys = [_sorting_key(graph, key) for key in arrays[:num_keys]]
    return _sorted(graph, keys, list(arrays), dimension)


def _top_k(graph: Graph, x: Node, *, k: int, axis: int = -1, **_: object) -> Nodes:
    places = graph.broadcast(positions(graph, x, axis), x.shape)
    found = _sorted(graph, [graph.apply("not", rank(graph, x))], [x, places], axis)
    return [graph.take(array, counting(x.shape).take(range(k), axis)) for array in found]


RULES = {
    "argmax": functools.partial(_arg, "max"),
    "argmin": functools.partial(_arg, "min"),
    "cumsum": functools.partial(_cumulative, "add"),
    "cumprod": functools.partial(_cumulative, "mul"),
    "cummax": functools.partial(_cumulative, "max"),
    "cummin": functools.partial(_cumulative, "min"),
    "sort": _sort,
    "top_k": _top_k,
}
