"""Integral action that does not wind up."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from ..design.local_design import LocalDesign
from ..model.signals import Constants
from ..runtime.arrays import Array
from ..runtime.registry import stored


def winds_up(push: Array, excess: Array) -> Array:
    """Where a change of `push` in the input would drive it further past a limit that it exceeds."""
    return push * excess > 0


@stored("IntegralAction")
@dataclass(frozen=True, eq=False)
class IntegralAction(Constants):
    """Sums `rows @ error`. `effect` is what a unit of each sum does to the input."""

    rows: np.ndarray
    effect: np.ndarray

    @staticmethod
    def of(design: LocalDesign) -> "IntegralAction":
        effect = -design.K[:, len(design.model.A) :] / design.model.u_scale[:, None]
        return IntegralAction(design.integrated, effect)

    @property
    def size(self) -> int:
        return len(self.rows)

    def update(
        self, integral: Array, error: Array, excess: Array, restraint: Array | None = None
    ) -> Array:
        """The next sums. `excess` is the part of the wanted input that the limits cut off.

        An error of more than about `1 / restraint` counts for no more than that. A large one is
        mostly a start's, and its sum would have to be paid back by a long overshoot.
        """
        if not self.size:
            return integral
        change = self.rows.astype(error.dtype) @ error
        if restraint is not None:
            own = change / np.linalg.norm(self.rows, axis=1).astype(error.dtype)
            change = change / jnp.sqrt(1 + (restraint.astype(error.dtype) * own) ** 2)
        blocked = winds_up(change, excess @ self.effect.astype(error.dtype))
        return integral + jnp.where(blocked, 0, change)
