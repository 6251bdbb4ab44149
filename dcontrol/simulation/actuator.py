"""An actuator that differs from the model's, by a gain or a delay on each input."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ..runtime.arrays import Array


class Memory(NamedTuple):
    """The past inputs, newest first, and the last one that came out."""

    line: Float[Array, "length m"]
    last: Float[Array, " m"]

    @staticmethod
    def at(u: Array, length: int) -> "Memory":
        return Memory(jnp.broadcast_to(u, (length, len(u))), u)


class Actuator(NamedTuple):
    """It delays each input, and scales its distance from a resting value by `gain`.

    The delay is `whole` samples and then an all-pass filter, with its pole at `-fraction`.
    """

    gain: Float[Array, "*k m"]
    whole: Int[Array, "*k m"]
    fraction: Float[Array, "*k m"]

    @staticmethod
    def of(gain: np.ndarray, samples: np.ndarray, angle: np.ndarray | float) -> "Actuator":
        """A part of a sample is exact at the frequency `angle`, in radians a sample."""
        whole, part = np.divmod(samples, 1)
        half = np.clip(angle, 1e-6, 0.99 * np.pi) / 2
        fraction = np.sin(half * (1 - part)) / np.sin(half * (1 + part))
        return Actuator(np.asarray(gain, float), whole.astype(np.int32), fraction)

    def step(self, memory: Memory, u: Array, resting: Array) -> tuple[Memory, Array]:
        """The next memory, and what acts on the plant. `whole` must be below the line's length."""
        queue = jnp.concatenate([u[None], memory.line])
        picked = np.arange(len(memory.line), dtype=np.int32)[:, None] == self.whole[None]
        newer, older = (jnp.where(picked, part, 0).sum(0) for part in (queue[:-1], memory.line))
        delayed = jnp.where(self.fraction < 1, older + self.fraction * (newer - memory.last), newer)
        return Memory(queue[:-1], delayed), delayed + (self.gain - 1) * (delayed - resting)
