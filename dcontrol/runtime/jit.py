"""The one `jit` of the library."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, ParamSpec, Self, TypeVar, overload

import jax
import numpy as np

from .arrays import Array, is_eager
from .code_limit import CODE_LIMIT
from .precision import full_precision
from .trees import ByValue

P = ParamSpec("P")
T = TypeVar("T")

_ARRAYS = (jax.Array, np.ndarray, np.generic)

_OPTIMISED = {"xla_cpu_prefer_vector_width": 512}
"""XLA stops at 256 bits unless asked. It takes options only for a call at the top level."""

_BRIEF = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _BRIEF["xla_cpu_use_fusion_emitters"] = False  # The older code generator is quicker.


@functools.cache
def _is_array_type(kind: type) -> bool:
    return issubclass(kind, _ARRAYS)


@jax.tree_util.register_pytree_node_class
class Flat(Generic[T]):
    """A tree as its arrays and a hashable remainder, which is much cheaper to pass to a call.

    NumPy arrays are held as new views. JAX remembers the precision in which it first saw such an
    object, and would fail when a user's float32 code and our float64 code share one.
    """

    def __init__(self, tree: T, views: bool = True) -> None:
        arrays, structure = jax.tree.flatten(tree)
        others: tuple[ByValue | None, ...] = ()
        if not all(map(_is_array_type, set(map(type, arrays)))):
            others = tuple(None if isinstance(a, _ARRAYS) else ByValue(a) for a in arrays)
            arrays = [a for a, other in zip(arrays, others, strict=True) if other is None]
        self.static = (structure, others if any(others) else ())
        self.arrays = (
            [a.view() if type(a) is np.ndarray else a for a in arrays] if views else arrays
        )

    def tree(self) -> T:
        (structure, others), arrays = self.static, iter(self.arrays)
        leaves = [next(arrays) if a is None else a.value for a in others] if others else arrays
        return structure.unflatten(leaves)

    def tree_flatten(self) -> tuple[list[Array], Hashable]:
        return self.arrays, self.static

    @classmethod
    def tree_unflatten(cls, static: Hashable, arrays: Sequence[Array]) -> Self:
        flat = object.__new__(cls)
        vars(flat).update(static=static, arrays=arrays)
        return flat


@overload
def jit(function: Callable[P, T], *, brief: bool = ...) -> Callable[P, T]: ...
@overload
def jit(*, brief: bool = ...) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def jit(function: Callable | None = None, *, brief: bool = False) -> Callable:
    """`jax.jit` at full precision, in which every leaf that is no array is static. No keywords.

    `eqx.filter_jit` does not serve: it passes XLA no options and makes no views.

    Args:
        brief: for a program that does little work. It compiles in a third of the time.
    """
    if function is None:
        return functools.partial(jit, brief=brief)

    def call(given: Flat) -> Flat:
        CODE_LIMIT.has_grown = True
        with full_precision():
            return Flat(function(*given.tree()))

    call.__name__ = function.__name__
    inner, outer = jax.jit(call), jax.jit(call, compiler_options=_BRIEF if brief else _OPTIMISED)

    @functools.wraps(function)
    def wrapped(*args: object) -> object:
        eager = is_eager()
        if eager and CODE_LIMIT.has_grown:
            CODE_LIMIT.enforce()
        return (outer if eager else inner)(Flat(args)).tree()

    return wrapped
