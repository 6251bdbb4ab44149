"""The sine, cosine and tangent, and their inverses.

An angle is reduced to x = n π/2 + r by Cody and Waite's method: π/2 is a sum of three floats, whose
multiples are subtracted in turn. The low bits of n then choose among ±sin r and ±cos r.
"""

import math
from typing import NamedTuple

from . import library
from .coefficients import ASIN, ATAN, COS, SIN
from .term import Term

# All three are positive, so that -0 stays -0.
_QUARTER_TURN = {
    4: (1.5707963, 7.5497894e-08, 5.390303e-15),
    8: (1.5707963267948966, 6.123233995736765e-17, 1.082856673921914e-32),
}


class _Angle(NamedTuple):
    """The angle is x - n π/2 past a number of quarter turns, which is in the low bits of `turns`.

    `scaled` is n times `_scale`.
    """

    x: Term
    scaled: Term
    turns: Term


def _scale(x: Term) -> float:
    """It takes n to 2 where rounding in n would take r out of the polynomials' interval.

    From 2 on, a float has the top bit of its exponent set. So one instruction tests for that.
    """
    return x.by_type(2.0**-15, 2.0**-29)


def _nearest(x: Term) -> _Angle:
    scaled, turns = x.nearest_multiple(math.pi / 2, scale=_scale(x))
    return _Angle(x, scaled, turns.as_float())


def _is_huge(angle: _Angle) -> Term:
    return (angle.scaled.bits() & 1 << (angle.x.info.bits - 2)).equals(0) ^ True


def _at_any_size(x: Term) -> list[Term]:
    """For a huge angle, the quarter turns and r are read back from the C library's functions."""
    usual = _nearest(x)
    huge = _is_huge(usual) & (abs(x) < math.inf)  # An episode that has diverged need not be slow.

    def exactly() -> list[Term]:
        sine, cosine = library.each_lane("sin", x), library.each_lane("cos", x)
        odd = abs(sine) > abs(cosine)
        n = x.like(0).unless(cosine < 0, 2).unless(odd, x.like(1).unless(sine < 0, 3))
        r = library.each_lane("atan", sine.unless(odd, -cosine) / cosine.unless(odd, sine))
        exact = _Angle(r, x.like(0), n.nearest_multiple(1)[1].as_float())
        return [a.unless(huge, b) for a, b in zip(usual, exact, strict=True)]

    return library.if_any(huge, exactly, usual)


def _sine(x: Term, quarters: int) -> Term:
    """sin(x + quarters π/2), for 0 or 1 quarters."""
    usual = _nearest(x)
    rest, scaled, turns = library.if_any(
        _is_huge(usual), lambda: library.shared("reduce", _at_any_size, len(usual), x), usual
    )
    first, second, third = (part / _scale(x) for part in _QUARTER_TURN[x.value.dtype.itemsize])
    # The third part matters only where r² does not, so the polynomials need not wait for it.
    rough = scaled.fma(-second, scaled.fma(-first, rest))
    r, square, n = scaled.fma(-third, rough), rough * rough, turns.bits()
    parts = r.odd_series(SIN, square), square.fma(square.polynomial(COS), 1)
    chosen = parts[1 - quarters].unless((n & 1).equals(0), parts[quarters])
    return library.pinned(chosen.negated_by(n + 1 if quarters else n, 1))


def sin(x: Term) -> Term:
    return _sine(x, 0)


def cos(x: Term) -> Term:
    return _sine(x, 1)


def tan(x: Term) -> Term:
    return sin(x) / cos(x)


def _from_quarter_turns(quarters: int, angle: Term) -> Term:
    """quarters π/2 - angle, with π/2 in two parts."""
    first, second, _ = _QUARTER_TURN[angle.value.dtype.itemsize]
    return quarters * first - (angle - quarters * second)


def atan(x: Term) -> Term:
    """Past 1, atan x = π/2 - atan(1/x)."""
    size = abs(x)
    steep = size > 1
    angle = size.unless(steep, 1 / size).odd_series(ATAN)
    return angle.unless(steep, _from_quarter_turns(1, angle)).call("copysign", x)


def atan2(y: Term, x: Term) -> Term:
    """The angle in the first octant, reflected into its own."""
    up, along = abs(y), abs(x)
    steep = up > along
    slope = up.unless(steep, along) / along.unless(steep, up)
    slope = slope.unless(up.equals(along), x.like(1).unless(up.equals(0), 0))  # ∞/∞ and 0/0.
    angle = slope.odd_series(ATAN)
    angle = angle.unless(steep, _from_quarter_turns(1, angle))
    return angle.unless(x.is_negative(), _from_quarter_turns(2, angle)).call("copysign", y)


def _arc(x: Term) -> tuple[Term, Term]:
    """Whether |x| > 1/2, and there asin √((1 - |x|)/2) = (acos |x|)/2. Elsewhere asin |x|."""
    size = abs(x)
    outer = size > 0.5
    square = (size * size).unless(outer, size.fma(-0.5, 0.5))
    return outer, size.unless(outer, square.call("sqrt")).odd_series(ASIN, square)


def asin(x: Term) -> Term:
    outer, angle = _arc(x)
    return angle.unless(outer, _from_quarter_turns(1, angle + angle)).call("copysign", x)


def acos(x: Term) -> Term:
    outer, angle = _arc(x)
    far = (angle + angle).unless(x < 0, _from_quarter_turns(2, angle + angle))
    return _from_quarter_turns(1, angle.call("copysign", x)).unless(outer, far)
