"""The logarithm, and the functions that are made of it.

The argument is split into x = 2ᵏ (1 + f), with 1 + f between √½ and √2. Then
log(1 + f) = 2 atanh s, for s = f/(2 + f).
"""

import math

import numpy as np

from .coefficients import LOG, LOG_TAIL
from .exponential import LOG_2, exp, exp_bound
from .term import Term


def _split(x: Term) -> tuple[Term, Term]:
    """k and f, for a positive x. AVX2 cannot convert long integers, so k is made from bits too."""
    dtype, places = x.value.dtype, int(x.info.nmant)
    one, least, whole = (
        np.array([1, 0.5**0.5, 2**places], dtype).view(f"i{dtype.itemsize}").tolist()
    )
    moved = x.bits() + (one - least)
    k = ((moved >> places) | whole).as_float() - (2**places + (one >> places))
    return k, ((moved & (2**places - 1)) + least).as_float() - 1


def _inside(x: Term, tail: Term | None = None) -> Term:
    """log x + tail, for a positive and finite x. It uses 2 s = f - s f, in which f is exact."""
    k, f = _split(x)
    s = f / (f + 2)
    square = s * s
    rest = square.fma(square.polynomial(LOG), -f)
    return k.fma(math.log(2), s.fma(rest, f) if tail is None else s.fma(rest, tail) + f)


def _at_the_edges(x: Term, inside: Term) -> Term:
    """The logarithm of any x, given that of a positive and finite one."""
    outside = x.unless(x < float(x.info.tiny), -math.inf).unless(x < 0, math.nan)
    return outside.unless((x > 0) & (x < math.inf), inside)


def log(x: Term) -> Term:
    return _at_the_edges(x, _inside(x))


def log1p(x: Term) -> Term:
    """The logarithm of the rounded 1 + x, plus the first-order effect of that rounding."""
    total = x + 1
    return _at_the_edges(total, _inside(total, (x - (total - 1)) / total)).unless(x.equals(0), x)


def atanh(x: Term) -> Term:
    size = abs(x)
    return (log1p((size + size) / (1 - size)) * 0.5).call("copysign", x)


def _arc(x: Term, less_one: Term) -> Term:
    """log(1 + less_one). For a large x, whose square may overflow, that is log x + log 2."""
    large = x > 2.0**30
    found = log1p(less_one.unless(large, x - 1))
    return found.unless(large, found + math.log(2))


def asinh(x: Term) -> Term:
    size = abs(x)
    less_one = size.fma(size / (size.fma(size, 1).call("sqrt") + 1), size)
    return _arc(size, less_one).call("copysign", x)


def acosh(x: Term) -> Term:
    past = x - 1
    return _arc(x, past + past.fma(past, past + past).call("sqrt")).unless(x < 1, math.nan)


def _sum(large: Term, small: Term) -> tuple[Term, Term]:
    """Dekker's exact sum: the rounded one, and its error."""
    total = large + small
    return total, (large - total) + small


def _product(a: Term, b: Term) -> tuple[Term, Term]:
    product = a * b
    return product, a.fma(b, -product)


def _in_two_parts(x: Term) -> tuple[Term, Term]:
    """log x as a sum of two floats, to about ten more bits than one has."""
    k, f = _split(x)
    inverse = 1 / (f + 2)
    s = f * inverse
    s_tail = s.fma(-f, s.fma(-2, f)) * inverse
    square, square_tail = _product(s, s)
    cube, cube_tail = _product(square, s)
    thirds = float(x.value.dtype.type(2 / 3))
    third, tail = _product(cube, x.like(thirds))
    # The rest of 2 s³/3, the higher powers, and the effect of the tail of s.
    tail = square_tail.fma(s, cube_tail).fma(thirds, tail)
    tail = cube.fma(
        square.fma(square.polynomial(LOG_TAIL), math.fsum([2, *[-thirds] * 3]) / 3), tail
    )
    tail = (s_tail + s_tail).fma(square.fma(square, square) + 1, tail)
    first, second = LOG_2[x.value.dtype.itemsize]
    whole, whole_tail = _product(k, x.like(first))
    series, series_tail = _sum(s + s, third)
    total, total_tail = _sum(whole, series)
    return _sum(total, (k.fma(second, whole_tail) + total_tail) + (series_tail + tail))


def power(x: Term, y: Term) -> Term:
    """exp(y log |x|), with the special cases of C's `pow`.

    The exponential magnifies an error in its argument, so that is carried in two parts.
    """
    if y.value.known == 2:
        return x * x
    size = abs(x)
    head, tail = _in_two_parts(size)
    head, error = _product(y, _at_the_edges(size, head))
    tail = x.like(0).unless(abs(head) < exp_bound(x), y.fma(tail, error))
    found = exp(head, tail).unless(size.equals(1) & abs(y).equals(math.inf), 1)
    whole, half = y.call("floor").equals(y), y * 0.5
    odd = whole & (half.call("floor") < half)
    found = found.unless(odd, found.call("copysign", x))
    found = found.unless((x < 0) & (x > -math.inf) & (whole ^ True), math.nan)
    return found.unless(x.equals(1) | y.equals(0), 1)
