"""The graph of an episode's reverse pass.

JAX differentiates one step, so custom derivative rules apply. The loops over time are written
around that: forwards, keeping on a tape what is costly to compute again, and then backwards. A
tape that would be too long is kept for one block of steps at a time, and only the carry at the
start of each block is stored (Griewank, 1992).
"""

import math
from collections.abc import Callable, Sequence

from .. import control
from ..builder import Graph, counting, is_constant
from ..graph import Batched, Body, Node, in_order
from ..kernel import is_float
from ..lowering.lower import Lowering
from ..operations import BOOL, INDEX, OPERATIONS
from .stages import Stage, Stages

Nodes = list[Node]

TAPE_BYTES = 2**20
"""For one episode."""


class _Totals:
    """Sums of gradients over the steps and the episodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.inputs = graph, list[Node]()

    def tallied(self, token: Node, term: Node) -> tuple[Node, Node]:
        """The next token, and the sum of `term` as a node of the summary.

        What is linear is done after the sum, so that a product is seen and never formed.
        """
        graph = self._graph
        if is_constant(term, 0):
            return token, term
        if term.op in ("add", "sub", "neg", "convert", "take", "join") and term.size > graph.small:
            parts = []
            for arg in term.args if term.args[0].dtype.kind == "f" else ():
                token, part = self.tallied(token, arg)
                parts.append(part)
            if parts:
                return token, graph.node(term.op, parts, term.shape, term.dtype, term.data)
        shape, terms = term.shape, [term]
        if term.op == "product" and shape[0] == 1 and min(shape[1:]) > 2 and term.size > 128:
            shape, terms = shape[1:], [graph.reshape(arg, arg.shape[1:]) for arg in term.args]
        self.inputs.append(graph.input(shape, term.dtype))
        token = graph.node("tally", (token, *terms), (), BOOL, len(self.inputs) - 1)
        return token, graph.reshape(self.inputs[-1], term.shape)


def _depending_on(sources: Sequence[Node], order: Sequence[Node]) -> set[Node]:
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def _is_costly(node: Node) -> bool:
    if node.op == "result":
        whole = node.args[0]
        return whole.op != "scan" or node.data < whole.data.carried
    return node.op in ("product", "reduce") or (
        node.op in OPERATIONS and OPERATIONS[node.op].cost > 1
    )


def _taped(carry: Nodes, rows: Nodes, seeds: Nodes, forward: Nodes, backward: Nodes) -> Nodes:
    """What the backward results need of the carry, or of what is costly to get from it."""
    order = in_order(backward, since=min(node.serial for node in (*carry, *rows, *seeds)))
    late = _depending_on(seeds, order)
    early = _depending_on([*carry, *rows], order) - late
    anyway, carried = set(in_order(forward)), set(carry)
    # A cosine comes almost free with the sine.
    turned = {node.args for node in anyway if node.op in ("sin", "cos")}
    stack = [a for node in late for a in node.args if a in early] + [
        a for a in backward if a in early
    ]
    seen, kept = set(stack), []
    while stack:
        node = stack.pop()
        is_there = node in anyway or (node.op in ("sin", "cos") and node.args in turned)
        if node in carried or (_is_costly(node) and (is_there or node.op == "result")):
            kept.append(node)
        else:
            fresh = [arg for arg in node.args if arg in early and arg not in seen]
            seen.update(fresh)
            stack += fresh
    return sorted(set(kept), key=lambda node: node.serial)


class Adjoint:
    """Builds the graph.

    Its inputs are the episode's arguments, then the cotangents of the `seeded` results. Its outputs
    are the outcomes and the gradients of the `moving` arguments: each episode's own, then the sums.
    """

    def __init__(
        self,
        stages: Stages,
        inputs: Nodes,
        own: Sequence[bool],
        moving: Sequence[int],
        seeded: Sequence[int],
        graph: Graph,
    ) -> None:
        self._stages, self._graph, self._inputs = stages, graph, inputs
        self._own, self._moving = tuple(own), moving
        self._fixed, self._xs = inputs[: stages.fixed], inputs[stages.fixed : len(own)]
        self._seeds = dict(zip(seeded, inputs[len(own) :], strict=True))
        self._lowering, self._totals = Lowering(graph), _Totals(graph)
        self._floats = [i for i, aval in enumerate(stages.begin.jaxpr.out_avals) if is_float(aval)]
        self._sums = {i: graph.zeros(inputs[i].shape, inputs[i].dtype) for i in moving}

    def _pulled(
        self, stage: Stage, token: Node, rest: Nodes, moving: Sequence[int], seeds: dict[int, Node]
    ) -> tuple[Nodes, Node, dict[int, Node], Nodes]:
        """The results, the next token, and the gradients of own fixed arguments and of `moving`."""
        places = [k for k, i in enumerate(stage.uses) if i in self._moving]
        jaxpr = stage.pulled_back([*places, *(len(stage.uses) + k for k in moving)], list(seeds))
        nodes = self._lowering.call(jaxpr, [*stage.given(self._fixed), *rest, *seeds.values()])
        count, own = len(stage.jaxpr.out_avals), {}
        for i, gradient in zip((stage.uses[k] for k in places), nodes[count:], strict=False):
            if self._own[i]:
                own[i] = gradient
            else:
                token, total = self._totals.tallied(token, gradient)
                self._add({i: total})
        return nodes[:count], token, own, nodes[count + len(places) :]

    def _add(self, gradients: dict[int, Node]) -> None:
        for i, gradient in gradients.items():
            self._sums[i] = self._graph.apply("add", self._sums[i], gradient)

    def batched(self) -> Batched:
        stages, graph = self._stages, self._graph
        first = self._lowering.call(stages.begin.jaxpr, stages.begin.given(self._fixed))
        outcomes: Nodes = []

        def turn(last: Nodes) -> Nodes:
            count = len(stages.finish.jaxpr.out_avals)
            seeds = {i: seed for i, seed in self._seeds.items() if i < count}
            found, token, own, cotangents = self._pulled(
                stages.finish, graph.constant(True, BOOL), last, self._floats, seeds
            )
            outcomes.extend(found)
            self._add(own)
            return [token, *cotangents]

        token, *cotangents = self._sweeps(first, turn)
        seeds = dict(zip(self._floats, cotangents, strict=True))
        if any(i in self._moving for i in stages.begin.uses):
            _, token, own, _ = self._pulled(stages.begin, token, [], [], seeds)
            self._add(own)
        own, shared = (
            [self._sums[i] for i in self._moving if self._own[i] == kind] for kind in (True, False)
        )
        episode = Body(tuple(self._inputs), (*outcomes, *own))
        flags = self._own + (True,) * len(self._seeds)
        return Batched(
            episode, flags, token, Body(tuple(self._totals.inputs), tuple(shared)), len(self._seeds)
        )

    def _sweeps(self, first: Nodes, turn: Callable[[Nodes], Nodes]) -> Nodes:
        """Forwards from `first`, then backwards from `turn(last carry)`: a token and cotangents."""
        stages, graph = self._stages, self._graph
        skip = len(stages.finish.jaxpr.out_avals) - stages.carried
        recorded = {i - skip: seed for i, seed in self._seeds.items() if i - skip >= stages.carried}
        moved = [k for k in range(len(self._xs)) if stages.fixed + k in self._moving]

        carry = [graph.variable(a.shape, a.dtype) for a in first]
        rows = [graph.input(a.shape[1:], a.dtype) for a in self._xs]
        later = [
            graph.input((), BOOL),
            *(graph.variable(carry[i].shape, carry[i].dtype) for i in self._floats),
        ]
        marks = [graph.input(seed.shape[1:], seed.dtype) for seed in recorded.values()]
        seeds = dict(zip([*self._floats, *recorded], [*later[1:], *marks], strict=True))
        wanted = [*self._floats, *(stages.carried + k for k in moved)]
        results, token, own, gradients = self._pulled(
            stages.step, later[0], carry + rows, wanted, seeds
        )
        after, earlier = results[: stages.carried], [token, *gradients[: len(self._floats)]]
        pushes = gradients[len(self._floats) :]
        backward = [*earlier, *own.values(), *pushes]
        taped = _taped(graph.parts(carry), rows, [*graph.parts(later), *marks], after, backward)
        tape = _Tape(graph, taped)

        def read(inputs: Nodes, arrays: Sequence[Node], time: Node) -> dict[Node, Node]:
            return {
                node: graph.row(array, time) for node, array in zip(inputs, arrays, strict=True)
            }

        def forwards(
            start: Nodes, offset: Node, count: Node, length: int, kept: Nodes
        ) -> tuple[Nodes, Nodes]:
            def step(index: Node, now: Nodes) -> tuple[Nodes, Nodes]:
                values = dict(zip(graph.parts(carry), graph.parts(now), strict=True))
                values |= read(rows, self._xs, graph.apply("add", offset, index))
                found = graph.substituted([*after, *kept], values)
                return found[: len(after)], found[len(after) :]

            return control.scan(graph, step, start, length, count=count)

        def backwards(
            start: Nodes, stored: Nodes, offset: Node, count: Node, length: int
        ) -> tuple[Nodes, Nodes]:
            def step(index: Node, now: Nodes) -> tuple[Nodes, Nodes]:
                values = dict(zip(graph.parts(later), graph.parts(now[: len(later)]), strict=True))
                time = graph.apply("add", offset, index)
                values |= read(rows + marks, [*self._xs, *recorded.values()], time)
                found = graph.substituted(backward, values | tape.read(stored, index))
                sums = (
                    graph.apply("add", *pair)
                    for pair in zip(now[len(later) :], found[len(later) :], strict=False)
                )
                return [*found[: len(later)], *sums], found[len(later) + len(own) :]

            return control.scan(graph, step, start, length, count=count, reverse=True)

        zeros, length = [graph.zeros(a.shape, a.dtype) for a in own.values()], stages.length
        size = max(math.isqrt(length) + 1, TAPE_BYTES // max(tape.bytes, 1))
        zero, whole, each = (graph.constant(n, INDEX) for n in (0, length, min(size, length)))
        if length <= size:
            last, stored = forwards(first, zero, whole, length, tape.rows)
            ends, stacked = backwards(turn(last) + zeros, stored, zero, whole, length)
        else:

            def span(block: Node) -> tuple[Node, Node, int]:
                offset = graph.apply("mul", block, each)
                return offset, graph.apply("min", each, graph.apply("sub", whole, offset)), size

            def block_back(block: Node, now: Nodes) -> tuple[Nodes, Nodes]:
                start = [graph.row(array, block) for array in starts]
                return backwards(now, forwards(start, *span(block), tape.rows)[1], *span(block))

            blocks = -(-length // size)
            last, starts = control.scan(
                graph, lambda k, now: (forwards(now, *span(k), [])[0], now), first, blocks
            )
            ends, stacked = control.scan(
                graph, block_back, turn(last) + zeros, blocks, reverse=True
            )
            stacked = [graph.take(a, counting((length, *a.shape[2:]))) for a in stacked]
        self._add(dict(zip(own, ends[len(later) :], strict=True)))
        self._add({stages.fixed + k: gradient for k, gradient in zip(moved, stacked, strict=True)})
        return ends[: len(later)]


class _Tape:
    """The rows to store at each step: the arrays as they are, and a row of scalars of each type."""

    def __init__(self, graph: Graph, nodes: Nodes) -> None:
        self._graph, scalars = graph, [node for node in nodes if not node.shape]
        kinds = dict.fromkeys(node.dtype for node in scalars)
        groups = [[node for node in scalars if node.dtype == dtype] for dtype in kinds]
        self._packs = [graph.node("pack", group, (len(group),), group[0].dtype) for group in groups]
        self.rows = [*self._packs, *(node for node in nodes if node.shape)]
        self.bytes = sum(row.size * row.dtype.itemsize for row in self.rows)

    def read(self, stored: Nodes, index: Node) -> dict[Node, Node]:
        values: dict[Node, Node] = {}
        for row, array in zip(self.rows, stored, strict=True):
            found = self._graph.row(array, index)
            parts = (
                zip(row.args, self._graph.scalars(found), strict=True) if row in self._packs else ()
            )
            values.update(parts or {row: found})
        return values
