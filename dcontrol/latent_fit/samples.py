"""Logs as one table of scaled rows, cut into unbroken runs, with some rows held out."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ..errors import InputError
from ..model.log import Log
from .compression import Compression, compressed

HORIZON = 8
"""The steps of cost by which predictions are judged."""

_HELD_OUT = 10
"""One block of rows in this many is held out."""


@dataclass(frozen=True)
class Samples:
    """All signals are centred and scaled. The last four fields say how."""

    y: Float[np.ndarray, "rows k"]
    u: Float[np.ndarray, "rows m"]
    cost: Float[np.ndarray, " rows"]
    """With `u'Ru` taken off. NaN where it is missing."""
    R: Float[np.ndarray, "m m"]
    lowest: float
    """A number that the state's cost is nowhere below."""
    age: np.ndarray
    """How many rows of its run come before each row; -1 where a signal is missing."""
    remaining: np.ndarray
    """How many come after it."""
    held_out: np.ndarray
    outputs: Compression
    u_mean: np.ndarray
    u_scale: np.ndarray
    cost_scale: float

    def window(self, past: int, rows: np.ndarray) -> np.ndarray:
        """`[y_t, u_{t-1}]`, then that for each of `past` earlier samples.

        Before its start, a run is taken to have had its first output and the mean input.
        """
        age, k, width = self.age[rows], self.y.shape[1], self.y.shape[1] + self.u.shape[1]
        table = np.empty((len(rows), past + 1, width))
        for lag in range(past + 1):
            then = rows - np.clip(age, 0, lag)
            table[:, lag, :k] = self.y[then]
            table[:, lag, k:] = self.u[then - 1] * (age > lag)[:, None]
        return table.reshape(len(rows), -1)

    def ahead(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the costs from each row on. Past the end of a run, the costs are NaN."""
        steps, remaining = np.arange(HORIZON), self.remaining[rows, None]
        then = rows[:, None] + np.minimum(steps, remaining)
        return self.u[then], np.where(steps <= remaining, self.cost[then], np.nan)

    def with_cost(self, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that have a cost."""
        return rows[~np.isnan(self.cost[rows])]

    def needed(self, size: int) -> int:
        """The fewest rows with a cost from which `size` coordinates are fitted."""
        return 10 * (self.y.shape[1] + self.u.shape[1] + size)

    def training(self, before: int, after: int) -> np.ndarray:
        """The rows to learn from that have so many rows of their run before and after them."""
        inside = (self.age >= before) & (self.remaining >= after)
        return np.flatnonzero(inside & ~self.held_out & ~np.roll(self.held_out, -after))


def tabulated(logs: list[Log], R: np.ndarray, rng: np.random.Generator) -> Samples:
    u, cost = np.concatenate([log.u for log in logs]), _costs(logs)
    u_mean, u_scale = np.nanmean(u, 0), np.nanstd(u, 0)
    known = cost[~np.isnan(cost)]
    least, middle, most = np.quantile(known, [0, 0.5, 0.99])
    if np.ptp(known) <= 1e-12 * np.abs(known).max():
        raise InputError("The cost is constant throughout, so the logs do not say what is wanted.")
    scale = float(np.mean(np.minimum(known, most)) - least) or float(np.std(known))
    u, R = (u - u_mean) / u_scale, R * np.outer(u_scale, u_scale) / scale
    cost = cost / scale - np.einsum("ij,ij->i", u @ R, u)
    y, seen, outputs = compressed([log.y for log in logs], cost, rng)
    ends = np.cumsum([len(log) for log in logs])
    usable = seen & ~np.isnan(u).any(1)
    age = _ages(usable, ends[:-1])
    remaining = _ages(usable[::-1], len(u) - ends[:-1])[::-1]
    block = np.arange(len(u)) // int(np.clip(len(u) // (5 * _HELD_OUT), 1, 50))
    held_out = rng.permutation(block[-1] + 1)[block] % _HELD_OUT == 0
    lowest = 0.0 if least >= 0 else float(2 * least - middle) / scale
    scales = outputs, u_mean, u_scale, scale
    return Samples(y, np.nan_to_num(u), cost, R, lowest, age, remaining, held_out, *scales)


def _costs(logs: list[Log]) -> np.ndarray:
    for i, log in enumerate(logs):
        if log.cost is None:
            raise InputError(
                f"Log {i} has no costs, and they are what the latent model learns from. Give each "
                "sample's stage cost: dc.Log(u, y, dt=..., cost=...)."
            )
    cost = np.concatenate([np.asarray(log.cost) for log in logs])
    if np.isnan(cost).all():
        raise InputError("Every cost in the logs is missing, and the model learns from costs.")
    return cost


def _ages(usable: np.ndarray, starts: np.ndarray) -> np.ndarray:
    rows = np.arange(len(usable))
    first = np.where(usable, 0, rows + 1)
    first[starts] = np.maximum(first[starts], starts)
    return rows - np.maximum.accumulate(first)
