"""Diagonal scalings that even out a matrix, so that the units of its signals decide nothing."""

import numpy as np
from jaxtyping import Float

from ..runtime.arrays import Array
from .dense import module, repeat


def balancing(
    sizes: Float[Array, "*k n n"], sweeps: int = 8, step: float = 0.25
) -> Float[Array, "*k n"]:
    """The d that equalises each row's sum and its column's in `sizes[i, j] d[j] / d[i]`.

    Osborne's (1960) iteration, with all of d updated at once, and so by a `step` below his 1/2.
    LAPACK's `gebal` serves the code that never runs under JAX, which has no form of it.
    """
    xp = module(sizes)

    def sweep(_: int, d: Array) -> Array:
        row, column = (sizes @ d[..., None])[..., 0], ((1 / d)[..., None, :] @ sizes)[..., 0, :]
        ratio = row / (column * d * d)
        change = xp.sqrt(xp.sqrt(ratio)) if step == 0.25 else ratio**step
        return d * xp.where((row > 0) & (column > 0), change, 1)

    return repeat(sweeps, sweep, xp.ones_like(sizes[..., 0]))


def equilibration(sizes: np.ndarray) -> tuple[Float[np.ndarray, "p 1"], Float[np.ndarray, "1 m"]]:
    """Divisors of the rows and of the columns that even out their sums (Sinkhorn, 1964)."""
    rows, columns = np.ones((len(sizes), 1)), np.ones((1, sizes.shape[1]))
    for _ in range(20):
        rows = np.where(sizes.any(1), (sizes / columns).sum(1), 1)[:, None]
        columns = np.where(sizes.any(0), (sizes / rows).sum(0), 1)[None]
    return rows, columns
