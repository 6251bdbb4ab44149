"""The C back end: the scalar form as C99 statements in float32, with no heap and only libm.

A scalar is a local variable, and a whole array a local array that loops fill.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from . import layout
from .graph import Node, in_order
from .lower import ELEMENTWISE, product_labels
from .xla import Evaluator

_INFIX = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_INFIX |= {"xor": "^", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_LIBM = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor
    log log1p nextafter pow sin sinh sqrt tan tanh""".split()  # noqa: SIM905
_FORMS = {name: "{0} " + sign + " {1}" for name, sign in _INFIX.items()}
_FORMS |= {
    "neg": "-{0}",
    "square": "{0} * {0}",
    "copy": "{0}",
    "stop_gradient": "{0}",
    "rsqrt": "1.0f / sqrtf({0})",
    "logistic": "1.0f / (1.0f + expf(-{0}))",
    "is_finite": "isfinite({0}) != 0",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "clamp": "{1} < {0} ? {0} : {1} > {2} ? {2} : {1}",
    "max": "{0} < {1} ? {1} : {0}",
    "min": "{0} > {1} ? {1} : {0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "rem": "{0} % {1}",
    "not": "~{0}",
}
# These pass NaN on, as XLA does and fmaxf does not, so that a fault is noticed.
_FLOAT_FORMS = {
    "max": "({0} < {1} || isnan({1})) ? {1} : {0}",
    "min": "({0} > {1} || isnan({1})) ? {1} : {0}",
    "abs": "fabsf({0})",
    "rem": "fmodf({0}, {1})",
}
# Signed overflow is undefined in C, and a counter does overflow in the end.
_INTEGER_FORMS = {
    name: f"(int32_t)((uint32_t){{0}} {_INFIX[name]} (uint32_t){{1}})"
    for name in ("add", "sub", "mul")
}
_REDUCTIONS = {"sum": ("add", 0), "prod": ("mul", 1), "max": ("max", -math.inf)}
_REDUCTIONS |= {"min": ("min", math.inf), "and": ("and", 1), "or": ("or", 0)}


def c_type(dtype: Any) -> str:
    names = {"float32": "float", "int32": "int32_t", "bool": "uint8_t"}
    if str(dtype) not in names:
        raise InputError(f"The policy computes with {dtype}, which cannot be exported to C.")
    return names[str(dtype)]


def literal(value: Any, dtype: Any) -> str:
    if c_type(dtype) != "float":
        text = str(int(np.clip(value, -(2**31) + 1, 2**31 - 1)))
    elif np.isfinite(value):
        text = np.format_float_scientific(np.float32(value), trim="0") + "f"
    else:
        text = "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"({text})" if text.startswith("-") else text


def table(name: str, array: np.ndarray) -> str:
    """The definition of a constant array."""
    items = [literal(value, array.dtype).strip("()") for value in array.flat]
    rows = ",\n    ".join(", ".join(items[i : i + 6]) for i in range(0, len(items), 6))
    return f"static const {c_type(array.dtype)} {name}[{array.size}] = {{\n    {rows}\n}};"


def _unsupported(name: str) -> InputError:
    return InputError(
        f"The policy uses the operation `{name}`, which cannot be exported to C. Write that part "
        "with arithmetic, matrix products, sums, fixed indices and jnp.where."
    )


def _expression(name: str, params: Any, args: Sequence[str], given: Any, result: Any) -> str:
    """An elementwise operation whose first operand has the type `given`."""
    if name == "select_n":
        cases = (f"{args[0]} == {i} ? {case} : " for i, case in enumerate(args[1:-1]))
        return "".join(cases) + args[-1]
    if name == "convert_element_type":
        return f"{args[0]} != 0" if result == np.bool_ else f"({c_type(result)}){args[0]}"
    if name == "integer_pow":
        power = " * ".join([args[0]] * abs(params["y"])) or "1"
        return power if params["y"] >= 0 else f"1.0f / ({power})"
    if name == "round":
        return f"{'rintf' if params['rounding_method'] else 'roundf'}({args[0]})"
    if name in _LIBM:
        return f"{name}f({', '.join(args)})"
    special = {"float": _FLOAT_FORMS, "int32_t": _INTEGER_FORMS, "uint8_t": {"not": "!{0}"}}
    return special[c_type(given)].get(name, _FORMS[name]).format(*args)


def _index(labels: Sequence[str], sizes: dict[str, int]) -> str:
    """The flat index of an array whose axes run over these loop variables."""
    strides = [math.prod(sizes[k] for k in labels[i + 1 :]) for i in range(len(labels))]
    terms = [k if s == 1 else f"{s} * {k}" for k, s in zip(labels, strides, strict=True)]
    return " + ".join(terms) or "0"


class Writer:
    """Writes function bodies that share one set of constant arrays."""

    def __init__(self) -> None:
        self._tables: dict[Any, tuple[str, np.ndarray]] = {}
        self._shared = Evaluator(1)

    def constants(self, code: str) -> list[str]:
        """The definitions of the constant arrays that `code` uses."""
        used = set(re.findall(r"\bc\d+\b", code))
        return [table(name, array) for name, array in self._tables.values() if name in used]

    def body(self, inputs: dict[Node, str], outputs: Sequence[tuple[str, Node]]) -> list[str]:
        """Statements that compute each node of `outputs` into the array of that name.

        `inputs` gives the C expression for a scalar input, and the array's name for a whole one.
        """
        self._names, self._lines = dict(inputs), []
        for node in in_order((node for _, node in outputs), self._is_free):
            if node.kind == "loop":
                raise _unsupported("scan")
            self._define(node)
        for target, node in outputs:
            self._each(node.shape, lambda at, t=target, n=node: f"{t}[{at}] = {self._at(n, at)};")
        return self._lines

    def _is_free(self, node: Node) -> bool:
        return not node.level or node in self._names

    def _table(self, array: np.ndarray) -> str:
        key = (array.dtype, array.tobytes())
        return self._tables.setdefault(key, (f"c{len(self._tables)}", array))[0]

    def _at(self, node: Node, index: str) -> str:
        if node.level:
            return f"{self._names[node]}[{index}]" if node.shape else self._names[node]
        value = self._shared.value(node)
        if np.all(value == value.flat[0]):
            return literal(value.flat[0], node.dtype)
        return f"{self._table(value)}[{index}]"

    def _loops(self, sizes: dict[str, int], statement: str) -> None:
        for depth, (label, size) in enumerate(sizes.items()):
            self._lines.append(
                "    " * depth + f"for (int {label} = 0; {label} < {size}; ++{label})"
            )
        self._lines.append("    " * len(sizes) + statement)

    def _each(self, shape: tuple[int, ...], statement: Any) -> None:
        size = math.prod(shape)
        if size:
            self._loops({"i": size} if size > 1 else {}, statement("i" if size > 1 else "0"))

    def _define(self, node: Node) -> None:
        name = self._names[node] = f"v{len(self._names)}"
        if node.dtype is None:  # Several results: each is defined where it is picked.
            if layout.data_arguments(node.data.primitive.name, len(node.args)) is None:
                raise _unsupported(node.data.primitive.name)
            return
        kind = c_type(node.dtype)
        if node.kind == "pack":
            parts = ", ".join(self._at(arg, "0") for arg in node.args)
            self._lines.append(f"const {kind} {name}[{node.size}] = {{{parts}}};")
        elif node.kind == "element":
            self._lines.append(f"const {kind} {name} = {self._at(node.args[0], str(node.data))};")
        elif node.kind == "apply" and node.data.primitive.name in ELEMENTWISE and not node.shape:
            self._lines.append(f"const {kind} {name} = {self._elementwise(node, {})};")
        elif node.size:
            self._lines.append(f"{kind} {name}{f'[{node.size}]' * bool(node.shape)};")
            self._fill(node)

    def _elementwise(self, node: Node, sizes: dict[str, int]) -> str:
        args = []
        for arg in node.args:
            labels = [k for k, size in zip(sizes, arg.shape, strict=False) if size == sizes[k]]
            args.append(self._at(arg, _index(labels, sizes)))
        name, params = node.data.primitive.name, node.data.params
        return _expression(name, params, args, node.args[0].dtype, node.dtype)

    def _fill(self, node: Node) -> None:
        source = node.args[0] if node.kind == "result" else node
        name = source.data.primitive.name
        if name in ELEMENTWISE:
            sizes = {f"i{axis}": size for axis, size in enumerate(node.shape)}
            target = self._at(node, _index(list(sizes), sizes))
            self._loops(sizes, f"{target} = {self._elementwise(node, sizes)};")
        elif name == "dot_general":
            self._product(node)
        elif name.removeprefix("reduce_") in _REDUCTIONS:
            self._reduce(node, *_REDUCTIONS[name.removeprefix("reduce_")])
        else:
            self._move(node, source)

    def _start(self, node: Node, value: Any) -> None:
        self._each(node.shape, lambda at: f"{self._at(node, at)} = {literal(value, node.dtype)};")

    def _product(self, node: Node) -> None:
        *labels, kept = product_labels(node)
        extents = {
            k: size
            for own, arg in zip(labels, node.args, strict=True)
            for k, size in zip(own, arg.shape, strict=True)
        }
        # The sum runs outermost, so the inner loop's steps are independent and can be vectorised.
        sizes = {k: extents[k] for k in sorted(extents, key=lambda k: k in kept)}
        factors = []
        for own, arg in zip(labels, node.args, strict=True):
            if arg.level:
                factors.append(self._at(arg, _index(own, sizes)))
            else:
                order = [k for k in sizes if k in own]
                value = self._shared.value(arg).transpose([own.index(k) for k in order])
                factors.append(f"{self._table(value)}[{_index(order, sizes)}]")
        self._start(node, 0)
        self._loops(sizes, f"{self._at(node, _index(kept, sizes))} += {' * '.join(factors)};")

    def _reduce(self, node: Node, operation: str, start: float) -> None:
        sizes = {f"i{axis}": size for axis, size in enumerate(node.args[0].shape)}
        kept = [k for axis, k in enumerate(sizes) if axis not in node.data.params["axes"]]
        args = [
            self._at(node, _index(kept, sizes)),
            self._at(node.args[0], _index(list(sizes), sizes)),
        ]
        self._start(node, start)
        self._loops(
            sizes, f"{args[0]} = {_expression(operation, {}, args, node.dtype, node.dtype)};"
        )

    def _move(self, node: Node, source: Node) -> None:
        name = source.data.primitive.name
        moved = layout.data_arguments(name, len(source.args))
        if moved is None or any(a.level for i, a in enumerate(source.args) if i not in moved):
            raise _unsupported(name)
        values = [None if i in moved else self._shared.value(a) for i, a in enumerate(source.args)]
        origins = layout.origins(source.data, source.args, values)
        origin = origins[node.data if node.kind == "result" else 0].ravel()
        if (origin < 0).any():
            raise _unsupported(f"{name} out of range")
        for i in moved:
            arg = source.args[i]
            (places,) = np.nonzero((origin >= 0) & (origin < arg.size))
            if len(places):
                target, value = (
                    self._at(n, self._path(p)) for n, p in ((node, places), (arg, origin[places]))
                )
                self._loops({"i": len(places)}, f"{target} = {value};")
            elif arg.level and arg.size:
                self._lines.append(f"(void){self._names[arg]};")
            origin = origin - arg.size

    def _path(self, indices: np.ndarray) -> str:
        """The i-th of these indices: by a formula if they are evenly spaced, else by a table."""
        steps = set(np.diff(indices).tolist()) or {0}
        if len(steps) == 1:
            return f"{indices[0]} + ({steps.pop()}) * i"
        return f"{self._table(indices.astype(np.int32))}[i]"
