"""A user's function or object as a policy.

Its code is read again at each call of the library, which then runs that snapshot throughout.
"""

import inspect
import re
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, PyTree

from ..eager import is_eager
from ..errors import InputError
from .function import (
    Code,
    UserFunction,
    check_indices,
    checked_shape,
    explained,
    is_built_in,
    split,
    trace,
)
from .plant import Plant
from .policy import Policy, Scales, check_names, check_sample_time, prepared
from .snapshot import Signature, Snapshot

_MOST_GUESSED = 32


def is_stateful(policy: object) -> bool:
    return hasattr(policy, "init") and hasattr(policy, "step")


class FunctionPolicy(Policy):
    """A function or Equinox module `y -> u`."""

    law: UserFunction

    def init(self, y: ArrayLike) -> tuple[()]:
        return ()

    def step(
        self, state: PyTree, y: Any, reference: Any = None, applied: Any = None
    ) -> tuple[PyTree, Array]:
        y = jnp.asarray(y)
        return state, self.law(y, dtype=jnp.result_type(y, 1.0))

    def step_sizes(self, scales: Scales) -> "FunctionPolicy":
        return _sized_by_value(self, scales)


Extras = tuple[str, ...]
"""Which of the keywords `reference` and `applied` a step is given."""


class UserPolicy(Policy):
    """A user's own object with `init` and `step`. It need not take keywords that go unused."""

    arrays: list[Array]
    code: Code = eqx.field(static=True)
    start: Snapshot | None = eqx.field(static=True, default=None)
    steps: tuple[tuple[Extras, Snapshot], ...] = eqx.field(static=True, default=())

    @property
    def own(self) -> Any:
        return self.code.outline.with_arrays(self.arrays)

    def __getattr__(self, name: str) -> Any:
        if name in ("dt", "goal", "limits", "angles", "derivative_gain", "inputs", "outputs"):
            return getattr(self.own, name)
        raise AttributeError(name)

    @property
    def keywords(self) -> Extras:
        """Those that the user's `step` takes."""
        taken = inspect.signature(self.own.step).parameters
        any_keyword = any(p.kind is p.VAR_KEYWORD for p in taken.values())
        return ("reference",) * (any_keyword or "reference" in taken) + ("applied",) * (
            "applied" in taken
        )

    def init(self, y: Any) -> PyTree:
        y = jnp.asarray(y)
        if self.start is None:
            return self.own.init(y)
        return self.start(self.arrays, y, dtype=y.dtype)

    def step(
        self, state: PyTree, y: Any, reference: Any = None, applied: Any = None
    ) -> tuple[PyTree, Array]:
        y, keywords = jnp.asarray(y), self.keywords
        if reference is not None and "reference" not in keywords:
            raise InputError(
                f"A `reference` is given, but {type(self.own).__name__}.step takes none."
            )
        given = {"reference": reference, "applied": applied}
        extras = {name: given[name] for name in keywords if given[name] is not None}
        if self.start is None:
            return self.own.step(state, y, **extras)
        return dict(self.steps)[tuple(extras)](self.arrays, state, y, extras, dtype=y.dtype)

    def traced(self, y: np.ndarray, only: np.dtype | None) -> tuple["UserPolicy", Array]:
        """The policy with its snapshots, and the shape of its input."""
        outline, keywords = self.code.outline, self.keywords

        def step(arrays: list[Array], state: PyTree, y: Array, extras: dict[str, Array]) -> PyTree:
            after, u = outline.with_arrays(arrays).step(state, y, **extras)
            return after, jnp.asarray(u)

        def init(arrays: list[Array], y: Array) -> PyTree:
            # A state may start as a plain 0 and become a vector of floats.
            state = outline.with_arrays(arrays).init(y)
            later = jax.eval_shape(lambda: step(arrays, state, y, {})[0])
            return jax.tree.map(_widened, state, later)

        def snapshot(function: Callable[..., PyTree], *args: PyTree) -> Snapshot:
            return Snapshot.of(function, Signature.of((self.arrays, *args)), only=only)

        with explained("policy", [y]):
            start = snapshot(init, y)
            state = start.results
            steps: dict[Extras, Snapshot] = {(): snapshot(step, state, y, {})}
            u = steps[()].results[1]
            if only is None:
                check_indices(lambda y: self.own.step(self.own.init(y), y), [y])
        examples = {"reference": y, "applied": np.zeros(u.size)}
        for extras in {keywords[:1], keywords[1:], keywords} - {()}:
            steps[extras] = snapshot(step, state, y, {name: examples[name] for name in extras})
        ordered = tuple((extras, steps[extras]) for extras in sorted(steps))
        return UserPolicy(self.arrays, self.code, start, ordered), u

    def replace(self, *, dt: float) -> Policy:
        if hasattr(self.own, "replace"):
            return adopted(self.own.replace(dt=dt))
        return super().replace(dt=dt)

    def step_sizes(self, scales: Scales) -> "UserPolicy":
        return _sized_by_value(self, scales)


def _widened(first: ArrayLike, later: jax.ShapeDtypeStruct) -> Array:
    first = jnp.asarray(first)
    if first.dtype != later.dtype:
        first = first.astype(jnp.result_type(first, later.dtype))
    return first if first.shape == later.shape else jnp.broadcast_to(first, later.shape)


def _sized_by_value(policy: PyTree, scales: Scales) -> PyTree:
    """Nothing is known of a user's numbers but their own size, and that zero gains must move."""
    gain = min(1.0, float(np.median(scales.u) / np.median(scales.y)))
    numbers = eqx.filter(policy, eqx.is_inexact_array)
    return jax.tree.map(lambda a: np.full(a.shape, np.sqrt(np.mean(np.square(a))) + gain), numbers)


def adopted(policy: Any) -> Policy:
    """A function, or an object with `init` and `step`, as one of our policies."""
    if not is_stateful(policy):
        if not callable(policy):
            raise InputError(
                "`policy` must be a function y -> u or have `init` and `step`, "
                f"but is a {type(policy).__name__}."
            )
        return FunctionPolicy(UserFunction.untraced(policy))
    if is_built_in(policy):
        return policy
    arrays, outline = split(policy)
    return UserPolicy(arrays, Code(outline))


def _is_users(part: object) -> bool:
    return isinstance(part, FunctionPolicy | UserPolicy)


def has_user_code(policy: PyTree) -> bool:
    """Whether a policy is the user's own, or wraps one that is."""
    parts = jax.tree.leaves(policy, is_leaf=_is_users)
    return not is_built_in(policy) or any(map(_is_users, parts))


def as_policy(policy: Any, plant: Plant, *, only: np.dtype | None = None) -> Policy:
    """`policy` as it is now, with `init` and `step`, once it is known to fit the plant.

    With `only`, it runs in that precision alone, and keeps the arrays that it was given.
    """
    policy = adopted(prepared(policy) if is_eager() and only is None else policy)
    check_sample_time(policy, plant.dt, "the plant")
    check_names(policy, plant.inputs, plant.outputs, "the plant")
    return snapshot_of(policy, len(plant.outputs), len(plant.inputs), only)


def snapshot_of(policy: Policy, outputs: int, inputs: int, only: np.dtype | None = None) -> Policy:
    """The policy with snapshots of the user's code in it, once it is known to have these sizes."""
    y = np.zeros(outputs)

    def traced(part: PyTree) -> PyTree:
        shape = (inputs,) if part is policy else None
        if isinstance(part, FunctionPolicy) and part.law.snapshot is None:
            law = UserFunction.of(part.law.function, "policy", [y], shape, only=only, afresh=False)
            return FunctionPolicy(law)
        if isinstance(part, UserPolicy) and part.start is None:
            whole, u = part.traced(y, only)
            checked_shape(u, shape, "policy")
            return whole
        return part

    if has_user_code(policy):
        policy = jax.tree.map(traced, policy, is_leaf=_is_users)
    if not _is_users(policy):
        _check_sizes(policy, y.astype(only or float), inputs)
    return policy


_FITTING: set[Hashable] = set()
"""The outlines of some built-in policies that have been checked, with the sizes that they fit."""


def _check_sizes(policy: Policy, y: np.ndarray, inputs: int) -> None:
    leaves, structure = jax.tree.flatten(policy)
    key = (structure, tuple(map(np.shape, leaves)), len(y), inputs)
    if key not in _FITTING:
        closed = trace(lambda y: jnp.asarray(policy.step(policy.init(y), y)[1]), "policy", [y])
        checked_shape(closed.out_avals[0], (inputs,), "policy")
        if len(_FITTING) > 100:
            _FITTING.clear()
        _FITTING.add(key)


def as_given(policy: PyTree) -> Any:
    """The inverse of `as_policy`."""

    def own(part: FunctionPolicy | UserPolicy) -> object:
        return part.own if isinstance(part, UserPolicy) else part.law.function

    if _is_users(policy):
        return own(policy)
    if not has_user_code(policy):
        return policy
    return jax.tree.map(lambda p: adopted(own(p)) if _is_users(p) else p, policy, is_leaf=_is_users)


def first_input(policy: Any, y: Array | np.ndarray) -> Array:
    """What a policy, as the user gave it, does with its first measurement."""
    u = policy.step(policy.init(y), y)[1] if is_stateful(policy) else policy(y)
    return jnp.ravel(jnp.asarray(u))


def fewest_outputs(policy: object) -> int:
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


def code_digests(tree: PyTree) -> list[bytes]:
    """What tells the users' code in a tree from any other, also in another process."""

    def snapshots(part: object) -> list[Snapshot | None]:
        if isinstance(part, UserPolicy):
            return [part.start, *(snapshot for _, snapshot in part.steps)]
        return [part.snapshot] if isinstance(part, UserFunction) else []

    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, UserFunction | UserPolicy))
    return [found.digest for part in parts for found in snapshots(part) if found is not None]
