"""Tested margins: put a gain or a delay into the nonlinear loop, and see if it comes to rest."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ...runtime.trees import take
from ...simulation.actuator import Actuator
from .case_result import Case, decibels
from .starts import Starts
from .trials import MOST_STEPS, Fate, Rig, Runs, Yardstick, fates

_RESOLUTION = 0.015
"""A loop that rests this near a linearised margin is taken to have that margin."""

_LEAST_GAIN, _MOST_GAIN, _LONGEST = 0.05, 1e3, 4000
"""A margin beyond these is tested only as far as them. The last is in samples."""

_RADIANS = 120
"""A run is first judged after so many radians at the loop's lowest crossing frequency."""


class Tested(NamedTuple):
    """The gains (low, high) and the delay in seconds under which the loop still came to rest."""

    gain: tuple[float, float]
    delay: float
    note: str | None = None

    @property
    def gain_db(self) -> float:
        return min(map(decibels, self.gain))


class Change(NamedTuple):
    """Of one input: a gain, and a delay in samples that is exact at `angle` radians a sample."""

    input: int
    gain: float = 1.0
    samples: float = 0.0
    angle: float = 1.0
    share: float = 0.0
    """How much of the linearised margin that is."""

    def scaled(self, share: float) -> "Change":
        return self._replace(gain=self.gain**share, samples=self.samples * share, share=share)


class Tester:
    """Holds the states from which the unchanged loop comes to rest without reaching a limit.

    `cases` must all be stable, and off their limits.
    """

    def __init__(self, rig: Rig, cases: Sequence[Case], starts: Starts) -> None:
        self._rig, self._cases, self._starts, self._dt = rig, cases, starts, rig.plant.dt
        self._channels = [
            [loop.inputs[i] for case in cases for loop in case.loops]
            for i in range(len(rig.plant.inputs))
        ]
        angles = [
            crossing.frequency * self._dt
            for channels in self._channels
            for own in channels
            for crossing in (
                *own.phase_crossings,
                *(c for c in own.gain_crossings if c.factor in own.gain),
            )
        ]
        pace = -math.log(max(case.spectral_radius for case in cases) + 1e-9)
        self._pace = max(min((angle for angle in angles if angle > 0), default=10 * pace), pace)
        self._patience = max(
            512, 4 * starts.steps, math.ceil(min(_RADIANS / self._pace, MOST_STEPS))
        )
        self.restless = 0
        """From how many of the task's own starts the unchanged loop fails, off its limits."""

    @property
    def is_too_slow(self) -> bool:
        return self._pace * MOST_STEPS < _RADIANS / 3

    def _limits(self, i: int) -> tuple[Change, Change, Change]:
        """The linearised margins of an input, or as much of them as is tested."""
        own = self._channels[i]
        low, high = max(c.gain[0] for c in own), min(c.gain[1] for c in own)
        crossings = [crossing for channel in own for crossing in channel.phase_crossings]
        first = min(crossings, key=lambda crossing: crossing.delay, default=None)
        samples = min(c.delay for c in own) / self._dt
        samples = min(samples, _LONGEST) if samples < math.inf else min(3 / self._pace + 8, 250)
        angle = 1.0 if first is None else first.frequency * self._dt
        return (
            Change(i, max(low, _LEAST_GAIN)),
            Change(i, min(high, _MOST_GAIN)),
            Change(i, 1, samples, angle),
        )

    @functools.cached_property
    def _origins(self) -> tuple[Runs, Yardstick, np.ndarray, np.ndarray]:
        """The runs as they leave their last limit; their yardstick, ripple and the task's size."""
        rig, starts = self._rig, self._starts
        longest = max(self._limits(i)[2].samples for i in range(len(self._channels)))
        runs = rig.started(starts.episodes, starts.rest, math.ceil(longest))
        usual = rig.advanced(runs, starts.steps)[1]
        yardstick = Yardstick.of(usual, runs.rest, self._patience)
        found, last = fates(rig, runs, yardstick, np.arange(len(runs.rest)))
        size = np.median(np.nan_to_num(usual.distance[starts.size == 1], posinf=0), 0)
        ripple = np.zeros_like(size)
        if any(case.is_rough for case in self._cases):  # What friction or a quantiser leaves.
            n = len(rig.plant.states)
            bounds = [1.5 * case.ripple for case in self._cases if case.ripple is not None]
            allowed = np.max([0.1 * size[:n], *bounds], 0)
            small = (last.distance[:, :n] <= allowed[None]).all(1)
            ripple = 2 * last.distance[small].max(0, initial=0)
            ripple[:n], ripple[n:] = np.max([ripple[:n], *bounds], 0), np.inf
            found[small] = Fate.RESTS
        is_small, is_free = starts.size < 0.05, last.on_limit <= starts.steps
        strays = np.where(
            is_small, found != Fate.RESTS, (starts.size == 1) & (found == Fate.RESTLESS)
        )
        self.restless = int(np.sum(strays & is_free)) * starts.are_the_tasks
        # A start between the task's and the goal may lie where no episode goes.
        counts = (last.on_limit == 0) | (starts.size == 1) | is_small
        kept = counts & (found == Fate.RESTS) & (last.on_limit <= 4 * starts.steps)
        runs, yardstick, waiting = take((runs, yardstick, last.on_limit), kept)
        runs = rig.advanced(runs, np.asarray(waiting))[0] if kept.any() else runs
        return runs, yardstick, np.asarray(ripple), size

    def survives(self, changes: Sequence[Change]) -> np.ndarray:
        """For each change, whether the loop comes to rest from all those states."""
        with jax.enable_x64(True):
            runs, yardstick, ripple, size = self._origins
            count, m = runs.memory.last.shape
            if self.restless or not (count and changes):
                return np.full(len(changes), not self.restless)
            groups, rows = np.divmod(np.arange(len(changes) * count), count)
            which, gain, samples, angle, share = np.array(changes)[groups].T[..., None]
            own = which == np.arange(m)[None]
            actuator = Actuator.of(np.where(own, gain, 1), own * samples, angle)
            runs, (near, slow, patience) = take((runs, yardstick), rows)
            # A ripple grows without bound as the loop nears its margin.
            grown = np.minimum(
                ripple / np.maximum(1 - share, 0.01), np.maximum(3 * ripple, size / 4)
            )
            slower = np.maximum(patience * np.minimum(gain[:, 0], 1) ** -0.5, 16 * samples[:, 0])
            yardstick = Yardstick(near + grown, slow, np.minimum(slower, MOST_STEPS))
            found = fates(self._rig, runs._replace(actuator=actuator), yardstick, groups)[0]
        return (found == Fate.RESTS).reshape(len(changes), count).all(1)

    def margins(self) -> Tested | None:
        """The tested margins; None if no run could tell."""
        if self.is_too_slow:
            return None
        limits = [limit for i in range(len(self._channels)) for limit in self._limits(i)]
        shares = _largest_shares(limits, self.survives)
        if self.restless:
            note = f"from {self.restless} of the starts the loop itself does not come to rest there"
            return Tested((1.0, 1.0), 0.0, note + ", though it is off its limits")
        if not len(self._origins[0].rest):
            return None
        own = [channel for channels in self._channels for channel in channels]
        lows, highs, delays = zip(*((*c.gain, c.delay) for c in own), strict=True)
        short = [limit.scaled(s) for limit, s in zip(limits, shares, strict=True)]
        low, high, late = ([c for c in short[k::3] if c.share < 1] for k in range(3))
        return Tested(
            (max([*lows, *(c.gain for c in low)]), min([*highs, *(c.gain for c in high)])),
            min([*delays, *(c.samples * self._dt for c in late)]),
        )


def _ladder(limit: Change) -> list[float]:
    """The shares of a margin to try first. A loop can fail at one and yet rest at a larger."""
    return [1 / 3, 2 / 3, 1 - min(0.1, _RESOLUTION / abs(math.log(limit.gain) or 1))]


def _unit(limit: Change, share: float) -> float:
    """The change of share that changes a margin by about its own size."""
    return 2 * max(share, 0.03) if limit.samples else min(1.5, 1.5 / abs(math.log(limit.gain)))


def _largest_shares(
    limits: Sequence[Change], survives: Callable[[Sequence[Change]], np.ndarray]
) -> list[float]:
    """For each margin, the largest share that was survived below the least that was not; or 1."""
    good, bad = [0.0] * len(limits), [math.inf] * len(limits)
    tries = [(i, share) for i, limit in enumerate(limits) for share in _ladder(limit)]
    while tries:
        passed = survives([limits[i].scaled(share) for i, share in tries])
        for (i, share), ok in zip(tries, passed, strict=True):
            if share < bad[i]:
                (good if ok else bad)[i] = share
        tries = [
            (i, good[i] + (bad[i] - good[i]) * k / 4)
            for i, limit in enumerate(limits)
            if math.inf > bad[i] - good[i] > _RESOLUTION * _unit(limit, good[i])
            for k in (1, 2, 3)
        ]
    return [1.0 if math.isinf(b) else g for g, b in zip(good, bad, strict=True)]
