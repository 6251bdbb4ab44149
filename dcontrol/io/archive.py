"""One file for a policy or a model: named safetensors arrays, and a manifest in the header.

The manifest is JSON that names each object's type and fields. Only types that have registered
themselves are ever built, so loading runs no code from the file.
"""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import ArchiveError
from ..model.build import Selection
from ..model.function import UserFunction
from ..model.integrator import Integrator
from ..model.plant import Plant
from ..model.policy import Goal, assembled
from ..model.schemes import Explicit, Rosenbrock
from ..model.signals import Constants, Signals
from ..model.user_policy import FunctionPolicy, adopted, as_given, is_stateful
from .atomic import write_atomically
from .user_code import own_arrays, own_numbers, restored, supplied, witness_of
from .witness import Witness

FORMAT = 2
"""The newest. A file with none of the user's own code in it is written in format 1."""

T = TypeVar("T", bound=type)
_TYPES: dict[str, type] = {}


def stored(cls: T) -> T:
    """Let a dataclass or module be saved. Its name and its fields' names are then in the format."""
    _TYPES[cls.__name__] = cls
    return cls


for _cls in (Goal, Plant, Signals, Selection, Integrator, Explicit, Rosenbrock, Witness):
    stored(_cls)


def _is_stored(value: Any) -> bool:
    return _TYPES.get(type(value).__name__) is type(value)


class _Writer:
    """Describes objects for the manifest, and collects their arrays."""

    def __init__(self, outputs: int | None) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.format, self._outputs = 1, outputs

    def describe(self, value: Any, place: str) -> Any:
        if eqx.is_array(value):
            self.arrays[place] = np.array(value, order="C")
            return {"array": place}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) is tuple:
            return [self.describe(item, f"{place}.{i}") for i, item in enumerate(value)]
        if type(value) is list:
            return {"list": self.describe(tuple(value), place)}
        if type(value) is dict and all(isinstance(key, str) for key in value):
            return {
                "dict": {k: self.describe(item, f"{place}[{k!r}]") for k, item in value.items()}
            }
        if isinstance(value, UserFunction) and _is_stored(value.function):
            return {"function": self.describe(value.function, place), "shape": list(value.shape)}
        if _is_stored(value):
            names = [field.name for field in dataclasses.fields(_TYPES[type(value).__name__])]
            fields = {
                name: self.describe(getattr(value, name), f"{place}.{name}") for name in names
            }
            return {"type": type(value).__name__, "fields": fields}
        if isinstance(value, FunctionPolicy):
            return {"type": "FunctionPolicy", "fields": {"law": self._own(value, f"{place}.law")}}
        if isinstance(value, UserFunction) or is_stateful(value):
            return self._own(value, place)
        raise ArchiveError(f"A {type(value).__name__}, at {place}, cannot be saved.")

    def _own(self, value: Any, place: str) -> dict[str, Any]:
        is_function = isinstance(value, UserFunction)
        own = value.function if is_function else as_given(adopted(value))
        self.format = FORMAT
        return {
            "user": getattr(own, "__name__", type(own).__name__),
            "arrays": {k: self.describe(a, place + k) for k, a in own_arrays(own).items()},
            "shape": list(value.shape) if is_function else None,
            "numbers": own_numbers(own),
            "witness": self.describe(
                witness_of(value if is_function else own, self._outputs), f"{place}:witness"
            ),
        }


def _digest(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def save(policy: Any, path: str | os.PathLike, *, outputs: int | None = None) -> None:
    """Write a policy or a fitted model to one file.

    Of a user's own function or module, the arrays and plain numbers among its fields are kept, and
    enough of its behaviour for `load` to refuse another. `outputs` is the number of outputs, for
    such a policy that does not show it.
    """
    if not (callable(policy) or is_stateful(policy) or _is_stored(policy)):
        raise ArchiveError(
            f"`policy` is a {type(policy).__name__}. The order is save(policy, path)."
        )
    writer = _Writer(outputs)
    whole = adopted(policy) if callable(policy) else policy
    manifest, arrays = json.dumps(writer.describe(whole, "policy")), writer.arrays
    header = {"manifest": manifest, "sha256": _digest(manifest, arrays)}
    header["dcontrol"] = str(writer.format)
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
        return UserFunction.untraced(own, tuple(node["shape"]))
    if "user" in node:
        return _passed_back(node, arrays, function, field)
    if node["type"] == "FunctionPolicy":
        return _passed_back(node["fields"]["law"] | {"shape": None}, arrays, function, "law")
    cls = _TYPES[node["type"]]
    fields = {name: _build(item, arrays, function, name) for name, item in node["fields"].items()}
    if set(fields) != {field.name for field in dataclasses.fields(cls)}:
        raise ValueError(f"{cls.__name__} has other fields")
    return cls(**fields) if issubclass(cls, Constants) else assembled(cls, fields)


def _count_own(node: Any) -> int:
    if not isinstance(node, dict | list):
        return 0
    if isinstance(node, dict) and node.keys() >= {"user", "arrays", "shape"}:
        return 1
    return sum(map(_count_own, node.values() if isinstance(node, dict) else node))


def _passed_back(node: Any, arrays: dict[str, np.ndarray], given: Any, field: str) -> Any:
    if (function := supplied(given, field)) is None:
        raise ArchiveError(
            f"This file holds your own {node['user']!r} as its `{field}`, but not its code. "
            "Pass it back: dc.load(path, function=...), with that function, its plant or task, "
            f"{{{field!r}: function}}, or a list of those."
        )
    saved = {name: arrays[item["array"]] for name, item in node["arrays"].items()}
    # Format 1 has neither numbers nor a witness.
    witness = _build(node.get("witness"), arrays, None)
    shape = None if node["shape"] is None else tuple(node["shape"])
    return restored(function, saved | node.get("numbers", {}), witness, shape, field)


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
