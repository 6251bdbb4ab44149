"""Share a batch of episodes among all devices, those of other processes too."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .arrays import Array
from .jit import Flat

T = TypeVar("T")


def are_several() -> bool:
    return jax.device_count() > 1


def summed(
    function: Callable[..., tuple[Array, T]], shared: tuple, weight: float, *batches: tuple | None
) -> tuple[Array, T]:
    """`function(shared, weights, *batches)`, with each device taking some rows of the batches.

    It returns a sum over its rows with those weights, and a tree with an entry for each row. It
    must close over no traced value. Every device gets the whole result, so that every process can
    read it.
    """
    count = len(jax.tree.leaves(batches)[0])
    weights = np.full(count, weight)
    if not are_several():
        return function(shared, weights, *batches)
    mesh, rows = Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows")
    spare = -count % mesh.size
    padded = jax.tree.map(lambda a: jnp.concatenate([a, jnp.repeat(a[:1], spare, 0)]), batches)

    def share(shared: Flat, weights: Array, batches: tuple) -> tuple[Array, T]:
        total, each = function(shared.tree(), weights, *batches)
        return total[None], each

    specs = (PartitionSpec(), rows, rows)
    mapped = jax.shard_map(share, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    results = mapped(Flat(shared), np.pad(weights, (0, spare)), padded)
    totals, each = jax.lax.with_sharding_constraint(results, NamedSharding(mesh, PartitionSpec()))
    return totals.sum(), jax.tree.map(lambda a: a[:count], each)


def all_agree(flag: bool) -> bool:
    """Whether `flag` is true in every process."""
    if jax.process_count() == 1:
        return flag
    from jax.experimental.multihost_utils import process_allgather

    return bool(np.all(process_allgather(np.array(flag))))
