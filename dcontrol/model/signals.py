"""The names, limits and timing of a plant's signals, and angles that wrap."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from .. import checks
from ..errors import InputError

WIDE = 64
"""Beyond this many outputs, no array may have a row and a column for each, as pixels are many."""


def wrap(difference: Any, is_angle: np.ndarray) -> Any:
    """The difference with its angles brought into [-pi, pi)."""
    if not is_angle.any():
        return difference
    xp = np if isinstance(difference, np.ndarray) else jnp
    turns = xp.floor(difference * (0.5 / math.pi) + 0.5)
    return xp.where(is_angle, difference - 2 * math.pi * turns, difference)


def unrolled(x: Any, is_angle: np.ndarray) -> Any:
    """x with each angle as its sine, and their cosines at the end: it has no jump at any turn."""
    if not is_angle.any():
        return x
    return jnp.concatenate([jnp.where(is_angle, jnp.sin(x), x), jnp.cos(x[is_angle])])


def clip(u: Any, low: Any, high: Any) -> Any:
    """`u` within its limits. On a limit, the derivative is that of the side that is inside."""
    low, high = np.array(low, u.dtype), np.array(high, u.dtype)
    if np.isfinite(low).any():
        u = jnp.where(u < low, low, u)
    return jnp.where(u > high, high, u) if np.isfinite(high).any() else u


def excess(u: Any, low: Any, high: Any) -> Any:
    """How far `u` is past its limits.

    `u - clip(u)` would not do: a compiler may round the two copies of `u` differently, and inside
    the limits the result must be exactly zero.
    """
    return jnp.where(
        (u < np.array(low, u.dtype)) | (u > np.array(high, u.dtype)), u - clip(u, low, high), 0
    )


def names(given: Any, argument: str, prefix: str) -> tuple[str, ...]:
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


def limits(given: Any, size: int, argument: str) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper limit of each input; infinite where there is none."""
    given = (-np.inf, np.inf) if given is None else given
    if isinstance(given, tuple | list) and len(given) == 2:
        given = [
            open_end if end is None else end
            for end, open_end in zip(given, (-np.inf, np.inf), strict=True)
        ]
    low, high = checks.interval(given, size, argument, finite=False)
    if np.any(low == high):
        raise InputError(
            f"`{argument}` leaves an input no room: low = {low}, high = {high}. "
            "The form is (all lows, all highs)."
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

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        values = (getattr(self, field.name) for field in dataclasses.fields(self))
        return tuple((v.shape, v.tobytes()) if isinstance(v, np.ndarray) else v for v in values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constants) and (type(self), self._key) == (type(other), other._key)

    def __hash__(self) -> int:
        return self._hash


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
