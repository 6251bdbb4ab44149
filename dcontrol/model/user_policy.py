"""A user's function, or object with `init` and `step`, as a `Policy`."""

import inspect
import re
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeAlias, TypeGuard

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..errors import InputError
from ..runtime.arrays import Array, ArrayLike
from ..runtime.trees import like, map_parts, parts_of
from ..runtime.user_code.function import Code, split, trace
from ..runtime.user_code.snapshot import Signature
from .policy import Interface, Policy, Scales

_MOST_GUESSED = 32


class Stateful(Protocol):
    """Anything with `init(y)` and `step(state, y)`. It need not take keywords that go unused."""

    @property
    def init(self) -> Callable[..., PyTree]: ...

    @property
    def step(self) -> Callable[..., tuple[PyTree, ArrayLike]]: ...


PolicyLike: TypeAlias = Policy | Stateful | Callable[..., ArrayLike]
"""A policy as users give it. A plain function maps y to u."""


def is_stateful(policy: object) -> TypeGuard[Stateful]:
    return hasattr(policy, "init") and hasattr(policy, "step")


def keywords_of(policy: PolicyLike) -> tuple[str, ...]:
    """Which of `reference` and `applied` its `step` takes."""
    if not is_stateful(policy):
        return ()
    taken = inspect.signature(policy.step).parameters
    follows = "reference" in taken or any(p.kind is p.VAR_KEYWORD for p in taken.values())
    return ("reference",) * follows + ("applied",) * ("applied" in taken)


def keywords_for(
    policy: PolicyLike, reference: ArrayLike | None, applied: ArrayLike | None
) -> dict[str, ArrayLike]:
    """Those of the two that are given and that its `step` takes. A function ignores both."""
    keywords, given = keywords_of(policy), {"reference": reference, "applied": applied}
    if reference is not None and "reference" not in keywords and is_stateful(policy):
        raise InputError(f"A `reference` is given, but {type(policy).__name__}.step takes none.")
    return {name: value for name in keywords if (value := given[name]) is not None}


class Adapter(Policy[PyTree]):
    """Holds any such object as its arrays and the remainder, so that it is a pytree of arrays."""

    arrays: list[jax.Array]
    code: Code = eqx.field(static=True)

    @property
    def own(self) -> Any:
        """What the user gave, with the arrays that this holds now."""
        return self.code.outline.with_arrays(self.arrays)

    def init(self, y: ArrayLike) -> PyTree:
        return self.own.init(jnp.asarray(y)) if is_stateful(self.own) else ()

    def step(
        self,
        state: PyTree,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[PyTree, Array]:
        own, y = self.own, jnp.asarray(y)
        if not is_stateful(own):
            return state, jnp.asarray(own(y))
        after, u = own.step(state, y, **keywords_for(own, reference, applied))
        return after, jnp.asarray(u)

    def interface(self) -> Interface:
        return Interface().with_attributes_of(own) if is_stateful(own := self.own) else Interface()

    def replace(self, *, dt: float) -> Policy:
        if is_stateful(self.own) and hasattr(self.own, "replace"):
            return adopted(self.own.replace(dt=dt))  # pyright: ignore[reportAttributeAccessIssue]
        return super().replace(dt=dt)

    def map_policies(self, function: Callable[[Policy], Policy]) -> Self:
        if not parts_of(self.own, Policy):
            return self
        arrays, outline = split(map_parts(function, self.own, Policy))
        return type(self)(arrays, Code(outline))

    def export_obstacle(self) -> str | None:
        return Policy.export_obstacle(self.own)

    def step_sizes(self, scales: Scales) -> Self:
        return like(self, Policy.step_sizes(self.own, scales))


def adopted(policy: PolicyLike) -> Policy:
    """Any of the forms that users give, as a `Policy`."""
    if isinstance(policy, Policy):
        return policy
    if not (is_stateful(policy) or callable(policy)):
        raise InputError(
            "`policy` must be a function y -> u or have `init` and `step`, "
            f"but is a {type(policy).__name__}."
        )
    arrays, outline = split(policy)
    return Adapter(arrays, Code(outline))


def as_given(policy: Policy) -> PolicyLike:
    """The inverse of `adopted`."""
    return policy.own if isinstance(policy, Adapter) else policy


def split_given(policy: Policy) -> tuple[list[jax.Array], Signature]:
    """The arrays of what the user gave, and the remainder."""
    return (policy.arrays, policy.code.outline) if isinstance(policy, Adapter) else split(policy)


def first_input(policy: Any, y: Array) -> jax.Array:
    """What a policy, as the user gave it, does with its first measurement."""
    u = policy.step(policy.init(y), y)[1] if is_stateful(policy) else policy(y)
    return jnp.ravel(jnp.asarray(u))


def fewest_outputs(policy: PolicyLike) -> int:
    """The fewest outputs that a policy works on."""
    sizes, first = list(range(1, _MOST_GUESSED + 1)), None
    for size in sizes:
        try:
            trace(lambda y: first_input(policy, y), "policy", [np.zeros(size)])
        except InputError as error:
            first = first or error
            if size <= _MOST_GUESSED:  # An error about shapes names the size that would fit.
                named = (int(n) + more for n in re.findall(r"\d+", str(error)) for more in (0, 1))
                sizes += sorted({n for n in named if _MOST_GUESSED < n < 10**6} - set(sizes))
        else:
            return size
    raise InputError(str(first))
