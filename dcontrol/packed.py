"""Eager calls so short that handing over each array would cost more than their work."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .code_limit import CODE_LIMIT
from .eager import TUNING, Flat, is_eager, jit, precise

T = TypeVar("T")

_FITTING = frozenset(map(np.dtype, ("float64", "float32", "int32", "bool")))
"""The types that float64 holds exactly."""

_LARGE = 10_000


@jax.tree_util.register_pytree_node_class
class _Packed:
    """A tree's arrays as one float64 vector, and a hashable recipe to get them back."""

    def __init__(self, recipe: Any, vector: Any) -> None:
        self.recipe, self.vector = recipe, vector

    @staticmethod
    def of(flat: Flat, xp: Any) -> "_Packed":
        kinds = tuple((a.shape, a.dtype) for a in flat.arrays)
        vector = xp.concatenate([xp.asarray(a).ravel() for a in flat.arrays], dtype=np.float64)
        return _Packed((flat.rest, kinds), vector)

    def tree(self, vector: Any) -> Any:
        (rest, kinds), arrays, start = self.recipe, [], 0
        for shape, dtype in kinds:
            end = start + math.prod(shape)
            arrays.append(vector[start:end].reshape(shape).astype(dtype)[()])
            start = end
        return Flat.tree_unflatten(rest, arrays).tree()

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [self.vector], self.recipe

    @classmethod
    def tree_unflatten(cls, recipe: Any, children: Any) -> "_Packed":
        return cls(recipe, *children)


def packed_jit(function: Callable[..., T]) -> Callable[..., T]:
    """`precise(jit(function))`, with one array in and one out."""
    plain = precise(jit(function))

    def call(packed: _Packed) -> _Packed:
        CODE_LIMIT.has_grown = True
        return _Packed.of(Flat(function(*packed.tree(packed.vector))), jnp)

    call.__name__ = function.__name__
    compiled = jax.jit(call, compiler_options=TUNING)

    @functools.wraps(function)
    def wrapped(*args: Any) -> T:
        flat = Flat(args)
        if not (is_eager() and all(a.dtype in _FITTING and a.size < _LARGE for a in flat.arrays)):
            return plain(*args)
        if CODE_LIMIT.has_grown:
            CODE_LIMIT.enforce()
        with jax.enable_x64(True):
            result = compiled(_Packed.of(flat, np))
        return result.tree(np.asarray(result.vector))

    return wrapped
