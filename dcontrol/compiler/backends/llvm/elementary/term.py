"""Values with Python's operators, so that a formula reads as one. Each operator is one instruction.

Nothing here is marked `contract`: a product is fused with a sum only where `fma` says so. The
results are therefore the same on every processor, and for any number of lanes.
"""

import functools
from typing import TypeAlias

import numpy as np

from ....operations import BOOL
from ..code import Code, Value, constant
from .coefficients import Coefficients

Operand: TypeAlias = "Term | float"

_LONGEST_CHAIN = 5
"""A polynomial with more coefficients is split in two, which costs one more product."""


@functools.cache
def _constant(number: float, dtype: np.dtype) -> Value:
    return constant(number, dtype)


class Term:
    """A value, and the code to which operations on it are added. A number takes its type."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self.value = code, value

    @property
    def info(self) -> np.finfo:
        return np.finfo(self.value.dtype)

    def by_type(self, single: float, double: float) -> float:
        return single if self.value.dtype.itemsize == 4 else double

    def like(self, other: Operand) -> "Term":
        if isinstance(other, Term):
            return other
        return Term(self.code, _constant(other, self.value.dtype))

    def _binary(self, instruction: str, other: Operand, dtype: np.dtype | None = None) -> "Term":
        value = self.code.binary(instruction, self.value, self.like(other).value, dtype)
        return Term(self.code, value)

    def _arithmetic(self, name: str, other: Operand) -> "Term":
        return self._binary("f" * (self.value.dtype.kind == "f") + name, other)

    def __add__(self, other: Operand) -> "Term":
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> "Term":
        return self._arithmetic("sub", other)

    def __rsub__(self, other: float) -> "Term":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Term":
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> "Term":
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> "Term":
        return self.like(other) / self

    def __neg__(self) -> "Term":
        value = self.value
        return Term(self.code, self.code.value(f"fneg {value}", value.dtype, value.lanes))

    def __abs__(self) -> "Term":
        return self.call("fabs")

    def __and__(self, other: Operand) -> "Term":
        return self._binary("and", other)

    def __or__(self, other: Operand) -> "Term":
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> "Term":
        return self._binary("xor", other)

    def __lshift__(self, count: int) -> "Term":
        return self._binary("shl", count)

    def __rshift__(self, count: int) -> "Term":
        return self._binary("lshr", count)

    def __lt__(self, other: Operand) -> "Term":
        return self._binary("fcmp olt", other, BOOL)

    def __gt__(self, other: Operand) -> "Term":
        return self._binary("fcmp ogt", other, BOOL)

    def equals(self, other: Operand) -> "Term":
        return self._binary("fcmp oeq" if self.value.dtype.kind == "f" else "icmp eq", other, BOOL)

    def call(self, intrinsic: str, *others: Operand) -> "Term":
        values = (self.like(other).value for other in others)
        return Term(self.code, self.code.intrinsic(intrinsic, self.value, *values))

    def fma(self, factor: Operand, addend: Operand) -> "Term":
        """`self * factor + addend`, rounded once."""
        return self.call("fma", factor, addend)

    def unless(self, condition: "Term", other: Operand) -> "Term":
        chosen = self.code.select(condition.value, self.like(other).value, self.value)
        return Term(self.code, chosen)

    def at_most(self, bound: float) -> "Term":
        """A NaN stays one."""
        return self.unless(self > bound, bound)

    def clamped(self, low: float, high: float) -> "Term":
        """A NaN stays one."""
        return self.unless(self < low, low).at_most(high)

    def bits(self) -> "Term":
        return self._viewed("i")

    def as_float(self) -> "Term":
        return self._viewed("f")

    def _viewed(self, kind: str) -> "Term":
        dtype = np.dtype(f"{kind}{self.value.dtype.itemsize}")
        return Term(self.code, self.code.cast("bitcast", self.value, dtype))

    def is_negative(self) -> "Term":
        """Whether the sign bit is set, as it is in -0."""
        return self.bits()._binary("icmp slt", 0, BOOL)

    def negated_by(self, integer: "Term", bit: int) -> "Term":
        """Negated where that bit of the integer is set."""
        last = self.info.bits - 1
        return (self.bits() ^ ((integer << (last - bit)) & -(1 << last))).as_float()

    def nearest_multiple(
        self, unit: float, bias: int = 0, scale: float = 1
    ) -> tuple["Term", "Term"]:
        """n scale, for n = round(self / unit), and an integer with the low bits of n + bias.

        Adding a number whose last place is 1 does the rounding. So |n| must be below a quarter of
        2 to the number of significant bits. `scale` is a power of two.
        """
        shift = (1.5 * 2.0**self.info.nmant + bias) * scale
        shifted = self.fma(scale / unit, shift)
        return shifted - shift, shifted.bits()

    def polynomial(self, table: Coefficients) -> "Term":
        """By Horner's rule. A long one is two chains, of its even and its odd powers."""
        coefficients = table[self.value.dtype.itemsize]
        if len(coefficients) <= _LONGEST_CHAIN:
            return self._horner(coefficients)
        square = self * self
        rest = square._horner(coefficients[2::2]).fma(self, square._horner(coefficients[1::2]))
        return rest.fma(self, coefficients[0])  # Last, so that only one rounding is at full size.

    def _horner(self, coefficients: tuple[float, ...]) -> "Term":
        total = self.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total.fma(self, coefficient)
        return total

    def odd_series(self, table: Coefficients, square: "Term | None" = None) -> "Term":
        """x + x³ P(x²). If P(0) is negative, -0 gives -0, for the cube is then taken as +0."""
        square = square or self * self
        falls = table[self.value.dtype.itemsize][0] < 0
        cube = self.fma(square, 0.0) if falls else self * square
        return cube.fma(square.polynomial(table), self)
