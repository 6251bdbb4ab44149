"""Logs kept as named arrays: NumPy's .npz and MATLAB's .mat."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from ...errors import InputError
from .table import Table, matches


class Arrays(Table):
    """A vector is one column. A matrix `y` is the columns `y[0]`, `y[1]` and so on."""

    def __init__(self, path: Path) -> None:
        arrays = dict(_variables(_load(path)))
        sizes = Counter(size for array in arrays.values() for size in set(array.shape))
        self.names, self._columns, self._groups = [], [], {}
        for name, array in arrays.items():
            # Time runs along the axis that most variables share, else along the longest.
            ends = {0, array.ndim - 1}
            axis = max(ends, key=lambda i, s=array.shape: (sizes[s[i]], s[i], -i))
            columns = list(np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1).T)
            self._groups[name] = list(range(len(self.names), len(self.names) + len(columns)))
            self.names += [f"{name}[{i}]" for i in range(len(columns))] if columns[1:] else [name]
            self._columns += columns
        if not self.names:
            raise InputError("There is no vector or matrix in it. Save each signal as an array.")
        self.units = [""] * len(self.names)

    def group(self, name: str) -> list[int]:
        found = matches(name, list(self._groups))
        return list(self._groups.values())[found[0]] if len(found) == 1 else []

    def place(self, row: int) -> str:
        return f"Row {row} (from 0)"

    def read(self, signals: list[int], time: int | None) -> tuple[np.ndarray, np.ndarray | None]:
        first = signals[0]
        for i in signals if time is None else [*signals, time]:
            column = self._columns[i]
            if column.dtype.kind not in ("iufMmU" if i == time else "biuf"):
                raise InputError(f"{self.names[i]!r} holds {column.dtype}, not real numbers.")
            if len(column) != len(self._columns[first]):
                raise InputError(
                    f"The lengths do not match: {self.names[first]!r} has "
                    f"{len(self._columns[first])} samples and {self.names[i]!r} has {len(column)}."
                )
        values = np.stack([self._columns[i] for i in signals], 1, dtype=float)
        return values, None if time is None else self._columns[time]


def _load(path: Path) -> Mapping[str, object]:
    from scipy.io import matlab

    damaged = (ValueError, TypeError, IndexError, EOFError, OSError, zlib.error, zipfile.BadZipFile)
    with path.open("rb") as file:
        try:
            if path.suffix.lower() == ".mat":
                return matlab.loadmat(file, simplify_cells=True)
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(_plain(archive))
        except NotImplementedError:
            raise InputError(
                "It is a version 7.3 MAT-file, which cannot be read. Save it with save(..., '-v7')."
            ) from None
        except (*damaged, matlab.MatReadError) as error:
            raise InputError(f"It is damaged, or is not a {path.suffix} file: {error}") from None


def _plain(archive: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """An archive's arrays. One that needs pickle is left unread, as a column that nothing takes."""
    for name in archive:
        try:
            yield name, archive[name]
        except ValueError:
            yield name, np.empty(2, object)


def _variables(found: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Every array of more than one element, with the fields of a struct as `struct.field`."""
    for name, value in found.items():
        if isinstance(value, np.ndarray) and value.dtype.names:
            value = {field: value[field] for field in value.dtype.names}
        if isinstance(value, dict):
            yield from _variables(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray) and value.size > 1 and not name.startswith("__"):
            yield prefix + name, value.squeeze()
