"""C99 for each type and elementwise operation, with JAX's result at every edge value.

No expression has undefined behaviour, and none assumes that `int` has more than 16 bits.
"""

import importlib.resources
import re
from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import InputError

PAIR = "pair"
"""The C type of a double-word number: two floats, `hi` and `lo`."""

# Signal processors whose bytes have 16 bits lack the exact 8-bit types.
_TYPES = {"float32": "float", "bool": "uint_least8_t", "int8": "int_least8_t"}
_TYPES |= {"uint8": "uint_least8_t"} | {n: f"{n}_t" for n in ("int16", "uint16", "int32", "uint32")}

_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TOTAL_ORDER = {f"{name}_to": _COMPARISONS[name] for name in ("eq", "lt", "le")}
_LIBM = "acos asin atan cbrt ceil cos cosh exp floor log sin sinh sqrt tan tanh".split()  # noqa: SIM905
_OPTIONAL_LIBM = "acosh asinh atanh erf erfc expm1 log1p log2".split()  # noqa: SIM905

_FLOAT = {name: name + "f({0})" for name in _LIBM}
_FLOAT |= {name: f"float_{name}({{0}})" for name in _OPTIONAL_LIBM}
_FLOAT |= {name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()}
_FLOAT |= {name: f"float_rank({{0}}) {s} float_rank({{1}})" for name, s in _TOTAL_ORDER.items()}
_FLOAT |= {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rem": "fmodf({0}, {1})",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "sign": "{0} > 0 ? 1.0f : {0} < 0 ? -1.0f : {0}",
    "max": "float_max({0}, {1})",
    "min": "float_min({0}, {1})",
    "square": "{0} * {0}",
    "integer_pow": "float_power({0}, {y})",
    "pow": "powf({0}, (float){1})",
    "exp2": "powf(2.0f, {0})",
    "rsqrt": "1.0f / sqrtf({0})",
    "logistic": "1.0f / (1.0f + (float)expf(-{0}))",
    "atan2": "atan2f({0}, {1})",
    "fma": "fmaf({0}, {1}, {2})",
    "nextafter": "float_nextafter({0}, {1})",
    "is_finite": "isfinite({0}) != 0",
}

# Signed overflow is undefined in C, so these compute in uint32_t, and the result is then wrapped.
_MODULAR = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INTEGER = {name: f"(uint32_t){{0}} {sign} (uint32_t){{1}}" for name, sign in _MODULAR.items()}
_INTEGER |= {
    name: f"{{kind}}_compare({{0}}, {{1}}) {sign} 0"
    for name, sign in (_COMPARISONS | _TOTAL_ORDER).items()
}
_INTEGER |= {
    "div": "{kind}_div({0}, {1})",
    "rem": "{kind}_rem({0}, {1})",
    "neg": "0 - (uint32_t){0}",
    "abs": "{kind}_compare({0}, 0) < 0 ? 0 - (uint32_t){0} : (uint32_t){0}",
    "sign": "{kind}_compare({0}, 0)",
    "max": "{kind}_compare({0}, {1}) > 0 ? (uint32_t){0} : (uint32_t){1}",
    "min": "{kind}_compare({0}, {1}) < 0 ? (uint32_t){0} : (uint32_t){1}",
    "square": "(uint32_t){0} * (uint32_t){0}",
    "integer_pow": "unsigned_power((uint32_t){0}, {y})",
    "not": "~(uint32_t){0}",
    "shift_left": "shift_left((uint32_t){0}, (uint32_t){1})",
    "shift_right_logical": "shift_right({as_unsigned}, (uint32_t){1})",
    "shift_right_arithmetic": "shift_right_signed({as_signed}, (uint32_t){1})",
}
_BOOLEAN = _INTEGER | {"not": "!{0}", "add": _INTEGER["or"]}

_PAIR = {name: f"pair_{name}({{0}}, {{1}})" for name in ("add", "mul", "div", "rem", "max", "min")}
_PAIR |= {"sub": "pair_add({0}, pair_neg({1}))", "neg": "pair_neg({0})", "abs": "pair_abs({0})"}

OPERATIONS = frozenset(
    {*_FLOAT, *_INTEGER, "select_n", "round", "convert_element_type", "bitcast_convert_type"}
)
PAIR_OPERATIONS = frozenset({*_PAIR, "select_n"})


def unsupported(name: str) -> InputError:
    return InputError(
        f"The policy uses the operation `{name}`, which cannot be exported to C. Write that part "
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
    if given.itemsize != result.itemsize:
        raise unsupported(f"bitcast_convert_type from {given} to {result}")
    bits = f"float_bits({value})" if given.kind == "f" else f"(uint32_t){value}"
    return f"bits_float({bits})" if result.kind == "f" else _wrapped(bits, result)


def _selected(args: Sequence[str], given: np.dtype) -> str:
    """An index that is out of range takes the nearest case."""
    which, *cases = args
    if given.kind == "b" and len(cases) == 2:
        return f"{which} ? {cases[1]} : {cases[0]}"
    kind = "unsigned" if given.kind == "u" else "int"
    tests = (f"{kind}_compare({which}, {i}) <= 0 ? {case} : " for i, case in enumerate(cases[:-1]))
    return "".join(tests) + cases[-1]


def expression(
    name: str, params: Mapping[str, object], args: Sequence[str], given: np.dtype, result: np.dtype
) -> str:
    """One of `OPERATIONS`, whose first operand has the type `given`."""
    if name == "select_n":
        return _selected(args, given)
    if name == "convert_element_type":
        return _converted(args[0], given, result)
    if name == "bitcast_convert_type":
        return _reinterpreted(args[0], given, result)
    if name == "round":
        return f"{'float_round_even' if params['rounding_method'] else 'roundf'}({args[0]})"
    forms = {"f": _FLOAT, "b": _BOOLEAN}.get(given.kind, _INTEGER)
    if name not in forms or result not in (given, np.bool_):
        raise unsupported(f"{name} from {given} to {result}")
    if given.kind == "f":
        return forms[name].format(*args, **params)
    form = forms[name].format(
        *args,
        **params,
        kind="unsigned" if given.kind == "u" else "int",
        as_signed=_wrapped(args[0], np.dtype(f"i{given.itemsize}")),
        as_unsigned=_wrapped(args[0], np.dtype(f"u{given.itemsize}")),
    )
    return _wrapped(form, result)


def pair_expression(name: str, args: Sequence[str], given: np.dtype) -> str:
    """One of `PAIR_OPERATIONS`, with every float among its operands as a pair."""
    return _selected(args, given) if name == "select_n" else _PAIR[name].format(*args)


def library(code: str) -> list[str]:
    """The definitions of the functions in `c_library.c` that `code` needs."""
    text = importlib.resources.files("dcontrol.compiler").joinpath("c_library.c").read_text("utf-8")
    needed: list[str] = []
    called = set(re.findall(r"(\w+)\(", code))
    for definition in reversed(text.strip().split("\n\n")[1:]):
        if re.findall(r"^static .*?(\w+)\(", definition, re.MULTILINE)[0] in called:
            needed.insert(0, definition)
            called.update(re.findall(r"(\w+)\(", definition))
    return needed
