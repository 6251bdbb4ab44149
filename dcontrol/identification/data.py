"""Logs, cut and packed into chunks of one length, so that one compiled program serves them all."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int

from ..errors import InputError
from ..estimation.sequence import plant_inputs
from ..model.log import Log, held_inputs
from ..model.signals import Signals
from ..runtime.arrays import Array
from ..runtime.trees import take

T = TypeVar("T")

_LONGEST = 2560
_HELD_OUT = 0.2
_BRIDGED = 2
"""An input that is missing for up to this many samples is held. A longer gap ends an experiment."""


def concatenated(trees: Iterable[T]) -> T:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


class Data(eqx.Module):
    """Experiments end to end, with rows of missing outputs that fill each chunk up to `length`."""

    y: Float[Array, "rows p"]
    held: Float[Array, "rows m"]
    acting: Float[Array, "rows m"]
    age: Int[Array, " rows"]
    """Samples since the experiment began."""
    since_split: Int[Array, " rows"]
    """Samples since its held-out end began; negative before that."""
    length: int = eqx.field(static=True)

    @property
    def chunks(self) -> list[Self]:
        return [take(self, slice(i, i + self.length)) for i in range(0, len(self.y), self.length)]

    def subset(self, count: int = 4) -> Self:
        """At most so many chunks, spread evenly."""
        chunks = self.chunks
        picks = np.unique(np.linspace(0, len(chunks) - 1, count).round().astype(int))
        return concatenated(chunks[i] for i in picks)

    def masked(self, rows: Array) -> Self:
        """Without the outputs where `rows` is true."""
        return replace(self, y=np.where(rows[:, None], np.nan, self.y))

    def training(self) -> Self:
        return self.masked(self.since_split >= 0)

    def held_out(self) -> Self:
        """As if each experiment began shortly before its held-out end."""
        age = self.since_split + 10
        return replace(self.masked(age < 0), age=np.clip(age, 0, self.age))


def packed(pieces: list[Log], signals: Signals | None = None) -> Data:
    """For a plant with the delay and the limits of `signals`; by default, none."""
    groups: list[list[Log]] = [[]]
    for piece in pieces:
        if sum(map(len, groups[-1])) + len(piece) > _LONGEST:
            groups.append([])
        groups[-1].append(piece)
    rows = np.arange(max(sum(map(len, group)) for group in groups))

    def experiment(piece: Log) -> Data:
        age, inputs = np.arange(len(piece)), plant_inputs(signals, held_inputs(piece.u))
        return Data(piece.y, *inputs, age, age - training_rows(piece), len(rows))

    def chunk(group: list[Log]) -> Data:
        count = sum(map(len, group))
        full = take(concatenated(map(experiment, group)), np.minimum(rows, count - 1))
        return replace(full.masked(rows >= count), age=full.age * (rows < count))

    return concatenated(map(chunk, groups))


def usable_pieces(logs: list[Log]) -> list[Log]:
    """The stretches whose inputs are known, none longer than a chunk."""
    found = []
    for log in logs:
        unknown = np.pad(np.isnan(log.u).any(1), 1)
        gaps = np.flatnonzero(np.diff(unknown)).reshape(-1, 2)
        ends = np.r_[0, gaps[gaps[:, 1] - gaps[:, 0] > _BRIDGED].ravel(), len(log)]
        for first, last in ends.reshape(-1, 2):
            cuts = np.linspace(first, last, -(-(last - first) // _LONGEST) + 1).astype(int)
            found += [log[a:b] for a, b in pairwise(cuts) if b - a >= 5]
    found = [p for p in found if not np.isnan(p.u).all(0).any() and np.isfinite(p.y).any()]
    if (total := sum(np.isfinite(piece.y).any(1).sum() for piece in found)) < 30:
        raise InputError(
            f"The logs have {total} usable samples, and a fit needs at least 30, in stretches of "
            "5 or more whose inputs are known."
        )
    y = np.concatenate([piece.y for piece in found])
    for name, column in zip(found[0].outputs, y.T, strict=True):
        if not np.isfinite(column).any() or np.nanmin(column) == np.nanmax(column):
            raise InputError(
                f"The output {name!r} is missing or constant throughout. Leave it out."
            )
    return found


def training_rows(piece: Log) -> int:
    """How many of a piece's first rows are not held out."""
    return len(piece) - max(1, round(_HELD_OUT * len(piece)))
