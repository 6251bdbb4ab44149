"""The parts of a latent LQR that was learned from logs: its encoders and its model."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..eager import Array
from ..io.archive import stored
from .encoders import Encoder, Evidence
from .frame import Frame
from .latent_model import LatentModel
from .network import Trunk


@stored
class LinearObserver(Encoder):
    """`z = M (A z + B u) + E v + e + (terms in earlier v)`, for `v = [error, last input]`."""

    readout: tuple[Array, ...]
    """M, E, and the identity for the rest."""
    taps: Array
    """What v adds to z one sample later, two samples later, and so on."""
    offset: Array
    start: Array
    """From the first output to the z before it."""

    @property
    def memoryless(self) -> bool:
        return False

    def sensed(self, error: Array) -> Array:
        """What the observer uses of the output."""
        return error

    def init(self, frame: Frame, y: Array) -> Any:
        """The sums that earlier samples add to coming ones, as if the output had always been y."""
        if not len(self.taps):
            return ()
        sensed = self.sensed(frame.see(y, None).error)
        later = np.triu(np.ones((len(self.taps),) * 2, sensed.dtype))
        return later @ (self.taps[:, :, : len(sensed)] @ sensed)

    def guess(self, offset: Array) -> Array:
        return self.start @ self.sensed(offset)

    def features(self, frame: Frame, memory: Any, now: Evidence) -> tuple[Any, tuple[Array, ...]]:
        news, rest = jnp.concatenate([self.sensed(now.seen.error), now.last_input]), self.offset
        if len(self.taps):
            rest = rest + memory[0]
            memory = jnp.concatenate([memory[1:], jnp.zeros_like(memory[:1])]) + self.taps @ news
        return memory, (now.prior, news, rest)


@stored
class NeuralObserver(LinearObserver):
    """The same, on the output's components and a network's features of them."""

    basis: Array
    centre: Array
    """The components at the goal."""
    trunk: Trunk
    top: Array

    def sensed(self, error: Array) -> Array:
        parts = self.basis @ error
        hidden = self.trunk(self.centre + parts) - self.trunk(self.centre)
        return jnp.concatenate([parts, self.top @ hidden])


@stored
class NoisyLatentModel(LatentModel):
    """A latent model whose expected costs include what the coming noise adds."""

    noise: Array = eqx.field(kw_only=True)
    """The covariance of `z' - A z - B u`."""

    def predict(self, z: Array, inputs: Array) -> tuple[Array, Array]:
        def step(spread: Array, _: None) -> tuple[Array, Array]:
            return self.A @ spread @ self.A.T + self.noise, jnp.sum(self.F @ spread * self.F)

        states, costs = super().predict(z, inputs)
        return states, costs + lax.scan(step, jnp.zeros_like(self.A), length=len(inputs))[1]
