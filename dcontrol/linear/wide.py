"""Matrices held as an unrounded sum of two, for residuals that cancel almost entirely."""

import math
from typing import Any, NamedTuple

import numpy as np

from .dense import fold, module, product


class Wide(NamedTuple):
    high: Any
    low: Any

    @property
    def T(self) -> "Wide":
        return Wide(self.high.T, self.low.T)

    @property
    def rounded(self) -> Any:
        return self.high + self.low


def widen(a: Any) -> Wide:
    return a if isinstance(a, Wide) else Wide(a, module(a).zeros_like(a))


def total(*terms: Any) -> Wide:
    """The sum, keeping what each addition rounds off (Knuth's two-sum)."""
    high, low = widen(terms[0])
    for term in map(widen, terms[1:]):
        rounded = high + term.high
        kept = rounded - high
        high, low = rounded, low + term.low + ((high - (rounded - kept)) + (term.high - kept))
    return Wide(high, low)


def _leading(a: Any, axis: int, bits: int) -> Any:
    xp = module(a)
    exponent = xp.frexp(xp.expand_dims(fold("maximum", abs(a), axis), axis))[1]
    unit = xp.ldexp(xp.ones_like(exponent, a.dtype), xp.maximum(exponent - bits, -100))
    return xp.round(a / unit) * unit


def times(a: Any, b: Any) -> Wide:
    """The product. The leading bits of the factors are so few that theirs is exact (Ozaki)."""
    a, b = widen(a), widen(b)
    bits = (np.finfo(a.high.dtype).nmant - math.ceil(math.log2(len(b.high)))) // 2
    left, right = _leading(a.high, 1, bits), _leading(b.high, 0, bits)
    rest = product(left, (b.high - right) + b.low) + product((a.high - left) + a.low, b.rounded)
    return Wide(product(left, right), rest)
