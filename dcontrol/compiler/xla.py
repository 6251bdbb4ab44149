"""The XLA back end: run the scalar form on a batch, with the batch as the last axis.

A node of level 0 has its own shape. Any other has the batch appended, so a scalar is one
contiguous vector and every operation on it vectorises.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..runtime.arrays import Array
from .graph import Node, in_order
from .lower import ELEMENTWISE, product_labels
from .trig import sincos


class BatchEvaluator:
    """Computes nodes as JAX arrays and remembers them."""

    def __init__(self, batch: int, values: Mapping[Hashable, Array] | None = None) -> None:
        self._batch = batch
        self._values: dict[Hashable, Any] = dict(values or {})  # A list, for several results.

    def given(self, inputs: Sequence[Node], values: Sequence[Array]) -> "BatchEvaluator":
        """An evaluator for an inner scope, which also knows these inputs."""
        return BatchEvaluator(self._batch, self._values | dict(zip(inputs, values, strict=True)))

    def compute(self, nodes: Sequence[Node]) -> None:
        for node in in_order(nodes, self._values.__contains__):
            self._values[node] = self._node(node)

    def value(self, node: Node) -> np.ndarray:
        """The value of a node of level 0."""
        self.compute([node])
        return np.asarray(self._values[node], node.dtype)

    def batched(self, nodes: Sequence[Node]) -> list[Array]:
        """The values of `nodes`, each with the batch axis."""
        self.compute(nodes)
        return [self._spread(node, node.shape) for node in nodes]

    def _spread(self, node: Node, shape: tuple[int, ...]) -> Array:
        value, wanted = self._values[node], (*shape, self._batch)
        if np.shape(value) == wanted and node.level:
            return value
        axes = range(len(shape) - len(node.shape), len(shape) + bool(node.level))
        return lax.broadcast_in_dim(value, wanted, tuple(axes))

    def _node(self, node: Node) -> Array | list[Array]:
        args = [self._values[arg] for arg in node.args]
        tail = (self._batch,) if node.level else ()
        match node.kind:
            case "constant" | "outer":
                return node.data
            case "result":
                return args[0][node.data]
            case "pack":
                parts = [self._spread(arg, ()) for arg in node.args] if node.level else args
                return jnp.stack(parts).reshape(node.shape + tail)
            case "element":
                # One unstacking for all elements: its transpose is then one concatenation.
                key = ("rows", node.args[0])
                if key not in self._values:
                    self._values[key] = jnp.unstack(jnp.reshape(args[0], (-1, *tail)))
                return self._values[key][node.data]
            case "loop":
                return self._loop(node)
            case _:
                return self._apply(node, args)

    def _loop(self, node: Node) -> list[Array]:
        loop = node.data

        def body(carry: list[Array], _: None) -> tuple[list[Array], None]:
            return self.given(loop.carried, carry).batched(loop.updated), None

        start = self.batched(node.args[: len(loop.carried)])
        return lax.scan(jax.checkpoint(body, prevent_cse=False), start, length=loop.length)[0]

    def _apply(self, node: Node, args: list[Array]) -> Array:
        primitive, params = node.data.primitive, node.data.params
        name = primitive.name

        def bind(*operands: Array) -> Array:
            return primitive.bind(*operands, **primitive.get_bind_params(params))

        if not node.level:
            return bind(*args)
        if name in ("sin", "cos") and node.dtype == np.float32 and jax.default_backend() == "cpu":
            key = ("sincos", node.args[0])
            if key not in self._values:
                self._values[key] = sincos(args[0])
            return self._values[key][name == "cos"]
        if name in ELEMENTWISE:
            strict = name in ("select_n", "clamp", "add_any")
            return bind(
                *(
                    self._spread(arg, node.shape) if strict or arg.level or arg.shape else value
                    for arg, value in zip(node.args, args, strict=True)
                )
            )
        if (result := self._batch_last(node, args)) is not None:
            return result
        axes = [-1 if arg.level else None for arg in node.args]
        return jax.vmap(bind, in_axes=axes, out_axes=-1)(*args)

    def _batch_last(self, node: Node, args: list[Array]) -> Array | None:
        """The operations for which `vmap` would move the batch to the front."""
        name, params, shape = node.operation, node.data.params, (*node.shape, self._batch)
        if name == "broadcast_in_dim":
            axes = (*params["broadcast_dimensions"], len(node.shape))
            return lax.broadcast_in_dim(args[0], shape, axes)
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return lax.reshape(args[0], shape)
        if name == "transpose":
            return lax.transpose(args[0], (*params["permutation"], len(node.shape)))
        if name in ("concatenate", "stack"):
            parts = [self._spread(arg, arg.shape) for arg in node.args]
            if name == "stack":
                return jnp.stack(parts, params["axis"])
            return lax.concatenate(parts, params["dimension"])
        return self._product(node, args) if name == "dot_general" else None

    def _product(self, node: Node, args: list[Array]) -> Array | None:
        left, right = node.args
        if not left.dtype == right.dtype == node.dtype:
            return None
        first, second, kept = product_labels(node)
        if left.level and right.level and left.size * right.size <= 2**16:
            # A product for each sample: as a sum of elementwise products it runs along the batch.
            order = kept + [label for label in first if label not in kept]
            factors = [
                jnp.expand_dims(
                    jnp.transpose(value, [*(own.index(i) for i in order if i in own), len(own)]),
                    [axis for axis, label in enumerate(order) if label not in own],
                )
                for value, own in zip(args, (first, second), strict=True)
            ]
            return (factors[0] * factors[1]).sum(range(len(kept), len(order)))
        subscripts = [
            "".join(own) + "z" * bool(arg.level)
            for own, arg in zip((first, second), node.args, strict=True)
        ]
        formula = f"{subscripts[0]},{subscripts[1]}->{''.join(kept)}z"
        return jnp.einsum(formula, *args, precision=node.data.params["precision"])
