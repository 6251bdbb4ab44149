"""The exact remainder of a division, with the sign of the dividend: C's `fmod`."""

import math

import numpy as np

from . import library
from .term import Term


def rem(x: Term, y: Term) -> Term:
    """|x| - q |y|, for a whole quotient q that is right or one too large.

    Either way the difference is a float, so that one fused multiply-add gives it exactly.
    """
    info, size, known = x.info, abs(x), y.value.known
    # Below this a negative difference could be flushed to zero. Above its inverse, 1/y could.
    least = float(info.tiny / info.eps)
    if known is not None and least < abs(known) < 1 / least:
        divisor, number = x.like(abs(known)), info.dtype.type
        quotient = size * float(np.nextafter(number(1 / abs(known)), number(math.inf)))
        rare = quotient > 0.25 / float(info.eps)
    else:
        divisor = abs(y)
        quotient = size / divisor
        rare = (quotient > 1 / float(info.eps)) | (divisor < least) | divisor.equals(math.inf)
    left = (-quotient.call("floor")).fma(divisor, size)
    usual = left.unless(left < 0, left + divisor).call("copysign", x)
    return library.if_any(rare, lambda: [usual.unless(rare, library.call("fmod", x, y))], [usual])[
        0
    ]
