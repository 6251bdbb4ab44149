"""Each elementwise operation as instructions, with the meaning that `OPERATIONS` gives it."""

import numpy as np

from ...operations import BOOL
from . import elementary
from .code import Code, Value, constant

# `contract` lets a product and a sum become one fused instruction, as they do in XLA.
_FLOAT = {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv"}
_INTRINSICS = {"abs": "fabs", "round_even": "roundeven"}
_INTRINSICS |= {name: name for name in ("floor", "ceil", "round", "sqrt", "fma")}
_FLOAT_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}
_PLAIN = frozenset({"add", "sub", "mul", "and", "or", "xor"})
_SHIFTS = {"shift_left": "shl", "shift_right_logical": "lshr", "shift_right_arithmetic": "ashr"}


def apply(code: Code, op: str, *args: Value, dtype: np.dtype | None = None) -> Value:
    """`dtype` is for a conversion."""
    if op == "select":
        return code.select(*args)
    if op in ("convert", "bitcast"):
        assert dtype is not None
        if op == "convert":
            return _converted(code, args[0], dtype)
        return code.cast("bitcast", args[0], dtype)
    if op == "sign":
        return _sign(code, args[0])
    return (_on_floats if args[0].dtype.kind == "f" else _on_integers)(code, op, *args)


def _on_floats(code: Code, op: str, *args: Value) -> Value:
    if op in _FLOAT:
        return code.binary(_FLOAT[op], args[0], args[1])
    if op in _FLOAT_TESTS:
        return code.binary(f"fcmp {_FLOAT_TESTS[op]}", args[0], args[1], BOOL)
    if op in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[op], *args)
    if op == "neg":
        return code.value(f"fneg {args[0]}", args[0].dtype, args[0].lanes)
    if op in ("max", "min"):
        return _extreme(code, op, *args)
    return elementary.apply(code, op, *args)


def _extreme(code: Code, op: str, a: Value, b: Value) -> Value:
    """Against a constant that is neither NaN nor zero, one instruction passes a NaN on."""
    a, b = (b, a) if a.known is not None else (a, b)
    if b.known is None or b.known != b.known or b.known == 0:
        return code.intrinsic("maximum" if op == "max" else "minimum", a, b)
    return code.select(code.binary("fcmp ogt" if op == "max" else "fcmp olt", b, a, BOOL), b, a)


def _sign(code: Code, x: Value) -> Value:
    zero, one = constant(0, x.dtype), constant(1, x.dtype)
    result = code.select(apply(code, "lt", zero, x), one, x)
    if x.dtype.kind == "u":
        return result
    return code.select(apply(code, "lt", x, zero), constant(-1, x.dtype), result)


def _on_integers(code: Code, op: str, a: Value, b: Value | None = None) -> Value:
    dtype, sign = a.dtype, "s" if a.dtype.kind == "i" else "u"
    zero, ones = constant(0, dtype), constant(np.invert(np.zeros((), dtype)), dtype)
    if b is None:
        if op == "abs":
            return code.intrinsic("abs", a, more=", i1 false")
        return code.binary("sub", zero, a) if op == "neg" else code.binary("xor", a, ones)
    if op in _PLAIN:
        return code.binary(op, a, b)
    if op in _FLOAT_TESTS:
        return code.binary(f"icmp {op if op in ('eq', 'ne') else sign + op}", a, b, BOOL)
    if op in ("max", "min"):
        return code.intrinsic(sign + op, a, b)
    if op in _SHIFTS:
        last = constant(8 * dtype.itemsize - 1, dtype)
        if b.known is not None and 0 <= b.known < 8 * dtype.itemsize:
            return code.binary(_SHIFTS[op], a, b)
        shifted = code.binary(_SHIFTS[op], a, code.intrinsic("umin", b, last))
        fits = code.binary("icmp ule", b, last, BOOL)
        return shifted if op == "shift_right_arithmetic" else code.select(fits, shifted, zero)
    return _divided(code, op, a, b, ones)


def _divided(code: Code, op: str, a: Value, b: Value, ones: Value) -> Value:
    """The processor would trap on a divisor of 0, and on the least integer over -1."""
    signed = a.dtype.kind == "i"
    instruction = ("s" if signed else "u") + op
    if b.known is not None and b.known > 0:
        return code.binary(instruction, a, b)
    traps = by_zero = apply(code, "eq", b, constant(0, a.dtype))
    if signed:
        least = apply(code, "eq", a, constant(np.iinfo(a.dtype).min, a.dtype))
        traps = code.binary("or", by_zero, code.binary("and", least, apply(code, "eq", b, ones)))
    result = code.binary(instruction, a, code.select(traps, constant(1, a.dtype), b))
    return code.select(by_zero, ones if op == "div" else a, result)


def _converted(code: Code, x: Value, dtype: np.dtype) -> Value:
    given, signed = x.dtype, x.dtype.kind == "i"
    if dtype == BOOL:
        return apply(code, "ne", x, constant(0, given))
    if given.kind == "f":
        if dtype.kind == "f":
            return code.cast("fpext" if dtype.itemsize > given.itemsize else "fptrunc", x, dtype)
        return _saturated(code, x, dtype)
    if dtype.kind == "f":
        return code.cast("sitofp" if signed else "uitofp", x, dtype)
    if given == BOOL or dtype.itemsize > given.itemsize:
        return code.cast("sext" if signed else "zext", x, dtype)
    return code.cast("trunc" if dtype.itemsize < given.itemsize else "bitcast", x, dtype)


def _saturated(code: Code, x: Value, dtype: np.dtype) -> Value:
    """LLVM's own saturating conversion works on one lane at a time."""
    info = np.iinfo(dtype)
    result = code.cast("fptosi" if dtype.kind == "i" else "fptoui", x, dtype)
    for test, end in (("ole", info.min), ("oge", info.max)):
        past = code.binary(f"fcmp {test}", x, constant(float(end), x.dtype), BOOL)
        result = code.select(past, constant(end, dtype), result)
    return code.select(code.binary("fcmp uno", x, x, BOOL), constant(0, dtype), result)
