"""C99 for each type and each of `OPERATIONS`, with its meaning at every edge value.

No expression has undefined behaviour, and none assumes that `int` has more than 16 bits.
"""

import importlib.resources
import re
from collections.abc import Sequence

import numpy as np

from ....errors import InputError
from ...operations import OPERATIONS

PAIR = "pair"
"""The C type of a double-word number: two floats, `hi` and `lo`."""

# Signal processors whose bytes have 16 bits lack the exact 8-bit types.
_TYPES = {"float32": "float", "bool": "uint_least8_t", "int8": "int_least8_t"}
_TYPES |= {"uint8": "uint_least8_t"} | {n: f"{n}_t" for n in ("int16", "uint16", "int32", "uint32")}

_SOURCE = (
    importlib.resources.files("dcontrol.compiler.backends.c")
    .joinpath("library.c")
    .read_text("utf-8")
)
_LIBRARY = {
    re.findall(r"^static .*?(\w+)\(", definition, re.MULTILINE)[0]: definition
    for definition in _SOURCE.strip().split("\n\n")[1:]
}


def _call(function: str, name: str) -> str:
    return f"{function}({', '.join(f'{{{i}}}' for i in range(OPERATIONS[name].arity))})"


def _in_library(prefix: str) -> dict[str, str]:
    return {name: _call(prefix + name, name) for name in OPERATIONS if prefix + name in _LIBRARY}


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
_SELECT = "{0} ? {1} : {2}"

# An operation is the function of that name in libm, unless it has another form here.
_FLOAT = {name: _call(name + "f", name) for name in OPERATIONS} | _in_library("float_")
_FLOAT |= {name: f"{{0}} {sign} {{1}}" for name, sign in (_COMPARISONS | _ARITHMETIC).items()}
_FLOAT |= {
    "div": "{0} / {1}",
    "rem": "fmodf({0}, {1})",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "sign": "{0} > 0 ? 1.0f : {0} < 0 ? -1.0f : {0}",
}

# Signed overflow is undefined in C, so these compute in uint32_t, and the result is then wrapped.
_MODULAR = _ARITHMETIC | {"and": "&", "or": "|", "xor": "^"}
_INTEGER = {name: f"(uint32_t){{0}} {sign} (uint32_t){{1}}" for name, sign in _MODULAR.items()}
_INTEGER |= {name: f"{{kind}}_compare({{0}}, {{1}}) {s} 0" for name, s in _COMPARISONS.items()}
_INTEGER |= {
    "div": "{kind}_div({0}, {1})",
    "rem": "{kind}_rem({0}, {1})",
    "neg": "0 - (uint32_t){0}",
    "abs": "int_compare({0}, 0) < 0 ? 0 - (uint32_t){0} : (uint32_t){0}",
    "sign": "{kind}_compare({0}, 0)",
    "max": "{kind}_compare({0}, {1}) > 0 ? (uint32_t){0} : (uint32_t){1}",
    "min": "{kind}_compare({0}, {1}) < 0 ? (uint32_t){0} : (uint32_t){1}",
    "not": "~(uint32_t){0}",
    "shift_left": "shift_left((uint32_t){0}, (uint32_t){1})",
    "shift_right_logical": "shift_right({as_unsigned}, (uint32_t){1})",
    "shift_right_arithmetic": "shift_right_signed({as_signed}, (uint32_t){1})",
}
_BOOLEAN = _INTEGER | {"not": "!{0}"}

_PAIR = _in_library("pair_") | {"sub": "pair_add({0}, pair_neg({1}))", "select": _SELECT}

PAIR_OPERATIONS = frozenset(_PAIR)


def unsupported(what: str) -> InputError:
    """`what` is worded as the message of `Unsupported` is."""
    return InputError(
        f"The policy uses {what}, which cannot be exported to C. Write that part "
        "with arithmetic, matrix products, sums, indexing and jnp.where."
    )


def c_type(dtype: np.dtype) -> str:
    if str(dtype) not in _TYPES:
        raise InputError(f"The policy computes with {dtype}, which cannot be exported to C.")
    return _TYPES[str(dtype)]


def literal(value: float | np.generic, dtype: np.dtype) -> str:
    """A number as an operand."""
    if c_type(dtype) != "float":
        # 2147483648 has no 32-bit signed type, so neither has its negative.
        text = "-2147483647 - 1" if int(value) == -(2**31) else str(int(value))
        text += "u" * (dtype == np.uint32)
    elif np.isfinite(value):
        text = np.format_float_scientific(np.float32(value), trim="0") + "f"
    else:
        text = "-" * (float(value) < 0) + ("(float)NAN" if np.isnan(value) else "(float)INFINITY")
    return f"({text})" if text.startswith("-") else text


def table(name: str, array: np.ndarray) -> str:
    """The definition of a constant array."""
    items = [re.sub(r"^\((-.*)\)$", r"\1", literal(value, array.dtype)) for value in array.flat]
    rows = ",\n    ".join(", ".join(items[i : i + 6]) for i in range(0, len(items), 6))
    return f"static const {c_type(array.dtype)} {name}[{array.size}] = {{\n    {rows}\n}};"


def _wrapped(value: str, dtype: np.dtype) -> str:
    """An integer, reduced modulo the range of `dtype`."""
    if dtype == np.int8:
        value = f"(int)(((uint32_t)({value}) & 255) ^ 128) - 128"
    elif dtype == np.uint8:
        value = f"(uint32_t)({value}) & 255"
    return f"({c_type(dtype)})({value})"


def _converted(value: str, given: np.dtype, result: np.dtype) -> str:
    if result.kind == "b":
        return f"{value} != 0"
    if result.kind == "f":
        return f"(float){value}"
    if given.kind != "f":
        return _wrapped(value, result)
    least, most = (literal(end, result) for end in (np.iinfo(result).min, np.iinfo(result).max))
    if result.kind == "u":
        return _wrapped(f"float_to_unsigned({value}, {most})", result)
    return _wrapped(f"float_to_int({value}, {least}, {most})", result)


def _reinterpreted(value: str, given: np.dtype, result: np.dtype) -> str:
    bits = f"float_bits({value})" if given.kind == "f" else f"(uint32_t){value}"
    return f"bits_float({bits})" if result.kind == "f" else _wrapped(bits, result)


def expression(name: str, args: Sequence[str], given: np.dtype, result: np.dtype) -> str:
    """One of `OPERATIONS`, whose last operand has the type `given`."""
    if name == "select":
        return _SELECT.format(*args)
    if OPERATIONS[name].result == "any":
        return {"convert": _converted, "bitcast": _reinterpreted}[name](args[0], given, result)
    if given.kind == "f":
        return _FLOAT[name].format(*args)
    form = (_BOOLEAN if given.kind == "b" else _INTEGER)[name].format(
        *args,
        kind="unsigned" if given.kind == "u" else "int",
        as_signed=_wrapped(args[0], np.dtype(f"i{given.itemsize}")),
        as_unsigned=_wrapped(args[0], np.dtype(f"u{given.itemsize}")),
    )
    return _wrapped(form, result)


def pair_expression(name: str, args: Sequence[str]) -> str:
    """One of `PAIR_OPERATIONS`, with every float among its operands as a pair."""
    return _PAIR[name].format(*args)


def library(code: str) -> list[str]:
    """The definitions of the functions in `library.c` that `code` needs."""
    needed: list[str] = []
    called = set(re.findall(r"(\w+)\(", code))
    for name, definition in reversed(_LIBRARY.items()):
        if name in called:
            needed.insert(0, definition)
            called.update(re.findall(r"(\w+)\(", definition))
    return needed
