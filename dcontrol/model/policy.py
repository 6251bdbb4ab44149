"""What a policy is."""

import abc
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from ..eager import Array
from ..errors import InputError
from .signals import Constants, check_same_names

M = TypeVar("M", bound=eqx.Module)


@dataclass(frozen=True, eq=False)
class Goal(Constants):
    """The equilibrium that a policy was made for, with the names of that plant's signals."""

    x: np.ndarray
    u: np.ndarray
    y: np.ndarray
    states: tuple[str, ...] | None = None


class Policy(eqx.Module):
    """A controller: `state = policy.init(y)`, then `state, u = policy.step(state, y)`."""

    def __hash__(self) -> int:
        """By identity, since arrays have no hash. This lets `jax.jit` take a bound `step`."""
        return id(self)

    @abc.abstractmethod
    def init(self, y: Any) -> Any:
        """The state before the first step, given the first measurement."""

    @abc.abstractmethod
    def step(
        self, state: Any, y: Any, reference: Any = None, applied: Any = None
    ) -> tuple[Any, Float[Array, " m"]]:
        """The next state, and the input for the measurement `y`, within its limits.

        `reference` is the wanted output; None means the goal. `applied` is the input that was
        really sent for the last sample; None means the policy's own.
        """

    def replace(self, *, dt: float) -> Any:
        """The same policy for another sample time, where that makes sense."""
        if math.isclose(dt, sample_time(self) or dt):
            return self
        raise InputError(
            f"This {type(self).__name__} holds a model of one sample, so its `dt` cannot change. "
            "Train one for the plant at the new `dt`."
        )

    def step_sizes(self, scales: "Scales") -> Any:
        """For each array, the size of a large change in it; zero for what is not trained."""
        return filled(self, 1.0)


class Iterative(Policy):
    """A policy that solves a problem at each sample, within a budget and from a warm start."""

    @abc.abstractmethod
    def converged(self) -> "Iterative":
        """The law that it tends to with a large budget, which has no warm start in its state."""


def converged(policy: Any) -> Any:
    """The policy as it is analysed: with each iterative part at its converged law."""

    def is_iterative(part: Any) -> bool:
        return isinstance(part, Iterative)

    return jax.tree.map(
        lambda part: part.converged() if is_iterative(part) else part, policy, is_leaf=is_iterative
    )


class Scales(NamedTuple):
    """The typical size of each input and output on a task, and its typical time in seconds."""

    u: np.ndarray
    y: np.ndarray
    seconds: float


def filled(tree: Any, value: float) -> Any:
    """`value` in place of each number of the tree, and None for its other leaves."""
    numbers = eqx.filter(tree, eqx.is_inexact_array)
    return jax.tree.map(lambda array: np.full(np.shape(array), value), numbers)


def assembled(cls: type[M], fields: dict[str, Any]) -> M:
    """A module with these fields, made without running its `__init__`."""
    module = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module


def changed(module: M, **changes: Any) -> M:
    """A copy with some fields changed, static ones too."""
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
    return assembled(type(module), fields | changes)


def sample_time(policy: Any) -> float | None:
    """The `dt` that a policy was made for; None if any will do."""
    return getattr(policy, "dt", None)


def goal_of(policy: Any) -> Goal | None:
    goal = getattr(policy, "goal", None)
    return goal if isinstance(goal, Goal) else None


def check_sample_time(policy: Any, wanted: float, whose: str) -> None:
    dt = sample_time(policy)
    if dt is not None and not math.isclose(dt, wanted, rel_tol=1e-9):
        raise InputError(
            f"`policy` was made for dt = {dt:g} s, but {whose} has dt = {wanted:g} s. "
            "Use policy.replace(dt=...) or plant.replace(dt=...)."
        )


def check_names(policy: Any, inputs: tuple[str, ...], outputs: tuple[str, ...], whose: str) -> None:
    """Raise if the policy was made for other signals, or for the same ones in another order."""
    for kind, names in (("outputs", outputs), ("inputs", inputs)):
        check_same_names(getattr(policy, kind, None), names, kind, "`policy` was made for", whose)


class Derived(eqx.Module):
    """A part of a policy from which something costly follows, such as a Riccati gain."""

    @abc.abstractmethod
    def solved(self) -> "Derived":
        """The same part, with that worked out."""


def prepared(policy: Any) -> Any:
    """The policy with its derived parts worked out, so that compiled code need not."""

    def is_derived(part: Any) -> bool:
        return isinstance(part, Derived)

    return jax.tree.map(lambda a: a.solved() if is_derived(a) else a, policy, is_leaf=is_derived)
