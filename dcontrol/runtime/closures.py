"""Closure conversion: a function as a pytree, whose leaves are the arrays that it captured."""

from collections.abc import Callable

import jax
import jax.core
from jax.tree_util import Partial
from jaxtyping import PyTree

from .arrays import Array


def closure_convert(function: Callable[..., PyTree], *examples: PyTree) -> Partial:
    """`function`, for arguments like `examples`.

    `jax.closure_convert` does not serve: it leaves inside what is not being differentiated, which
    a custom rule cannot then batch, and it caches by the function's identity.
    """
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)

    def call(captured: list[Array], *args: PyTree) -> PyTree:
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, captured, *jax.tree.leaves(args)))

    return Partial(call, list(closed.consts))
