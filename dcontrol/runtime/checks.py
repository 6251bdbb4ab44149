"""Turn users' arguments into arrays and numbers, or raise an error that names the argument."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ..errors import InputError
from . import memory
from .arrays import Array, ArrayLike, is_concrete, is_eager

Interval: TypeAlias = Sequence[ArrayLike] | Array
"""(low, high)."""


def real(value: ArrayLike, name: str, *, finite: bool = True) -> Array:
    """A floating-point array: NumPy float64 in an eager call, else of the value's own precision."""
    if not is_concrete(value) or (isinstance(value, jax.Array) and not is_eager()):
        array = jnp.asarray(value)
        return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)
    try:
        if value is None or np.iscomplexobj(np.asarray(value)):
            raise TypeError
        array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise InputError(f"`{name}` must be an array of real numbers, not {value!r}.") from None
    if finite and is_eager() and not np.isfinite(array).all():
        raise InputError(f"`{name}` contains NaN or infinity: every entry must be finite.")
    return array


def vector(value: ArrayLike, size: int, name: str, *, finite: bool = True) -> Array:
    """A vector of `size` entries. A lone number serves as a vector of one."""
    array = real(value, name, finite=finite)
    if array.shape != (size,) and (array.shape, size) != ((), 1):
        raise InputError(f"`{name}` must have shape ({size},), but has shape {array.shape}.")
    return array.reshape(size)


def for_each(value: ArrayLike, size: int, name: str, *, finite: bool = True) -> Array:
    """A vector of `size` entries. A lone number is repeated."""
    array = real(value, name, finite=finite)
    return vector(array + np.zeros(size) if array.ndim == 0 else array, size, name, finite=finite)


def interval(pair: Interval, size: int, name: str, *, finite: bool = True) -> tuple[Array, Array]:
    """The two ends of `(low, high)`, each a vector of `size` entries."""
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise InputError(f"`{name}` must be a pair (low, high), not {pair!r}.")
    low, high = (for_each(end, size, name, finite=finite) for end in pair)
    if is_concrete((low, high)) and not np.all(np.asarray(low) <= np.asarray(high)):
        raise InputError(
            f"`{name}` is reversed or NaN: it must be (low, high) with low <= high, "
            f"but low = {low} and high = {high}."
        )
    return low, high


def number(value: ArrayLike, name: str, *, zero: bool = False) -> float:
    """A finite number above zero, or at zero too if `zero`."""
    if not is_concrete(value):
        raise InputError(f"`{name}` must be a plain number: it cannot be traced.")
    array = real(value, name)
    if array.ndim or not math.isfinite(array) or float(array) < 0 or not (zero or float(array)):
        kind = "zero or a positive" if zero else "a positive"
        raise InputError(f"`{name}` must be {kind} number, not {value!r}.")
    return float(array)


def count(value: object, name: str, *, least: int = 1) -> int:
    """A whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def seed(value: int | Array) -> Array:
    """A seed as an array, so that a new one compiles nothing."""
    if isinstance(value, jax.Array):
        return value
    return np.asarray(count(value, "seed", least=0) % 2**32, np.uint32)


def samples(delay: float, dt: float) -> int:
    """A delay as a whole number of samples."""
    steps = round(delay / dt)
    if abs(steps - delay / dt) > 1e-6:
        raise InputError(f"`delay` must be a multiple of `dt`: {delay:g} s is not one of {dt:g} s.")
    return steps


def known(given: Iterable[object], names: Sequence[str], argument: str) -> None:
    """Raise unless each of `given` is among `names`."""
    for name in given:
        if name not in names:
            choices = ", ".join(dict.fromkeys(names)) or "(there are none)"
            raise InputError(f"`{argument}` names {name!r}, which is not one of: {choices}.")


def fits(size: float, what: str, remedy: str) -> None:
    """Raise unless the memory that this process may use holds so many float64 numbers."""
    needed = 8 * size
    # Reading the limits takes longer than a small simulation, and JAX alone needs more than this.
    if needed > 1e7 and needed > (there := memory.limit()):
        raise InputError(
            f"{what} would take about {_gigabytes(needed)} GB, and this process may use "
            f"{_gigabytes(there)} GB. {remedy}"
        )


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.0f}" if size >= 1e10 else f"{size / 1e9:.2g}"
