"""The network that reduces a picture to a few readings of the plant's state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..eager import Array, cast, jit
from ..io.archive import stored
from ..model.policy import Goal, changed
from ..model.signals import Constants
from .frame import as_outputs
from .network import Trunk
from .sketch import Sketch


@stored
@dataclass(frozen=True, eq=False)
class Camera(Constants):
    """The plant's own signals, and each reading's value at the goal, its unit and its kind."""

    goal: Goal
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    y_scale: np.ndarray
    centre: np.ndarray
    unit: np.ndarray
    angles: np.ndarray


@stored
class Lens(eqx.Module):
    """`code = top (trunk(y - y_goal) - trunk(0))`, so the goal's picture reads as the goal.

    The code holds each reading's scaled distance from the goal. For an angle it holds the sine
    there, and the cosine less 1 at its end, so that it has no jump at half a turn.
    """

    trunk: Trunk
    top: Array
    camera: Camera = eqx.field(static=True)

    @staticmethod
    def of(sketch: Sketch, hidden: Sequence[int], rng: np.random.Generator) -> "Lens":
        """A lens with the right slope at the goal. It must be trained to see further."""
        task, angles = sketch.original, sketch.task.plant.signals.output_angles
        x, u, y = (np.asarray(a, float) for a in (task.goal.x, task.goal.u, task.goal.y))
        unit = np.where(angles, 1, np.abs(sketch.rows) @ sketch.scale)
        names = (task.plant.inputs, task.plant.outputs)
        contrast = np.full(len(y), sketch.contrast or 1.0)
        camera = Camera(
            Goal(x, u, y, task.plant.states), *names, contrast, sketch.rows @ x, unit, angles
        )
        trunk = cast(Trunk(len(y), hidden, rng), np.float64)
        first = 0.3 * trunk.weights[0] / contrast
        # Some units start as matched filters, the readings that let the least noise through.
        wanted = Lens.slope_for(sketch, camera)
        filters = (wanted @ np.linalg.pinv(sketch.slope, 1e-8))[: min(len(unit), len(first))]
        first[: len(filters)] = filters
        trunk = changed(trunk, weights=(first, *trunk.weights[1:]))
        with jax.enable_x64(True):
            through = np.asarray(_through(trunk, sketch.slope))
        return Lens(trunk, wanted @ np.linalg.pinv(through, 1e-8), camera)

    @staticmethod
    def slope_for(sketch: Sketch, camera: Camera) -> np.ndarray:
        """The Jacobian that the code should have by the state, at the goal."""
        return np.pad(sketch.rows / camera.unit[:, None], ((0, camera.angles.sum()), (0, 0)))

    def code(self, difference: Array) -> Array:
        """The code of a picture that differs from the goal's by this much."""
        return self.top @ (self.trunk(difference) - self.trunk(jnp.zeros_like(difference)))

    def code_for(self, readings: Array) -> Array:
        """The code that gives these readings."""
        camera = self.camera
        away = (readings - camera.centre.astype(readings.dtype)) / camera.unit.astype(
            readings.dtype
        )
        turned = away[np.flatnonzero(camera.angles)]
        return jnp.concatenate([jnp.where(camera.angles, jnp.sin(away), away), jnp.cos(turned) - 1])

    def read(self, y: Any, name: str = "y") -> Array:
        """The readings of a picture, which may come flat or in its own shape."""
        y, outputs = jnp.asarray(y), self.camera.outputs
        return _read(self, as_outputs(y.ravel() if y.size == len(outputs) else y, outputs, name))

    def step_sizes(self) -> "Lens":
        """For each number, the size of a large change. All of a unit's inputs may push one way."""

        def sizes(weight: Any) -> np.ndarray:
            size = np.sqrt(np.mean(np.square(weight)) / np.shape(weight)[-1])
            return np.full(np.shape(weight), size)

        return jax.tree.map(sizes, self)


@jit
def _through(trunk: Trunk, slope: Array) -> Array:
    return jax.jacfwd(lambda x: trunk(slope @ x))(jnp.zeros(slope.shape[1]))


@jit
def _read(lens: Lens, y: Array) -> Array:
    camera = lens.camera
    code = cast(lens, y.dtype).code(y - camera.goal.y.astype(y.dtype))
    cosines = iter(code[len(camera.angles) :])
    away = [
        jnp.arctan2(value, 1 + next(cosines)) if angle else value
        for value, angle in zip(code, camera.angles, strict=False)
    ]
    return camera.centre.astype(y.dtype) + camera.unit.astype(y.dtype) * jnp.stack(away)
