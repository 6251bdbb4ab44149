"""The graph's elementwise operations: their types and their meaning, written once.

The meaning is a NumPy function, with XLA's result wherever NumPy has another or none. Each back end
has a form for every operation here, and is tested against that meaning.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905


class Operation(NamedTuple):
    """All operands have one type, except for the condition of `select`, which comes first.

    Attributes:
        kinds: the operands' types that it takes, as NumPy's letters for their kinds.
        result: the operands' type; bool; or any, which `meaning` then takes as its last argument.
        cost: about how many additions take as long.
    """

    arity: int
    kinds: str
    meaning: Callable[..., np.ndarray]
    result: Literal["same", "bool", "any"] = "same"
    cost: int = 1


def _maximum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """With +0 above -0. NumPy returns either."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))


def _minimum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """With the sign of `a`. For integers, `a` itself if `b` is 0."""
    return np.fmod(a, b) if a.dtype.kind == "f" else np.where(b == 0, a, np.fmod(a, b))


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """For integers: rounded towards zero, and with all bits set if `b` is 0."""
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, b)) // b)


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c`, rounded once."""
    narrow = a.dtype == np.float32

    def exact(a: float, b: float, c: float) -> float:
        if not all(map(math.isfinite, (a, b, c))):
            return c if math.isfinite(a) and math.isfinite(b) else a * b + c
        total = Fraction(a) * Fraction(b) + Fraction(c)
        if abs(total) >= 2**1024 - 2**970:
            return math.inf if total > 0 else -math.inf
        if not total:
            return a * b + c
        near = float(total)
        # Rounding to odd keeps a second rounding, to float32, from being a double one.
        is_even = narrow and near != total and not np.float64(near).view(np.int64) % 2
        return math.nextafter(near, math.inf if total > near else -math.inf) if is_even else near

    return np.vectorize(exact, [float])(*(x.astype(float) for x in (a, b, c)))


def _sign(a: np.ndarray) -> np.ndarray:
    return np.where(a == 0, a, np.sign(a))


def _round_away(a: np.ndarray) -> np.ndarray:
    whole = np.trunc(a)
    return np.where(np.abs(a - whole) >= 0.5, whole + np.sign(a), whole)


def _shift(kind: str, left: bool, a: np.ndarray, count: np.ndarray) -> np.ndarray:
    """The count is read as unsigned. One of the width or more shifts everything out."""
    bits, count = 8 * a.itemsize, count.astype(f"u{a.itemsize}")
    value = a.astype(f"{kind}{a.itemsize}")
    within = np.minimum(count, bits - 1).astype(value.dtype)
    shifted = value << within if left else value >> within
    return shifted if kind == "i" else np.where(count < bits, shifted, 0)


def _convert(a: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A float saturates at the ends of an integer type, and NaN becomes 0."""
    if a.dtype.kind != "f" or dtype.kind not in "iu":
        return a.astype(dtype)
    least, most = (np.array(end, dtype) for end in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    inside = np.where(np.isnan(a), 0, a).astype(dtype)
    return np.where(a >= float(most), most, np.where(a <= float(least), least, inside))


def _elementary(meaning: Callable[..., np.ndarray], arity: int = 1) -> Operation:
    """Its meaning is computed in float64, so that a float32 result is correctly rounded."""
    return Operation(arity, "f", lambda *args: meaning(*map(np.float64, args)), cost=20)


_NUMBERS, _WHOLE, _ALL = "fiu", "iu", "fiub"

OPERATIONS: dict[str, Operation] = {
    "add": Operation(2, _NUMBERS, np.add),
    "sub": Operation(2, _NUMBERS, np.subtract),
    "mul": Operation(2, _NUMBERS, np.multiply),
    "div": Operation(2, _NUMBERS, _quotient, cost=6),
    "rem": Operation(2, _NUMBERS, _remainder, cost=20),
    "fma": Operation(3, "f", _fused),
    "neg": Operation(1, _NUMBERS, np.negative),
    "abs": Operation(1, "fi", np.abs),
    "sign": Operation(1, _NUMBERS, _sign),
    "max": Operation(2, _NUMBERS, _maximum),
    "min": Operation(2, _NUMBERS, _minimum),
    "floor": Operation(1, "f", np.floor),
    "ceil": Operation(1, "f", np.ceil),
    "round": Operation(1, "f", _round_away),
    "round_even": Operation(1, "f", np.rint),
    "sqrt": Operation(1, "f", np.sqrt, cost=8),
    "eq": Operation(2, _ALL, np.equal, "bool"),
    "ne": Operation(2, _ALL, np.not_equal, "bool"),
    "lt": Operation(2, _ALL, np.less, "bool"),
    "le": Operation(2, _ALL, np.less_equal, "bool"),
    "select": Operation(3, _ALL, np.where),
    "and": Operation(2, "iub", np.bitwise_and),
    "or": Operation(2, "iub", np.bitwise_or),
    "xor": Operation(2, "iub", np.bitwise_xor),
    "not": Operation(1, "iub", np.invert),
    "shift_left": Operation(2, _WHOLE, functools.partial(_shift, "u", True)),
    "shift_right_logical": Operation(2, _WHOLE, functools.partial(_shift, "u", False)),
    "shift_right_arithmetic": Operation(2, _WHOLE, functools.partial(_shift, "i", False)),
    "convert": Operation(1, _ALL, _convert, "any"),
    "bitcast": Operation(1, _NUMBERS, lambda a, dtype: a.view(dtype), "any"),
    **{
        name: _elementary(getattr(np, name))
        for name in "exp expm1 log log1p cbrt sin cos tan asin acos atan".split()  # noqa: SIM905
    },
    **{
        name: _elementary(getattr(np, name))
        for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
    },
    "erf": _elementary(np.vectorize(math.erf, "d")),
    "erfc": _elementary(np.vectorize(math.erfc, "d")),
    "atan2": _elementary(np.atan2, 2),
    "pow": _elementary(np.power, 2),
}

ASSOCIATIVE = ("add", "mul", "max", "min", "and", "or", "xor")
"""The operations with which an array can be reduced, or scattered into."""


def evaluated(name: str, args: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The result of an operation, which has the type `dtype`."""
    operation, args = OPERATIONS[name], [np.asarray(arg) for arg in args]
    with np.errstate(all="ignore"):
        result = operation.meaning(*args, *[dtype] * (operation.result == "any"))
        return np.asarray(result).astype(dtype, copy=False)


def identity(name: str, dtype: np.dtype) -> np.ndarray:
    """The neutral element of an associative operation."""
    if name == "and":
        return np.asarray(~np.zeros((), dtype))
    if name not in ("max", "min"):
        return np.array(name == "mul", dtype)
    ends = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(ends[name == "min"], dtype)
