"""Which values differ between episodes. Only those need lanes."""

from collections.abc import Sequence
from typing import NamedTuple

from ...graph import Body, Node

Flags = tuple[bool, ...]


class Variation(NamedTuple):
    """The nodes of a body that vary, and for each loop or branch in it, which results do."""

    nodes: set[Node]
    results: dict[Node, Flags]

    def of(self, nodes: Sequence[Node]) -> Flags:
        return tuple(node in self.nodes for node in nodes)


class Analysis:
    def __init__(self) -> None:
        self._known: dict[tuple[Body, Flags], Variation] = {}

    def body(self, body: Body, given: Flags) -> Variation:
        if (found := self._known.get((body, given))) is not None:
            return found
        varying = {node for node, flag in zip(body.given, given, strict=True) if flag}
        found = self._known[body, given] = Variation(varying, {})
        for node in body.nodes() if varying else ():
            if node.op in ("scan", "while", "branch"):
                found.results[node] = self._control(node, found.of(node.args))
            elif node.op == "result":
                if found.results[node.args[0]][node.data]:
                    varying.add(node)
            elif node.op != "tally" and not varying.isdisjoint(node.args):
                varying.add(node)
        return found

    def _outputs(self, body: Body, given: Flags) -> Flags:
        return self.body(body, given).of(body.outputs)

    def _control(self, node: Node, args: Flags) -> Flags:
        first, rest = args[0], args[1:]
        if node.op == "branch":
            count = start = len(node.data[0].inputs)
            flags = (first,) * len(node.data[0].outputs)
            for body in node.data:
                given = rest[:count] + rest[start : (start := start + len(body.captured))]
                flags = _either(flags, self._outputs(body, given))
            return flags
        body = node.data.body if node.op == "scan" else node.data
        count = len(body.inputs) - (node.op == "scan")
        carried, captured = rest[:count], rest[count:]
        while True:
            if node.op == "scan":
                outputs = self._outputs(body, (False, *carried, *captured))
                after, others = outputs[:count], outputs[count:]
            else:
                # Episodes that stop at different times end with different values.
                stops, *updated = self._outputs(body, carried + captured)
                after, others = tuple(flag or stops or first for flag in updated), ()
            if (wider := _either(carried, after)) == carried:
                return carried + others
            carried = wider


def _either(a: Flags, b: Flags) -> Flags:
    return tuple(x or y for x, y in zip(a, b, strict=True))
