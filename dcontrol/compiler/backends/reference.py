"""The reference interpreter: one episode at a time, in NumPy. It defines what a graph means."""

import functools
from collections.abc import Sequence

import numpy as np

from ..graph import Batched, Body, Node, Scan
from ..operations import OPERATIONS, evaluated

Arrays = list[np.ndarray]


class Interpreter:
    """`totals` are the arrays that `tally` adds to."""

    def __init__(self, totals: Sequence[np.ndarray] = ()) -> None:
        self._totals = totals

    def run(self, body: Body, given: Sequence[np.ndarray]) -> Arrays:
        """The outputs, for the values of the inputs and then of what was captured."""
        values = dict(zip(body.given, given, strict=True))
        several: dict[Node, Arrays] = {}
        with np.errstate(all="ignore"):
            for node in body.nodes():
                if node.op == "result":
                    values[node] = several[node.args[0]][node.data]
                elif node.op in ("scan", "while", "branch"):
                    several[node] = self._control(node, [values[arg] for arg in node.args])
                else:
                    value = self._value(node, [values[arg] for arg in node.args])
                    values[node] = np.asarray(value, node.dtype).reshape(node.shape)
        return [values[output] for output in body.outputs]

    def _value(self, node: Node, args: Arrays) -> np.ndarray:
        if node.op in OPERATIONS:
            return evaluated(node.op, args, node.dtype)
        match node.op:
            case "constant":
                return node.data
            case "pack":
                return np.array(args)
            case "element" | "take":
                return args[0].ravel()[node.data]
            case "window":
                return args[0].ravel()[args[1] + node.data]
            case "lookup":
                return args[0].ravel()[args[1]]
            case "join":
                joined = np.empty(node.size, node.dtype)
                for target, part in zip(node.data, args, strict=True):
                    joined[target] = part
                return joined
            case "scatter":
                return _scattered(node, *args)
            case "reduce":
                terms = np.moveaxis(args[0], -1, 0)
                return functools.reduce(lambda *a: evaluated(node.data, a, node.dtype), terms)
            case "product":
                return args[0] @ args[1]
            case "tally":
                self._totals[node.data][...] += args[1] if len(args) == 2 else args[1] @ args[2]
                return args[0]
        raise KeyError(f"The graph has no value for {node}.")

    def _control(self, node: Node, args: Arrays) -> Arrays:
        first, *rest = args
        if node.op == "scan":
            return self._scan(node.data, int(first), rest)
        if node.op == "while":
            carried, captured = rest[: len(node.data.inputs)], rest[len(node.data.inputs) :]
            while first:
                first, *carried = self.run(node.data, carried + captured)
            return carried
        body, count = node.data[first], len(node.data[0].inputs)
        start = count + sum(len(other.captured) for other in node.data[:first])
        return self.run(body, rest[:count] + rest[start : start + len(body.captured)])

    def _scan(self, loop: Scan, count: int, args: Arrays) -> Arrays:
        carried, captured = args[: loop.carried], args[loop.carried :]
        rows = loop.body.outputs[loop.carried :]
        stacked = [np.zeros((loop.length, *row.shape), row.dtype) for row in rows]
        for index in range(count)[:: -1 if loop.reverse else 1]:
            results = self.run(loop.body, [np.array(index, np.int32), *carried, *captured])
            carried = results[: loop.carried]
            for array, row in zip(stacked, results[loop.carried :], strict=True):
                array[index] = row
        return carried + stacked


def _scattered(node: Node, array: np.ndarray, indices: np.ndarray, new: np.ndarray) -> np.ndarray:
    flat = np.append(array.ravel(), array.flat[0])
    for i, update in zip(indices.flat, new.flat, strict=True):
        flat[i] = (
            update if node.data is None else evaluated(node.data, (flat[i], update), node.dtype)
        )
    return flat[:-1]


def run(batched: Batched, args: Sequence[np.ndarray], batch: int) -> Arrays:
    """The episodes' outputs, stacked, and then those of the summary."""
    totals = [np.zeros(total.shape, total.dtype) for total in batched.summary.inputs]
    body, outputs, interpreter = batched.whole, batched.episode.outputs, Interpreter(totals)
    rows = [
        interpreter.run(
            body, [a[k] if own else a for a, own in zip(args, batched.own, strict=True)]
        )
        for k in range(batch)
    ]
    stacked = [np.stack([row[i] for row in rows]) for i in range(len(outputs))]
    return stacked + interpreter.run(batched.summary, totals)
