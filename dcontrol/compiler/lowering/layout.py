"""Primitives that only move elements. They are carried out at compile time, on indices."""

from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from ..builder import Graph, counting
from ..graph import Node, Shape


def _broadcast(
    a: np.ndarray, *, shape: Shape, broadcast_dimensions: Shape, **_: object
) -> np.ndarray:
    kept = dict(zip(broadcast_dimensions, a.shape, strict=True))
    return np.broadcast_to(a.reshape([kept.get(i, 1) for i in range(len(shape))]), shape)


def _slice(
    a: np.ndarray, *, start_indices: Shape, limit_indices: Shape, strides: Shape | None
) -> np.ndarray:
    return a[(*map(slice, start_indices, limit_indices, strides or [1] * a.ndim), ...)]


def _reshape(
    a: np.ndarray, *, new_sizes: Shape, dimensions: Shape | None, **_: object
) -> np.ndarray:
    return (a if dimensions is None else a.transpose(dimensions)).reshape(new_sizes)


def padded(a: np.ndarray, value: np.ndarray, *, padding_config: Sequence[Shape]) -> np.ndarray:
    """Each axis has (before, after, between). A negative amount cuts elements off."""
    for axis, (before, after, between) in enumerate(padding_config):
        size = a.shape[axis]
        places = before + np.arange(size) * (between + 1)
        length = before + after + size + max(size - 1, 0) * between
        kept = (places >= 0) & (places < length)
        grown = np.full((length, *np.delete(a.shape, axis)), value)
        grown[places[kept]] = np.moveaxis(a, axis, 0)[kept]
        a = np.moveaxis(grown, 0, axis)
    return a


MOVES: dict[str, Callable[..., np.ndarray | list[np.ndarray]]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reshape": _reshape,
    "pad": padded,
    "squeeze": lambda a, *, dimensions: a.squeeze(dimensions),
    "transpose": lambda a, *, permutation: a.transpose(permutation),
    "rev": lambda a, *, dimensions: np.flip(a, dimensions),
    "tile": lambda a, *, reps: np.tile(a, reps),
    "concatenate": lambda *a, dimension: np.concatenate(a, dimension),
    "stack": lambda *a, axis: np.stack(a, axis),
    "unstack": lambda a, *, axis: list(np.moveaxis(a, axis, 0)),
    "split": lambda a, *, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
}


def moved(graph: Graph, equation: JaxprEqn, args: Sequence[Node]) -> list[Node]:
    labels, start = [], 0
    for arg in args:
        labels.append(counting(arg.shape) + start if start else counting(arg.shape))
        start += arg.size
    results = MOVES[equation.primitive.name](*labels, **equation.params)
    origins = map(np.asarray, results if equation.primitive.multiple_results else [results])
    if len(args) == 1:
        return [graph.take(args[0], indices) for indices in origins]
    return [graph.rearranged(args, indices) for indices in origins]
