"""A batched scan, compiled through the scalar form."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxprs_in_params
from jax.tree_util import Partial
from jaxtyping import PyTree

from ..runtime.arrays import Array
from ..runtime.trees import take
from .graph import Node, in_order
from .lower import SMALL, Lowering
from .xla import BatchEvaluator

Fixed = TypeVar("Fixed")
Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")

Parts = list[list[Array]]
"""For each leaf of a tree, its scalars or the whole array, with the batch as the last axis."""

_LONG = 4096
_FEW = 5


def batch_scan(
    step: Callable[[Fixed, Carry, X], tuple[Carry, Y]],
    fixed: Fixed,
    carry: Carry,
    xs: X = None,
    *,
    length: int,
    backward: Partial | None = None,
) -> tuple[Carry, Y]:
    """`vmap(lambda fixed, carry, xs: lax.scan(partial(step, fixed), carry, xs))`, but faster.

    Every array is batch-first, and `xs` has time second. What `step` closes over is shared by the
    batch, and what depends only on that is computed once, before the loop. Reverse mode stores
    only the carry of each step.

    `backward`, if given, rewrites the carry's cotangent at each step of the reverse pass. It sees
    one sample's, as a list with a list of scalars or whole arrays for each leaf.
    """
    batch = jax.tree.leaves(carry)[0].shape[0]

    def sample(tree: PyTree, axes: int) -> PyTree:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[axes:], a.dtype), tree)

    examples = (sample(fixed, 1), sample(carry, 1), sample(xs, 2))
    closed, (_, y_shapes) = jax.make_jaxpr(step, return_shape=True)(*examples)
    if not _is_plain_jax(closed.jaxpr):
        return _whole(step, fixed, carry, xs, length, backward)
    lowering, (fixed_in, carry_in, xs_in), results = _lowered(closed, examples)
    carry_out, ys_out = results[: len(carry_in)], results[len(carry_in) :]

    def parts(nodes: Sequence[Node], likes: Sequence[Node]) -> list[list[Node]]:
        return [lowering.parts(node, like) for node, like in zip(nodes, likes, strict=True)]

    inputs = _flat(parts(carry_in, carry_in) + parts(xs_in, xs_in))
    updated, recorded = parts(carry_out, carry_in), parts(ys_out, ys_out)
    fixed_parts = _flat(_cut(fixed, fixed_in, 0))
    outer = BatchEvaluator(batch).given(_flat(parts(fixed_in, fixed_in)), fixed_parts)
    outer.compute(_before_the_loop(_flat(updated + recorded), inputs))

    def body(now: Parts, x: Parts) -> tuple[Parts, Parts]:
        if backward is not None:
            now = _on_cotangent(backward, now)
        inner = outer.given(inputs, _flat(now + x))
        return [inner.batched(p) for p in updated], [inner.batched(p) for p in recorded]

    last, ys = _checkpointed_scan(body, _cut(carry, carry_in, 0), _cut(xs, xs_in, 1), length)
    return _join(last, carry_in, carry, 0), _join(ys, ys_out, y_shapes, 1)


def _is_plain_jax(jaxpr: Jaxpr) -> bool:
    """Whether `vmap` may be applied to each operation by itself.

    Equinox's operations, in diffrax, optimistix and lineax too, act on what is batched and what
    is not. A callback or a print must not be moved or dropped.
    """
    return not jaxpr.effects and all(
        not _is_foreign(equation.primitive)
        and all(map(_is_plain_jax, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _is_foreign(primitive: Primitive) -> bool:
    """JAX does not record who made a primitive, but its rules were written in some package."""
    rules = (primitive.impl, primitive.abstract_eval)
    packages = {getattr(rule, "__module__", "jax").partition(".")[0] for rule in rules}
    return "callback" in primitive.name or not packages <= {"jax", "functools"}


def _whole(
    step: Callable[[Fixed, Carry, X], tuple[Carry, Y]],
    fixed: Fixed,
    carry: Carry,
    xs: X,
    length: int,
    backward: Partial | None,
) -> tuple[Carry, Y]:
    """`batch_scan` with the whole step under plain `vmap`."""

    def body(carry: Carry, x: X) -> tuple[Carry, Y]:
        if backward is not None:
            leaves, structure = jax.tree.flatten(carry)
            last = _on_cotangent(backward, [[jnp.moveaxis(leaf, 0, -1)] for leaf in leaves])
            carry = structure.unflatten(jnp.moveaxis(leaf, -1, 0) for (leaf,) in last)
        return jax.vmap(step)(fixed, carry, x)

    def swapped(tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: jnp.swapaxes(a, 0, 1), tree)

    last, ys = _checkpointed_scan(body, carry, swapped(xs), length)
    return last, swapped(ys)


def _lowered(
    closed: ClosedJaxpr, examples: Sequence[PyTree]
) -> tuple[Lowering, list[list[Node]], list[Node]]:
    """The step in scalars; or with more arrays kept whole, if that takes far fewer operations."""
    options = []
    for small, handicap in ((SMALL, 1), (_FEW, 4)):
        lowering = Lowering(small=small)
        inputs = [
            [lowering.input(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]
            for tree in examples
        ]
        results = lowering.call(closed, _flat(inputs))
        work = sum(node.kind == "apply" and node.level > 0 for node in in_order(results))
        options.append((handicap * work, (lowering, inputs, results)))
        if not any(_FEW < node.size <= SMALL for node in inputs[1]):
            break
    return min(options, key=lambda option: option[0])[1]


def _checkpointed_scan(
    body: Callable[[Carry, X], tuple[Carry, Y]], carry: Carry, xs: X, length: int
) -> tuple[Carry, Y]:
    """`lax.scan`, keeping for reverse mode each step's carry; for a long one, only each block's."""
    step = jax.checkpoint(body, prevent_cse=False)
    if length <= _LONG:
        return lax.scan(step, carry, xs, length=length)
    size = math.isqrt(length)
    blocks, remainder = divmod(length, size)
    block = jax.checkpoint(lambda c, xs: lax.scan(step, c, xs, length=size), prevent_cse=False)
    early = jax.tree.map(lambda a: a[: blocks * size].reshape(blocks, size, *a.shape[1:]), xs)
    carry, first = lax.scan(block, carry, early, length=blocks)
    carry, second = lax.scan(step, carry, take(xs, slice(blocks * size, None)), length=remainder)

    def joined(a: Array, b: Array) -> Array:
        return jnp.concatenate([a.reshape(blocks * size, *b.shape[1:]), b])

    return carry, jax.tree.map(joined, first, second)


def _flat(lists: Sequence[Sequence[X]]) -> list[X]:
    return [item for items in lists for item in items]


def _before_the_loop(results: list[Node], changing: list[Node]) -> list[Node]:
    """The nodes that are the same at every step."""
    late, order = set(changing), in_order(results)
    for node in order:
        if any(arg in late for arg in node.args):
            late.add(node)
    return [node for node in order if node not in late]


def _cut(tree: PyTree, likes: Sequence[Node], leading: int) -> Parts:
    """Batch-first leaves as batch-last parts, which keep `leading` axes in front."""
    cut = []
    for leaf, like in zip(jax.tree.leaves(tree), likes, strict=True):
        leaf = jnp.moveaxis(leaf, 0, -1)
        if like.kind == "pack":
            rows = leaf.reshape(*leaf.shape[:leading], like.size, leaf.shape[-1])
            cut.append(list(jnp.unstack(rows, axis=leading)))
        else:
            cut.append([leaf])
    return cut


def _join(cut: Parts, likes: Sequence[Node], tree: X, leading: int) -> X:
    """The inverse of `_cut`."""
    leaves = []
    for parts, like in zip(cut, likes, strict=True):
        leaf = parts[0]
        if like.kind == "pack":
            leaf = jnp.stack(parts, leading).reshape(*leaf.shape[:leading], *like.shape, -1)
        leaves.append(jnp.moveaxis(leaf, -1, 0))
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


@jax.custom_vjp
def _identity(rewrite: Partial, floats: Parts) -> Parts:
    return floats


_identity.defvjp(
    lambda rewrite, floats: (floats, rewrite),
    lambda rewrite, cotangent: (None, jax.vmap(rewrite, in_axes=-1, out_axes=-1)(cotangent)),
)


def _on_cotangent(rewrite: Partial, carry: Parts) -> Parts:
    """The same carry, with `rewrite` applied to its floating-point cotangents."""
    real = [p if jnp.issubdtype(p[0].dtype, jnp.floating) else [] for p in carry]
    return [new or old for new, old in zip(_identity(rewrite, real), carry, strict=True)]
