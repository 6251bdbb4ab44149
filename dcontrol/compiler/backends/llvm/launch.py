"""Compile a batched graph, and choose how its batch is cut into lanes, chunks and threads.

The cut depends on the graph, the batch and the processor's vectors, never on the number of threads.
"""

from typing import NamedTuple

import numpy as np

from ....runtime import cores
from ...graph import FREE, Batched, Body, bodies
from ...operations import OPERATIONS
from . import machine
from .machine import Target
from .module import module
from .runtime import TABLE, source_of

_MOST_CHUNKS = 256
_MOST_PARTIAL_BYTES = 2**26
_WORTH_A_THREAD = 200_000
"""About how many instructions take as long as waking a thread."""

_SHORT_STEP = 80
"""In additions, for each vector register."""

_PASSES = 8
"""A guess at how often a `while` loop runs."""


class Launch(NamedTuple):
    """The attributes of a call to the handler: the module, and the `%Request` of `runtime.ll`."""

    code: bytes
    request: np.ndarray


def work(body: Body) -> int:
    """About how many additions take as long as the body."""
    total = 0
    for node in body.nodes():
        if node.op in OPERATIONS:
            total += node.size * OPERATIONS[node.op].cost
        elif node.op == "product":
            total += node.size * node.args[0].shape[2]
        elif node.op == "scan":
            total += node.data.length * work(node.data.body)
        elif node.op not in FREE:
            total += node.size + (_PASSES if node.op == "while" else 1) * sum(
                map(work, bodies(node))
            )
    return total


def lanes_for(batched: Batched, batch: int, target: Target) -> int:
    """A vector's worth. A short step waits on its own results, so it takes two side by side."""
    nodes = (*batched.episode.inputs, *batched.episode.outputs)
    widest = max((node.dtype.itemsize for node in nodes if node.dtype.kind == "f"), default=4)
    lanes = target.vector_bytes // widest
    steps = [work(body) for node in batched.whole.nodes() for body in bodies(node)]
    if batch >= 4 * lanes and 0 < sum(steps) < _SHORT_STEP * target.registers:
        return 2 * lanes
    return min(lanes, 1 << (batch - 1).bit_length())


def launch(batched: Batched, batch: int) -> Launch:
    target = machine.host()
    lanes = lanes_for(batched, batch, target)
    text, scratch, partial = module(batched, lanes, target)
    key, source = source_of(text, target)
    TABLE.load(key, source)
    tiles = -(-batch // lanes)
    total = tiles * work(batched.whole)
    most = min(_MOST_CHUNKS, _MOST_PARTIAL_BYTES // (partial or 1), total // (_WORTH_A_THREAD // 8))
    each = -(-tiles // max(1, min(tiles, most)))
    helpers = min(cores.COUNT - 1, -(-tiles // each) - 1, total // _WORTH_A_THREAD)
    return Launch(source, np.array([key, batch, each * lanes, helpers, scratch, partial], np.int64))
