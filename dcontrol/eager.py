"""The rule for precision: eager calls compute in float64, traced calls follow their inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .code_limit import CODE_LIMIT

Array: TypeAlias = Any
"""A NumPy array in an eager call, a JAX array under a transformation. No static type says that."""

P = ParamSpec("P")
T = TypeVar("T")

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no JAX transformation is running.

    Looking for tracers among the arguments is not enough: a user's function can close over one.
    """
    return get_opaque_trace_state() == _TOP_LEVEL


def is_concrete(tree: Any) -> bool:
    """Whether every leaf has a value that can be read now."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def to_numpy(tree: T) -> T:
    """The same tree with NumPy in place of JAX arrays."""
    return jax.tree.map(lambda a: np.array(a)[()] if isinstance(a, jax.Array) else a, tree)


def cast(tree: T, dtype: Any) -> T:
    """The same tree with its floating-point arrays as `dtype`. Concrete arrays stay concrete."""

    def one(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return leaf.astype(dtype) if isinstance(leaf, jax.core.Tracer) else np.array(leaf, dtype)

    return jax.tree.map(one, tree)


def default_float() -> np.dtype:
    """float64 if JAX has it enabled, else float32."""
    return jax.dtypes.canonicalize_dtype(np.float64)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Products of matrices keep all their digits, unless the user has set otherwise.

    By default a GPU rounds their float32 factors to 10 bits.
    """
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


def precise(function: Callable[P, T]) -> Callable[P, T]:
    """Called eagerly, `function` runs with float64 enabled and returns NumPy arrays."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_eager():
            with full_precision():
                return function(*args, **kwargs)
        with jax.enable_x64(True):
            return to_numpy(function(*args, **kwargs))

    return wrapped


_ARRAYS = (jax.Array, np.ndarray, np.generic)

TUNING = {"xla_cpu_prefer_vector_width": 512}
"""XLA stops at 256 bits unless asked. It takes options only for a call at the top level."""

_BRIEF: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (
    0,
    11,
):  # The older code generator, which later versions lack, is quicker.
    _BRIEF["xla_cpu_use_fusion_emitters"] = False


@jax.tree_util.register_pytree_node_class
class Flat:
    """A tree as its arrays and a hashable rest. A call is much cheaper to make with one of these.

    NumPy arrays are held as new views. JAX remembers the precision in which it first saw such an
    object, and would fail when a user's float32 code and our float64 code share one.
    """

    def __init__(self, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(tree)
        others = tuple(None if isinstance(leaf, _ARRAYS) else leaf for leaf in leaves)
        self.rest = (structure, others)
        arrays = (leaf for leaf, other in zip(leaves, others, strict=True) if other is None)
        self.arrays = [a.view() if type(a) is np.ndarray else a for a in arrays]

    def tree(self) -> Any:
        (structure, others), arrays = self.rest, iter(self.arrays)
        return structure.unflatten([next(arrays) if leaf is None else leaf for leaf in others])

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return self.arrays, self.rest

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: Any) -> "Flat":
        flat = object.__new__(cls)
        flat.rest, flat.arrays = rest, arrays
        return flat


def jit(function: Callable[..., T], options: dict[str, Any] = TUNING) -> Callable[..., T]:
    """`jax.jit`, with every leaf that is no array as a static argument. It takes no keywords."""

    def call(flat: Any) -> T:
        CODE_LIMIT.has_grown = True
        with full_precision():
            return function(*flat.tree())

    call.__name__ = function.__name__
    inner, outer = jax.jit(call), jax.jit(call, compiler_options=options)

    @functools.wraps(function)
    def wrapped(*args: Any) -> T:
        if not is_eager():
            return inner(Flat(args))
        if CODE_LIMIT.has_grown:
            CODE_LIMIT.enforce()
        return outer(Flat(args))

    return wrapped


def brief_jit(function: Callable[..., T]) -> Callable[..., T]:
    """`jit` for a program that does little work: it compiles in a third of the time."""
    return jit(function, _BRIEF)
