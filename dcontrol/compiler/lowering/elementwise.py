"""JAX's elementwise primitives, in terms of the graph's operations."""

import functools
import math
from collections.abc import Callable

import numpy as np
from jax import lax

from ..builder import Graph
from ..graph import Node, Unsupported
from ..operations import BOOL, OPERATIONS

Rule = Callable[..., Node]
"""(graph, *operands, **the primitive's parameters) -> the result."""

_ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def for_type(op: str, dtype: np.dtype) -> str:
    """Truth values have no arithmetic. JAX means logic by it."""
    return _ON_BOOL.get(op, op) if dtype == BOOL else op


def _same(
    op: str, graph: Graph, *args: Node, out_dtype: np.dtype | None = None, **_: object
) -> Node:
    if out_dtype is not None:
        args = tuple(graph.convert(arg, out_dtype) for arg in args)
    return graph.apply(for_type(op, args[0].dtype), *args)


def _number(graph: Graph, value: float, like: Node) -> Node:
    return graph.constant(value, like.dtype)


def _reciprocal(graph: Graph, x: Node) -> Node:
    return graph.apply("div", _number(graph, 1, x), x)


def _integer_pow(graph: Graph, x: Node, *, y: int) -> Node:
    if y < 0:
        return _reciprocal(graph, _integer_pow(graph, x, y=-y))
    if y <= 1:
        return x if y else graph.broadcast(_number(graph, 1, x), x.shape)
    even = _integer_pow(graph, graph.apply("mul", x, x), y=y // 2)
    return graph.apply("mul", x, even) if y % 2 else even


def _logistic(graph: Graph, x: Node, **_: object) -> Node:
    falling = graph.apply("exp", graph.apply("neg", x))
    return _reciprocal(graph, graph.apply("add", _number(graph, 1, x), falling))


def _one_minus_square(graph: Graph, x: Node, **_: object) -> Node:
    one = _number(graph, 1, x)
    return graph.apply("mul", graph.apply("sub", one, x), graph.apply("add", one, x))


def _polynomial(graph: Graph, x: Node, *coefficients: Node, **_: object) -> Node:
    def horner(total: Node, coefficient: Node) -> Node:
        return graph.apply("add", graph.apply("mul", total, x), coefficient)

    return functools.reduce(horner, coefficients[::-1])


def select_n(graph: Graph, which: Node, *cases: Node) -> Node:
    """An index that is out of range takes the nearest case."""
    if which.dtype == BOOL:
        return graph.apply("select", which, cases[-1], cases[0])
    chosen = cases[-1]
    for i in reversed(range(len(cases) - 1)):
        chosen = graph.apply(
            "select", graph.apply("le", which, _number(graph, i, which)), cases[i], chosen
        )
    return chosen


def _bits(graph: Graph, x: Node) -> Node:
    return graph.apply("bitcast", x, dtype=f"i{x.dtype.itemsize}")


def rank(graph: Graph, x: Node) -> Node:
    """An integer that orders all floats, with the NaNs at the ends and -0 below +0."""
    if x.dtype.kind != "f":
        return x
    bits = _bits(graph, x)
    flipped = graph.apply("xor", bits, _number(graph, np.iinfo(bits.dtype).max, bits))
    return graph.apply("select", graph.apply("lt", bits, _number(graph, 0, bits)), flipped, bits)


def _in_total_order(op: str, graph: Graph, a: Node, b: Node) -> Node:
    return graph.apply(op, rank(graph, a), rank(graph, b))


def _nextafter(graph: Graph, x: Node, towards: Node) -> Node:
    apply, bits, zero = graph.apply, _bits(graph, x), _number(graph, 0, x)
    one = _number(graph, 1, bits)
    grows = apply("eq", apply("lt", x, towards), apply("lt", zero, x))
    stepped = apply("select", grows, apply("add", bits, one), apply("sub", bits, one))
    sign = apply("and", _bits(graph, towards), _number(graph, np.iinfo(bits.dtype).min, bits))
    stepped = apply("select", apply("eq", x, zero), apply("or", sign, one), stepped)
    moved = apply(
        "select", apply("eq", x, towards), towards, apply("bitcast", stepped, dtype=x.dtype)
    )
    unordered = apply("or", apply("ne", x, x), apply("ne", towards, towards))
    return apply("select", unordered, _number(graph, np.nan, x), moved)


def _bitcast(graph: Graph, x: Node, *, new_dtype: np.dtype) -> Node:
    if np.dtype(new_dtype).itemsize != x.dtype.itemsize:
        raise Unsupported(f"the operation `bitcast_convert_type` from {x.dtype} to {new_dtype}")
    return graph.apply("bitcast", x, dtype=new_dtype)


def _round(graph: Graph, x: Node, *, rounding_method: lax.RoundingMethod) -> Node:
    even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return graph.apply("round_even" if even else "round", x)


def _scaled_log(graph: Graph, x: Node, **_: object) -> Node:
    return graph.apply("div", graph.apply("log", x), _number(graph, math.log(2), x))


RULES: dict[str, Rule] = {
    **{name: functools.partial(_same, name) for name in OPERATIONS},
    **{f"{op}_to": functools.partial(_in_total_order, op) for op in ("eq", "lt", "le")},
    "add_any": functools.partial(_same, "add"),
    "gt": lambda graph, a, b: graph.apply("lt", b, a),
    "ge": lambda graph, a, b: graph.apply("le", b, a),
    "square": lambda graph, x: graph.apply("mul", x, x),
    "integer_pow": _integer_pow,
    "pow": lambda graph, x, y: graph.apply("pow", x, graph.convert(y, x.dtype)),
    "exp2": lambda graph, x, **_: graph.apply("pow", _number(graph, 2, x), x),
    "log2": _scaled_log,
    "rsqrt": lambda graph, x, **_: _reciprocal(graph, graph.apply("sqrt", x)),
    "logistic": _logistic,
    "one_minus_square": _one_minus_square,
    "polynomial": _polynomial,
    "fmuladd": lambda graph, a, b, c: graph.apply("add", graph.apply("mul", a, b), c),
    "clamp": lambda graph, low, x, high: graph.apply("min", graph.apply("max", x, low), high),
    "is_finite": lambda graph, x: graph.apply(
        "lt", graph.apply("abs", x), _number(graph, np.inf, x)
    ),
    "round": _round,
    "nextafter": _nextafter,
    "select_n": select_n,
    "convert_element_type": lambda graph, x, *, new_dtype, **_: graph.convert(x, new_dtype),
    "bitcast_convert_type": _bitcast,
}
