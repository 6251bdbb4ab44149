"""What every kind of log file offers: columns, to be picked by name or index."""

import abc
import numbers
import re
from collections.abc import Sequence

import numpy as np

from ...errors import InputError

Column = str | int
BRACKETS = re.compile(r"[(\[{]([^)\]}]*)[)\]}]")


def spelling(name: str) -> str:
    """A name without its letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", name).casefold()


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    """Which names are the wanted one: exactly, else in any spelling, else but for a unit."""
    for form in (str.strip, spelling, lambda name: spelling(BRACKETS.sub("", name))):
        key = wanted.strip() if form is str.strip else spelling(wanted)
        if found := [i for i, name in enumerate(names) if name and form(name) == key]:
            return found
    return []


class Table(abc.ABC):
    """A file's columns. `names` and `units` are empty strings where the file gives none."""

    names: list[str]
    units: list[str]

    @abc.abstractmethod
    def read(self, signals: list[int], time: int | None) -> tuple[np.ndarray, np.ndarray | None]:
        """The signals as floats, a column each, and the time stamps as numbers, dates or text."""

    @abc.abstractmethod
    def place(self, row: int) -> str:
        """Where a row of `read` is in the file, for a message."""

    def group(self, name: str) -> list[int]:
        """The columns that go together under this name, if any do."""
        return []

    def title(self, column: int) -> str:
        """A column, for a message."""
        return f"column {self.names[column] or column!r}"

    def pick(self, given: Column | Sequence[Column] | None, argument: str) -> list[int]:
        """The columns that a name, an index or a list of them stands for."""
        if isinstance(given, Sequence | np.ndarray) and not isinstance(given, str):
            found = [i for one in given for i in self._find(one, argument)]
        else:
            found = self._find(given, argument)
        if not found:
            raise InputError(f"`{argument}` must name at least one column.")
        return found

    def _find(self, wanted: object, argument: str) -> list[int]:
        width = len(self.names)
        if isinstance(wanted, numbers.Integral) and not isinstance(wanted, bool):
            if not -width <= int(wanted) < width:
                raise InputError(
                    f"`{argument}` asks for column {wanted}, but the columns are 0 to {width - 1}."
                )
            return [int(wanted) % width]
        if not isinstance(wanted, str):
            raise InputError(f"`{argument}` takes column names or indices, not {wanted!r}.")
        if found := self.group(wanted):
            return found
        found = matches(wanted, self.names)
        if len(found) > 1:
            raise InputError(
                f"`{argument}` names {wanted!r}, which fits each of the columns {found}. "
                "Give the index of the one that you mean."
            )
        if not found:
            listed = ", ".join(map(repr, self.names[:40])) + ", ..." * (width > 40)
            there = f"the columns are {listed}" if any(self.names) else "there is no header"
            raise InputError(
                f"`{argument}` names {wanted!r}, but {there}. Give a name or an index from 0."
            )
        return found
