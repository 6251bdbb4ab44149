"""The graph: what one episode computes, in a closed set of operations on scalars and arrays.

It holds no tracer and no JAX primitive. A node's `op` is a name in `OPERATIONS`, which acts
elementwise on operands that are scalars or have the node's shape, or it is one of these:

| op | args | `data` | value |
|---|---|---|---|
| input | | | an argument of the graph or of a `Body` |
| constant | | an array | that array |
| pack | scalars | | the array of them, row by row |
| element | array | i | `array.flat[i]` |
| take | array | indices | `array.flat[indices]` |
| window | array, offset | indices | `array.flat[offset + indices]` |
| lookup | array, indices | | `array.flat[indices]` |
| join | parts | indices for each | the array in which `flat[indices[k]]` is `parts[k]` |
| scatter | array, indices, updates | an operation, or None to replace | see `Graph.scatter` |
| reduce | array | an operation | the array reduced along its last axis |
| product | a, b | | `a @ b`, for shapes (batch, m, k) and (batch, k, n) |
| scan | count, starts, captured | a `Scan` | several: the carried values, then the stacked |
| while | go on, starts, captured | a `Body` | several: the carried values |
| branch | index, operands, captured | a `Body` for each case | several: those of one case |
| result | one of those three | i | its i-th value |
| tally | token, terms | i | a token; adds to a batch's total i: see `Batched` |

An index that is read is within range: the lowering has clamped it.
"""

import itertools
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error

Shape = tuple[int, ...]

FREE = frozenset({"constant", "element", "take"})
"""The operations that compute nothing. They name a value that is already somewhere."""

_SERIALS = itertools.count()


class Unsupported(Error):
    """The graph cannot hold something. The message names it, as in "the operation `eig`"."""


class Node:
    """One value. A node's `serial` is above those of its arguments."""

    __slots__ = ("args", "data", "dtype", "op", "serial", "shape", "size")

    def __init__(
        self, op: str, args: tuple["Node", ...], shape: Shape, dtype: np.dtype, data: object = None
    ) -> None:
        self.op, self.args, self.shape, self.dtype = op, args, shape, dtype
        self.data: Any = data
        self.size, self.serial = math.prod(shape), next(_SERIALS)

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.dtype}{list(self.shape)})"


def in_order(roots: Iterable[Node], known: Container[Node] = (), since: int = 0) -> list[Node]:
    """All that `roots` need, arguments first.

    It stops at the nodes that are `known`, and at those whose serial is below `since`.
    """
    found = {root for root in roots if root not in known and root.serial >= since}
    stack = list(found)
    while stack:
        for arg in stack.pop().args:
            if arg not in found and arg not in known and arg.serial >= since:
                found.add(arg)
                stack.append(arg)
    return sorted(found, key=attrgetter("serial"))


@dataclass(frozen=True, eq=False)
class Body:
    """A function inside the graph.

    `captured` stands for the last arguments of the node that holds the body. Like `inputs`, these
    are names for values that are handed in: what they are computed from is not part of the body.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    captured: tuple[Node, ...] = ()

    @property
    def given(self) -> tuple[Node, ...]:
        return self.inputs + self.captured

    def nodes(self, outputs: Iterable[Node] | None = None) -> list[Node]:
        """What is computed inside, for all outputs or for some."""
        return in_order(self.outputs if outputs is None else outputs, set(self.given))


def closed(inputs: Sequence[Node], outputs: Sequence[Node]) -> Body:
    """The body that computes `outputs`. All work that needs no input is left outside it."""
    inside = set(inputs)
    for node in in_order(outputs, inside, min((i.serial for i in inputs), default=0)):
        if not inside.isdisjoint(node.args):
            inside.add(node)
    captured: set[Node] = set()
    stack = [*outputs, *(arg for node in inside for arg in node.args)]
    while stack:
        node = stack.pop()
        if node in inside:
            continue
        if node.op in FREE:
            stack += node.args
        else:
            captured.add(node)
    return Body(tuple(inputs), tuple(outputs), tuple(sorted(captured, key=attrgetter("serial"))))


class Scan(NamedTuple):
    """A loop whose index runs over `range(count)`, for a count from 0 to `length`.

    The body maps (index, *carried) to (*carried, *rows). Each row goes to that index of a stacked
    array of `length` rows. The rows past `count` are undefined.
    """

    body: Body
    length: int
    reverse: bool

    @property
    def carried(self) -> int:
        return len(self.body.inputs) - 1


def bodies(node: Node) -> Sequence[Body]:
    if node.op == "scan":
        return [node.data.body]
    return [node.data] if node.op == "while" else node.data if node.op == "branch" else ()


class Batched(NamedTuple):
    """A graph that runs on a batch of episodes.

    Attributes:
        episode: the inputs and outputs of one episode.
        own: for each input, whether each episode has its own. All share the others.
        token: needs all the `tally` nodes. One with a single term adds it to its total, and one
            with two, of shapes (m, k) and (k, n), adds their product.
        summary: maps those totals, summed over the batch, to the remaining results.
        seeds: how many of the last inputs are cotangents. An episode in which they are zero adds
            nothing, which is how a back end can fill up a batch.
    """

    episode: Body
    own: tuple[bool, ...]
    token: Node | None = None
    summary: Body = Body((), ())
    seeds: int = 0

    @property
    def whole(self) -> Body:
        """The episode, with its token as one more output."""
        return Body(self.episode.inputs, (*self.episode.outputs, *filter(None, [self.token])))
