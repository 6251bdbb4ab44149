"""The gains and the delays under which some of the training episodes run."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .. import tuning
from ..runtime.arrays import Array
from ..simulation.actuator import Actuator


class Stress(NamedTuple):
    """A gain in dB, either way; and a delay in samples, exact at `angle` radians a sample."""

    gain_db: float
    samples: float
    angle: float

    @staticmethod
    def of(wanted: Mapping[str, float], crossover: float, dt: float) -> "Stress":
        """A phase margin counts as the delay that uses it up."""
        lag = math.radians(wanted.get("phase_deg", 0)) / crossover if crossover else 0
        samples = max(min(lag, tuning.LONGEST_LAG), wanted.get("delay", 0) / dt)
        return Stress(wanted.get("gain_db", 0), samples, crossover or 1.0)

    @property
    def line(self) -> int:
        """Room for that delay, should the crossover fall a little; 0 if there is no stress."""
        return math.ceil(1.2 * self.samples + 0.5) if self.gain_db or self.samples else 0

    def actuators(self, rng: np.random.Generator, inputs: int, line: int) -> Actuator:
        """One for each episode of an epoch. A stressed one has one change, at one input."""
        shape = (tuning.EPOCH, tuning.BATCH, 1)
        stressed = np.arange(tuning.BATCH)[:, None] >= tuning.BATCH - tuning.STRESSED
        share = rng.uniform(*tuning.STRESS_SHARES, shape) * stressed
        share = share * (rng.integers(inputs, size=shape) == np.arange(inputs))
        kind = rng.choice([-1, 1] * bool(self.gain_db) + [0] * bool(self.samples) or [0], shape)
        samples = np.minimum(share * (kind == 0) * self.samples, line - 0.01)
        return Actuator.of(10 ** (share * kind * self.gain_db / 20), samples, self.angle)


def is_stressed(actuator: Actuator) -> Array:
    return ((actuator.gain != 1) | (actuator.whole > 0) | (actuator.fraction < 1)).any(-1)
