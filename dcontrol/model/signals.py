"""The names, limits and timing of a plant's signals, and angles that wrap."""

import dataclasses
import functools
import math
import re
import reprlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import jax.numpy as jnp
import numpy as np

from ..errors import InputError
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike
from ..runtime.registry import stored

Limits: TypeAlias = Sequence[ArrayLike | None] | np.ndarray | Mapping[str, Sequence[float | None]]
"""`(low, high)`, each a number, one for each signal, or None; or `{name: (low, high)}`."""

Names: TypeAlias = Sequence[str] | int
"""Signals' names, or their count."""

A = TypeVar("A", bound=Array)

WIDE = 64
"""Beyond this many outputs, no array may have a row and a column for each, as pixels are many."""


def wrap(difference: A, is_angle: np.ndarray) -> A:
    """The difference with its angles brought into [-pi, pi)."""
    if not is_angle.any():
        return difference
    xp = np if isinstance(difference, np.ndarray) else jnp
    turns = xp.floor(difference * (0.5 / math.pi) + 0.5)
    return cast(A, xp.where(is_angle, difference - 2 * math.pi * turns, difference))


def unrolled(x: Array, is_angle: np.ndarray) -> Array:
    """x with each angle as its sine, and their cosines at the end: it has no jump at any turn."""
    if not is_angle.any():
        return x
    return jnp.concatenate([jnp.where(is_angle, jnp.sin(x), x), jnp.cos(x[is_angle])])


def clip(u: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """`u` within its limits. On a limit, the derivative is that of the side that is inside."""
    low, high = np.array(low, u.dtype), np.array(high, u.dtype)
    if np.isfinite(low).any():
        u = jnp.where(u < low, low, u)
    return jnp.where(u > high, high, u) if np.isfinite(high).any() else u


def excess(u: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """How far `u` is past its limits.

    `u - clip(u)` would not do: a compiler may round the two copies of `u` differently, and inside
    the limits the result must be exactly zero.
    """
    outside = (u < np.array(low, u.dtype)) | (u > np.array(high, u.dtype))
    return jnp.where(outside, u - clip(u, low, high), 0)


def names(given: Names, argument: str, prefix: str) -> tuple[str, ...]:
    """Signal names from names or a count."""
    if isinstance(given, str):
        return (given,)
    if not isinstance(given, Sequence):
        return tuple(f"{prefix}{i}" for i in range(checks.count(given, argument)))
    if not given or not all(isinstance(name, str) for name in given):
        raise InputError(f"`{argument}` must be names or a count, not {given!r}.")
    if len(set(given)) < len(given):
        raise InputError(f"`{argument}` has the same name twice: {given!r}.")
    return tuple(given)


def check_same_names(
    given: object, wanted: tuple[str, ...], kind: str, subject: str, whose: str
) -> None:
    """Raise if two lists of as many signals disagree. Names made from a count match any others."""
    if not isinstance(given, tuple | list) or len(given) != len(wanted) or tuple(given) == wanted:
        return
    if not all(isinstance(name, str) for name in given):
        return
    for first, second in ((tuple(given), wanted), (wanted, given)):
        prefix = first[0][:1]
        counted = prefix in "xuy" and first == names(len(first), kind, prefix)
        if counted and not any(re.fullmatch(rf"{prefix}\d+", name) for name in second):
            return
    own, other = (reprlib.repr(list(each)) for each in (given, wanted))
    raise InputError(
        f"{subject} the {kind} {own}, but {whose} has {other}. They must be the same, in the same "
        "order." + f" If only the names differ, use plant.replace({kind}=...)." * (kind != "states")
    )


def limits(
    given: Limits | None, size: int | tuple[str, ...], argument: str
) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper limit of each input; infinite where there is none.

    Where `size` is the inputs' names, `given` may be `{name: (low, high)}`.
    """
    if isinstance(given, Mapping) and not isinstance(size, int):
        checks.known(given, size, argument)
        pairs = [limits(given.get(name), 1, f"{argument}[{name!r}]") for name in size]
        low, high = np.hstack(pairs)
        return low, high
    by_name = "" if isinstance(size, int) else ", or {name: (low, high)}"
    forms = f"Give a tuple (lows, highs) of two NumPy arrays{by_name}."
    count = size if isinstance(size, int) else len(size)
    given = (-np.inf, np.inf) if given is None else given
    if isinstance(given, Mapping) or (hasattr(given, "__len__") and len(given) != 2):
        raise InputError(f"`{argument}` must be a pair (low, high), not {given!r}. {forms}")
    two_arrays = isinstance(given, tuple) and all(hasattr(end, "shape") for end in given)
    ends = cast(np.ndarray, given)
    if isinstance(given, tuple | list):
        ends = [e if e is not None else sign * np.inf for e, sign in zip(ends, (-1, 1))]  # noqa: B905
    low, high = checks.interval(ends, count, argument, finite=False)
    if np.any(low == high):
        raise InputError(f"`{argument}` leaves an input no room: {low} to {high}. {forms}")
    square = count == 2 and np.size(ends[0]) == np.size(ends[1]) == 2 and not two_arrays
    if square and low[0] < low[1] and high[0] < high[1] and low[1] != high[0]:
        raise InputError(
            f"`{argument}` can be read in two ways: the first input may run from {low[0]:g} to "
            f"{low[1]:g}, or to {high[0]:g}. {forms}"
        )
    return np.asarray(low), np.asarray(high)


@dataclass(frozen=True, eq=False)
class Constants:
    """Numbers that are not parameters: they are neither traced nor trained.

    A subclass compares and hashes by value, NumPy arrays included, so it can be a static field.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if isinstance(value := getattr(self, field.name), np.ndarray):
                value = value.copy()
                value.flags.writeable = False
                object.__setattr__(self, field.name, value)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Without the cached hash, which holds in one process alone."""
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> tuple[Hashable, ...]:
        values = (getattr(self, field.name) for field in dataclasses.fields(self))
        return tuple((v.shape, v.tobytes()) if isinstance(v, np.ndarray) else v for v in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and (type(self), self._key) == (type(other), other._key)

    def __hash__(self) -> int:
        return self._hash


@stored("Signals")
@dataclass(frozen=True, eq=False)
class Signals(Constants):
    """Everything about a plant but its functions and parameters."""

    dt: float
    states: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    low: np.ndarray
    high: np.ndarray
    state_angles: np.ndarray
    output_angles: np.ndarray
    process_noise: np.ndarray
    sensor_noise: np.ndarray
    delay_steps: int
    feedthrough: bool

    @property
    def held(self) -> int:
        """How many past inputs the sampled plant remembers."""
        return self.delay_steps + self.feedthrough
