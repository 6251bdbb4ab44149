"""Operations that only move elements, carried out at compile time on arrays of nodes."""

from collections.abc import Callable, Sequence

import jax
import jax.core
import numpy as np
from jax.extend.core import JaxprEqn

from .graph import Node, Shape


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


_NUMPY: dict[str, Callable[..., np.ndarray | list[np.ndarray]]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reshape": _reshape,
    "squeeze": lambda a, *, dimensions: a.squeeze(dimensions),
    "transpose": lambda a, *, permutation: a.transpose(permutation),
    "rev": lambda a, *, dimensions: np.flip(a, dimensions),
    "tile": lambda a, *, reps: np.tile(a, reps),
    "concatenate": lambda *a, dimension: np.concatenate(a, dimension),
    "stack": lambda *a, axis: np.stack(a, axis),
    "unstack": lambda a, *, axis: list(np.moveaxis(a, axis, 0)),
    "split": lambda a, *, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
}

# For the operations that take indices: which of their arguments hold the data.
_INDEXED = {
    "pad": (0, 1),
    "gather": (0,),
    "dynamic_slice": (0,),
    "dynamic_update_slice": (0, 1),
    "scatter": (0, 2),
}


def data_arguments(name: str, count: int) -> Sequence[int] | None:
    """Which of `count` arguments are moved, or None if the primitive does more than move."""
    return range(count) if name in _NUMPY else _INDEXED.get(name)


def origins(equation: JaxprEqn, args: Sequence[Node]) -> list[np.ndarray]:
    """For each result, where its elements stand in the moved arguments laid end to end.

    The other arguments must be constants. An element that is filled in gets -1.
    """
    name, params = equation.primitive.name, equation.params
    labels, start = [arg.data for arg in args], 0
    for i in data_arguments(name, len(args)) or ():
        labels[i] = np.arange(start, start + args[i].size, dtype=np.int32).reshape(args[i].shape)
        start += args[i].size
    if name in _NUMPY:
        results = _NUMPY[name](*labels, **params)
    else:
        params = {**params, "fill_value": -1} if name == "gather" else params
        with jax.core.eval_context():
            results = equation.primitive.bind(*labels, **params)
    return [np.asarray(r) for r in (results if equation.primitive.multiple_results else [results])]
