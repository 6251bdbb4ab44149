"""One file for a policy: named arrays in the safetensors format, and a manifest in its header.

The manifest is JSON that names each object's type and fields. Only types that have registered
themselves are ever built, so loading runs no code from the file.
"""

import dataclasses
import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import ArchiveError
from ..model.function import UserFunction
from ..model.policy import FunctionPolicy, Goal, Policy, adopted, as_given, assembled, is_stateful
from ..model.signals import Constants

FORMAT = 1

T = TypeVar("T", bound=type)
_TYPES: dict[str, type] = {}


def stored(cls: T) -> T:
    """Let a dataclass or module be saved. Its name and its fields' names are then in the format."""
    _TYPES[cls.__name__] = cls
    return cls


stored(Goal)
stored(FunctionPolicy)


def write_atomically(path: Path, data: bytes) -> None:
    """Either all of the new file is there afterwards, or all of the old one."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _own_arrays(function: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(function)
    return {jax.tree_util.keystr(path): leaf for path, leaf in leaves if eqx.is_array(leaf)}


def _describe(value: Any, place: str, arrays: dict[str, np.ndarray]) -> Any:
    if eqx.is_array(value):
        arrays[place] = np.array(value, order="C")
        return {"array": place}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is tuple:
        return [_describe(item, f"{place}.{i}", arrays) for i, item in enumerate(value)]
    if _TYPES.get(type(value).__name__) is type(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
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
    raise ArchiveError(f"A {type(value).__name__}, at {place}, cannot be saved. Save a policy.")


def _digest(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def save(policy: Any, path: str | os.PathLike) -> None:
    """Write a policy to one file. Of a user's own function or module, only the arrays are kept."""
    if callable(policy) and not is_stateful(policy):
        policy = FunctionPolicy(UserFunction(policy, "policy", None))
    if not is_stateful(policy):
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


def _build(node: Any, arrays: dict[str, np.ndarray], function: Any) -> Any:
    if isinstance(node, list):
        return tuple(_build(item, arrays, function) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if "user" in node:
        return _with_saved_arrays(node, arrays, function)
    cls = _TYPES[node["type"]]
    fields = {name: _build(item, arrays, function) for name, item in node["fields"].items()}
    if set(fields) != {field.name for field in dataclasses.fields(cls)}:
        raise ValueError(f"{cls.__name__} has other fields")
    return cls(**fields) if issubclass(cls, Constants) else assembled(cls, fields)


def _with_saved_arrays(node: Any, arrays: dict[str, np.ndarray], function: Any) -> Any:
    if function is None:
        raise ArchiveError(
            f"This policy holds your own {node['user']!r}, whose code is not in the file. "
            "Pass it back: dc.load(path, function=...)."
        )
    saved = {name: arrays[item["array"]] for name, item in node["arrays"].items()}
    shapes = [{k: a.shape for k, a in each.items()} for each in (saved, _own_arrays(function))]
    if shapes[0] != shapes[1]:
        raise ArchiveError(f"`function` has the arrays {shapes[1]}, but the file has {shapes[0]}.")
    own = jax.tree.map_with_path(lambda path, a: saved.get(jax.tree_util.keystr(path), a), function)
    if node["shape"] is None:
        return adopted(own)
    return UserFunction(own, "function", None, tuple(node["shape"]))


def load(path: str | os.PathLike, function: Any = None) -> Policy:
    """Read a policy. `function` is the user's own function or module, if the policy holds one."""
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
        return as_given(_build(json.loads(header["manifest"]), arrays, function))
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
