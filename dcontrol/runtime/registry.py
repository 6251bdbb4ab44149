"""What a class can declare about itself: that its fields say all about it, and how it is saved.

A subclass inherits neither, since it may add code that reads anything.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

C = TypeVar("C", bound=type)


class StoredType(NamedTuple):
    """A class, its name in archives, and the name there of each field that is stored."""

    cls: type
    name: str
    fields: dict[str, str]
    added: tuple[str, ...]
    """The fields that format 1 lacks. They are left out where they are None."""


_SELF_CONTAINED: set[type] = set()
STORED: dict[type, StoredType] = {}


def self_contained(cls: C) -> C:
    """Declare that a class's methods read nothing but its fields: no global and no closure.

    Compiled code is then found by those fields. Any other class is read again at each call of
    the library, to see whether it still does the same.
    """
    _SELF_CONTAINED.add(cls)
    return cls


def is_self_contained(value: object) -> bool:
    return type(value) in _SELF_CONTAINED


def stored(name: str, /, *, added: tuple[str, ...] = (), **renamed: str | None) -> Callable[[C], C]:
    """Let a self-contained dataclass or module be saved, under a name that must never change.

    A field is stored under its own name unless it is `renamed`; to None, if it is left out.
    """

    def register(cls: C) -> C:
        names = {field.name: field.name for field in dataclasses.fields(cls)} | renamed
        inherited = next((STORED[base].added for base in cls.__mro__ if base in STORED), ())
        kept = {field: stored for field, stored in names.items() if stored is not None}
        STORED[cls] = StoredType(cls, name, kept, added + inherited)
        return self_contained(cls)

    return register
