"""A user's own function or object in an archive: its numbers are saved, its code is passed back."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from ..errors import ArchiveError, InputError
from ..model.function import FirstUse, UserFunction, trace
from ..model.plant import Plant
from ..model.policy import Policy
from ..model.task import Task
from ..model.user_policy import adopted, fewest_outputs, first_input
from .witness import Witness, exercised


def _leaves(own: PyTree, wanted: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(own)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if wanted(leaf)}


def own_arrays(own: PyTree) -> dict[str, np.ndarray]:
    return _leaves(own, eqx.is_array)


def own_numbers(own: PyTree) -> dict[str, bool | int | float | str]:
    return _leaves(own, lambda leaf: type(leaf) in (bool, int, float, str))


def witness_of(value: Any, outputs: int | None) -> Witness | None:
    """For a `UserFunction`, or a policy as the user gave it, on so many outputs."""
    if isinstance(value, UserFunction):
        return None if value.snapshot is None else Witness.of(value)
    try:
        return Witness.of(exercised(value, [np.zeros(outputs or _some_outputs(value))] * 3))
    except InputError as error:
        raise ArchiveError(
            f"The policy cannot be saved, as it cannot be run: {error} If it needs more outputs, "
            "give their number as `outputs`."
        ) from error


def _some_outputs(policy: object) -> int:
    """More than the fewest where that works, so that the first output is not also the last."""
    size = fewest_outputs(policy)
    try:
        trace(lambda y: first_input(policy, y), "policy", [np.zeros(size + 3)])
    except InputError:
        return size
    return size + 3


def supplied(given: Any, field: str) -> Any:
    """The user's function for a field, out of a task, a plant, a dict, or a list of those."""
    if isinstance(given, list | tuple):
        return next(filter(None, (supplied(each, field) for each in given)), None)
    if isinstance(given, Mapping):
        return given.get(field)
    if isinstance(given, Task | Plant):
        own = getattr(given, field, None) or getattr(getattr(given, "plant", None), field, None)
        return own if isinstance(own, UserFunction) else None
    return given


def restored(
    template: Any,
    saved: Mapping[str, Any],
    witness: Witness | None,
    shape: tuple[int, ...] | None,
    field: str,
) -> UserFunction | Policy:
    """The template with the `saved` leaves, once it is known to do what the saved one did.

    `shape` is that of a function's result, and None for a policy.
    """
    own = template.function if isinstance(template, UserFunction) else template
    shapes = [
        {name: a.shape for name, a in each.items() if eqx.is_array(a)}
        for each in (own_arrays(own), saved)
    ]
    if shapes[0] != shapes[1]:
        raise ArchiveError(f"`function` has the arrays {shapes[0]}, but the file has {shapes[1]}.")
    numbers = own_numbers(own)
    own = jax.tree.map_with_path(lambda path, a: saved.get(jax.tree_util.keystr(path), a), own)
    try:
        if shape is None:
            result = adopted(own)
            function = witness and exercised(own, witness.examples)
        elif isinstance(template, UserFunction) and numbers == own_numbers(own):
            # Its snapshot still holds, even if the code has changed since.
            function = dataclasses.replace(template, arrays=list(own_arrays(own).values()))
            function = function.for_arguments(field, witness.examples) if witness else function
            result = function
        elif witness is None:
            result = function = UserFunction.untraced(own, shape, FirstUse())
        else:
            result = function = UserFunction.of(own, field, witness.examples, shape)
    except InputError as error:
        raise ArchiveError(f"`function` does not fit the saved `{field}`: {error}") from error
    if witness and function and (reason := witness.difference(Witness.of(function))):
        raise ArchiveError(
            f"`function` is not the `{field}` that was saved: {reason}. Numbers in closures, "
            "globals, static fields and plain classes cannot be put back: pass it as it was then."
        )
    return result
