"""The elementary functions on vectors, within a few units in the last place for every argument.

They are straight-line code in portable instructions, and expect denormal numbers to be flushed to
zero. Only a huge angle or quotient leaves that path, for the C library. What one lane holds never
changes the result in another.
"""

import functools
from collections.abc import Callable

from ..code import Code, Value
from . import circular, exponential, library, logarithmic, remainder
from .term import Term

_FORMULAS: dict[str, Callable[..., Term]] = {
    "sin": circular.sin,
    "cos": circular.cos,
    "tan": circular.tan,
    "asin": circular.asin,
    "acos": circular.acos,
    "atan": circular.atan,
    "atan2": circular.atan2,
    "exp": exponential.exp,
    "expm1": exponential.expm1,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "erf": exponential.erf,
    "log": logarithmic.log,
    "log1p": logarithmic.log1p,
    "asinh": logarithmic.asinh,
    "acosh": logarithmic.acosh,
    "atanh": logarithmic.atanh,
    "pow": logarithmic.power,
    "rem": remainder.rem,
    "cbrt": library.cbrt,
    "erfc": functools.partial(library.call, "erfc"),
}


def apply(code: Code, op: str, *args: Value) -> Value:
    return _FORMULAS[op](*(Term(code, arg) for arg in args)).value
