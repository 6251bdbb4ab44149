"""What a policy's hooks give to `train`, so that it need not know the policy's kind."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PyTree

from ..runtime.arrays import Array, Scalar
from ..runtime.trees import changed, filled
from .policy import Policy, Scales
from .task import Task

if TYPE_CHECKING:
    from ..design.detuning import Detuning
    from ..design.local_design import LocalDesign

T = TypeVar("T")


class Segments(NamedTuple):
    """Short stretches of episodes that had noise on their inputs.

    Attributes:
        state, y: what `Parametrization.recorded` gave; the state only for the first sample.
        applied: row k is the input that was sent before measurement k.
        weight: undoes the preference for eventful stretches with which these were drawn.
    """

    state: PyTree
    y: Float[jax.Array, "*rows length p"]
    applied: Float[jax.Array, "*rows length m"]
    cost: Float[jax.Array, "*rows length"]
    reference: Array | None
    weight: Float[jax.Array, "*rows"]


class PredictionErrors(NamedTuple):
    """The squared errors of a model and of guessing no change; the true and predicted costs."""

    missed: Scalar = 0.0
    naive: Scalar = 0.0
    costs: Scalar = 0.0


class Parametrization(eqx.Module):
    """The numbers in which a policy is trained. In this base class, they are its own arrays."""

    policy: Policy

    def assembled(self) -> Policy:
        """The policy that these numbers stand for, as a differentiable function of them."""
        return self.policy

    def finished(self) -> Policy:
        """The policy as users get it."""
        return self.policy

    def step_sizes(self, scales: Scales, design: "LocalDesign", local: float) -> Self:
        """As `Policy.step_sizes`. `local` scales those that decide the linearisation alone."""
        return changed(self, policy=self.policy.step_sizes(scales))

    @property
    def starts_as_regulator(self) -> bool:
        """Whether near the goal it starts as the LQR of the present output."""
        return False

    def detuner(self, task: Task) -> "Callable[[Detuning], Self | None] | None":
        """What gives these numbers with another linear design at the goal, if it can."""
        return None

    def kept_linear(self) -> Self:
        """With a network that does not act yet switched off for good, where that leaves a law."""
        return self

    def faded(self, fade: float) -> Self:
        """With a linear law that hands over to a network at the distance `1 / fade`, if new."""
        return self

    def widened(self, factor: float) -> Self:
        """With the zone in which a linear law acts alone made larger, if there is one."""
        return self

    def amplified(self, factor: float) -> Self | None:
        """With a network's share of the input scaled up; None if it has no such share."""
        return None

    @property
    def model(self) -> eqx.Module | None:
        """A model inside the policy that learns to predict. Only then are the rest called."""
        return None

    def with_model(self, model: eqx.Module | None) -> Self:
        return self

    def resolved(self) -> Self:
        """With what follows from the model, such as a gain, brought up to date."""
        return self

    def projected(self) -> Self:
        """With the model brought back within its constraints after a step."""
        return self

    def prediction_step_sizes(self, design: "LocalDesign") -> Self:
        return filled(self, 0.0)

    def recorded(self, state: PyTree, y: Array) -> tuple[PyTree, Array]:
        """What `prediction_loss` needs of the whole policy's state and of a measurement."""
        return (), y[:0]

    def prediction_loss(self, segments: Segments) -> tuple[Scalar, PredictionErrors]:
        return 0.0, PredictionErrors()


class Checkpointed(Protocol):
    def __call__(self, function: Callable[..., T], like: T, /, *args: object) -> T:
        """`function(*args)`, which is shaped `like` that, from disk if it has been run before."""
        ...


class Pretraining(NamedTuple):
    """A cheaper surrogate task, a policy for it, and the way back to the real task.

    Attributes:
        ignored: the states that need not reach their goals.
        obstacle: why the real loop cannot be stable, where the surrogate hides that.
        transfer: (the trained policy, a seed, the effort, checkpoints) -> one for the real task.
    """

    task: Task
    policy: Policy
    ignored: np.ndarray
    obstacle: str | None
    transfer: Callable[..., Policy]
