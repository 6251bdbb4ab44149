"""Run a solver in NumPy until compiling it would pay."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..runtime.arrays import is_eager

_CALLS = 2000
"""About how many calls in NumPy take as long as compiling does."""

_LARGEST = 24
"""Past this size the time goes into LAPACK and BLAS, compiled or not."""


class Tiered:
    """`function(*matrices, discrete=...)`, which must work on NumPy and on JAX arrays.

    An eager call runs at once in NumPy. A small size that is called often enough gets compiled.
    The two agree to rounding.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled = jax.jit(function, static_argnames="discrete")
        self._calls: Counter[Any] = Counter()

    def __call__(self, *matrices: Any, discrete: bool) -> Any:
        key = (discrete, *(matrix.shape for matrix in matrices))
        if not is_eager() or (self._calls[key] > _CALLS and len(matrices[0]) <= _LARGEST):
            return self._compiled(*matrices, discrete=discrete)
        self._calls[key] += 1
        with np.errstate(all="ignore"):
            return self._function(*matrices, discrete=discrete)
