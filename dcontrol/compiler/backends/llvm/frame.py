"""The instructions for one body of the graph.

A scalar is a register. An array is a view of memory, and elementwise operations on arrays of one
shape wait, so that they share a loop.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...builder import counting
from ...graph import FREE, Body, Node
from ...operations import OPERATIONS, identity
from .arithmetic import apply
from .code import LONG, Index, Value, Values, constant
from .memory import Memory, View
from .products import product
from .varying import Analysis

Held = Value | View


class Context(NamedTuple):
    """What all bodies of one function share.

    `control` writes a loop or a branch, and `tally` adds to a total. `active` marks the lanes that
    need the body, if only some do.
    """

    memory: Memory
    lanes: int
    analysis: Analysis
    control: "Callable[[Frame, Node], Sequence[Held | None]]"
    tally: "Callable[[Frame, Node], None]"
    active: Value | None = None


class Frame:
    """Writes the code that `outputs` need, which is by default all of the body's.

    An array that has one of the `homes` is computed there if it can be. Those that are `ready`
    were rearranged before the body began.
    """

    def __init__(
        self,
        context: Context,
        body: Body,
        given: Sequence[Held],
        homes: Mapping[Node, View] | None = None,
        outputs: Sequence[Node] | None = None,
        ready: Mapping[Node, Held] | None = None,
    ) -> None:
        self.context, self._memory, self._code = context, context.memory, context.memory.code
        self.variation = context.analysis.body(body, tuple(held.lanes > 1 for held in given))
        self._held: dict[Node, Held] = dict(zip(body.given, given, strict=True))
        self._held.update(ready or {})
        self._homes, self._results = dict(homes or {}), dict[Node, Sequence[Held | None]]()
        self._waiting: dict[tuple[tuple[int, ...], int], dict[Node, list[Held | Node]]] = {}
        outputs = body.outputs if outputs is None else outputs
        nodes = body.nodes(outputs)
        self._outputs, self.users = set(outputs), dict[Node, list[Node]]()
        for node in nodes:
            for arg in node.args:
                if arg.shape or node.op == "result":
                    self.users.setdefault(arg, []).append(node)
        for node in nodes:
            if node.op not in FREE and node.op != "pack":
                self._compute(node)

    def lanes(self, node: Node) -> int:
        return self.context.lanes if node in self.variation.nodes else 1

    def get(self, node: Node) -> Held:
        return self.view(node) if node.shape else self.value(node)

    def value(self, node: Node) -> Value:
        """A scalar. It must be asked for outside any loop that began after this body did."""
        if (held := self._held.get(node)) is None:
            if node.op == "constant":
                held = constant(node.data, node.dtype)
            else:
                held = self._memory.load(self.view(node.args[0]).element(node.data))
            self._held[node] = held
        return held if isinstance(held, Value) else self._memory.load(held)

    def view(self, node: Node) -> View:
        """Likewise any node, in memory."""
        held = self._held.get(node)
        if isinstance(held, View):
            return held
        if not node.shape:
            value = self.value(node)
            self._memory.store(room := self._memory.allocate((), node.dtype, value.lanes), value)
            return room
        if node.op == "constant":
            held = self._memory.constant(node.data)
        elif node.op == "take":
            held = self._taken(node)
        elif node.op == "pack":
            self.put(node, held := self._room(node))
        else:
            self._flush(self._waiting.pop((node.shape, self.lanes(node))))
            return self.view(node)
        self._held[node] = held
        return held

    def _taken(self, node: Node) -> View:
        (source,) = node.args
        if source.shape:
            return self._memory.take(self.view(source), node.data)
        return self.view(source)._replace(shape=node.shape, strides=(0,) * len(node.shape))

    def put(self, node: Node, target: View) -> None:
        """Store the node in a view of its shape."""
        if not node.shape:
            self._memory.store(target, self.value(node))
        elif node.op == "pack" and node not in self._held:
            for i, part in enumerate(node.args):
                self._memory.store(target.element(i), self.value(part))
        elif node.size:
            self._memory.copy(self.view(node), target)

    def _room(self, node: Node) -> View:
        """Where to compute an array: in its home, in its place in a join, or anywhere."""
        lanes, home = self.lanes(node), self._homes.get(node)
        if home is None or home.lanes != lanes:
            joins = (
                u for u in self.users.get(node, ()) if u.op == "join" and self.lanes(u) == lanes
            )
            joined = next(joins, None)
            home = joined and self._room(joined).taken(joined.data[joined.args.index(node)])
            home = self._homes[node] = home or self._memory.allocate(node.shape, node.dtype, lanes)
        return home

    def _compute(self, node: Node) -> None:
        op, held = node.op, self._held
        if op in OPERATIONS:
            if node.shape:
                self._defer(node)
            else:
                held[node] = apply(self._code, op, *map(self.value, node.args), dtype=node.dtype)
        elif op == "result":
            result = self._results[node.args[0]][node.data]
            assert result is not None
            held[node] = result
        elif op in ("scan", "while", "branch"):
            self._results[node] = self.context.control(self, node)
        elif op == "tally":
            self.context.tally(self, node)
            held[node] = self.value(node.args[0])
        else:
            found = getattr(self, f"_{op}")(node)
            held[node] = (
                self._memory.load(found) if isinstance(found, View) and not node.shape else found
            )

    def _defer(self, node: Node) -> None:
        key = (node.shape, self.lanes(node))
        for arg in node.args:  # This may run the loop that the others are waiting for.
            if arg not in self._waiting.get(key, ()):
                self.get(arg)
        group = self._waiting.get(key, {})
        operands = [arg if arg in group else self.get(arg) for arg in node.args]
        self._waiting.setdefault(key, group)[node] = operands

    def _flush(self, group: dict[Node, list[Held | Node]]) -> None:
        memory = self._memory
        kept = [
            node
            for node in group
            if node in self._outputs or any(user not in group for user in self.users.get(node, ()))
        ]
        rooms = [self._room(node) for node in kept]
        operands = (operand for operands in group.values() for operand in operands)
        sources = list(dict.fromkeys(operand for operand in operands if isinstance(operand, View)))

        def visit(cells: Sequence[View], widths: Sequence[int]) -> None:
            places = dict(zip([*kept, *sources], zip(cells, widths, strict=True), strict=True))
            values: dict[Held | Node, Value] = {}
            for node, operands in group.items():
                for operand in operands:
                    if isinstance(operand, View) and operand not in values:
                        values[operand] = memory.load(*places[operand])
                args = (a if isinstance(a, Value) else values[a] for a in operands)
                values[node] = apply(self._code, node.op, *args, dtype=node.dtype)
                if node in places:
                    memory.store(places[node][0], values[node], places[node][1])

        widest = max(held.dtype.itemsize for held in (*group, *sources))
        memory.each([*rooms, *sources], visit, widest)
        self._held.update(zip(kept, rooms, strict=True))

    def _long(self, index: Value) -> Value:
        return self._code.cast("sext", index, LONG)

    def _window(self, node: Node) -> Held:
        memory, source = self._memory, self._memory.dense(self.view(node.args[0]))
        offset = self._long(self.value(node.args[1]))
        if offset.lanes == 1:
            return memory.take(memory.shifted(source, offset, 1), node.data)
        indices = memory.constant(node.data)
        return self._gathered(
            node, source, indices, functools.partial(self._code.binary, "add", offset)
        )

    def _lookup(self, node: Node) -> Held:
        source = self._memory.dense(self.view(node.args[0]))
        if not node.shape:
            return self._memory.load_at(source, self._long(self.value(node.args[1])))
        return self._gathered(node, source, self.view(node.args[1]), lambda index: index)

    def _gathered(
        self, node: Node, source: View, indices: View, moved: Callable[[Value], Value]
    ) -> View:
        memory, room = self._memory, self._room(node)

        def visit(cells: Sequence[View], _: object) -> None:
            memory.store(cells[0], memory.load_at(source, moved(self._long(memory.load(cells[1])))))

        memory.each([room, indices], visit)
        return room

    def _join(self, node: Node) -> View:
        room = self._room(node)
        for part, indices in zip(node.args, node.data, strict=True):
            if (target := room.taken(indices)) is not None:
                self.put(part, target)
            else:
                self._memory.permute(self.view(part), counting(part.shape), room, indices)
        return room

    def _scatter(self, node: Node) -> View:
        memory, (array, indices, updates) = self._memory, node.args
        # The element past the end takes what is dropped.
        room = memory.allocate((node.size + 1,), node.dtype, self.lanes(node))
        result = View.dense(room.pointer, room.dtype, room.lanes, node.shape, room.owner)
        self.put(array, result)

        def visit(cells: Sequence[View], _: object) -> None:
            index, new = self._long(memory.load(cells[0])), memory.load(cells[1])
            if node.data is not None:
                new = apply(self._code, node.data, memory.load_at(room, index), new)
            memory.store_at(room, index, new)

        memory.each([self.view(indices), self.view(updates)], visit)
        return result

    def _reduce(self, node: Node) -> View:
        memory, code, source = self._memory, self._code, self.view(node.args[0])
        room, depth, stride = self._room(node), source.shape[-1], source.strides[-1]
        # Several sums side by side are faster than one, and round less.
        ways = next(n for n in (4, 3, 2, 1) if depth % n == 0 and (depth >= 4 * n or n == 1))

        def visit(cells: Sequence[View], widths: Sequence[int]) -> None:
            def step(k: Value | int, totals: Values) -> Values:
                first = memory.shifted(cells[1], k, ways * stride)
                terms = (
                    memory.load(memory.shifted(first, i, stride), widths[1]) for i in range(ways)
                )
                return [apply(code, node.data, *pair) for pair in zip(totals, terms, strict=True)]

            start = constant(identity(node.data, node.dtype), node.dtype)
            totals = code.loop(
                depth // ways, step, [code.spread(start, room.lanes * widths[0])] * ways
            )
            total = functools.reduce(functools.partial(apply, code, node.data), totals)
            memory.store(cells[0], total, widths[0])

        firsts = source._replace(shape=node.shape, strides=source.strides[:-1])
        memory.each([room, firsts], visit, np.dtype(node.dtype).itemsize)
        return room

    def _product(self, node: Node) -> View:
        memory = self._memory
        (a, b), room = map(self.view, node.args), self._room(node)

        def one(i: Index, _: object) -> None:
            product(memory, memory.row(a, i), memory.row(b, i), memory.row(room, i))

        self._code.loop(node.shape[0], one)
        return room
