"""Checks on the matrices that users hand to this package."""

import jax.numpy as jnp
import numpy as np

from ..errors import InputError
from ..runtime import checks
from ..runtime.arrays import Array, ArrayLike, is_eager
from .dense import diagonal, largest, module


def matrix(
    value: ArrayLike, name: str, rows: int | None = None, columns: int | None = None
) -> Array:
    """A 2-D array of the given size. A number is 1x1; a vector is a row or a column, as fits."""
    array = checks.real(value, name)
    if array.ndim < 2:
        as_row = rows == 1 or (rows is None and columns is not None and columns > 1)
        array = array.reshape((1, -1) if as_row else (-1, 1))
    if array.ndim > 2:
        raise InputError(
            f"`{name}` must be a matrix, but has shape {array.shape}. Use jax.vmap for a batch."
        )
    wanted = tuple(s if w is None else w for w, s in zip((rows, columns), array.shape, strict=True))
    if array.shape != wanted:
        raise InputError(f"`{name}` must have shape {wanted}, but has shape {array.shape}.")
    return array


def square(value: ArrayLike, name: str, *, empty: bool = False) -> Array:
    array = matrix(value, name)
    if array.shape[0] != array.shape[1] or not (array.size or empty):
        raise InputError(f"`{name}` must be a square matrix, but has shape {array.shape}.")
    return array


def is_symmetric(a: Array) -> Array:
    """Symmetric to within the rounding of a product in float32, entry by entry."""
    xp = module(a)
    size, top, skew = xp.sqrt(xp.abs(diagonal(a))), largest(a), a - a.T
    slack = 1e-4 * (xp.abs(a) + size[:, None] * size[None]) + 100 * xp.finfo(a.dtype).eps * top
    return (xp.abs(skew) <= slack).all()


def weight(value: ArrayLike, name: str, size: int) -> Array:
    """A symmetric matrix. Under a transformation, symmetry is for the solver to check."""
    array = matrix(value, name, size, size)
    if is_eager() and not is_symmetric(array):
        raise InputError(
            f"`{name}` is not symmetric. If only its quadratic form matters, "
            f"pass ({name} + {name}.T) / 2."
        )
    return array


def common_precision(*arrays: Array) -> list[Array]:
    """The arrays in one precision: that of the JAX arrays among them, if there are any."""
    traced = [a for a in arrays if not isinstance(a, np.ndarray)]
    if not traced:
        return list(arrays)
    dtype = jnp.result_type(*traced, jnp.float32)
    return [jnp.asarray(a, dtype) for a in arrays]
