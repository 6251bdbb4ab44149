"""Factorisations and triangular solves of small matrices, with any leading axes.

These are the outer-product forms (Golub and Van Loan, Matrix Computations, chapters 3 to 5), with
the pivots and signs that LAPACK chooses. An entry that a pass does not change is kept by `select`:
a zero multiplier would turn an infinity into a NaN.
"""

import numpy as np

from ..builder import Graph, counting
from ..graph import Node, Unsupported
from ..operations import BOOL, INDEX
from .elementwise import sign_bit
from .indexing import clamped
from .ordering import first_extreme
from .passes import Nodes, at, positions, reduced, repeated

LARGEST = 64
"""At this many rows LAPACK's blocked routines are twice as fast, and they gain with size."""

ROWS, COLUMNS = -2, -1


def _check_size(name: str, a: Node) -> None:
    rows, columns = a.shape[-2:]
    if max(rows, columns) > LARGEST:
        raise Unsupported(
            f"the operation `{name}` on a matrix of {rows} by {columns}, more than {LARGEST} a side"
        )


def _transposed(graph: Graph, a: Node) -> Node:
    return graph.take(a, counting(a.shape).swapaxes(ROWS, COLUMNS))


def _is_at(graph: Graph, a: Node, k: Node, axis: int) -> Node:
    return graph.apply("eq", k, positions(graph, a, axis))


def _is_past(graph: Graph, a: Node, k: Node, axis: int) -> Node:
    return graph.apply("lt", k, positions(graph, a, axis))


def _eliminated(graph: Graph, a: Node, column: Node, row: Node, where: Node) -> Node:
    """`a - column @ row` in the chosen entries."""
    return graph.apply("select", where, graph.apply("sub", a, graph.apply("mul", column, row)), a)


def _swapped(graph: Graph, a: Node, k: Node, other: Node, later: bool = True) -> Node:
    """With row k and the `other` exchanged. `later` tells that the other is not above it."""
    apply, is_other = graph.apply, _is_at(graph, a, other, ROWS)
    if later:
        is_other = apply("and", is_other, _is_past(graph, a, k, ROWS))
    if k.op == "constant":
        first = int(k.data) if later else 0
        rows = [at(graph, a, graph.constant(i, INDEX), ROWS) for i in range(first, a.shape[ROWS])]
        raised = graph.chosen(other, rows, first)
    else:
        raised = at(graph, a, other, ROWS)
    lowered = apply("select", is_other, at(graph, a, k, ROWS), a)
    return apply("select", _is_at(graph, a, k, ROWS), raised, lowered)


def _unpermuted(graph: Graph, batch: tuple[int, ...], size: int) -> Node:
    return graph.broadcast(graph.constant(counting((size, 1)), INDEX), (*batch, size, 1))


def _lu(graph: Graph, a: Node) -> Nodes:
    """Gaussian elimination with partial pivoting. A zero pivot stays in U, for a solve to meet."""
    _check_size("lu", a)
    apply, batch, count = graph.apply, a.shape[:-2], min(a.shape[-2:])
    zero, one, least = (graph.constant(value, a.dtype) for value in (0, 1, -np.inf))

    def step(k: Node, carried: Nodes) -> Nodes:
        a, pivots, order = carried
        is_open = apply("le", k, positions(graph, a, ROWS))
        sizes = apply("select", is_open, apply("abs", at(graph, a, k, COLUMNS)), least)
        best = first_extreme(graph, "max", sizes, ROWS)
        a = _swapped(graph, a, k, best)
        column, below = at(graph, a, k, COLUMNS), _is_past(graph, a, k, ROWS)
        pivot = at(graph, column, k, ROWS)
        factors = apply("div", column, apply("select", apply("eq", pivot, zero), one, pivot))
        trailing = apply("and", below, _is_past(graph, a, k, COLUMNS))
        a = _eliminated(graph, a, factors, at(graph, a, k, ROWS), trailing)
        a = apply("select", apply("and", below, _is_at(graph, a, k, COLUMNS)), factors, a)
        pivots = apply("select", _is_at(graph, pivots, k, ROWS), best, pivots)
        return [a, pivots, _swapped(graph, order, k, best)]

    start = [a, _unpermuted(graph, batch, count), _unpermuted(graph, batch, a.shape[ROWS])]
    a, *columns = repeated(graph, count, step, start)
    return [a, *(graph.sliced(column, ..., 0) for column in columns)]


def _permutation(graph: Graph, pivots: Node, *, permutation_size: int) -> Nodes:
    others = clamped(graph, graph.sliced(pivots, ..., None), permutation_size - 1)[0]

    def step(k: Node, order: Nodes) -> Nodes:
        return [_swapped(graph, order[0], k, at(graph, others, k, ROWS), later=False)]

    start = _unpermuted(graph, pivots.shape[:-1], permutation_size)
    return [graph.sliced(repeated(graph, pivots.shape[-1], step, [start])[0], ..., 0)]


def _cholesky(graph: Graph, a: Node) -> Nodes:
    """It reads and writes the lower triangle. All is NaN unless the matrix is positive definite."""
    _check_size("cholesky", a)
    apply, lower = graph.apply, graph.constant(np.tri(a.shape[ROWS]), BOOL)

    def step(k: Node, carried: Nodes) -> Nodes:
        a, definite = carried
        column = at(graph, a, k, COLUMNS)
        pivot = at(graph, column, k, ROWS)
        root = apply("sqrt", pivot)
        column = apply("select", _is_at(graph, a, k, ROWS), root, apply("div", column, root))
        trailing, own = (apply("and", lower, f(graph, a, k, COLUMNS)) for f in (_is_past, _is_at))
        a = _eliminated(graph, a, column, _transposed(graph, column), trailing)
        positive = apply("lt", graph.constant(0, a.dtype), pivot)
        return [apply("select", own, column, a), apply("and", definite, positive)]

    start = [a, graph.broadcast(graph.constant(True, BOOL), (*a.shape[:-2], 1, 1))]
    a, definite = repeated(graph, a.shape[ROWS], step, start)
    return [apply("select", definite, a, graph.constant(np.nan, a.dtype))]


def _triangular_solve(
    graph: Graph,
    a: Node,
    b: Node,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: object,
) -> Nodes:
    """Forward substitution. Transposing and reversing turn each of the other cases into it."""
    _check_size("triangular_solve", a)
    if transpose_a == left_side:
        a, lower = _transposed(graph, a), not lower
    direction = slice(None, None, 1 if lower else -1)
    b = graph.sliced(b if left_side else _transposed(graph, b), ..., direction, slice(None))
    a = graph.sliced(a, ..., direction, direction)

    def step(k: Node, carried: Nodes) -> Nodes:
        x, column = carried[0], at(graph, a, k, COLUMNS)
        row = at(graph, x, k, ROWS)
        row = row if unit_diagonal else graph.apply("div", row, at(graph, column, k, ROWS))
        x = _eliminated(graph, x, column, row, _is_past(graph, x, k, ROWS))
        return [graph.apply("select", _is_at(graph, x, k, ROWS), row, x)]

    (x,) = repeated(graph, a.shape[ROWS], step, [b], reads=a.size)
    x = graph.sliced(x, ..., direction, slice(None))
    return [x if left_side else _transposed(graph, x)]


def _reflector(graph: Graph, column: Node, k: Node) -> tuple[Node, Node]:
    """Householder's v and t, for which `I - t v v'` clears the column below row k."""
    apply, zero, one = graph.apply, *(graph.constant(value, column.dtype) for value in (0, 1))
    head = at(graph, column, k, ROWS)
    tail = apply("select", _is_past(graph, column, k, ROWS), column, zero)
    largest = reduced(graph, "max", apply("abs", tail), ROWS)
    scale = apply("max", largest, apply("abs", head))  # So that no square overflows.
    first, rest = apply("div", head, scale), apply("div", tail, scale)
    squares = reduced(graph, "add", apply("mul", rest, rest), ROWS)
    norm = apply("mul", scale, apply("sqrt", apply("add", apply("mul", first, first), squares)))
    norm = apply("select", sign_bit(graph, head), apply("neg", norm), norm)
    gap, is_clear = apply("add", head, norm), apply("eq", largest, zero)
    v = apply("select", is_clear, zero, apply("div", tail, gap))
    return (
        apply("select", _is_at(graph, column, k, ROWS), one, v),
        apply("select", is_clear, zero, apply("div", gap, norm)),
    )


def _qr(graph: Graph, a: Node, *, pivoting: bool, full_matrices: bool, **_: object) -> Nodes:
    _check_size("qr", a)
    if pivoting:
        raise Unsupported("the operation `qr` with pivoting")
    apply, (rows, columns) = graph.apply, a.shape[-2:]

    def step(k: Node, carried: Nodes) -> Nodes:
        v, t = _reflector(graph, at(graph, carried[0], k, COLUMNS), k)
        scaled, is_open = apply("mul", t, v), apply("le", k, positions(graph, a, ROWS))
        zero = graph.constant(0, a.dtype)
        terms = (apply("select", is_open, apply("mul", v, m), zero) for m in carried)
        return [
            _eliminated(graph, m, scaled, reduced(graph, "add", products, ROWS), is_open)
            for m, products in zip(carried, terms, strict=True)
        ]

    unit = graph.broadcast(graph.constant(np.eye(rows), a.dtype), (*a.shape[:-2], rows, rows))
    r, turned = repeated(graph, min(rows - 1, columns), step, [a, unit])
    below = graph.constant(np.tri(rows, columns, -1), BOOL)
    r = apply("select", below, graph.constant(0, a.dtype), r)
    kept = (..., slice(rows if full_matrices else min(rows, columns)), slice(None))
    return [_transposed(graph, graph.sliced(turned, *kept)), graph.sliced(r, *kept)]


RULES = {
    "lu": _lu,
    "lu_pivots_to_permutation": _permutation,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
    "qr": _qr,
}
