"""The rule for precision: eager calls compute in float64, traced calls follow their inputs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from .arrays import is_eager, to_numpy

P = ParamSpec("P")
T = TypeVar("T")


def default_float() -> np.dtype:
    """float64 if JAX has it enabled, else float32."""
    return jax.dtypes.canonicalize_dtype(np.float64)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Products of matrices keep all their digits, unless the user has set otherwise.

    By default a GPU rounds their float32 factors to 10 bits.
    """
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


def precise(function: Callable[P, T]) -> Callable[P, T]:
    """Called eagerly, `function` runs with float64 enabled and returns NumPy arrays."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_eager():
            with full_precision():
                return function(*args, **kwargs)
        with jax.enable_x64(True):
            return to_numpy(function(*args, **kwargs))

    return wrapped
