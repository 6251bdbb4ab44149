"""The verdict and the figures of one closed loop at one equilibrium."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ...model.task import Episode
from ...model.trim import Equilibrium
from ...runtime.arrays import Array
from .channel import Channel
from .linear_loop import LinearLoop


@dataclass(frozen=True)
class Case:
    """One closed loop at one equilibrium. At a kink it has a linearisation for each side.

    `objection` is a reason to withhold "stable" that the eigenvalues do not show.
    """

    loops: tuple[LinearLoop, ...]
    equilibrium: Equilibrium | None = None
    offset: np.ndarray | None = None
    fast_mode_radius: float = 0.0
    params: Mapping[str, Array] | None = None
    saturated: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    objection: str | None = None
    hidden_radius: float = 0.0
    """The size of a pole of the policy that acts only nonlinearly."""
    ripple: np.ndarray | None = None
    episode: Episode | None = None
    """Its parameters and its reference."""
    is_rough: bool = False
    """Whether it has a kink, friction or a flat spot at the equilibrium."""

    @property
    def stable(self) -> bool:
        return self.objection is None and all(loop.stable for loop in self.loops)

    @property
    def spectral_radius(self) -> float:
        radius = max((loop.spectral_radius for loop in self.loops), default=math.inf)
        return max(radius, self.hidden_radius)

    @property
    def disk(self) -> float:
        return min(loop.disk for loop in self.loops) if self.stable else 0.0

    def peak(self, offset: float) -> float:
        """Ms for an `offset` of 0 and Mt for 1, at the worst input."""
        return max(loop.peak(offset) for loop in self.loops) if self.stable else math.inf

    def least(self, of: Callable[[Channel], float], unstable: float = 0.0) -> float:
        return min(of(c) for loop in self.loops for c in loop.inputs) if self.stable else unstable


def decibels(factor: float) -> float:
    return abs(20 * math.log10(factor)) if factor else math.inf


def gain_db(channel: Channel) -> float:
    return min(map(decibels, channel.gain))


MEASURES: dict[str, Callable[[Case], float]] = {
    "gain_db": lambda case: case.least(gain_db),
    "phase_deg": lambda case: case.least(lambda c: c.phase_deg),
    "delay": lambda case: case.least(lambda c: c.delay),
    "disk": lambda case: case.disk,
}
"""The margins of the linearised loop. More is better."""

FIGURES = MEASURES | {
    "sensitivity": lambda case: case.peak(0),
    "complementary": lambda case: case.peak(1),
    "fast_mode_radius": lambda case: case.fast_mode_radius,
}
