"""Logs, cut and packed into chunks of one length, so that one compiled program serves them all."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..estimation.sequence import plant_inputs
from ..model.log import Log, held_inputs
from ..model.signals import Signals

_LONGEST = 2560
_HELD_OUT = 0.2
_BRIDGED = 2
"""An input that is missing for up to this many samples is held. A longer gap ends an experiment."""


class Chunk(NamedTuple):
    y: np.ndarray
    held: np.ndarray
    acting: np.ndarray
    age: np.ndarray
    """Samples since the experiment began."""
    left_out: np.ndarray
    """Samples since its held-out end began; negative before that."""


def pieces(logs: list[Log]) -> list[Log]:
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


def fitted_rows(piece: Log) -> int:
    """How many of a piece's first rows are not held out."""
    return len(piece) - max(1, round(_HELD_OUT * len(piece)))


@dataclass(frozen=True)
class Data:
    chunks: list[Chunk]

    @staticmethod
    def of(found: list[Log], signals: Signals | None = None) -> "Data":
        """For a plant with the delay and the limits of `signals`; by default, none."""
        groups: list[list[Chunk]] = [[]]
        for piece in found:
            if sum(len(part.y) for part in groups[-1]) + len(piece) > _LONGEST:
                groups.append([])
            age, inputs = np.arange(len(piece)), plant_inputs(signals, held_inputs(piece.u))
            groups[-1].append(Chunk(piece.y, *inputs, age, age - fitted_rows(piece)))
        joined = [Chunk(*map(np.concatenate, zip(*group, strict=True))) for group in groups]
        length = max(len(chunk.y) for chunk in joined)

        def padded(chunk: Chunk) -> Chunk:
            rows = np.arange(length)
            full = Chunk(*(a[np.minimum(rows, len(a) - 1)] for a in chunk))
            real = rows < len(chunk.y)
            return full._replace(y=np.where(real[:, None], full.y, np.nan), age=full.age * real)

        return Data([padded(chunk) for chunk in joined])

    def joined(self, name: str) -> np.ndarray:
        """One field of all chunks, end to end."""
        return np.concatenate([getattr(chunk, name) for chunk in self.chunks])

    def sample(self, count: int = 4) -> "Data":
        """At most so many chunks, spread evenly."""
        picks = np.unique(np.linspace(0, len(self.chunks) - 1, count).round().astype(int))
        return Data([self.chunks[i] for i in picks])

    def hiding(self, hidden: Any) -> "Data":
        """Without the outputs of the rows where `hidden(chunk)` is true."""
        return replace(
            self,
            chunks=[
                chunk._replace(y=np.where(hidden(chunk)[:, None], np.nan, chunk.y))
                for chunk in self.chunks
            ],
        )

    def held_out(self) -> "Data":
        """As if each experiment began shortly before its held-out end."""
        late = self.hiding(lambda chunk: chunk.left_out < -10).chunks
        return Data([c._replace(age=np.clip(c.left_out + 10, 0, c.age)) for c in late])

    def fitted(self) -> "Data":
        return self.hiding(lambda chunk: chunk.left_out >= 0)
