"""The text of one function in LLVM's intermediate representation.

It is written as strings. llvmlite's own builder makes an object of each instruction, and takes
longer to do so than LLVM takes to compile them.
"""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...operations import BOOL

LONG = np.dtype(np.int64)
"""The type of counters and offsets."""

_TYPES = {np.dtype(np.float32): "float", np.dtype(np.float64): "double", BOOL: "i1"}
_TYPES |= {np.dtype(f"{kind}{size}"): f"i{8 * size}" for kind in "iu" for size in (1, 2, 4, 8)}


def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    return _TYPES[dtype] if lanes == 1 else f"<{lanes} x {_TYPES[dtype]}>"


class Value(NamedTuple):
    """A scalar, or a vector of `lanes`. `known` is a constant's number."""

    text: str
    dtype: np.dtype
    lanes: int = 1
    known: float | None = None

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Index = Value | int
Values = Sequence[Value]


def constant(number: float | np.ndarray, dtype: np.dtype) -> Value:
    exact = np.asarray(number).astype(dtype)
    if dtype.kind == "f":
        text = "0x" + struct.pack(">d", float(exact)).hex()
    else:
        text = str(bool(exact)).lower() if dtype == BOOL else str(exact.view(f"i{dtype.itemsize}"))
    return Value(text, dtype, 1, exact.item())


def long(index: Index) -> Value:
    return Value(str(index), LONG, 1, index) if isinstance(index, int) else index


def lane_numbers(numbers: Sequence[int], kind: str = "i32") -> str:
    """A constant vector of integers."""
    return f"<{', '.join(f'{kind} {number}' for number in numbers)}>"


class Code:
    """Instructions, in order. An equal one that is already in scope is reused."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        """What the module must hold for this function, by name."""
        self.open_loops: list[list[int]] = []
        """The first and last lines of the loops that are being written, outermost first."""
        self._known: dict[str, str] = {}
        self._count, self._block = 0, "entry"

    def name(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def pure(self, text: str) -> str:
        if (name := self._known.get(text)) is None:
            name = self._known[text] = self.impure(text)
        return name

    def impure(self, text: str) -> str:
        self._count += 1
        self.lines.append(f"%v{self._count} = {text}")
        return f"%v{self._count}"

    def value(self, text: str, dtype: np.dtype, lanes: int) -> Value:
        return Value(self.pure(text), dtype, lanes)

    def spread(self, value: Value, lanes: int) -> Value:
        """The value in each of the lanes."""
        if value.lanes == lanes:
            return value
        if value.known is not None:
            return Value(f"splat ({value})", value.dtype, lanes, value.known)
        kind = type_of(value.dtype, lanes)
        first = self.pure(f"insertelement {kind} poison, {value}, i64 0")
        text = f"shufflevector {kind} {first}, {kind} poison, <{lanes} x i32> zeroinitializer"
        return self.value(text, value.dtype, lanes)

    def alike(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.spread(value, lanes) for value in values]

    def binary(self, instruction: str, a: Value, b: Value, dtype: np.dtype | None = None) -> Value:
        if a.lanes != b.lanes:
            a, b = self.alike(a, b)
        return self.value(f"{instruction} {a}, {b.text}", dtype or a.dtype, a.lanes)

    def cast(self, instruction: str, value: Value, dtype: np.dtype) -> Value:
        text = f"{instruction} {value} to {type_of(dtype, value.lanes)}"
        return self.value(text, dtype, value.lanes)

    def intrinsic(
        self, name: str, *args: Value, dtype: np.dtype | None = None, more: str = ""
    ) -> Value:
        args, dtype = tuple(self.alike(*args)), dtype or args[0].dtype
        kind = type_of(dtype, args[0].lanes)
        text = f"call {kind} @llvm.{name}({', '.join(map(str, args))}{more})"
        return self.value(text, dtype, args[0].lanes)

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        condition, yes, no = self.alike(condition, yes, no)
        return self.value(f"select {condition}, {yes}, {no}", yes.dtype, yes.lanes)

    def across(self, operation: str, value: Value) -> Value:
        """The lanes, combined by "or", "and" or "fadd"."""
        if value.lanes == 1:
            return value
        flags, start = (
            ("reassoc ", f"{type_of(value.dtype)} -0.0, ") if operation == "fadd" else ("", "")
        )
        text = f"call {flags}{type_of(value.dtype)} @llvm.vector.reduce.{operation}({start}{value})"
        return self.value(text, value.dtype, 1)

    def times(self, index: Index, factor: int, plus: Index = 0) -> Index:
        """`index * factor + plus`, for offsets."""
        if isinstance(index, int) and isinstance(plus, int):
            return index * factor + plus
        scaled = long(index) if factor == 1 else self.binary("mul nsw", long(index), long(factor))
        return scaled if plus == 0 else self.binary("add nsw", scaled, long(plus))

    def label(self, name: str) -> None:
        self.lines.append(f"{name}:")
        self._block = name

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """What is computed inside may not have run, for the code that follows."""
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    def repeat(
        self, goes_on: Callable[[Values], Value], step: Callable[[Values], Values], start: Values
    ) -> list[Value]:
        """`while goes_on(carried): carried = step(carried)`. The start sets each one's lanes."""
        head, before = self.name("loop"), self._block
        carried = [Value(self.name(), value.dtype, value.lanes) for value in start]
        self.lines.append(f"br label %{head}")
        self.label(head)
        place = len(self.lines)
        self.lines.append("")
        self.open_loops.append(span := [place, place])
        self.lines.append(f"br {goes_on(carried)}, label %{head}.body, label %{head}.end")
        self.label(f"{head}.body")
        with self._scope():
            after = [self.spread(a, b.lanes) for a, b in zip(step(carried), start, strict=True)]
        self.lines[place] = "\n".join(
            f"{now.text} = phi {now.type} [{first.text}, %{before}], [{new.text}, %{self._block}]"
            for now, first, new in zip(carried, start, after, strict=True)
        )
        self.lines.append(f"br label %{head}")
        span[1] = len(self.lines)
        self.open_loops.pop()
        self.label(f"{head}.end")
        return carried

    def loop(
        self, count: Index, step: Callable[[Index, Values], Values | None], start: Values = ()
    ) -> list[Value]:
        """`for i in range(count): carried = step(i, carried)`."""
        if count == 1:
            return list(step(0, start) or ())

        def counted(carried: Values) -> Values:
            after = step(carried[0], carried[1:]) or ()
            return [self.binary("add nuw nsw", carried[0], long(1)), *after]

        def goes_on(carried: Values) -> Value:
            return self.binary("icmp slt", carried[0], long(count), BOOL)

        return self.repeat(goes_on, counted, [long(0), *start])[1:]

    def when(
        self, condition: Value, then: Callable[[], Values], otherwise: Values, rare: bool = False
    ) -> list[Value]:
        """`then() if condition else otherwise`, for a scalar condition."""
        name, before = self.name("if"), self._block
        weights = ', !prof !{!"branch_weights", i32 1, i32 100000}' * rare
        self.lines.append(f"br {condition}, label %{name}, label %{name}.end{weights}")
        self.label(name)
        with self._scope():
            found = [self.spread(a, b.lanes) for a, b in zip(then(), otherwise, strict=True)]
        self.lines.append(f"br label %{name}.end")
        last = self._block
        self.label(f"{name}.end")
        phis = (
            f"phi {b.type} [{a.text}, %{last}], [{b.text}, %{before}]"
            for a, b in zip(found, otherwise, strict=True)
        )
        return [
            Value(self.impure(p), b.dtype, b.lanes) for p, b in zip(phis, otherwise, strict=True)
        ]

    def function(self, head: str, prologue: Sequence[str] = ()) -> str:
        """The definition. `head` is its name and parameters."""
        start = [f"define {head} #0 {{", "entry:", *prologue]
        return "\n".join([*start, *self.lines, "}"])
