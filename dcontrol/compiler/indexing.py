"""Reads and writes at computed indices, in terms of integer arithmetic and one plain lookup.

An index that is out of range is clamped, filled in or dropped, as the primitive's mode says.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

lookup_p = Primitive("lookup")
"""`array.ravel()[index]`, for an index that is within range."""
lookup_p.def_impl(lambda array, index: jnp.ravel(array)[index])
lookup_p.def_abstract_eval(lambda array, index: jax.core.ShapedArray(index.shape, array.dtype))


def _clamped(start: Array, most: int) -> tuple[Array, Array]:
    """The nearest index from 0 to `most`, and whether that is `start` itself."""
    nearest = jnp.clip(start, 0, min(most, jnp.iinfo(start.dtype).max))
    return nearest.astype(np.int32), nearest == start


def _counting(shape: Sequence[int], axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, tuple(shape), axis)


def _windows(
    array: Array,
    indices: Array,
    shape: Sequence[int],
    sizes: Sequence[int],
    numbers: lax.GatherDimensionNumbers,
) -> tuple[Array, Array]:
    """For each element that a gather of this `shape` reads: its flat index, and if it is valid."""
    batch = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(array.ndim) if axis not in dropped]
    along = dict(zip(kept, numbers.offset_dims, strict=True))
    shared = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    along |= {axis: batch[own] for axis, own in shared}
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    flat, valid = jnp.zeros(shape, np.int32), jnp.ones(shape, bool)
    for axis, own in along.items():
        flat += strides[axis] * _counting(shape, own)
    for k, axis in enumerate(numbers.start_index_map):
        start, inside = _clamped(indices[..., k], array.shape[axis] - sizes[axis])
        flat += jnp.expand_dims(strides[axis] * start, numbers.offset_dims)
        valid &= jnp.expand_dims(inside, numbers.offset_dims)
    return flat, valid


def gather(
    array: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    **_: object,
) -> Array:
    like = jax.eval_shape(
        lambda a, i: lax.gather(a, i, dimension_numbers, slice_sizes), array, indices
    )
    flat, valid = _windows(array, indices, like.shape, slice_sizes, dimension_numbers)
    found = lookup_p.bind(array, flat)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return jnp.where(valid, found, np.asarray(fill_value, array.dtype))


def dynamic_slice(array: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    flat = jnp.zeros(slice_sizes, np.int32)
    for axis, (size, start) in enumerate(zip(array.shape, starts, strict=True)):
        first, _ = _clamped(start, size - slice_sizes[axis])
        flat = flat * size + first + _counting(slice_sizes, axis)
    return lookup_p.bind(array, flat)


def dynamic_update_slice(array: Array, update: Array, *starts: Array) -> Array:
    if not update.size:
        return array
    flat, covered = jnp.zeros(array.shape, np.int32), jnp.ones(array.shape, bool)
    for axis, (size, start) in enumerate(zip(update.shape, starts, strict=True)):
        first, _ = _clamped(start, array.shape[axis] - size)
        place, inside = _clamped(_counting(array.shape, axis) - first, size - 1)
        flat, covered = flat * size + place, covered & inside
    return jnp.where(covered, lookup_p.bind(update, flat), array)


def scatter(
    combine: Callable[[Array, Array], Array],
    array: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Array:
    """The updates land in order, where the gather with the same indices would read."""
    numbers = lax.GatherDimensionNumbers(*map(tuple, dimension_numbers))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    extents = iter(updates.shape[axis] for axis in numbers.offset_dims)
    sizes = [1 if axis in dropped else next(extents) for axis in range(array.ndim)]
    batch = [axis for axis in range(updates.ndim) if axis not in numbers.offset_dims]
    order, count = (*batch, *numbers.offset_dims), math.prod(indices.shape[:-1])

    def targets(indices: Array) -> Array:
        """A row for each window. What is dropped gets a place past the end."""
        flat, valid = _windows(array, indices, updates.shape, sizes, numbers)
        if mode != lax.GatherScatterMode.CLIP:
            flat = jnp.where(valid, flat, array.size)
        return flat.transpose(order).reshape(count, -1)

    if not updates.size:
        return array
    is_fixed = not isinstance(indices, jax.core.Tracer)
    with jax.core.eval_context():
        known = np.asarray(targets(indices if is_fixed else jnp.zeros(indices.shape, np.int32)))
    if is_fixed:
        rounds = _fixed_rounds(known.ravel(), array.size)
    else:
        rounds = _window_rounds(targets(indices)[:, 0], known[0], array.size)
    for sources in (sources.reshape(array.shape) for sources in rounds):
        landing = lookup_p.bind(updates.transpose(order), jnp.maximum(sources, 0))
        array = jnp.where(sources >= 0, combine(array, landing), array)
    return array


def _fixed_rounds(targets: np.ndarray, size: int) -> Iterator[Array]:
    """For each place, the update that lands there or -1. A place named twice takes two rounds."""
    (waiting,) = np.nonzero(targets < size)
    while len(waiting):
        places, first = np.unique(targets[waiting], return_index=True)
        sources = np.full(size, -1, np.int32)
        sources[places], waiting = waiting[first], np.delete(waiting, first)
        yield jnp.asarray(sources)


def _window_rounds(corners: Array, offsets: np.ndarray, size: int) -> Iterator[Array]:
    """Likewise with a round for each window, whose elements lie at `offsets` from its corner."""
    elements = next(_fixed_rounds(offsets, size))
    for k, corner in enumerate(corners):
        distance = np.arange(size, dtype=np.int32) - corner
        element = lookup_p.bind(elements, jnp.maximum(distance, 0))
        yield jnp.where((distance >= 0) & (element >= 0), k * len(offsets) + element, -1)
