"""The network that reduces a picture to a few readings of the plant's state."""

from collections.abc import Sequence
from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...model.policy import Goal
from ...model.signals import Constants
from ...runtime.arrays import Array, ArrayLike, cast
from ...runtime.jit import jit
from ...runtime.registry import stored
from ...runtime.trees import changed
from ..network import Trunk
from ..scaling import as_outputs
from .surrogate import Surrogate


@stored("Camera")
@dataclass(frozen=True, eq=False)
class ImageSignals(Constants):
    """The plant's own signals, and each reading's value at the goal, its unit and its kind."""

    goal: Goal
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    y_scale: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    angles: np.ndarray


@stored("Lens", signals="camera")
class FeatureExtractor(eqx.Module):
    """`code = top (trunk(y - y_goal) - trunk(0))`, so the goal's picture reads as the goal.

    The code holds each reading's scaled distance from the goal. For an angle it holds the sine
    there, and the cosine less 1 at its end, so that it has no jump at half a turn.
    """

    trunk: Trunk
    top: Array
    signals: ImageSignals = eqx.field(static=True)

    @staticmethod
    def of(
        surrogate: Surrogate, hidden: Sequence[int], rng: np.random.Generator
    ) -> "FeatureExtractor":
        """An extractor with the right slope at the goal. It must be trained to see further."""
        task, angles = surrogate.original, surrogate.task.plant.signals.output_angles
        x, u, y = (np.asarray(a, float) for a in (task.goal.x, task.goal.u, task.goal.y))
        unit = np.where(angles, 1, np.abs(surrogate.rows) @ surrogate.scale)
        names = (task.plant.inputs, task.plant.outputs)
        contrast = np.full(len(y), surrogate.contrast or 1.0)
        signals = ImageSignals(
            Goal(x, u, y, task.plant.states), *names, contrast, surrogate.rows @ x, unit, angles
        )
        trunk = cast(Trunk(len(y), hidden, rng), np.float64)
        first = 0.3 * trunk.weights[0] / contrast
        # Some units start as matched filters, the readings that let the least noise through.
        wanted = FeatureExtractor.slope_for(surrogate, signals)
        filters = (wanted @ np.linalg.pinv(surrogate.slope, 1e-8))[: min(len(unit), len(first))]
        first[: len(filters)] = filters
        trunk = changed(trunk, weights=(first, *trunk.weights[1:]))
        with jax.enable_x64(True):
            through = np.asarray(_through(trunk, surrogate.slope))
        return FeatureExtractor(trunk, wanted @ np.linalg.pinv(through, 1e-8), signals)

    @staticmethod
    def slope_for(surrogate: Surrogate, signals: ImageSignals) -> np.ndarray:
        """The Jacobian that the code should have by the state, at the goal."""
        return np.pad(surrogate.rows / signals.unit[:, None], ((0, signals.angles.sum()), (0, 0)))

    def code(self, difference: Array) -> Array:
        """The code of a picture that differs from the goal's by this much."""
        return self.top @ (self.trunk(difference) - self.trunk(jnp.zeros_like(difference)))

    def code_for(self, readings: Array) -> Array:
        """The code that gives these readings."""
        signals = self.signals
        away = (readings - signals.centre.astype(readings.dtype)) / signals.unit.astype(
            readings.dtype
        )
        turned = away[np.flatnonzero(signals.angles)]
        return jnp.concatenate(
            [jnp.where(signals.angles, jnp.sin(away), away), jnp.cos(turned) - 1]
        )

    def read(self, y: ArrayLike, name: str = "y") -> Array:
        """The readings of a picture, which may come flat or in its own shape."""
        y, outputs = jnp.asarray(y), self.signals.outputs
        return _read(self, as_outputs(y.ravel() if y.size == len(outputs) else y, outputs, name))

    def step_sizes(self) -> "FeatureExtractor":
        """For each number, the size of a large change. All of a unit's inputs may push one way."""

        def sizes(weight: Array) -> np.ndarray:
            size = np.sqrt(np.mean(np.square(weight)) / np.shape(weight)[-1])
            return np.full(np.shape(weight), size)

        return jax.tree.map(sizes, self)


@jit
def _through(trunk: Trunk, slope: Array) -> Array:
    return jax.jacfwd(lambda x: trunk(slope @ x))(jnp.zeros(slope.shape[1]))


@jit
def _read(extractor: FeatureExtractor, y: Array) -> Array:
    signals = extractor.signals
    code = cast(extractor, y.dtype).code(y - signals.goal.y.astype(y.dtype))
    cosines = iter(code[len(signals.angles) :])
    away = [
        jnp.arctan2(value, 1 + next(cosines)) if angle else value
        for value, angle in zip(code, signals.angles, strict=False)
    ]
    return signals.centre.astype(y.dtype) + signals.unit.astype(y.dtype) * jnp.stack(away)
