"""Loops and conditionals in the graph, made from Python functions of nodes."""

from collections.abc import Callable, Sequence

from .builder import Graph, is_constant
from .graph import Node, Scan, Shape, closed
from .operations import BOOL, INDEX

Nodes = list[Node]


def _variables(graph: Graph, likes: Sequence[Node]) -> Nodes:
    return [graph.variable(like.shape, like.dtype) for like in likes]


def _results(graph: Graph, whole: Node, likes: Sequence[Node]) -> Nodes:
    return [graph.node("result", [whole], a.shape, a.dtype, i) for i, a in enumerate(likes)]


def scan(
    graph: Graph,
    step: Callable[[Node, Nodes], tuple[Nodes, Nodes]],
    start: Sequence[Node],
    length: int,
    *,
    count: Node | None = None,
    reverse: bool = False,
) -> tuple[Nodes, Nodes]:
    """The last carried values and the stacked rows of `step(index, carried)`: see `Scan`."""
    index, carried = graph.input((), INDEX), _variables(graph, start)
    updated, rows = step(index, carried)
    inputs = graph.parts(carried)
    body = closed([index, *inputs], [*graph.parts(updated), *rows])
    count = count or graph.constant(length, INDEX)
    args = (count, *graph.parts(start), *body.captured)
    whole = graph.node("scan", args, (), BOOL, Scan(body, length, reverse))

    def stacked(i: int, row: Node) -> Node:
        shape: Shape = (length, *row.shape)
        if not (length and row.size):
            return graph.zeros(shape, row.dtype)
        return graph.node("result", [whole], shape, row.dtype, len(inputs) + i)

    last = graph.wholes(_results(graph, whole, inputs), start)
    return last, [stacked(i, row) for i, row in enumerate(rows)]


def while_loop(
    graph: Graph,
    goes_on: Callable[[Nodes], Node],
    step: Callable[[Nodes], Nodes],
    start: Sequence[Node],
) -> Nodes:
    """The body maps the carried values to (whether to go on after this pass, *carried)."""
    first = goes_on(list(start))
    if is_constant(first, False):
        return list(start)
    carried = _variables(graph, start)
    updated = step(carried)
    body = closed(graph.parts(carried), [goes_on(updated), *graph.parts(updated)])
    whole = graph.node("while", (first, *graph.parts(start), *body.captured), (), BOOL, body)
    return graph.wholes(_results(graph, whole, body.inputs), start)


def branch(
    graph: Graph, index: Node, cases: Sequence[Callable[[Nodes], Nodes]], operands: Sequence[Node]
) -> Nodes:
    """`cases[index](operands)`, for an index that is within range.

    The node's arguments are the index, the operands, and what each case captured in turn.
    """
    if index.op == "constant":
        return cases[int(index.data)](list(operands))
    unknown = [operand for operand in operands if not is_constant(operand)]
    bodies, results = [], []
    for case in cases:
        # New inputs keep a case's work inside it.
        inputs = _variables(graph, unknown)
        fresh = iter(inputs)
        results = case([a if is_constant(a) else next(fresh) for a in operands])
        bodies.append(closed(graph.parts(inputs), graph.parts(results)))
    args = (index, *graph.parts(unknown), *(node for body in bodies for node in body.captured))
    whole = graph.node("branch", args, (), BOOL, tuple(bodies))
    return graph.wholes(_results(graph, whole, bodies[0].outputs), results)
