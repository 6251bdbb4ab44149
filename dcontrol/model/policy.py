"""What a policy is, and the hooks through which the library learns more about one."""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import numpy as np

from ..errors import InputError
from ..runtime.arrays import Array, ArrayLike, Scalar
from ..runtime.registry import is_self_contained, stored
from ..runtime.trees import changed, map_parts, parts_of
from .signals import Constants, check_same_names

if TYPE_CHECKING:
    from ..design.local_design import LocalDesign
    from .task import Task
    from .training_hooks import Parametrization, Pretraining

State = TypeVar("State")


@stored("Goal")
@dataclass(frozen=True, eq=False)
class Goal(Constants):
    """The equilibrium that a policy was made for, with the names of that plant's states."""

    x: np.ndarray
    u: np.ndarray
    y: np.ndarray
    states: tuple[str, ...] | None = None


class Interface(NamedTuple):
    """What a policy says about the signals that it was made for. None says nothing.

    Attributes:
        dt: the sample time. Another is refused, as are other names of `inputs` and `outputs`.
        limits: (low, high) of the input.
        angles: which outputs wrap.
        derivative_gain: K_D in `u = ... - K_D dy/dt`.
        set_point: the wanted outputs where `step` is given none; NaN for those that are free.
        output_scale: how far each output typically moves.
    """

    dt: float | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None
    goal: Goal | None = None
    limits: tuple[np.ndarray, np.ndarray] | None = None
    angles: np.ndarray | None = None
    derivative_gain: Array | None = None
    set_point: np.ndarray | None = None
    output_scale: np.ndarray | None = None

    def with_attributes_of(self, source: object) -> "Interface":
        """With what `source` has under the names of the fields up to `derivative_gain`."""
        found = {name: getattr(source, name, None) for name in self._fields[:7]}
        # A user's attribute may have one of these names and another meaning.
        kinds = {"goal": Goal, "inputs": tuple | list, "outputs": tuple | list}
        found = {
            k: v for k, v in found.items() if v is not None and isinstance(v, kinds.get(k, object))
        }
        return self._replace(**found)

    def check_sample_time(self, wanted: float, whose: str) -> None:
        if self.dt is not None and not math.isclose(self.dt, wanted, rel_tol=1e-9):
            raise InputError(
                f"`policy` was made for dt = {self.dt:g} s, but {whose} has dt = {wanted:g} s. "
                "Use policy.replace(dt=...) or plant.replace(dt=...)."
            )

    def check_names(self, inputs: tuple[str, ...], outputs: tuple[str, ...], whose: str) -> None:
        """Raise if the policy was made for other signals, or for the same ones in another order."""
        check_same_names(self.outputs, outputs, "outputs", "`policy` was made for", whose)
        check_same_names(self.inputs, inputs, "inputs", "`policy` was made for", whose)


class Scales(NamedTuple):
    """The typical size of each input and output on a task, and its typical time in seconds."""

    u: np.ndarray
    y: np.ndarray
    seconds: float


class Component(eqx.Module):
    """A policy, or a part of one that users can subclass."""

    filled_in: ClassVar[tuple[str, ...]] = ()
    """The fields that the library sets, and that a user's template therefore lacks."""


def has_user_code(component: object) -> bool:
    """Whether it, or a part of it, may read more than its fields: see `self_contained`."""
    parts = parts_of(component, Component)
    return not is_self_contained(component) or any(map(has_user_code, parts))


class Policy(Component, Generic[State]):
    """A controller: `state = policy.init(y)`, then `state, u = policy.step(state, y)`.

    A subclass defines those two. The other methods are hooks, whose defaults also reach any
    policies among its fields.
    """

    wraps: ClassVar[str | None] = None
    """The name of a field that holds another policy, for the same signals in the same units."""

    def __hash__(self) -> int:
        """By identity, since arrays have no hash. This lets `jax.jit` take a bound `step`."""
        return id(self)

    @abc.abstractmethod
    def init(self, y: ArrayLike) -> State:
        """The state before the first step, given the first measurement."""

    @abc.abstractmethod
    def step(
        self,
        state: State,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[State, Array]:
        """The next state, and the input for the measurement `y`, within its limits.

        `reference` is the wanted output; None means the goal. `applied` is the input that was
        really sent for the last sample; None means the policy's own.
        """

    def interface(self) -> Interface:
        """By default the attributes of the same names, and else the wrapped policy's answer."""
        inner = Interface() if self.wraps is None else getattr(self, self.wraps).interface()
        return inner.with_attributes_of(self)

    def replace(self, *, dt: float) -> "Policy":
        """The same policy for another sample time, where that makes sense."""
        if math.isclose(dt, self.interface().dt or dt):
            return self
        raise InputError(
            f"This {type(self).__name__} holds a model of one sample, so its `dt` cannot change. "
            "Train one for the plant at the new `dt`."
        )

    def map_policies(self, function: Callable[["Policy"], "Policy"]) -> Self:
        """A copy with `function` applied to each policy among the fields."""
        return map_parts(function, self, Policy)

    def prepared(self) -> Self:
        """With what follows from its fields worked out once, such as a Riccati gain."""
        return self.map_policies(lambda part: part.prepared())

    def converged(self) -> Self:
        """The law that margins judge: a solver's at convergence, with no warm start as state."""
        return self.map_policies(lambda part: part.converged())

    def export_obstacle(self) -> str | None:
        """Why it cannot be exported to C, if that is known beforehand."""
        return next(filter(None, (p.export_obstacle() for p in parts_of(self, Policy))), None)

    def step_sizes(self, scales: Scales) -> Self:
        """A copy with, in place of each number, the size of a large change; 0 keeps it fixed.

        By default that is the array's own size, plus a typical gain so that zeros can move.
        """
        gain = min(1.0, float(np.median(scales.u) / np.median(scales.y)))

        def size(node: Array | Policy) -> Array | Policy:
            if isinstance(node, Policy):
                return node.step_sizes(scales)
            if not eqx.is_inexact_array(node):
                return node
            return np.full(node.shape, np.sqrt(np.mean(np.square(node))) + gain)

        return jax.tree.map(size, self, is_leaf=lambda a: a is not self and isinstance(a, Policy))

    def parametrization(self, whole: "Policy", design: "LocalDesign") -> "Parametrization | None":
        """The coordinates in which to train `whole`, whose core this is; None for its arrays."""
        return None

    def pretraining(self, whole: "Policy", task: "Task") -> "Pretraining | None":
        """A cheaper task on which to train `whole` first, if there is one."""
        return None

    def with_leak(self, share: Scalar) -> Self:
        """The same law, whose limits pass this share of a gradient that leads back inside them."""
        return self


def core_of(policy: Policy) -> Policy:
    """The policy inside all that say what they wrap."""
    return policy if policy.wraps is None else core_of(getattr(policy, policy.wraps))


def with_core(policy: Policy, core: Policy) -> Policy:
    """`policy` with `core` in place of `core_of(policy)`."""
    if policy.wraps is None:
        return core
    return changed(policy, **{policy.wraps: with_core(getattr(policy, policy.wraps), core)})
