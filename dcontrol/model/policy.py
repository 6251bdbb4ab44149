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
from jaxtyping import Float

from ..eager import Array, is_eager
from ..errors import InputError
from .function import Code, UserFunction, call, checked_shape, fingerprint, has_arrays, split, trace
from .plant import Plant
from .signals import Constants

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
        return _sized_by_value(self, scales)


def is_stateful(policy: Any) -> bool:
    return hasattr(policy, "init") and hasattr(policy, "step")


class UserPolicy(Policy):
    """A user's own object with `init` and `step`. It need not take keywords that go unused."""

    arrays: list[Any]
    code: Code = eqx.field(static=True)

    @property
    def own(self) -> Any:
        return self.code.with_arrays(self.arrays)

    def __getattr__(self, name: str) -> Any:
        if name in ("dt", "goal", "limits", "angles", "derivative_gain"):
            return getattr(self.own, name)
        raise AttributeError(name)

    def init(self, y: Any) -> Any:
        return call(self.code, self.arrays, "init", jnp.asarray(y))

    def step(self, state: Any, y: Any, reference: Any = None, applied: Any = None) -> Any:
        extras = {} if reference is None else {"reference": reference}
        if applied is not None and "applied" in inspect.signature(self.own.step).parameters:
            extras["applied"] = applied
        return call(self.code, self.arrays, "step", state, jnp.asarray(y), **extras)

    def replace(self, *, dt: float) -> Any:
        return (
            adopted(self.own.replace(dt=dt))
            if hasattr(self.own, "replace")
            else super().replace(dt=dt)
        )

    def step_sizes(self, scales: Scales) -> Any:
        return _sized_by_value(self, scales)


def _sized_by_value(policy: Any, scales: Scales) -> Any:
    """Nothing is known of a user's numbers but their own size, and that zero gains must move."""
    gain = min(1.0, float(np.median(scales.u) / np.median(scales.y)))
    numbers = eqx.filter(policy, eqx.is_inexact_array)
    return jax.tree.map(lambda a: np.full(a.shape, np.sqrt(np.mean(np.square(a))) + gain), numbers)


def is_built_in(policy: Any) -> bool:
    return type(policy).__module__.startswith("dcontrol.")


def adopted(policy: Any, mark: Any = None) -> Any:
    """A policy with `init` and `step`, as one of ours. `mark` tells its versions apart."""
    if is_built_in(policy):
        return policy
    return UserPolicy(*split(policy, None if has_arrays(policy) else mark or object()))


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
    key = (_outline(policy), len(y), m) if is_built_in(policy) else None
    if key in _FITTING:
        return policy
    closed = trace(lambda y: jnp.asarray(policy.step(policy.init(y), y)[1]), "policy", [y])
    checked_shape(closed.out_avals[0], (m,), "policy")
    if key is None:
        return adopted(policy, fingerprint(closed))
    _FITTING.add(key)
    return policy


_FITTING: set[Any] = set()
"""The outlines of the built-in policies that have been checked, with the sizes they fit."""


def _outline(policy: Any) -> Any:
    leaves, structure = jax.tree.flatten(policy)
    return structure, tuple(map(np.shape, leaves))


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


def as_given(policy: Any) -> Any:
    """The inverse of `as_policy`."""
    if isinstance(policy, UserPolicy):
        return policy.own
    return policy.law.function if isinstance(policy, FunctionPolicy) else policy
