"""What an encoder is: a map from what a policy has measured and done to its latent state z."""

import abc
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from ... import tuning
from ...design.local_design import LocalDesign
from ...errors import InputError
from ...model.policy import Component
from ...runtime.arrays import Array, cast
from ...runtime.trees import changed, filled
from ..scaling import Deviation, Scaling

if TYPE_CHECKING:
    from ..vision.extractor import FeatureExtractor


class EncoderInput(NamedTuple):
    """All that an encoder may use at one sample. All but `y` is scaled, and zero at the goal.

    Attributes:
        deviation: `.error` is the output less the wanted one.
        prior: the latent model's prediction `A z + B u` from the last sample.
    """

    y: Array
    deviation: Deviation
    integral: Array
    last_input: Array
    prior: Array


class LatentState(NamedTuple):
    """The state of a latent LQR. `shift` is the last `Deviation.shift`."""

    z: Array
    memory: PyTree
    integral: Array
    u: Array
    shift: Array


class EncoderDesign(NamedTuple):
    """What an encoder is built from. `embed` maps the design's state to z."""

    scaling: Scaling
    design: LocalDesign
    embed: np.ndarray
    horizon: int
    hidden: tuple[int, ...]
    rng: np.random.Generator


class Encoder(Component):
    """`z = readout[0] @ a + readout[1] @ b + ...`, for features a, b, ... of its input.

    A subclass defines `features`, and `init` if it has a memory. A block of the readout beyond
    those for the features applies to the integrals.
    """

    readout: tuple[Array, ...] = eqx.field(default=(), kw_only=True)
    filled_in = ("readout",)

    memoryless: ClassVar[bool] = False
    """Whether z depends on the present sample alone, so that the sample time may change."""
    uses_prior: ClassVar[bool] = False
    """Whether the latent model's errors are its own, so that training must move that gently."""
    is_gated: ClassVar[bool] = False
    """Whether its first feature is a linear estimate of the state, and its second a network's."""
    training_obstacle: ClassVar[str | None] = None

    def init(self, scaling: Scaling, y: Array) -> PyTree:
        """The memory before the first sample."""
        return ()

    @abc.abstractmethod
    def features(
        self, scaling: Scaling, memory: PyTree, now: EncoderInput
    ) -> tuple[PyTree, tuple[Array, ...]]:
        """The next memory, and the vectors that the readout applies to. They vanish at the goal."""

    def guess(self, offset: Array) -> Array:
        """The steady z for an output that is off by `offset`, where the encoder needs one."""
        return jnp.zeros(len(self.readout[0]), offset.dtype)

    def build(self, context: EncoderDesign) -> "Encoder":
        """With a readout that estimates the state near the goal, by least squares."""
        with jax.enable_x64(True):
            x, features, at_goal = _linear_responses(cast(self, np.float64), context)
        if not all(np.allclose(part, 0, atol=1e-6) for part in at_goal):
            raise InputError(
                f"The features of {type(self).__name__} must be zero at the goal, but are "
                f"{np.hstack(at_goal)}. Build them from `now.deviation`, or subtract that value."
            )
        estimate = np.linalg.lstsq(np.hstack(features), x, rcond=1e-8)[0].T
        cuts, size = np.cumsum([part.shape[1] for part in features])[:-1], x.shape[1]
        blocks = np.split(context.embed[:, :size] @ estimate, cuts, 1)
        integrals = [context.embed[:, size:]] * bool(len(context.design.integrated))
        return changed(self, readout=(*blocks, *integrals))

    def redesigned(self, context: EncoderDesign, fresh: bool) -> Self:
        """If it `is_gated`: with this design's linear estimate; and its gate too, if `fresh`."""
        return self

    def front_end(self) -> "FeatureExtractor | None":
        """What reduces a picture to the few outputs that the features are made of."""
        return None

    def faded(self, fade: float) -> Self:
        """See `Parametrization.faded`."""
        return self

    def widened(self, factor: float) -> Self:
        """See `Parametrization.widened`."""
        return self

    def step_sizes(self, design: LocalDesign, local: float) -> Self:
        """For the control losses. They see the readout only through the action, trained apart."""
        return changed(filled(self, 1.0), readout=filled(self.readout, 0.0))

    def prediction_step_sizes(self) -> Self:
        """For the prediction losses. What the local design already knows moves least."""
        linear = np.full(self.readout[0].shape, 0.0 if self.uses_prior else tuning.KNOWN_STEP)
        readout = (linear, *filled(self.readout[1:], 1.0))
        return changed(filled(self, tuning.FEATURE_STEP), readout=readout)


def relative_step(gain: Array) -> np.ndarray:
    """The step size of a gain matrix: each entry's own size, and its row's typical one."""
    size = np.abs(np.asarray(gain))
    return size + np.mean(size, axis=-1, keepdims=True) + tuning.LEAST_GAIN_STEP


def _linear_responses(
    encoder: Encoder, context: EncoderDesign, runs: int = 128, steps: int = 24
) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """States of the local model under random inputs; the linearised features; those at the goal.

    Only the second half of each run is kept, when a memory has forgotten its start.
    """
    scaling, model, normal = context.scaling, context.design.model, context.rng.standard_normal
    (size, m), count = model.B.shape, len(context.design.integrated)
    x, u = [normal((runs, size))], [np.zeros((runs, m))]
    for _ in range(steps - 1):
        u.append(normal((runs, m)) - x[-1] @ context.design.K[:, :size].T)
        x.append(x[-1] @ model.A.T + u[-1] @ model.B.T + context.design.pace * normal(x[0].shape))
    x, u = np.stack(x, 1), np.stack(u, 1)
    y = x @ model.C.T + np.sqrt(model.sensor + 1e-5) * normal((runs, steps, len(model.C)))
    prior = (x + x.std((0, 1)) * normal(x.shape)) @ context.embed[:, :size].T

    def run(y: Array, u: Array, prior: Array) -> tuple[Array, ...]:
        def step(memory: PyTree, row: tuple[Array, Array, Array]) -> tuple[PyTree, PyTree]:
            now = EncoderInput(
                row[0], scaling.deviation_of(row[0], None), jnp.zeros(count), *row[1:]
            )
            return encoder.features(scaling, memory, now)

        y = scaling.goal.y[None] + y * scaling.y_scale[None]
        return lax.scan(step, encoder.init(scaling, y[0]), (y, u, prior))[1]

    def linearised(*signals: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
        return jax.jvp(run, jax.tree.map(jnp.zeros_like, signals), signals)

    at_goal, features = jax.vmap(linearised)(y, u, prior)
    x, *features = (np.vstack(list(np.asarray(a)[:, steps // 2 :])) for a in (x, *features))
    return x, features, [np.asarray(part)[0, -1] for part in at_goal]
