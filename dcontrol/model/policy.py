"""What a policy is, and how a plain function becomes one."""

import abc
import dataclasses
import inspect
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ..eager import is_eager
from ..errors import InputError
from .function import UserFunction, trace
from .plant import Plant
from .signals import Constants

M = TypeVar("M")


@dataclass(frozen=True, eq=False)
class Goal(Constants):
    """The equilibrium that a policy was made for, with the names of that plant's signals."""

    x: np.ndarray
    u: np.ndarray
    y: np.ndarray
    states: tuple[str, ...] | None = None


class Policy(eqx.Module):
    """A controller: `state = policy.init(y)`, then `state, u = policy.step(state, y)`."""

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

    def replace(self, *, dt: float) -> "Policy":
        """The same policy for another sample time, where that makes sense."""
        if sample_time(self) is None or math.isclose(dt, self.dt):  # pyright: ignore[reportAttributeAccessIssue]
            return self
        raise InputError(
            f"This {type(self).__name__} holds a model of one sample, so its `dt` cannot change. "
            "Train one for the plant at the new `dt`."
        )

    def step_sizes(self, scales: "Scales") -> Any:
        """For each array, the size of a large change in it; zero for what is not trained."""
        return filled(self, 1.0)


class Scales(NamedTuple):
    """The typical size of each input and output on a task, and its typical time in seconds."""

    u: np.ndarray
    y: np.ndarray
    seconds: float


def filled(tree: Any, value: float) -> Any:
    """`value` in place of each number of the tree, and None for its other leaves."""
    numbers = eqx.filter(tree, eqx.is_inexact_array)
    return jax.tree.map(lambda array: np.full(np.shape(array), value), numbers)


def step_sizes(policy: Any, scales: Scales) -> Any:
    return policy.step_sizes(scales) if isinstance(policy, Policy) else filled(policy, 1.0)


def assembled(cls: type[M], fields: dict[str, Any]) -> M:
    """A module with these fields, made without running its `__init__`."""
    module = object.__new__(cls)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module


def changed(module: M, **changes: Any) -> M:
    """A copy with some fields changed, static ones too."""
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}  # pyright: ignore[reportArgumentType]
    return assembled(type(module), fields | changes)


def sample_time(policy: Any) -> float | None:
    """The `dt` that a policy was made for; None if any will do."""
    return getattr(policy, "dt", None)


def goal_of(policy: Any) -> Goal | None:
    goal = getattr(policy, "goal", None)
    return goal if isinstance(goal, Goal) else None


class FunctionPolicy(Policy):
    """A function or Equinox module `y -> u`."""

    law: UserFunction

    def init(self, y: Any) -> tuple[()]:
        return ()

    def step(
        self, state: Any, y: Any, reference: Any = None, applied: Any = None
    ) -> tuple[Any, Array]:
        y = jnp.asarray(y)
        return state, self.law(y, dtype=jnp.result_type(y, 1.0))

    def step_sizes(self, scales: Scales) -> Any:
        """Nothing is known of a user's numbers but their own size, and that zero gains must move."""
        numbers = eqx.filter(self, eqx.is_inexact_array)
        gain = min(1.0, float(np.median(scales.u) / np.median(scales.y)))
        return jax.tree.map(lambda a: np.full(a.shape, np.sqrt(np.mean(np.square(a))) + gain), numbers)


def is_stateful(policy: Any) -> bool:
    return hasattr(policy, "init") and hasattr(policy, "step")


def act(policy: Any, state: Any, y: Any, reference: Any, applied: Any) -> tuple[Any, Any]:
    """`policy.step`. A user's own need not take `applied`, nor a `reference` that is not in use."""
    extras = {} if reference is None else {"reference": reference}
    if applied is not None and "applied" in inspect.signature(policy.step).parameters:
        extras["applied"] = applied
    return policy.step(state, y, **extras)


def check_sample_time(policy: Any, wanted: float, whose: str) -> None:
    dt = sample_time(policy)
    if dt is not None and not math.isclose(dt, wanted, rel_tol=1e-9):
        raise InputError(
            f"`policy` was made for dt = {dt:g} s, but {whose} has dt = {wanted:g} s. "
            "Use policy.replace(dt=...) or plant.replace(dt=...)."
        )


def as_policy(policy: Any, plant: Plant) -> Any:
    """`policy` with `init` and `step`, once it is known to fit the plant."""
    y, m = np.zeros(len(plant.outputs)), len(plant.inputs)
    if not is_stateful(policy):
        if not callable(policy):
            raise InputError(
                "`policy` must be a function y -> u or have `init` and `step`, "
                f"but is a {type(policy).__name__}."
            )
        return FunctionPolicy(UserFunction(policy, "policy", [y], (m,)))
    check_sample_time(policy, plant.dt, "the plant")
    policy = prepared(policy) if is_eager() else policy
    _check_shapes(policy, len(y), m)
    return policy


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


_FITS: set[Any] = set()


def _check_shapes(policy: Any, outputs: int, inputs: int) -> None:
    leaves, structure = jax.tree.flatten(policy)
    key = (structure, tuple(np.shape(a) if eqx.is_array(a) else id(a) for a in leaves), outputs)
    if (key, inputs) in _FITS:
        return
    closed = trace(
        lambda y: jnp.asarray(policy.step(policy.init(y), y)[1]), "policy", [np.zeros(outputs)]
    )
    if closed.out_avals[0].size != inputs:
        raise InputError(
            f"`policy` gives inputs of shape {closed.out_avals[0].shape}, "
            f"but the plant takes {inputs}."
        )
    if all(map(eqx.is_array, leaves)):
        _FITS.add((key, inputs))


def as_given(policy: Any) -> Any:
    """The inverse of `as_policy`."""
    return policy.law.function if isinstance(policy, FunctionPolicy) else policy
