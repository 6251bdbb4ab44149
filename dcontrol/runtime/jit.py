"""The one `jit` of the library."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Generic, ParamSpec, Self, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, is_eager
from .code_limit import CODE_LIMIT
from .precision import full_precision, precise
from .trees import ByValue

P = ParamSpec("P")
T = TypeVar("T")

_ARRAYS = (jax.Array, np.ndarray, np.generic)

_OPTIMISED = {"xla_cpu_prefer_vector_width": 512}
"""XLA stops at 256 bits unless asked. It takes options only for a call at the top level."""

_BRIEF = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _BRIEF["xla_cpu_use_fusion_emitters"] = False  # The older code generator is quicker.

_PACKABLE = frozenset(map(np.dtype, ("float64", "float32", "int32", "bool")))
"""The types that float64 holds exactly."""

_MOST_PACKED = 10_000


@jax.tree_util.register_pytree_node_class
class Flat(Generic[T]):
    """A tree as its arrays and a hashable remainder, which is much cheaper to pass to a call.

    NumPy arrays are held as new views. JAX remembers the precision in which it first saw such an
    object, and would fail when a user's float32 code and our float64 code share one.
    """

    def __init__(self, tree: T) -> None:
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if isinstance(leaf, _ARRAYS) else ByValue(leaf) for leaf in leaves)
        self.static = (structure, others)
        arrays = (leaf for leaf, other in zip(leaves, others, strict=True) if other is None)
        self.arrays = [a.view() if type(a) is np.ndarray else a for a in arrays]

    def tree(self) -> T:
        (structure, others), arrays = self.static, iter(self.arrays)
        return structure.unflatten([next(arrays) if a is None else a.value for a in others])

    def tree_flatten(self) -> tuple[list[Array], Hashable]:
        return self.arrays, self.static

    @classmethod
    def tree_unflatten(cls, static: Hashable, arrays: Sequence[Array]) -> Self:
        flat = object.__new__(cls)
        vars(flat).update(static=static, arrays=arrays)
        return flat


@jax.tree_util.register_pytree_node_class
class _Packed:
    """A tree's arrays as one float64 vector, and the layout by which to get them back."""

    def __init__(self, layout: tuple, vector: Array) -> None:
        self.layout, self.vector = layout, vector

    @staticmethod
    def of(flat: Flat, xp: ModuleType) -> "_Packed":
        kinds = tuple((a.shape, a.dtype) for a in flat.arrays)
        vector = xp.concatenate([xp.asarray(a).ravel() for a in flat.arrays], dtype=np.float64)
        return _Packed((flat.static, kinds), vector)

    def flat(self, xp: ModuleType) -> Flat:
        (static, kinds), vector, arrays, start = self.layout, xp.asarray(self.vector), [], 0
        for shape, dtype in kinds:
            end = start + math.prod(shape)
            arrays.append(vector[start:end].reshape(shape).astype(dtype)[()])
            start = end
        return Flat.tree_unflatten(static, arrays)

    def tree_flatten(self) -> tuple[list[Array], tuple]:
        return [self.vector], self.layout

    @classmethod
    def tree_unflatten(cls, layout: tuple, children: Sequence[Array]) -> Self:
        return cls(layout, *children)


@overload
def jit(function: Callable[P, T], *, brief: bool = ..., packed: bool = ...) -> Callable[P, T]: ...
@overload
def jit(*, brief: bool = ..., packed: bool = ...) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def jit(function: Callable | None = None, *, brief: bool = False, packed: bool = False) -> Callable:
    """`jax.jit` at full precision, in which every leaf that is no array is static. No keywords.

    `eqx.filter_jit` does not serve: it passes XLA no options and makes no views.

    Args:
        brief: for a program that does little work. It compiles in a third of the time.
        packed: for an eager call of microseconds, where handing over each array would cost more
            than the work. One array goes in and one comes out. It implies `precise`.
    """
    if function is None:
        return functools.partial(jit, brief=brief, packed=packed)

    def call(given: Flat | _Packed) -> Flat | _Packed:
        CODE_LIMIT.has_grown = True
        with full_precision():
            if isinstance(given, Flat):
                return Flat(function(*given.tree()))
            return _Packed.of(Flat(function(*given.flat(jnp).tree())), jnp)

    call.__name__ = function.__name__
    inner, outer = jax.jit(call), jax.jit(call, compiler_options=_BRIEF if brief else _OPTIMISED)

    def run(flat: Flat) -> object:
        return (outer if is_eager() else inner)(flat).tree()

    run_precisely = precise(run)

    @functools.wraps(function)
    def wrapped(*args: object) -> object:
        flat, eager = Flat(args), is_eager()
        if eager and CODE_LIMIT.has_grown:
            CODE_LIMIT.enforce()
        if not packed:
            return run(flat)
        if not (eager and all(a.dtype in _PACKABLE and a.size < _MOST_PACKED for a in flat.arrays)):
            return run_precisely(flat)
        with jax.enable_x64(True):
            return outer(_Packed.of(flat, np)).flat(np).tree()

    return wrapped
