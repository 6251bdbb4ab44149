"""The exponential, and the functions that are made of it.

The argument is reduced to x = n log 2 + r. Then exp x = 2ⁿ exp r, and 2ⁿ is written bit by bit.
"""

import math

from .coefficients import ERF, ERFC, EXP, SINH, TANH
from .term import Term

LOG_2 = {4: (0.6931472, -1.9046542e-09), 8: (0.6931471805599453, 2.3190468138462996e-17)}
"""As a sum of two floats."""


def exp_bound(x: Term) -> float:
    """Past this, exp(±x) is out of range even if it is halved."""
    return (x.info.maxexp + 2) * math.log(2)


def _bias(x: Term) -> int:
    return int(x.info.maxexp) - 1


def _power_of_two(biased: Term, like: Term) -> Term:
    return (biased << int(like.info.nmant)).as_float()


def _reduced(x: Term, bias: int, tail: Term | None = None) -> tuple[Term, Term]:
    """An integer whose low bits are n + bias, and exp r - 1. `tail` is a small addition to x."""
    first, second = LOG_2[x.value.dtype.itemsize]
    n, biased = x.nearest_multiple(math.log(2), bias)
    r = n.fma(-first, x)
    r = n.fma(-second, r) if tail is None else r + n.fma(-second, tail)
    return biased, (r * r).fma(r.polynomial(EXP), r)


def exp(x: Term, tail: Term | None = None, doublings: int = 0) -> Term:
    """exp(x + tail) 2^doublings. 2ⁿ has two factors, so that only the last product can overflow."""
    bound = exp_bound(x)
    biased, rise = _reduced(x.clamped(-bound, bound), 2 * _bias(x) + doublings, tail)
    half = biased >> 1
    factor = _power_of_two(half, x)
    return rise.fma(factor, factor) * _power_of_two(biased - half, x)


def expm1(x: Term) -> Term:
    """2ⁿ (exp r - 1) + (2ⁿ - 1). It is formed at half size, because 2ⁿ itself may overflow."""
    highest = (x.info.maxexp + 0.25) * math.log(2)
    biased, rise = _reduced(x.clamped(-40, highest), _bias(x) - 1)
    scale = _power_of_two(biased, x)
    half = rise.fma(scale, scale - 0.5)
    return (half + half).unless(abs(x) < 1e-20, x)


def tanh(x: Term) -> Term:
    """The addition formula for x = n (log 2)/2 + r, whose first part has (2ⁿ - 1)/(2ⁿ + 1).

    One part of log 2 is enough, since the function flattens faster than that error grows.
    """
    x = x.clamped(-20, 20)
    n, biased = x.nearest_multiple(math.log(2) / 2, _bias(x))
    small, scale = n.fma(-math.log(2) / 2, x).odd_series(TANH), _power_of_two(biased, x)
    above, below = scale + 1, -(1 - scale)  # For n = 0 this is -0, which keeps the sign of a zero.
    return small.fma(above, below) / small.fma(below, above)


def cosh(x: Term) -> Term:
    half = exp(abs(x), doublings=-1)
    return half + 0.25 / half


def sinh(x: Term) -> Term:
    """Below 1 the difference of exponentials would cancel, so a polynomial takes over."""
    half = exp(abs(x), doublings=-1)
    return (half - 0.25 / half).call("copysign", x).unless(abs(x) < 1, x.odd_series(SINH))


def erf(x: Term) -> Term:
    size = abs(x).at_most(x.by_type(4, 6))
    outer = 1 - exp(size.fma(-size, (size - 1).polynomial(ERFC)))
    return outer.call("copysign", x).unless(size < 1, x.fma((x * x).polynomial(ERF), x))
