"""Eager calls that take microseconds, such as a controller's step.

Handing each array to XLA would cost more than the work. So one float64 vector goes into a kernel,
and one comes out.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, TypeVarTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from ..runtime.arrays import Array, is_eager
from ..runtime.jit import Flat, jit
from ..runtime.precision import full_precision, precise
from .scalar import as_one_graph, native

Args = TypeVarTuple("Args")
T = TypeVar("T")
Kinds = tuple[tuple[tuple[int, ...], np.dtype], ...]
"""The shape and the type of each array."""

_EXACT = frozenset(map(np.dtype, ("float64", "float32", "int32", "bool")))
"""The types that float64 holds exactly."""

_LONGEST = 50_000


def _reader(
    start: int, end: int, shape: tuple[int, ...], dtype: np.dtype
) -> Callable[[Array], Array]:
    """What takes one array out of the vector, with the fewest calls."""
    take = operator.itemgetter(slice(start, end) if shape else start)
    shaped = take if len(shape) < 2 else lambda vector: take(vector).reshape(shape)
    return shaped if dtype == np.float64 else lambda vector: shaped(vector).astype(dtype)


class _Layout:
    """All of a tree but its numbers."""

    def __init__(self, static: Hashable, kinds: Kinds) -> None:
        self._static, ends = static, np.cumsum([0, *(math.prod(s) for s, _ in kinds)]).tolist()
        self._readers = [_reader(ends[i], ends[i + 1], *kind) for i, kind in enumerate(kinds)]
        self.size = ends[-1]

    def tree(self, vector: Array) -> object:
        parts = [read(vector) for read in self._readers]
        return Flat.tree_unflatten(self._static, parts).tree()


def _kinds(arrays: Sequence[Array]) -> Kinds:
    return tuple([(a.shape, a.dtype) for a in arrays])


def _compiled(function: Callable[[Array], Array], size: int) -> Callable[[np.ndarray], np.ndarray]:
    """Called directly if it is one kernel, and else through XLA."""
    with jax.enable_x64(True), full_precision():
        closed = jax.make_jaxpr(function)(np.zeros(size))
        graph = as_one_graph(closed)
    if graph is not None:
        from .backends.llvm.direct import VectorFunction  # LLVM is loaded only if it is needed.

        return VectorFunction(graph)
    return precise(jit(native(lambda vector: jaxpr_as_fun(closed)(vector)[0]), brief=True))


def packed(function: Callable[[*Args], T]) -> Callable[[*Args], T]:
    """`precise(jit(function))`, but as a kernel where it is called eagerly."""
    general = precise(jit(function))

    @functools.lru_cache(maxsize=64)
    def prepared(static: Hashable, kinds: Kinds) -> Callable[[np.ndarray], T] | None:
        given, found = _Layout(static, kinds), list[_Layout]()
        if given.size > _LONGEST or not _EXACT.issuperset(dtype for _, dtype in kinds):
            return None

        def on_vectors(vector: Array) -> Array:
            results = Flat(function(*given.tree(vector)))  # pyright: ignore
            found.append(_Layout(results.static, _kinds(results.arrays)))
            return jnp.concatenate([a.ravel() for a in results.arrays], dtype=np.float64)

        run = _compiled(on_vectors, given.size)
        return lambda vector: cast(T, found[0].tree(run(vector)))

    @functools.wraps(function)
    def wrapped(*args: *Args) -> T:
        if is_eager():
            flat = Flat(args, views=False)
            if call := prepared(flat.static, _kinds(flat.arrays)):
                return call(np.concatenate(flat.arrays, None, dtype=np.float64))
        return general(*args)

    return wrapped
