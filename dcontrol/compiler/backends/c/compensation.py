"""Choose the values that need double-word arithmetic, so that slow state does not stall.

In float32, `s + dt * e` stops moving once `dt * e` is under half a rounding of `s`, and a pole at
1 - 1e-7 amplifies each rounding ten million times. Both happen only on a cycle, where state feeds
itself through arithmetic. Those cycles are computed in pairs of floats. So are the sums that lead
into them, since their terms may cancel, as those of a PID in velocity form do.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from ...graph import Node, in_order
from ...operations import OPERATIONS
from .builder import is_rounding
from .constants import words
from .expressions import PAIR_OPERATIONS

_ROUNDING = frozenset({"add", "sub", "mul", "div", "product"})
_WHOLE_NUMBERS = frozenset({"floor", "ceil", "round", "round_even", "sign", "convert"})

Edges = Mapping[Node, Sequence[Node]]


def _carries(node: Node) -> bool:
    """Whether the node can pass on the low words of its arguments."""
    return node.op not in OPERATIONS or node.op in PAIR_OPERATIONS


def _rounds(node: Node) -> bool:
    return (node.data if node.op in ("reduce", "scatter") else node.op) in _ROUNDING


def _is_function(node: Node) -> bool:
    """Whether the node is nonlinear, and its result a float that has been rounded."""
    return is_rounding(node) or not (_carries(node) or node.op in _WHOLE_NUMBERS)


def _reached(starts: Iterable[Node], edges: Edges) -> set[Node]:
    found = set(starts)
    stack = list(found)
    while stack:
        fresh = set(edges[stack.pop()]) - found
        found |= fresh
        stack += fresh
    return found


def _on_cycles(edges: Edges) -> set[Node]:
    """The nodes of the strongly connected components in which something is rounded."""
    number = {node: i for i, node in enumerate(edges)}
    ends = np.reshape([(number[a], number[b]) for a in edges for b in edges[a]], (-1, 2))
    matrix = scipy.sparse.coo_array((np.ones(len(ends)), ends.T.astype(int)), (len(number),) * 2)
    _, labels = scipy.sparse.csgraph.connected_components(matrix, connection="strong")
    rounding = {labels[i] for node, i in number.items() if _rounds(node)}
    sizes = np.bincount(labels)
    return {node for node, i in number.items() if labels[i] in rounding and sizes[labels[i]] > 1}


def compensated(updates: Edges) -> set[Node]:
    """The nodes to hold as pairs. `updates` has the nodes that can replace each state input."""
    everything = in_order([*updates, *(node for nodes in updates.values() for node in nodes)])
    floats = dict.fromkeys(n for n in everything if n.dtype == np.float32)
    if not floats:
        return set()
    sources = {
        node: [a for a in updates.get(node, node.args) if a in floats and _carries(node)]
        for node in floats
    }
    users: dict[Node, list[Node]] = {node: [] for node in floats}
    for node, args in sources.items():
        for arg in args:
            users[arg].append(node)
    cycles = _on_cycles(sources)
    # A network's layer would be costly in pairs, and its activations are rounded already.
    nonlinear = filter(_is_function, floats)
    layers = {n for n in _reached(nonlinear, users) - cycles if n.op == "product"}
    needed = _reached(cycles, {n: [a for a in sources[n] if a not in layers] for n in floats})
    # A mere copy of a measurement has no low word.
    inexact = (n for n in needed if _rounds(n) or (n.op == "constant" and words(n)[1].any()))
    return _reached(inexact, {n: [user for user in users[n] if user in needed] for n in floats})
