"""Eager calls so short that handing over each array would cost more than their work."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .eager import TUNING, Flat, is_eager, jit

T = TypeVar("T")


@jax.tree_util.register_pytree_node_class
class _Packed:
    """A tree's arrays as one float64 vector, and a hashable recipe to get them back."""

    def __init__(self, recipe: Any, vector: Any) -> None:
        self.recipe, self.vector = recipe, vector

    @staticmethod
    def of(tree: Any, xp: Any) -> "_Packed":
        flat = Flat(tree)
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
    """`precise(jit(function))`, with one array in and one out. Integers must be below 2**53."""
    traced = jit(function)

    def call(packed: _Packed) -> _Packed:
        return _Packed.of(function(*packed.tree(packed.vector)), jnp)

    call.__name__ = function.__name__
    compiled = jax.jit(call, compiler_options=TUNING)

    @functools.wraps(function)
    def wrapped(*args: Any) -> T:
        if not is_eager():
            return traced(*args)
        with jax.enable_x64(True):
            result = compiled(_Packed.of(args, np))
        return result.tree(np.asarray(result.vector))

    return wrapped
