"""The parts of a latent LQR that was learned from logs: its encoders and its model."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from ...runtime.arrays import Array
from ...runtime.registry import stored
from ..network import Trunk
from ..scaling import Scaling
from .encoder import Encoder, EncoderInput
from .model import LatentModel


@stored("LinearObserver")
class LinearObserver(Encoder):
    """`z = M (A z + B u) + E v + e + (terms in earlier v)`, for `v = [error, last input]`.

    The readout is M, E, and the identity for the other terms.
    """

    taps: Array
    """What v adds to z one sample later, two samples later, and so on."""
    offset: Array
    start: Array
    """From the first output to the z before it."""

    training_obstacle = (
        "`policy` comes from fit_latent, so its latent state is not this plant's. `train` cannot "
        "go on with it. Leave `policy` out, or fit again on more logs."
    )

    def sensed(self, error: Array) -> Array:
        """What the observer uses of the output."""
        return error

    def init(self, scaling: Scaling, y: Array) -> PyTree:
        """The sums that earlier samples add to coming ones, as if the output had always been y."""
        if not len(self.taps):
            return ()
        sensed = self.sensed(scaling.deviation_of(y, None).error)
        later = np.triu(np.ones((len(self.taps),) * 2, sensed.dtype))
        return later @ (self.taps[:, :, : len(sensed)] @ sensed)

    def guess(self, offset: Array) -> Array:
        return self.start @ self.sensed(offset)

    def features(
        self, scaling: Scaling, memory: PyTree, now: EncoderInput
    ) -> tuple[PyTree, tuple[Array, ...]]:
        news, rest = (
            jnp.concatenate([self.sensed(now.deviation.error), now.last_input]),
            self.offset,
        )
        if len(self.taps):
            rest = rest + memory[0]
            memory = jnp.concatenate([memory[1:], jnp.zeros_like(memory[:1])]) + self.taps @ news
        return memory, (now.prior, news, rest)


@stored("NeuralObserver")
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


@stored("NoisyLatentModel")
class NoisyLatentModel(LatentModel):
    """A latent model whose expected costs include what the coming noise adds."""

    noise: Array = eqx.field(kw_only=True)
    """The covariance of `z' - A z - B u`."""

    def predict(self, z: Array, inputs: Array) -> tuple[Array, Array]:
        def step(spread: Array, _: None) -> tuple[Array, Array]:
            return self.A @ spread @ self.A.T + self.noise, jnp.sum(self.F @ spread * self.F)

        states, costs = super().predict(z, inputs)
        return states, costs + lax.scan(step, jnp.zeros_like(self.A), length=len(inputs))[1]
