"""One file for a policy or a model: named safetensors arrays, and a manifest in the header.

The manifest is JSON that names each object's type and fields. Only types that have registered
themselves are ever built, so loading runs no code from the file.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import ArchiveError
from ..model.build import Selection
from ..model.function import UserFunction
from ..model.integrator import Integrator
from ..model.plant import Plant
from ..model.policy import FunctionPolicy, Goal, adopted, as_given, assembled, is_stateful
from ..model.schemes import Explicit, Rosenbrock
from ..model.signals import Constants, Signals
from ..model.task import Task
from .atomic import write_atomically

FORMAT = 1

T = TypeVar("T", bound=type)
_TYPES: dict[str, type] = {}


def stored(cls: T) -> T:
    """Let a dataclass or module be saved. Its name and its fields' names are then in the format."""
    _TYPES[cls.__name__] = cls
    return cls


for _cls in (Goal, FunctionPolicy, Plant, Signals, Selection, Integrator, Explicit, Rosenbrock):
    stored(_cls)


def _own_arrays(function: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(function)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if eqx.is_array(leaf)}


def _is_stored(value: Any) -> bool:
    return _TYPES.get(type(value).__name__) is type(value)


def _describe(value: Any, place: str, arrays: dict[str, np.ndarray]) -> Any:
    if eqx.is_array(value):
        arrays[place] = np.array(value, order="C")
        return {"array": place}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is tuple:
        return [_describe(item, f"{place}.{i}", arrays) for i, item in enumerate(value)]
    if type(value) is list:
        return {"list": _describe(tuple(value), place, arrays)}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {
            "dict": {k: _describe(item, f"{place}[{k!r}]", arrays) for k, item in value.items()}
        }
    if isinstance(value, UserFunction) and _is_stored(value.function):
        return {"function": _describe(value.function, place, arrays), "shape": list(value.shape)}
    if _is_stored(value):
        names = [field.name for field in dataclasses.fields(_TYPES[type(value).__name__])]
        fields = {name: getattr(value, name) for name in names}
        described = {
            name: _describe(item, f"{place}.{name}", arrays) for name, item in fields.items()
        }
        return {"type": type(value).__name__, "fields": described}
    if isinstance(value, UserFunction) or is_stateful(value):
        own = value.function if isinstance(value, UserFunction) else as_given(value)
        named = {k: _describe(a, place + k, arrays) for k, a in _own_arrays(own).items()}
        shape = list(value.shape) if isinstance(value, UserFunction) else None
        return {
            "user": getattr(own, "__name__", type(own).__name__),
            "arrays": named,
            "shape": shape,
        }
    raise ArchiveError(f"A {type(value).__name__}, at {place}, cannot be saved.")


def _digest(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def save(policy: Any, path: str | os.PathLike) -> None:
    """Write a policy or a fitted model to one file.

    Of a user's own function or module, only the arrays are kept.
    """
    if callable(policy) and not is_stateful(policy):
        policy = FunctionPolicy(UserFunction(policy, "policy", None))
    if not (is_stateful(policy) or _is_stored(policy)):
        raise ArchiveError(
            f"`policy` is a {type(policy).__name__}. The order is save(policy, path)."
        )
    arrays: dict[str, np.ndarray] = {}
    manifest = json.dumps(_describe(policy, "policy", arrays))
    header = {"dcontrol": str(FORMAT), "manifest": manifest, "sha256": _digest(manifest, arrays)}
    try:
        write_atomically(Path(path), safetensors.numpy.save(arrays, header))
    except OSError as error:
        raise ArchiveError(f"Cannot write {path}: {error.strerror}.") from error


def _build(node: Any, arrays: dict[str, np.ndarray], function: Any, field: str = "") -> Any:
    if isinstance(node, list):
        return tuple(_build(item, arrays, function) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if "list" in node:
        return list(_build(node["list"], arrays, function))
    if "dict" in node:
        return {key: _build(item, arrays, function) for key, item in node["dict"].items()}
    if "function" in node:
        own = _build(node["function"], arrays, None)
        return UserFunction(own, "function", None, tuple(node["shape"]))
    if "user" in node:
        return _with_saved_arrays(node, arrays, function, field)
    cls = _TYPES[node["type"]]
    fields = {name: _build(item, arrays, function, name) for name, item in node["fields"].items()}
    if set(fields) != {field.name for field in dataclasses.fields(cls)}:
        raise ValueError(f"{cls.__name__} has other fields")
    return cls(**fields) if issubclass(cls, Constants) else assembled(cls, fields)


def _supplied(given: Any, field: str) -> Any:
    """The user's function for a field, out of a task, a plant, a dict, or a list of those."""
    if isinstance(given, list | tuple):
        return next(filter(None, (_supplied(each, field) for each in given)), None)
    if isinstance(given, Mapping):
        return given.get(field)
    if isinstance(given, Task | Plant):
        own = getattr(given, field, None) or getattr(getattr(given, "plant", None), field, None)
        return own.function if isinstance(own, UserFunction) else None
    return given


def _count_own(node: Any) -> int:
    if not isinstance(node, dict | list):
        return 0
    if isinstance(node, dict) and node.keys() == {"user", "arrays", "shape"}:
        return 1
    return sum(map(_count_own, node.values() if isinstance(node, dict) else node))


def _with_saved_arrays(node: Any, arrays: dict[str, np.ndarray], given: Any, field: str) -> Any:
    if (function := _supplied(given, field)) is None:
        raise ArchiveError(
            f"This file holds your own {node['user']!r} as its `{field}`, but not its code. "
            "Pass it back: dc.load(path, function=...), with that function, its plant or task, "
            f"{{{field!r}: function}}, or a list of those."
        )
    saved = {name: arrays[item["array"]] for name, item in node["arrays"].items()}
    shapes = [{k: a.shape for k, a in each.items()} for each in (saved, _own_arrays(function))]
    if shapes[0] != shapes[1]:
        raise ArchiveError(f"`function` has the arrays {shapes[1]}, but the file has {shapes[0]}.")
    own = jax.tree.map_with_path(lambda path, a: saved.get(jax.tree_util.keystr(path), a), function)
    if node["shape"] is None:
        return adopted(own)
    return UserFunction(own, "function", None, tuple(node["shape"]))


def load(path: str | os.PathLike, function: Any = None) -> Any:
    """Read a policy or a fitted model.

    `function` is the user's own function or module, if the file holds one. For several, it is the
    plant or task that has them, a dict such as `{"terminal": f}`, or a list of those.
    """
    try:
        with safetensors.safe_open(os.fspath(path), framework="numpy") as file:
            header = file.metadata() or {}
            if "dcontrol" not in header:
                raise ArchiveError(f"{path} is a safetensors file, but dc.save did not write it.")
            if int(header["dcontrol"]) > FORMAT:
                raise ArchiveError(
                    f"{path} has format {header['dcontrol']}, newer than the format {FORMAT} that "
                    "this version reads. Upgrade dcontrol."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _digest(header["manifest"], arrays) != header["sha256"]:
            raise ValueError("its checksum does not match")
        manifest = json.loads(header["manifest"])
        if callable(function) and _count_own(manifest) > 1:
            raise ArchiveError(f"{path} holds several of your functions. Pass their task or plant.")
        return as_given(_build(manifest, arrays, function))
    except OSError as error:
        raise ArchiveError(
            f"Cannot read {path}: {error}. Give the path of a saved policy."
        ) from error
    except (
        safetensors.SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ArchiveError(
            f"{path} is corrupt, truncated or not a dcontrol archive ({error}). "
            "Copy or save it again."
        ) from error
