"""Loops and branches as instructions.

Episodes that share a vector run in step. A loop goes on, and a case runs, if any of them needs it,
and the others keep the values that they had.
"""

import functools
from collections.abc import Sequence

from ...graph import Body, Node, Scan
from ...operations import BOOL, INDEX
from .arithmetic import apply
from .code import LONG, Index, Value, Values, constant, long
from .frame import Context, Frame, Held
from .memory import Memory, View


def control(frame: Frame, node: Node) -> Sequence[Held | None]:
    """The results. A stacked one that nothing uses is None."""
    return {"scan": _scan, "while": _while, "branch": _branch}[node.op](frame, node)


def _lanes(frame: Frame, node: Node, count: int) -> list[int]:
    flags = frame.variation.results.get(node, (False,) * count)
    return [frame.context.lanes if flag else 1 for flag in flags]


class _Carried:
    """A loop's values. An array has two places, which it is read from and written to in turn.

    The loop itself carries which place is current, and then the scalars.
    """

    def __init__(self, frame: Frame, starts: Sequence[Node], lanes: Sequence[int]) -> None:
        self._memory = memory = frame.context.memory
        self._pairs: list[View | None] = []
        self.start = [long(0)]
        for node, count in zip(starts, lanes, strict=False):
            pair = memory.allocate((2, *node.shape), node.dtype, count) if node.shape else None
            self._pairs.append(pair)
            if pair is None:
                self.start.append(memory.code.spread(frame.value(node), count))
            else:
                frame.put(node, memory.row(pair, 0))

    def current(self, carried: Values) -> list[Held]:
        scalars = iter(carried[1:])
        return [self._memory.row(p, carried[0]) if p else next(scalars) for p in self._pairs]

    def homes(self, carried: Values, updated: Sequence[Node]) -> dict[Node, View]:
        other = self._memory.code.binary("xor", carried[0], long(1))
        pairs = zip(updated, self._pairs, strict=True)
        return {node: self._memory.row(pair, other) for node, pair in pairs if pair}

    def advanced(
        self, inner: Frame, carried: Values, updated: Sequence[Node], active: Value | None = None
    ) -> list[Value]:
        """What the loop carries next. The lanes that are not `active` stay as they are."""
        memory = self._memory
        after = [memory.code.binary("xor", carried[0], long(1))]
        targets = [pair and memory.row(pair, after[0]) for pair in self._pairs]
        for node, old, target in zip(updated, self.current(carried), targets, strict=True):
            if target is not None:
                inner.put(node, target)
            elif isinstance(old, Value):
                new = inner.value(node)
                after.append(new if active is None else memory.code.select(active, new, old))
        for old, target in zip(self.current(carried), targets, strict=True):
            if active is not None and target is not None and isinstance(old, View):
                _blend(memory, active, target, old, target)
        return after


def _blend(memory: Memory, condition: Value, yes: View, no: View, target: View) -> None:
    def visit(cells: Sequence[View], _: object) -> None:
        chosen = memory.code.select(condition, memory.load(cells[0]), memory.load(cells[1]))
        memory.store(cells[2], chosen)

    memory.each([yes, no, target], visit)


def _invariants(memory: Memory, body: Body, captured: Sequence[Held]) -> dict[Node, Held]:
    """The captured arrays as the body reads them, so that no pass has to copy one."""
    held = dict(zip(body.captured, captured, strict=True))
    for node in body.nodes():
        source = held.get(node.args[0]) if node.op in ("take", "window", "lookup") else None
        if isinstance(source, View) and node.op == "take":
            held[node] = memory.take(source, node.data)
        elif isinstance(source, View):
            held[node.args[0]] = memory.dense(source)
    return held


def _needed(context: Context, flags: Value) -> Value:
    """The flags, cleared in the lanes that only keep step. In those a loop might never end."""
    if context.active is None or flags.lanes == 1:
        return flags
    return context.memory.code.binary("and", context.active, flags)


def _among(context: Context, flags: Value) -> Context:
    """The context of a body that only the lanes with these flags need."""
    return context if flags.lanes == 1 else context._replace(active=_needed(context, flags))


def _scan(frame: Frame, node: Node) -> Sequence[Held | None]:
    memory, code, loop = frame.context.memory, frame.context.memory.code, node.data
    assert isinstance(loop, Scan)
    body, count = loop.body, loop.carried
    lanes, updated = _lanes(frame, node, len(body.outputs)), body.outputs[:count]
    passes = frame.value(node.args[0])
    passes = code.cast("sext", passes, LONG) if passes.known is None else int(passes.known)
    captured = [frame.get(arg) for arg in node.args[1 + count :]]
    ready = _invariants(memory, body, captured)
    carried = _Carried(frame, node.args[1 : 1 + count], lanes)
    stacked = {
        i: memory.allocate((loop.length, *body.outputs[i].shape), body.outputs[i].dtype, lanes[i])
        for i in sorted(user.data for user in frame.users[node] if user.data >= count)
    }

    def step(i: Index, now: Values) -> Values:
        i = code.times(i, -1, code.times(passes, 1, -1)) if loop.reverse else i
        rows = [(body.outputs[k], memory.row(array, i)) for k, array in stacked.items()]
        given = [code.cast("trunc", long(i), INDEX), *carried.current(now), *captured]
        homes = dict(rows) | carried.homes(now, updated)
        needed = [*updated, *(row for row, _ in rows)]
        inner = Frame(frame.context, body, given, homes, needed, ready)
        for row, target in rows:
            inner.put(row, target)
        return carried.advanced(inner, now, updated)

    last = carried.current(code.loop(passes, step, carried.start))
    return [*last, *map(stacked.get, range(count, len(body.outputs)))]


def _while(frame: Frame, node: Node) -> Sequence[Held]:
    context, body, count = frame.context, node.data, len(node.data.inputs)
    code, lanes, updated = context.memory.code, _lanes(frame, node, count), body.outputs[1:]
    first, captured = frame.value(node.args[0]), [frame.get(arg) for arg in node.args[1 + count :]]
    flags = tuple(n > 1 for n in (*lanes, *(held.lanes for held in captured)))
    apart = first.lanes > 1 or body.outputs[0] in context.analysis.body(body, flags).nodes
    if apart:
        first = _needed(context, code.spread(first, context.lanes))
    ready = _invariants(context.memory, body, captured)
    carried = _Carried(frame, node.args[1 : 1 + count], lanes)

    def step(values: Values) -> Values:
        active, now = values[0], values[1:]
        given, homes = [*carried.current(now), *captured], carried.homes(now, updated)
        inner = Frame(_among(context, active), body, given, homes, ready=ready)
        goes_on = code.binary("and", active, inner.value(body.outputs[0]))
        return [goes_on, *carried.advanced(inner, now, updated, active if apart else None)]

    last = code.repeat(lambda now: code.across("or", now[0]), step, [first, *carried.start])
    return carried.current(last[1:])


def _case(
    context: Context, body: Body, given: Sequence[Held], taken: Value, results: Sequence[Held]
) -> Values:
    """Where it is `taken`, its outputs replace the results. It returns the scalar ones."""
    memory, pairs = context.memory, list(zip(body.outputs, results, strict=True))
    homes = {a: b for a, b in pairs if isinstance(b, View) and taken.lanes == 1}
    inner, scalars = Frame(_among(context, taken), body, given, homes), []
    for output, old in pairs:
        if isinstance(old, Value):
            scalars.append(memory.code.select(taken, inner.value(output), old))
        elif taken.lanes == 1:
            inner.put(output, old)
        else:
            _blend(memory, taken, inner.view(output), old, old)
    return scalars


def _branch(frame: Frame, node: Node) -> Sequence[Held]:
    memory, code, likes = frame.context.memory, frame.context.memory.code, node.data[0].outputs
    index, count = frame.value(node.args[0]), len(node.data[0].inputs)
    given, lanes = [frame.get(arg) for arg in node.args[1:]], _lanes(frame, node, len(likes))
    results: list[Held] = [
        memory.allocate(a.shape, a.dtype, n) if a.shape else code.spread(constant(0, a.dtype), n)
        for a, n in zip(likes, lanes, strict=True)
    ]
    start = count
    for case, body in enumerate(node.data):
        own = given[:count] + given[start : (start := start + len(body.captured))]
        taken = apply(code, "eq", index, constant(case, INDEX), dtype=BOOL)
        run = functools.partial(_case, frame.context, body, own, taken, results)
        before = [held for held in results if isinstance(held, Value)]
        after = iter(code.when(code.across("or", _needed(frame.context, taken)), run, before))
        results = [next(after) if isinstance(held, Value) else held for held in results]
    return results
