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


# For each size of float: c, m and the coefficients of p, lowest first.
_ERF_INV = {
    4: (6, 0.3125, (
        0.59786433, -2.691958, -2.4683232, 48.04644, 231.34319, -1738.5099, -14841.782, 84210.02,
        773431.9, -4.0732555e+06, -2.9123072e+07, 1.4524771e+08, 5.587812e+08, -2.5369021e+09,
    )),
    8: (4, 0.328125, (
        0.7024356209269121, -1.7519388632607675, -1.5643019671761214, 16.707871669781778,
        76.1415783168726, -311.86991088138836, -3000.5444903234975, 10052.18715217218,
        103549.42610691769, -417174.81324212905, -3069404.930962227, 16740440.856086308,
        75058663.18520115, -572746104.301581, -1555150409.2283738, 16644071265.923561,
        34480958182.22741, -453865315705.1878, -1072206430325.0383, 13670879248176.504,
        35484357052722.92, -460362382813661.0, -865240162191577.6, 1.4670817653024734e+16,
        1.1279612421824656e+16, -3.8849583856743354e+17, 6.413954166989743e+16,
        8.103757098598045e+18, -6.40188440004613e+18, -1.3002030971034205e+20,
        1.4418688560254681e+20, 1.5659606764902102e+21, -1.78523814785488e+21,
        -1.3531157893068127e+22, 1.2368450409145534e+22, 7.586492065495898e+22,
        -3.778340712854575e+22, -2.0939149542507053e+23,
    )),
}  # fmt: skip


def _erf_inv(graph: Graph, x: Node) -> Node:
    """`x s p(1/s - m)` with `s = sqrt(c - log(1 - x^2))`, to within 6 units in the last place.

    The polynomial p is a truncated Chebyshev series. It covers every float between -1 and 1.
    """
    apply, (c, m, coefficients) = graph.apply, _ERF_INV[x.dtype.itemsize]
    gap = _one_minus_square(graph, x)
    s = apply("sqrt", apply("sub", _number(graph, c, x), apply("log", gap)))
    u = apply("sub", _reciprocal(graph, s), _number(graph, m, x))
    p = _polynomial(graph, u, *(_number(graph, value, x) for value in coefficients))
    at_an_end = apply("eq", gap, _number(graph, 0, x))
    return apply("mul", x, apply("select", at_an_end, s, apply("mul", s, p)))


def select_n(graph: Graph, which: Node, *cases: Node) -> Node:
    """An index that is out of range takes the nearest case."""
    if which.dtype == BOOL:
        return graph.apply("select", which, cases[-1], cases[0])
    return graph.chosen(which, cases)


def _bits(graph: Graph, x: Node) -> Node:
    return graph.apply("bitcast", x, dtype=f"i{x.dtype.itemsize}")


def sign_bit(graph: Graph, x: Node) -> Node:
    bits = _bits(graph, x)
    return graph.apply("lt", bits, _number(graph, 0, bits))


def rank(graph: Graph, x: Node) -> Node:
    """An integer that orders all floats, with the NaNs at the ends and -0 below +0."""
    if x.dtype.kind != "f":
        return x
    bits = _bits(graph, x)
    flipped = graph.apply("xor", bits, _number(graph, np.iinfo(bits.dtype).max, bits))
    return graph.apply("select", sign_bit(graph, x), flipped, bits)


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
    """Between sizes, the narrow parts lie along a last axis, with the least significant first."""
    old, new = x.dtype.itemsize, np.dtype(new_dtype).itemsize
    if old != new:
        narrow, wide = sorted((old, new))
        shifts = graph.constant(8 * np.arange(0, wide, narrow), f"u{wide}")
        x = graph.apply("bitcast", x, dtype=f"u{old}")
        if new < old:
            parts = graph.apply("shift_right_logical", graph.sliced(x, ..., None), shifts)
            x = graph.convert(parts, f"u{new}")
        else:
            x = graph.reduce("or", graph.apply("shift_left", graph.convert(x, f"u{new}"), shifts))
    return graph.apply("bitcast", x, dtype=new_dtype)


def _reduce_precision(graph: Graph, x: Node, *, exponent_bits: int, mantissa_bits: int) -> Node:
    """`jax.checkpoint` marks what it saves with one that changes nothing."""
    if exponent_bits < np.finfo(x.dtype).nexp or mantissa_bits < np.finfo(x.dtype).nmant:
        raise Unsupported("the operation `reduce_precision`")
    return x


def _round(graph: Graph, x: Node, *, rounding_method: lax.RoundingMethod) -> Node:
    even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return graph.apply("round_even" if even else "round", x)


def _log2(graph: Graph, x: Node, **_: object) -> Node:
    """`n + log2(x / 2^n)` for the nearest whole n. Alone, the quotient misses some whole n."""

    def quotient(x: Node) -> Node:
        return graph.apply("div", graph.apply("log", x), _number(graph, math.log(2), x))

    most = np.finfo(x.dtype).maxexp - 1
    whole = graph.apply("max", graph.apply("round", quotient(x)), _number(graph, 1 - most, x))
    whole = graph.apply("min", whole, _number(graph, most, x))
    rest = graph.apply("div", x, graph.apply("pow", _number(graph, 2, x), whole))
    return graph.apply("add", whole, quotient(rest))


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
    "log2": _log2,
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
    "erf_inv": _erf_inv,
    "reduce_precision": _reduce_precision,
    "nextafter": _nextafter,
    "select_n": select_n,
    "convert_element_type": lambda graph, x, *, new_dtype, **_: graph.convert(x, new_dtype),
    "bitcast_convert_type": _bitcast,
}
