"""One file for a policy or a model: named safetensors arrays, and a manifest in the header.

The manifest is JSON that names each object's type and fields. Only types that have registered
themselves are ever built, so loading runs no code from the file.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
import safetensors
import safetensors.numpy

from ..errors import ArchiveError
from ..model.policy import Component, Policy, has_user_code
from ..model.signals import Constants
from ..model.user_policy import PolicyLike, adopted, as_given, is_stateful
from ..runtime.registry import STORED
from ..runtime.trees import assembled, changed, parts_of
from ..runtime.user_code.function import UserFunction
from .atomic import write_atomically
from .user_code import check_policy, own_leaves, own_object, record_of, restored, supplied

FORMAT = 2
"""The newest. A file that format 1 can hold is written in that."""

Node = Any
"""A part of the manifest, as JSON holds it."""

Arrays = dict[str, np.ndarray]


class _Writer:
    """Describes objects for the manifest, and collects their arrays."""

    def __init__(self, outputs: int | None) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.format, self._outputs = 1, outputs

    def describe(self, value: object, place: str) -> Node:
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
        if isinstance(value, UserFunction) and type(value.function) in STORED:
            return {"function": self.describe(value.function, place), "shape": list(value.shape)}
        if type(value) in STORED:
            return self._stored(value, place)
        if isinstance(value, UserFunction | Component):
            return self._own(value, place)
        raise ArchiveError(f"A {type(value).__name__}, at {place}, cannot be saved.")

    def _stored(self, value: object, place: str) -> Node:
        kind = STORED[type(value)]
        unset = [field for field in kind.added if getattr(value, field) is None]
        self.format = FORMAT if len(unset) < len(kind.added) else self.format
        fields = {
            name: self.describe(getattr(value, field), f"{place}.{name}")
            for field, name in kind.fields.items()
            if field not in unset
        }
        node = {"type": kind.name, "fields": fields}
        encoders = [part for part in parts_of(value, Component) if not isinstance(part, Policy)]
        if isinstance(value, Policy) and any(map(has_user_code, encoders)):
            # A user's encoder does nothing alone, so the policy round it is recorded.
            node["record"] = self.describe(record_of(value, self._outputs), f"{place}:record")
        return node

    def _own(self, value: UserFunction | Component, place: str) -> Node:
        self.format, own = FORMAT, own_object(value)
        record = (
            record_of(value, self._outputs) if isinstance(value, UserFunction | Policy) else None
        )
        filled_in = value.filled_in if isinstance(value, Component) else ()
        return {
            "user": getattr(own, "__name__", type(own).__name__),
            "leaves": self.describe(own_leaves(own), place),
            "filled_in": self.describe({name: getattr(value, name) for name in filled_in}, place),
            "shape": list(value.shape) if isinstance(value, UserFunction) else None,
            "record": self.describe(record, f"{place}:record"),
        }


def _digest(manifest: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def save(
    policy: PolicyLike | eqx.Module, path: str | os.PathLike, *, outputs: int | None = None
) -> None:
    """Write a policy or a fitted model to one file.

    Of a user's own function or module, the arrays and plain numbers among its fields are kept, and
    enough of its behaviour for `load` to refuse another. `outputs` is the number of outputs, for
    such a policy that does not show it.
    """
    if not (callable(policy) or is_stateful(policy) or type(policy) in STORED):
        raise ArchiveError(
            f"`policy` is a {type(policy).__name__}. The order is save(policy, path)."
        )
    writer = _Writer(outputs)
    whole = policy if type(policy) in STORED else adopted(policy)  # pyright: ignore[reportArgumentType]
    manifest, arrays = json.dumps(writer.describe(whole, "policy")), writer.arrays
    header = {"manifest": manifest, "sha256": _digest(manifest, arrays)}
    header["dcontrol"] = str(writer.format)
    try:
        write_atomically(Path(path), safetensors.numpy.save(arrays, header))
    except OSError as error:
        raise ArchiveError(f"Cannot write {path}: {error.strerror}.") from error


class _Reader(NamedTuple):
    """Builds objects from the manifest. `function` is what the user has passed back."""

    arrays: Arrays
    function: object

    def build(self, node: Node, field: str = "") -> Any:
        if isinstance(node, list):
            return tuple(map(self.build, node))
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return self.arrays[node["array"]]
        if "list" in node:
            return list(self.build(node["list"]))
        if "dict" in node:
            return {key: self.build(item) for key, item in node["dict"].items()}
        if "function" in node:
            return UserFunction.untraced(self.build(node["function"]), tuple(node["shape"]))
        if "user" in node:
            return self._passed_back(node, field)
        if node["type"] == "FunctionPolicy":  # Format 1's name for a plain function.
            return self._passed_back(node["fields"]["law"] | {"shape": None}, "law")
        kind = {kind.name: kind for kind in STORED.values()}[node["type"]]
        given = dict.fromkeys(kind.fields[field] for field in kind.added) | node["fields"]
        if given.keys() != set(kind.fields.values()):
            raise ValueError(f"{kind.name} has other fields")
        fields = {own: self.build(given[name], own) for own, name in kind.fields.items()}
        value = (
            kind.cls(**fields) if issubclass(kind.cls, Constants) else assembled(kind.cls, fields)
        )
        if isinstance(value, Policy) and "record" in node:
            check_policy(value, self.build(node["record"]), "encoder")
        return value

    def _passed_back(self, node: Node, field: str) -> UserFunction | Component:
        if (template := supplied(self.function, field)) is None:
            raise ArchiveError(
                f"This file holds your own {node['user']!r} as its `{field}`, but not its code. "
                "Pass it back: dc.load(path, function=...), with that function, its plant or task, "
                f"{{{field!r}: function}}, or a list of those."
            )
        # Format 1 has only arrays, and no record.
        saved = self.build(node["leaves"] if "leaves" in node else {"dict": node["arrays"]})
        shape = None if node["shape"] is None else tuple(node["shape"])
        found = restored(template, saved, self.build(node.get("record")), shape, field)
        filled_in = self.build(node.get("filled_in"))
        return changed(found, **filled_in) if filled_in else found


def _count_own(node: Node) -> int:
    if not isinstance(node, dict | list):
        return 0
    if isinstance(node, dict) and node.keys() >= {"user", "shape"}:
        return 1
    return sum(map(_count_own, node.values() if isinstance(node, dict) else node))


def load(path: str | os.PathLike, function: object = None) -> Any:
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
        found = _Reader(arrays, function).build(manifest)
        return as_given(found) if isinstance(found, Policy) else found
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
