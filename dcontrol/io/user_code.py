"""A user's own function or object in an archive: its numbers are saved, its code is passed back."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np

from ..errors import ArchiveError, InputError
from ..model.plant import Plant
from ..model.policy import Component, Policy, has_user_code
from ..model.task import Task
from ..model.user_policy import PolicyLike, adopted, as_given, fewest_outputs, first_input
from ..runtime.registry import STORED
from ..runtime.trees import changed, parts_of
from ..runtime.user_code.function import FirstUse, UserFunction, split, trace
from .code_record import CodeRecord, exercised

T = TypeVar("T")


def own_object(value: UserFunction | Component) -> Any:
    """What the user gave, without what the library has filled in since."""
    if isinstance(value, UserFunction):
        return value.function
    if isinstance(value, Policy):
        return as_given(value)
    defaults = {f.name: f.default for f in dataclasses.fields(value) if f.name in value.filled_in}
    return changed(value, **defaults)


def _is_whole(node: object) -> bool:
    """A policy of ours inside a user's object is stored whole, with its static fields."""
    return isinstance(node, Policy) and type(node) in STORED and not has_user_code(node)


def _named_leaves(tree: object, whole: bool, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Each leaf with its path, in which our own classes' fields have their stored names."""
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=lambda a: type(a) in STORED):
        name = prefix + jax.tree_util.keystr(path)
        if (
            not dataclasses.is_dataclass(leaf)
            or not isinstance(leaf, eqx.Module)
            or (whole and _is_whole(leaf))
        ):
            yield name, leaf
            continue
        for field in dataclasses.fields(leaf):
            if not field.metadata.get("static"):
                stored = STORED[type(leaf)].fields.get(field.name)
                yield from _named_leaves(getattr(leaf, field.name), whole, f"{name}.{stored}")


def own_leaves(own: object, whole: bool = True) -> dict[str, object]:
    """The arrays, plain numbers and policies of ours among an object's fields."""
    return {
        name: leaf
        for name, leaf in _named_leaves(own, whole)
        if eqx.is_array(leaf) or _is_whole(leaf) or type(leaf) in (bool, int, float, str)
    }


def record_of(value: UserFunction | Policy, outputs: int | None) -> CodeRecord | None:
    """For a `UserFunction`, or for a policy on so many outputs."""
    if isinstance(value, UserFunction):
        return None if value.snapshot is None else CodeRecord.of(value)
    try:
        size = len(value.interface().outputs or ()) or outputs or _some_outputs(as_given(value))
        record = CodeRecord.of(exercised(value, [np.zeros(size)] * 3))
    except InputError as error:
        raise ArchiveError(
            f"The policy cannot be saved, as it cannot be run: {error} If it needs more outputs, "
            "give their number as `outputs`."
        ) from error
    # The library's own code may change between versions, so then only the results count.
    has_ours = any(type(node) in STORED for node in (value, *parts_of(as_given(value), Policy)))
    return dataclasses.replace(record, jax_version="") if has_ours else record


def check_policy(policy: Policy, record: CodeRecord | None, field: str) -> None:
    if record is not None:
        _check(record, exercised(policy, record.examples), field)


def _check(record: CodeRecord, function: UserFunction, field: str) -> None:
    if reason := record.difference(CodeRecord.of(function)):
        raise ArchiveError(
            f"`function` is not the `{field}` that was saved: {reason}. Numbers in closures, "
            "globals, static fields and plain classes cannot be put back: pass it as it was then."
        )


def _some_outputs(policy: PolicyLike) -> int:
    """More than the fewest where that works, so that the first output is not also the last."""
    size = fewest_outputs(policy)
    try:
        trace(lambda y: first_input(policy, y), "policy", [np.zeros(size + 3)])
    except InputError:
        return size
    return size + 3


def supplied(given: object, field: str) -> object:
    """The user's function for a field, out of a task, a plant, a dict, or a list of those."""
    if isinstance(given, list | tuple):
        return next(filter(None, (supplied(each, field) for each in given)), None)
    if isinstance(given, Mapping):
        return given.get(field)
    if isinstance(given, Task | Plant):
        own = getattr(given, field, None) or getattr(getattr(given, "plant", None), field, None)
        return own if isinstance(own, UserFunction) else None
    return given


def _as_in_format_1(tree: T) -> T:
    """Our own modules without the fields that were added since, which change what they do."""

    def older(node: object) -> object:
        if type(node) not in STORED or not isinstance(node, eqx.Module):
            return node
        return changed(_as_in_format_1(node), **dict.fromkeys(STORED[type(node)].added))

    return jax.tree.map(older, tree, is_leaf=lambda a: a is not tree and type(a) in STORED)


def _with_leaves(own: object, saved: Mapping[str, object]) -> Any:
    whole = any(map(_is_whole, saved.values()))  # Format 1 holds only the arrays of our policies.
    own = own if whole else _as_in_format_1(own)
    shapes = [
        {
            name: getattr(a, "shape", "a policy")
            for name, a in each.items()
            if eqx.is_array(a) or _is_whole(a)
        }
        for each in (own_leaves(own, whole), saved)
    ]
    if shapes[0] != shapes[1]:
        raise ArchiveError(f"`function` has the arrays {shapes[0]}, but the file has {shapes[1]}.")
    structure = jax.tree.structure(own, is_leaf=lambda node: whole and _is_whole(node))
    return structure.unflatten(saved.get(name, leaf) for name, leaf in _named_leaves(own, whole))


def restored(
    template: object,
    saved: Mapping[str, object],
    record: CodeRecord | None,
    shape: tuple[int, ...] | None,
    field: str,
) -> UserFunction | Component:
    """The template with the `saved` leaves, once it is known to do what the saved one did.

    `shape` is that of a function's result, and None for a policy or an encoder.
    """
    given = own_object(template) if isinstance(template, UserFunction | Component) else template
    own = _with_leaves(given, saved)
    try:
        if shape is None:
            policy = own if isinstance(own, Component) else adopted(own)
            if isinstance(policy, Policy):
                check_policy(policy, record, field)
            return policy
        if isinstance(template, UserFunction) and split(own)[1] == template.code.outline:
            # Its snapshot still holds, even if the code has changed since.
            function = dataclasses.replace(template, arrays=split(own)[0])
            function = function.for_arguments(field, record.examples) if record else function
        elif record is None:
            return UserFunction.untraced(own, shape, FirstUse())
        else:
            function = UserFunction.of(own, field, record.examples, shape)
    except InputError as error:
        raise ArchiveError(f"`function` does not fit the saved `{field}`: {error}") from error
    if record is not None:
        _check(record, function, field)
    return function
