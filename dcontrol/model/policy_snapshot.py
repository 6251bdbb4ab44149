"""Check that a policy fits a plant, and take a snapshot of any user's code in it.

That code is read again at each call of the library, which then runs that snapshot throughout. It is
traced again unless all its `dependencies` are known, and have stayed the same.
"""

from collections.abc import Callable, Hashable
from typing import Self, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ..runtime.arrays import Array, ArrayLike, is_eager
from ..runtime.jit import Flat
from ..runtime.registry import self_contained
from ..runtime.user_code.dependencies import dependencies
from ..runtime.user_code.function import (
    UserFunction,
    check_indices,
    checked_shape,
    explained,
    trace,
)
from ..runtime.user_code.snapshot import Mode, Signature, Snapshot
from .faults import control_law
from .plant import Plant
from .policy import Interface, Policy, has_user_code
from .user_policy import (
    PolicyLike,
    adopted,
    as_given,
    first_input,
    is_stateful,
    keywords_for,
    keywords_of,
    split_given,
)

Keywords = tuple[str, ...]
Steps = tuple[tuple[Keywords, Snapshot], ...]
T = TypeVar("T")

_KNOWN: dict[Hashable, PyTree] = {}
"""For some recent policies: their traces, or for self-contained ones that their sizes fit."""


def _remember(key: Hashable, value: T) -> T:
    if len(_KNOWN) > 64:
        _KNOWN.clear()
    _KNOWN[key] = value
    return value


@self_contained
class PolicySnapshot(Policy[PyTree]):
    """A policy's arrays, with the traces of its `init` and of its `step` for each set of keywords.

    A plain function has no `init` to trace.
    """

    arrays: list[jax.Array]
    outline: Signature = eqx.field(static=True)
    start: Snapshot | None = eqx.field(static=True)
    steps: Steps = eqx.field(static=True)
    sizes: tuple[int, int] = eqx.field(static=True)
    mode: Mode = eqx.field(static=True)

    @classmethod
    def of(cls, policy: Policy, outputs: int, inputs: int, mode: Mode) -> Self:
        arrays, outline = split_given(policy)
        reads = dependencies(outline.with_arrays([None] * len(arrays)))
        key = (outline, reads, outputs, inputs, mode, jax.default_matmul_precision.value)
        if reads is None or (traces := _KNOWN.get(key)) is None:
            traces = _remember(key, _traces(policy, outputs, inputs, mode))
        return cls(arrays, outline, traces[0], traces[1], (outputs, inputs), mode)

    @property
    def policy(self) -> Policy:
        """What it was taken of, with the arrays that this holds now."""
        return adopted(self.outline.with_arrays(self.arrays))

    def init(self, y: ArrayLike) -> PyTree:
        y = jnp.asarray(y)
        return () if self.start is None else self.start(self.arrays, y, dtype=y.dtype)

    def step(
        self,
        state: PyTree,
        y: ArrayLike,
        reference: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> tuple[PyTree, Array]:
        y, keywords = jnp.asarray(y), keywords_for(as_given(self.policy), reference, applied)
        state, u = dict(self.steps)[tuple(keywords)](self.arrays, state, y, keywords, dtype=y.dtype)
        return state, u.astype(y.dtype).reshape(-1)

    def interface(self) -> Interface:
        return self.policy.interface()

    def converged(self) -> Self:
        other = self.policy.converged()
        if split_given(other)[1] == self.outline:
            return self
        return type(self).of(other, *self.sizes, self.mode)


def _traces(policy: Policy, outputs: int, inputs: int, mode: Mode) -> tuple[Snapshot | None, Steps]:
    (arrays, outline), given, y = split_given(policy), as_given(policy), np.zeros(outputs)

    def step(
        arrays: list[Array], state: PyTree, y: Array, keywords: dict[str, Array]
    ) -> tuple[PyTree, Array]:
        law = control_law(adopted(outline.with_arrays(arrays)))
        after, u = law(state, y, keywords.get("reference"), keywords.get("applied"))
        return after, jnp.asarray(u)

    def init(arrays: list[Array], y: Array) -> PyTree:
        # A state may start as a plain 0 and become a vector of floats.
        state = adopted(outline.with_arrays(arrays)).init(y)
        later = jax.eval_shape(lambda: step(arrays, state, y, {})[0])
        return jax.tree.map(_widened, state, later)

    def snapshot(function: Callable[..., PyTree], *args: PyTree) -> Snapshot:
        return Snapshot.of(function, Signature.of((arrays, *args)), mode)

    with explained("policy", [y]):
        start = snapshot(init, y) if is_stateful(given) else None
        state = () if start is None else start.results
        steps: dict[Keywords, Snapshot] = {(): snapshot(step, state, y, {})}
        checked_shape(steps[()].results[1], (inputs,), "policy")
        if mode.only is None:
            check_indices(lambda y: first_input(given, y), [y])
    examples, taken = {"reference": y, "applied": np.zeros(inputs)}, keywords_of(given)
    for names in sorted({taken[:1], taken[1:], taken} - {()}):
        steps[names] = snapshot(step, state, y, {name: examples[name] for name in names})
    return start, tuple(steps.items())


def _widened(first: ArrayLike, later: jax.ShapeDtypeStruct) -> jax.Array:
    first = jnp.asarray(first)
    if first.dtype != later.dtype:
        first = first.astype(jnp.result_type(first, later.dtype))
    return first if first.shape == later.shape else jnp.broadcast_to(first, later.shape)


def as_policy(policy: PolicyLike, plant: Plant, mode: Mode = Mode()) -> Policy:
    """`policy` as it is now, ready to enter a `jit`, once it is known to fit the plant.

    With `mode.only`, it runs in that precision alone, and keeps the arrays that it was given.
    """
    policy = adopted(policy)
    policy = policy.prepared() if is_eager() and mode.only is None else policy
    interface = policy.interface()
    interface.check_sample_time(plant.dt, "the plant")
    interface.check_names(plant.inputs, plant.outputs, "the plant")
    sizes = len(plant.outputs), len(plant.inputs)
    if has_user_code(policy):
        return PolicySnapshot.of(policy, *sizes, mode)
    _check_sizes(policy, *sizes, mode)
    return policy


def flat_policy(policy: PolicyLike, plant: Plant, dtype: np.dtype) -> Flat[Policy]:
    """`as_policy` in one precision, for a call that may take only microseconds.

    The result holds the same arrays as `policy`, so all else of it can be used again for as long as
    the policy's structure and all that its code reads stay the same.
    """
    given = Flat(policy)
    blank = Flat.tree_unflatten(given.static, cast(list, [None] * len(given.arrays))).tree()
    shapes, reads = tuple((a.shape, a.dtype) for a in given.arrays), dependencies(blank)
    key = (given.static, shapes, reads, plant.signals, dtype, jax.default_matmul_precision.value)
    if reads is None or (static := _KNOWN.get(key)) is None:
        checked = Flat(as_policy(policy, plant, Mode(only=dtype)))
        if reads is None:
            return checked
        static = _remember(key, checked.static)
    return Flat.tree_unflatten(static, given.arrays)


def snapshot_of(policy: Policy, outputs: int, inputs: int, mode: Mode = Mode()) -> Policy:
    """The policy; or its snapshot for these sizes, if it has user's code."""
    return PolicySnapshot.of(policy, outputs, inputs, mode) if has_user_code(policy) else policy


def _check_sizes(policy: Policy, outputs: int, inputs: int, mode: Mode) -> None:
    leaves, structure = jax.tree.flatten(policy)
    key = (structure, tuple(map(np.shape, leaves)), outputs, inputs)
    if key not in _KNOWN:
        y = np.zeros(outputs, mode.only or float)
        closed = trace(lambda y: first_input(policy, y), "policy", [y])
        _remember(key, checked_shape(closed.out_avals[0], (inputs,), "policy"))


def source_of(policy: Policy) -> PolicyLike:
    """The inverse of `as_policy`, for all but `prepared`."""
    return as_given(policy.policy if isinstance(policy, PolicySnapshot) else policy)


def code_digests(tree: object) -> list[bytes]:
    """What tells the users' code in a tree from any other, also in another process."""

    def snapshots(part: object) -> list[Snapshot | None]:
        if isinstance(part, PolicySnapshot):
            return [part.start, *(snapshot for _, snapshot in part.steps)]
        return [part.snapshot] if isinstance(part, UserFunction) else []

    kinds = UserFunction | PolicySnapshot
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, kinds))
    return [found.digest for part in parts for found in snapshots(part) if found is not None]
