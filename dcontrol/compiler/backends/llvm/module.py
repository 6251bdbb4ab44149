"""A batched graph as a module of two functions, which `runtime.ll` calls.

`chunk` runs the episodes from `first` up to `end`, a tile of lanes at a time. `finish` adds the
chunks' partial sums, and computes the summary from them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...graph import Batched, Node
from ...operations import BOOL
from .code import LONG, Code, Index, Value, constant, lane_numbers, long
from .control import control
from .frame import Context, Frame, Held
from .lanes import transfer
from .machine import Target
from .memory import Memory, View
from .totals import Totals
from .varying import Analysis

_POINTERS = "ptr %args, ptr %results, ptr noalias align 64 %scratch, ptr align 64 %partial"
_ATTRIBUTES = (
    'attributes #0 = { nounwind "min-legal-vector-width"="512" "probe-stack"="inline-asm" }'
)


class Module(NamedTuple):
    """The text, and the bytes that a thread needs for scratch space and a chunk for its sums."""

    text: str
    scratch: int
    partial: int


def module(batched: Batched, lanes: int, target: Target) -> Module:
    totals, functions, declarations, scratch = Totals(batched, lanes), [], {}, 0
    for name, write, numbers, count in (
        ("chunk", _chunk, "i64 %first, i64 %end", lanes),
        ("finish", _finish, "i64 %chunks", 1),
    ):
        memory = Memory(target)
        write(Context(memory, count, Analysis(), control, totals.add), batched, totals)
        memory.code.lines.append("ret void")
        buffers, size = memory.layout()
        functions.append(memory.code.function(f"void @{name}({_POINTERS}, {numbers})", buffers))
        declarations, scratch = declarations | memory.code.declarations, max(scratch, size)
    return Module(
        "\n".join([*declarations.values(), *functions, _ATTRIBUTES]), scratch, totals.size
    )


def _buffer(memory: Memory, table: str, i: int, like: Node) -> View:
    """The data of an `XLA_FFI_Buffer`, which is its fourth word."""
    code = memory.code
    buffer = code.pure(f"load ptr, ptr {code.pure(f'getelementptr ptr, ptr {table}, i64 {i}')}")
    data = code.pure(f"load ptr, ptr {code.pure(f'getelementptr ptr, ptr {buffer}, i64 3')}")
    return View.dense(data, like.dtype, 1, like.shape)


def _chunk(context: Context, batched: Batched, totals: Totals) -> None:
    memory, code, lanes = context.memory, context.memory.code, context.lanes
    inputs, outputs = batched.episode.inputs, batched.episode.outputs
    body = batched.whole
    needed = {*outputs, *(arg for node in body.nodes() for arg in node.args)}
    first, last = Value("%first", LONG), code.times(Value("%end", LONG), 1, -1)

    def final(start: Index) -> Value:
        """The lane of the tile's last episode."""
        return code.intrinsic("smin", code.binary("sub", long(last), long(start)), long(lanes - 1))

    def given(i: int, node: Node, start: Index) -> Held:
        own = batched.own[i]
        if node not in needed:
            return View.dense("poison", node.dtype, lanes if own else 1, node.shape)
        view = _buffer(memory, "%args", i, node)
        if own and lanes == 1:
            view = memory.shifted(view, start, node.size)
        elif own:
            rows, view = view, memory.allocate(node.shape, node.dtype, lanes)
            transfer(memory, view, rows, start, last, to_rows=False)
            if i >= len(inputs) - batched.seeds:
                _fill_up(memory, view, final(start), lambda x: constant(0, x.dtype))
        return view if node.shape else memory.load(view)

    def tile(k: Index, _: object) -> None:
        start = code.times(k, lanes, first)
        results = [_buffer(memory, "%results", i, node) for i, node in enumerate(outputs)]
        if lanes == 1:
            results = [memory.shifted(view, start, view.size) for view in results]
        homes = dict(zip(outputs, results, strict=True)) if lanes == 1 else {}
        frame = Frame(context, body, [given(i, n, start) for i, n in enumerate(inputs)], homes)
        for node, rows in zip(outputs, results, strict=True):
            if lanes == 1:
                frame.put(node, rows)
            elif node.size:
                view = frame.view(node)
                if view.lanes != lanes or not view.is_dense or batched.seeds:
                    frame.put(node, view := memory.allocate(node.shape, node.dtype, lanes))
                if batched.seeds:  # The spare lanes are stored over the last episode.
                    _fill_up(
                        memory, view, final(start), functools.partial(_lane, code, final(start))
                    )
                transfer(memory, view, rows, start, last, to_rows=True)

    totals.begin(memory)
    count = code.binary("udiv", code.binary("sub", long(last), first), long(lanes))
    code.loop(code.times(count, 1, 1), tile)
    totals.end(memory)


def _lane(code: Code, index: Value, vector: Value) -> Value:
    return code.value(f"extractelement {vector}, {index}", vector.dtype, 1)


def _fill_up(memory: Memory, view: View, last: Value, filler: Callable[[Value], Value]) -> None:
    """Give the lanes past `last` the value `filler(element)`."""
    numbers = Value(lane_numbers(range(view.lanes), "i64"), LONG, view.lanes)
    real = memory.code.binary("icmp sle", numbers, last, BOOL)

    def visit(cells: Sequence[View], _: object) -> None:
        element = memory.load(cells[0])
        memory.store(cells[0], memory.code.select(real, element, filler(element)))

    memory.each([view], visit)


def _finish(context: Context, batched: Batched, totals: Totals) -> None:
    memory, summary = context.memory, batched.summary
    totals.gather(memory, Value("%chunks", LONG))
    frame = Frame(context, summary, [totals.view(i) for i in range(len(summary.inputs))])
    for i, node in enumerate(summary.outputs, len(batched.episode.outputs)):
        frame.put(node, _buffer(memory, "%results", i, node))
