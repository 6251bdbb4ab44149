"""Both modes of differentiation for code that has only reverse mode, or no derivative at all."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

FlatFunction = Callable[..., Sequence[Array]]
Jacobians = Callable[[Sequence[Array]], Sequence[Sequence[Array]]]
"""At a point, the block for each floating-point result and each floating-point argument."""


def _floating(arrays: Sequence[Array]) -> list[int]:
    return [i for i, array in enumerate(arrays) if jnp.issubdtype(array.dtype, jnp.floating)]


def of_floats(function: FlatFunction, point: Sequence[Array]) -> tuple[FlatFunction, list[Array]]:
    """`function` from its floating-point arguments to its floating-point results, and those."""
    moving = _floating(point)

    def restricted(*floats: Array) -> list[Array]:
        given = dict(zip(moving, floats, strict=True))
        results = function(*(given.get(i, fixed) for i, fixed in enumerate(point)))
        return [results[i] for i in _floating(results)]

    return restricted, [point[i] for i in moving]


def by_reverse_mode(function: FlatFunction, point: Sequence[Array]) -> Sequence[Sequence[Array]]:
    restricted, floats = of_floats(function, point)
    return jax.jacrev(restricted, range(len(floats)))(*floats)


def by_differences(function: FlatFunction, point: Sequence[Array]) -> Sequence[Sequence[Array]]:
    """Central differences, with steps of the cube root of the rounding error."""
    restricted, floats = of_floats(function, point)

    def blocks(i: int) -> list[Array]:
        at = floats[i]

        def column(j: Array) -> list[Array]:
            step = float(jnp.finfo(at.dtype).eps) ** (1 / 3) * (jnp.abs(at.ravel()[j]) + 1e-2)
            move = (step * (jnp.arange(at.size) == j)).reshape(at.shape)
            up, down = (restricted(*floats[:i], at + m, *floats[i + 1 :]) for m in (move, -move))
            return [(a - b) / (2 * step) for a, b in zip(up, down, strict=True)]

        columns = jax.lax.map(column, jnp.arange(at.size))
        return [jnp.moveaxis(c, 0, -1).reshape(c.shape[1:] + at.shape) for c in columns]

    return list(zip(*map(blocks, range(len(floats))), strict=True))


def with_jacobians(function: FlatFunction, jacobians: Jacobians) -> FlatFunction:
    """`function`, whose derivative is the product with these Jacobians."""
    wrapped = jax.custom_jvp(function)

    def jvp(point: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        results = list(wrapped(*point))
        changes = [zero_from_primal(result) for result in results]
        for i, row in zip(_floating(results), jacobians(point), strict=True):
            for j, block in zip(_floating(point), row, strict=True):
                if not isinstance(tangents[j], SymbolicZero):
                    term = jnp.tensordot(block, tangents[j], point[j].ndim, precision="highest")
                    changes[i] += term.astype(results[i].dtype)
        return results, changes

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped
