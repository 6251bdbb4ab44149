"""Make one network agree with the median of several, on inputs that the logs do not contain.

Networks that fit short logs equally well differ widely on new inputs, and their median is nearer
the plant than any one can be told to be. The result is still one model of the order asked for.
"""

from collections.abc import Callable

import numpy as np

from ..runtime import cores
from . import stages
from .data import Chunk, Data
from .fit import Fit, descend

_MOST_MEMBERS = 12
_BUDGET = 16_000
"""Samples times members. A log too long for four members needs none."""


def _shuffled(chunk: Chunk, rng: np.random.Generator) -> Chunk:
    """With new inputs of the same spectrum and the same values, once each state has been found."""
    u = chunk.acting
    spectrum = np.fft.rfft(u - u.mean(0), axis=0)
    phases = np.exp(2j * np.pi * rng.random((len(spectrum), 1)))
    ranks = np.fft.irfft(spectrum * phases, len(u), axis=0).argsort(0).argsort(0)
    new, share = np.take_along_axis(np.sort(u, 0), ranks, 0), np.clip(chunk.age / 15 - 2, 0, 1)
    return chunk._replace(acting=u + share[:, None] * (new - u))


def agreed(
    fits: list[Fit], guess: Callable[[int], Fit], data: Data, rng: np.random.Generator
) -> Fit:
    """The first of `fits`, if the others bear it out. Else a committee's, grown from `guess`."""
    count = min(_MOST_MEMBERS, _BUDGET // len(data.joined("y")))
    if count < 4 or not stages.runs_free(fits[0], data):
        return fits[0]
    new = Data([_shuffled(chunk, rng) for chunk in data.chunks for _ in range(count // 3)])
    asked = np.isfinite(new.joined("y"))

    def distance(a: np.ndarray, b: np.ndarray) -> float:
        away = np.nan_to_num(fits[0].relative(a, b), nan=1)[asked]
        return float(np.sqrt(np.mean(np.minimum(np.abs(away), 1) ** 2)))

    doubt = distance(*(stages.free_run(fit, new) for fit in fits[:2]))
    if doubt < 0.7 * (best_error := stages.free_run_error(fits[0], data)):
        return fits[0]

    def member(guess: Fit) -> Fit:
        return list(stages.unaided(stages.likeliest(guess, data, 40), data))[-1]

    members = cores.each(member, [guess(i) for i in range(count)])
    errors = [stages.free_run_error(fit, data) for fit in members]
    members = [members[i] for i in np.argsort(errors)[: -(count // 4)] if errors[i] < 0.7]
    if len(members) < 3 or np.median(errors) > 2 * best_error + doubt:
        return fits[0]
    runs = [stages.free_run(fit, new) for fit in members]
    with np.errstate(all="ignore"):
        median = np.median(np.nan_to_num(runs, nan=np.inf), 0)
    taught = np.split(np.where(asked & np.isfinite(median), median, np.nan), len(new.chunks))
    lessons = [chunk._replace(y=y) for chunk, y in zip(new.chunks, taught, strict=True)]
    pupil = members[int(np.argmin([distance(run, median) for run in runs]))]
    return descend(pupil, Data(data.chunks + lessons), 40)
