"""Matrices held as an unrounded sum of two, for residuals that cancel almost entirely."""

import math
from typing import NamedTuple

import numpy as np

from ...runtime.arrays import Array
from ..dense import largest, module, product


class DoubleWord(NamedTuple):
    high: Array
    low: Array

    @property
    def T(self) -> "DoubleWord":
        return DoubleWord(self.high.T, self.low.T)

    @property
    def rounded(self) -> Array:
        return self.high + self.low


def _extended(a: Array | DoubleWord) -> DoubleWord:
    return a if isinstance(a, DoubleWord) else DoubleWord(a, module(a).zeros_like(a))


def total(*terms: Array | DoubleWord) -> DoubleWord:
    """The sum, keeping what each addition rounds off (Knuth's two-sum)."""
    high, low = _extended(terms[0])
    for term in map(_extended, terms[1:]):
        rounded = high + term.high
        kept = rounded - high
        high, low = rounded, low + term.low + ((high - (rounded - kept)) + (term.high - kept))
    return DoubleWord(high, low)


def _leading(a: Array, axis: int, bits: int) -> Array:
    xp = module(a)
    exponent = xp.frexp(xp.expand_dims(largest(a, axis), axis))[1]
    unit = xp.ldexp(xp.ones_like(exponent, a.dtype), xp.maximum(exponent - bits, -100))
    return xp.round(a / unit) * unit


def times(a: Array | DoubleWord, b: Array | DoubleWord) -> DoubleWord:
    """The product, split so that that of the leading bits is exact (Ozaki and others, 2012)."""
    a, b = _extended(a), _extended(b)
    bits = (np.finfo(a.high.dtype).nmant - math.ceil(math.log2(len(b.high)))) // 2
    left, right = _leading(a.high, 1, bits), _leading(b.high, 0, bits)
    low = product(left, (b.high - right) + b.low) + product((a.high - left) + a.low, b.rounded)
    return DoubleWord(product(left, right), low)
