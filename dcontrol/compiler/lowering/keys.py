"""JAX's default random numbers, bit for bit. A key is two words along a last axis.

The generator is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011, "Parallel random
numbers: as easy as 1, 2, 3"). It hashes a 64-bit counter with the key.
"""

import jax
import numpy as np
from jax.core import ShapedArray

from ..builder import Graph, counting
from ..graph import Node, Shape, Unsupported
from .passes import Nodes

WORD = np.dtype(np.uint32)

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def is_key(aval: ShapedArray) -> bool:
    """Whether it holds keys of the default generator."""
    return not isinstance(aval.dtype, np.dtype) and str(aval.dtype) == "key<fry>"


def words(graph: Graph, key: Node) -> Nodes:
    return [graph.sliced(key, ..., i) for i in range(2)]


def _threefry(graph: Graph, *args: Node) -> Nodes:
    """Of the two words of a key, and the two of a counter."""
    apply = graph.apply
    # At over 100 operations for each element, a loop compiles faster for all but the least.
    with graph.scalars_up_to(min(graph.small, 2)):
        keys = [*args[:2], apply("xor", apply("xor", *args[:2]), graph.constant(_PARITY, WORD))]
        x, y = apply("add", args[2], keys[0]), apply("add", args[3], keys[1])
        for group in range(1, 6):
            for count in _ROTATIONS[(group - 1) % 2]:
                x = apply("add", x, y)
                left = apply("shift_left", y, graph.constant(count, WORD))
                right = apply("shift_right_logical", y, graph.constant(32 - count, WORD))
                y = apply("xor", x, apply("or", left, right))
            x = apply("add", x, keys[group % 3])
            y = apply("add", y, apply("add", keys[(group + 1) % 3], graph.constant(group, WORD)))
    return [x, y]


def _hashed_counters(graph: Graph, key: Node, shape: Shape) -> Nodes:
    """For each key, an array of this shape."""
    if not jax.config.values["jax_threefry_partitionable"]:
        raise Unsupported("random numbers without `jax_threefry_partitionable`")
    spread = (graph.reshape(word, word.shape + (1,) * len(shape)) for word in words(graph, key))
    return _threefry(graph, *spread, graph.constant(0, WORD), graph.constant(counting(shape), WORD))


def _seed(graph: Graph, seed: Node, **_: object) -> Nodes:
    high = graph.apply("shift_right_logical", seed, graph.constant(32, seed.dtype))
    return [graph.stacked([graph.convert(word, WORD) for word in (high, seed)], -1)]


def _split(graph: Graph, key: Node, *, shape: Shape, **_: object) -> Nodes:
    return [graph.stacked(_hashed_counters(graph, key, shape), -1)]


def _fold_in(graph: Graph, key: Node, data: Node) -> Nodes:
    counter = graph.constant(0, WORD), graph.convert(data, WORD)
    return [graph.stacked(_threefry(graph, *words(graph, key), *counter), -1)]


def _bits(graph: Graph, key: Node, *, bit_width: int, shape: Shape, **others: object) -> Nodes:
    if others.get("num_streams", 1) != 1 or others.get("order") is not None:
        raise Unsupported("the operation `random_bits` with several streams or another order")
    dtype, hashed = np.dtype(f"u{bit_width // 8}"), _hashed_counters(graph, key, shape)
    high, low = (graph.convert(word, dtype) for word in hashed)
    if bit_width == 64:
        high = graph.apply("shift_left", high, graph.constant(32, dtype))
    return [graph.apply("xor", high, low)]


RULES = {
    **dict.fromkeys(("random_wrap", "random_unwrap", "random_clone"), lambda _, key, **__: [key]),
    "random_seed": _seed,
    "random_split": _split,
    "random_fold_in": _fold_in,
    "random_bits": _bits,
    "raw_bits": _hashed_counters,
    "threefry2x32": _threefry,
}
