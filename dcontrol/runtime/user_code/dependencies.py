"""List all that a user's object can read, so that it need not be traced again while that stays.

The list is of its code and of every value that this code names. It is only made for plain cases:
at any object that is not known to be plain there is no list, and the code is traced each time.
"""

import dataclasses
import dis
import functools
import sys
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import equinox as eqx
import jax
import jax.core
import numpy as np

from ..registry import is_self_contained
from ..trees import ByValue

_PURE = frozenset({"jax", "equinox", "math"})
"""Packages whose functions depend on their arguments alone, but for those in `_IMPURE`."""

_IMPURE = frozenset({"load", "fromfile", "config", "tree_deserialise_leaves"})

_BUILTINS = frozenset(
    "abs all any bool dict divmod enumerate float int isinstance len list map max min pow range "  # noqa: SIM905
    "reversed round slice sorted sum super tuple zip".split()
)

_GENERATED = frozenset(
    "__init__ __new__ __post_init__ __repr__ __eq__ __hash__ __setattr__ __delattr__ __replace__ "  # noqa: SIM905
    "__getnewargs__ _make _replace _asdict _abc_impl".split()
)
"""Attributes of a class that only making, printing or comparing an instance uses."""


class _NotPlain(Exception):
    pass


def dependencies(value: object) -> Hashable | None:
    """Equal only if tracing `value` would give the same again; None if that cannot be told."""
    found: list[Hashable] = []
    try:
        _walk(value, set(), found)
    except (_NotPlain, RecursionError, ValueError):  # The last: a closure's variable is not set.
        return None
    return tuple(found)


def _is_from(value: object, packages: frozenset[str]) -> bool:
    """Whether one of these defines it, and not just made it round something of the user's."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in packages
    home, name = (str(getattr(value, key, "")) for key in ("__module__", "__name__"))
    defined = getattr(sys.modules.get(home), name, None) is value and name not in _IMPURE
    return defined and home.partition(".")[0] in packages


def _walk(value: object, seen: set[Hashable], found: list[Hashable]) -> None:
    kind = type(value)
    if kind in _PLAIN or isinstance(value, np.number):
        return found.append(repr(value))
    if kind in (tuple, list, dict):
        parts = [*value, *value.values()] if kind is dict else value  # pyright: ignore
        found.append((kind, len(parts)))  # pyright: ignore[reportArgumentType]
    elif kind not in _BY_IDENTITY and isinstance(value, eqx.Module):
        own = is_self_contained(value)
        parts = [object.__getattribute__(value, name) for name in _fields(kind, own)]
        parts += [] if own else [_Class(kind)]
        found.append(kind)
    else:
        found.append(key := value if kind in _BY_IDENTITY else ByValue(value))
        parts = () if key in seen else _read_by(value)
        seen.add(key)
    for part in parts:  # pyright: ignore[reportGeneralTypeIssues]
        _walk(part, seen, found)
    return None


@functools.lru_cache(maxsize=1024)
def _fields(cls: type[eqx.Module], only_dynamic: bool) -> list[str]:
    fields = dataclasses.fields(cls)
    return [f.name for f in fields if not (only_dynamic and f.metadata.get("static"))]


class _Class(NamedTuple):
    """A class whose methods may run, though it is not called to make an instance."""

    cls: type


_PLAIN = frozenset({type(None), bool, int, float, str})
_BY_IDENTITY = frozenset({FunctionType, ModuleType, CodeType, _Class})
"""The usual objects, which need no `ByValue`."""


@functools.lru_cache(maxsize=1024)
def _users_classes(order: tuple[type, ...]) -> list[type]:
    ours = _PURE | {"dcontrol", "builtins", "typing", "abc", "collections"}
    return [base for base in order if not _is_from(base, ours)]


def _read_by(value: object) -> list[object]:
    if isinstance(value, _Class):
        return [part for base in _users_classes(value.cls.__mro__) for part in _attributes(base)]
    if isinstance(value, CodeType) or _is_from(value, _PURE):
        return []
    if type(value) is not FunctionType and isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer):
            raise _NotPlain
        return []
    if isinstance(value, type) and value.__bases__ == (tuple,) and hasattr(value, "_fields"):
        return _attributes(value, frozenset(value._fields))  # pyright: ignore[reportAttributeAccessIssue]
    if not isinstance(value, FunctionType):
        raise _NotPlain
    names = _global_names(value.__code__)
    if names is None or any(n not in value.__globals__ and n not in _BUILTINS for n in names):
        raise _NotPlain
    closure = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    cells = [cell.cell_contents for name, cell in closure if name != "__class__"]  # For super().
    defaults = [value.__defaults__, value.__kwdefaults__]
    return [value.__code__, vars(value), *defaults, *cells, *map(value.__globals__.get, names)]


def _attributes(cls: type, fields: frozenset[str] = frozenset()) -> list[object]:
    found = []
    for name in sorted(vars(cls).keys() - _GENERATED - fields):
        attribute = getattr(cls, name, None)
        if callable(attribute) or not name.startswith("__"):
            found.append((name, attribute.fget if isinstance(attribute, property) else attribute))
    return found


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """None if it imports, assigns to anything that outlives it, or reaches behind an object."""
    names = []
    for step in dis.get_instructions(code):
        if step.opname in ("IMPORT_NAME", "STORE_GLOBAL", "STORE_ATTR"):
            return None
        if step.opname == "LOAD_GLOBAL":
            names.append(step.argval)
        elif isinstance(step.argval, CodeType):
            if (inner := _global_names(step.argval)) is None:
                return None
            names += inner
    hidden = any(name.startswith("__") or name in _IMPURE for name in code.co_names)
    return None if hidden else tuple(dict.fromkeys(names))
