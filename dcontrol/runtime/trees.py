"""Small operations on pytrees and Equinox modules."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import MISSING, dataclass
from typing import Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, Scalar

T = TypeVar("T")
M = TypeVar("M", bound=eqx.Module)


@dataclass(frozen=True, eq=False)
class ByValue(Generic[T]):
    """Compares by value where the value allows it, else by identity."""

    value: T

    def _key(self) -> Hashable:
        try:
            hash(self.value)
        except TypeError:
            return id(self.value)
        return type(self.value), self.value

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self._key() == other._key()


def take(tree: T, index: Array | slice | int | tuple[Array, ...] | None) -> T:
    """`leaf[index]` for each leaf."""
    return jax.tree.map(lambda a: a[index], tree)


def chosen(condition: Scalar, first: T, second: T) -> T:
    """`jnp.where` for each leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def all_finite(tree: object) -> jax.Array:
    numbers = (a for a in jax.tree.leaves(tree) if isinstance(a, float) or eqx.is_inexact_array(a))
    return jnp.all(jnp.array([jnp.isfinite(a).all() for a in numbers], bool))


def filled(tree: T, value: float) -> T:
    """`value` in place of each number of the tree, and None for its other leaves."""
    numbers = eqx.filter(tree, eqx.is_inexact_array)
    return jax.tree.map(lambda array: np.full(np.shape(array), value), numbers)


def like(template: T, tree: object) -> T:
    """The floating-point arrays of `tree` in the places of those of `template`; None elsewhere."""
    numbers = filter(eqx.is_inexact_array, jax.tree.leaves(tree))
    return jax.tree.map(lambda a: next(numbers) if eqx.is_inexact_array(a) else None, template)


def parts_of(tree: object, kind: type[T]) -> list[T]:
    """The outermost objects of this kind inside a tree. The tree itself does not count."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda a: a is not tree and isinstance(a, kind))
    return [leaf for leaf in leaves if leaf is not tree and isinstance(leaf, kind)]


def map_parts(function: Callable[[M], object], tree: T, kind: type[M]) -> T:
    """The tree with `function` applied to its `parts_of` this kind."""

    def is_part(node: object) -> bool:
        return node is not tree and isinstance(node, kind)

    return jax.tree.map(lambda a: function(a) if is_part(a) else a, tree, is_leaf=is_part)


def assembled(cls: type[M], fields: Mapping[str, object]) -> M:
    """A module with these fields, made without running its `__init__`."""
    module = object.__new__(cls)
    defaults = {f.name: f.default for f in dataclasses.fields(cls) if f.default is not MISSING}
    for name, value in {**defaults, **fields}.items():
        object.__setattr__(module, name, value)
    return module


def changed(module: M, **changes: object) -> M:
    """A copy with some fields changed, static ones too."""
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
    return assembled(type(module), fields | changes)
