"""Eager calls that take microseconds, such as a controller's step.

Handing each array to XLA would cost more than the work. So one float64 vector goes into a kernel,
and one comes out.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import TypeVar, TypeVarTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..runtime.arrays import Array, is_eager
from ..runtime.jit import Flat, jit
from ..runtime.precision import precise
from .scalar import native

Args = TypeVarTuple("Args")
T = TypeVar("T")

_EXACT = frozenset(map(np.dtype, ("float64", "float32", "int32", "bool")))
"""The types that float64 holds exactly."""

_LONGEST = 50_000


@jax.tree_util.register_static
class _Layout:
    """All of a tree but its numbers."""

    def __init__(self, flat: Flat) -> None:
        self.key: tuple[Hashable, Sequence[tuple[tuple[int, ...], np.dtype]]]
        self.key = (flat.static, tuple([(a.shape, a.dtype) for a in flat.arrays]))

    def __hash__(self) -> int:
        return hash(self.key[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layout) and self.key == other.key

    @functools.cached_property
    def _places(self) -> list[tuple[slice, tuple[int, ...], np.dtype]]:
        ends = np.cumsum([0, *(math.prod(shape) for shape, _ in self.key[1])]).tolist()
        return [(slice(*ends[i : i + 2]), *kind) for i, kind in enumerate(self.key[1])]

    def tree(self, vector: Array) -> object:
        parts = [vector[at].reshape(shape).astype(dtype)[()] for at, shape, dtype in self._places]
        return Flat.tree_unflatten(self.key[0], parts).tree()


def _vector(xp: ModuleType, flat: Flat) -> Array:
    return xp.concatenate([a.ravel() for a in flat.arrays], dtype=np.float64)


def packed(function: Callable[[*Args], T]) -> Callable[[*Args], T]:
    """`precise(jit(function))`, but as a kernel where it is called eagerly."""

    @jit(brief=True)
    @native
    @functools.wraps(function)
    def on_vectors(layout: _Layout, vector: Array) -> tuple[_Layout, Array]:
        results = Flat(function(*layout.tree(vector)))  # pyright: ignore
        return _Layout(results), _vector(jnp, results)

    general = precise(jit(function))

    @functools.wraps(function)
    def wrapped(*args: *Args) -> T:
        if not is_eager():
            return general(*args)
        flat = Flat(args)
        flat.arrays = list(map(np.asarray, flat.arrays))
        if not _EXACT.issuperset([a.dtype for a in flat.arrays]):
            return general(*args)
        if len(vector := _vector(np, flat)) > _LONGEST:
            return general(*args)
        with jax.enable_x64(True):
            layout, vector = on_vectors(_Layout(flat), vector)
        return layout.tree(np.asarray(vector))  # pyright: ignore[reportReturnType]

    return wrapped
