"""The types of arrays, and the difference between an eager call and a traced one."""

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

Array: TypeAlias = jax.Array | np.ndarray
"""NumPy's in an eager call, JAX's under a transformation. Code that is only ever one of the two
says `np.ndarray` or `jax.Array`."""

Scalar: TypeAlias = Array | np.number | np.bool_ | float
"""One number, however it is held."""

ArrayLike: TypeAlias = Scalar | Sequence["ArrayLike"]
"""Numbers as users give them."""

T = TypeVar("T")

with jax.core.eval_context():
    _TOP_LEVEL = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no JAX transformation is running.

    Looking for tracers among the arguments is not enough: a user's function can close over one.
    """
    return get_opaque_trace_state() == _TOP_LEVEL


def is_concrete(tree: object) -> bool:
    """Whether every leaf has a value that can be read now."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def to_numpy(tree: T) -> T:
    """The same tree with NumPy in place of JAX arrays."""
    return jax.tree.map(lambda a: np.array(a)[()] if isinstance(a, jax.Array) else a, tree)


def cast(tree: T, dtype: DTypeLike) -> T:
    """The same tree with its floating-point arrays as `dtype`. Concrete arrays stay concrete."""

    def one(leaf: object) -> object:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return leaf.astype(dtype) if isinstance(leaf, jax.core.Tracer) else np.array(leaf, dtype)

    return jax.tree.map(one, tree)
