"""Share a batch of episodes among all devices, those of other processes too."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .jit import Flat

T = TypeVar("T")


def are_several() -> bool:
    return jax.device_count() > 1


def sharded(function: Callable[..., T], shared: tuple, *batches: tuple) -> T:
    """`function(shared, *batches)`, with each device taking some rows of the batches.

    It must close over no traced value. Every device gets the whole result, so that every process
    can read it.
    """
    if not are_several():
        return function(shared, *batches)
    mesh, rows = Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows")
    count = len(jax.tree.leaves(batches)[0])
    spare = -count % mesh.size
    padded = jax.tree.map(lambda a: jnp.concatenate([a, jnp.repeat(a[:1], spare, 0)]), batches)
    mapped = jax.shard_map(
        lambda shared, batches: function(shared.tree(), *batches),
        mesh=mesh,
        in_specs=(PartitionSpec(), rows),
        out_specs=rows,
        check_vma=False,
    )
    everywhere = NamedSharding(mesh, PartitionSpec())
    results = jax.lax.with_sharding_constraint(mapped(Flat(shared), padded), everywhere)
    return jax.tree.map(lambda a: a[:count], results)


def all_agree(flag: bool) -> bool:
    """Whether `flag` is true in every process."""
    if jax.process_count() == 1:
        return flag
    from jax.experimental.multihost_utils import process_allgather

    return bool(np.all(process_allgather(np.array(flag))))
