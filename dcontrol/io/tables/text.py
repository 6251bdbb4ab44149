"""Logs kept as text: columns between commas, semicolons, tabs or spaces."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import InputError
from . import cells
from .layout import COMMENT, find_layout, split
from .table import Table

if TYPE_CHECKING:
    from pandas import Series

_PLAIN_START = frozenset("0123456789-+.")


class Text(Table):
    """A text table. The arguments are those of `read_log`; `wanted` holds the names asked for."""

    def __init__(
        self,
        path: Path,
        wanted: Sequence[str],
        *,
        encoding: str,
        delimiter: str | None,
        decimal: str | None,
        header: int | None,
        missing: Sequence[str],
    ) -> None:
        lines = _lines(path, encoding)
        used = [
            i
            for i, line in enumerate(lines)
            if line[:1] in _PLAIN_START or (line.strip(' \t,;|"\0\x1a') and not COMMENT.match(line))
        ]
        if not used:
            raise InputError("It is empty, or has only comments.")
        self._layout = layout = find_layout(lines, used, wanted, delimiter, header)
        self._decimal, self._stated = decimal or layout.decimal, decimal is not None
        self._missing = list(missing)
        self._indices = np.array(used)[np.searchsorted(used, layout.start) :]
        self._rows = [lines[i] for i in self._indices.tolist()]
        skipped = np.setdiff1d(np.arange(layout.start, used[-1]), self._indices, assume_unique=True)
        mark = layout.delimiter.strip(" ")
        self._bare = [i for i in skipped if mark and lines[i].strip(' "').startswith(mark)]
        self._unfinished = used[-1] == len(lines) - 1
        self._width = self._check_rows()
        self.names = (layout.names + [""] * self._width)[: self._width]
        self.units = (layout.units + [""] * self._width)[: self._width]

    def place(self, row: int) -> str:
        return f"Line {self._indices[row] + 1}"

    def read(self, signals: list[int], time: int | None) -> tuple[np.ndarray, np.ndarray | None]:
        import pandas as pd

        if self._bare and time is None:
            raise InputError(
                f"Line {self._bare[0] + 1} has only empty cells. Without time stamps it may be a "
                "lost sample or a blank row. Give `time`, write NaN in its cells, or delete it."
            )
        chosen = signals if time is None else [*signals, time]
        if self._unfinished:
            self._check_last_cell(chosen)
        delimiter = self._layout.delimiter
        options: Any = {
            "sep": r"\s+" if delimiter == " " else delimiter,
            "usecols": chosen,
            "decimal": self._decimal,
            "na_values": [*cells.MISSING],
            "keep_default_na": False,
            "skipinitialspace": True,
            "index_col": False,
            "low_memory": False,
        }
        labels = delimiter.join(map(str, range(self._width)))
        frame = pd.read_csv(io.BytesIO("\n".join([labels, *self._rows]).encode()), **options)
        values = np.stack([self._numbers(frame[str(i)], i) for i in signals], 1)
        if time is None:
            return values, None
        stamps: Any = frame[str(time)]
        if stamps.dtype.kind in "iuf":
            return values, stamps.to_numpy()
        first = stamps.dropna().head(20).astype(str)
        if first.str.contains(r":|\d[-/.]\w+[-/.]\d|\d \w+ \d").any():
            return values, stamps.fillna("").to_numpy(object)
        return values, self._numbers(stamps, time)

    def _numbers(self, column: "Series", index: int) -> np.ndarray:
        if column.dtype.kind in "biuf":
            return column.to_numpy(float)
        codes, distinct = column.factorize()
        values = np.full(len(distinct) + 1, np.nan)
        for code, cell in enumerate(map(str, distinct)):
            try:
                if cell.strip() not in self._missing:
                    values[code] = cells.number(cell, self._decimal, self._stated)
            except ValueError as error:
                where = f"{self.place(int(np.argmax(codes == code)))}, {self.title(index)}"
                raise InputError(f"{where}: {cell.strip()!r} {error}.") from None
        return values[codes]

    def _check_rows(self) -> int:
        """Raise where a row's cells may be in the wrong columns. Returns the number of columns."""
        layout, counts = self._layout, self._count_cells()
        usual = np.bincount(counts).argmax()
        if len(counts) > 1 and counts[-1] < max(layout.filled, counts[:-1].min()):
            # A logger that is stopped leaves part of a line.
            self._rows.pop()
            counts, self._unfinished = counts[:-1], False
        width = max(len(layout.names), layout.filled if layout.names else usual)
        named = f"the header on line {(layout.header or 0) + 1} has {len(layout.names)}"
        if layout.names and not layout.filled <= len(layout.names) <= counts.max():
            raise InputError(
                f"{self.place(0)} has {counts[0]} cells, but {named} names. Give each column one "
                "name, and put quotes around any cell that has the delimiter in it."
            )
        least = width if layout.delimiter == " " else layout.filled
        for row in np.flatnonzero((counts < least) | (counts > width)).tolist():
            line = self._rows[row]
            if counts[row] == width + 1 and line.endswith(layout.delimiter) and usual > width:
                continue
            if counts[row] < least or any(split(line, layout.delimiter)[width:]):
                raise InputError(
                    f"{self.place(row)} has {counts[row]} cells where the table has {width}, so "
                    f"its columns are in doubt: {line[:80]!r}. Correct it, or start it with #."
                )
        return int(width)

    def _count_cells(self) -> np.ndarray:
        delimiter, rows = self._layout.delimiter, self._rows
        if not any('"' in line for line in rows):
            if delimiter == " ":
                return np.array([len(line.split()) for line in rows])
            return np.array([line.count(delimiter) for line in rows]) + 1
        if delimiter == " ":
            rows = [line.replace("\t", " ").strip() for line in rows]
        reader = csv.reader([*rows, ""], delimiter=delimiter, skipinitialspace=True)
        counts = []
        try:
            for row in reader:
                if reader.line_num > len(counts) + 1:
                    raise csv.Error
                counts.append(len(row))
        except csv.Error:
            raise InputError(
                f"{self.place(len(counts))} opens a quote and does not close it. "
                "A cell must stay on one line."
            ) from None
        return np.array(counts[:-1])

    def _check_last_cell(self, chosen: list[int]) -> None:
        """Raise if the file stops, with no line end, in a number that is shorter than its like."""
        *above, last = (split(line, self._layout.delimiter) for line in self._rows[-31:])
        column = len(last) - 1
        if column not in chosen or len(above) < 5 or not cells.is_value(last[-1]):
            return

        def tail(cell: str) -> int:
            return len(re.sub(r"^[-+]?\d*", "", cell))

        tails = [tail(row[column]) for row in above if row[column:] and row[column]]
        fixed = len(set(tails)) == 1 and len({row[-1] for row in above}) > 20
        if tails and tail(last[-1]) < min(tails) - (0 if fixed else 3):
            raise InputError(
                f"{self.place(len(self._rows) - 1)} ends the file in {last[-1]!r}, which looks cut "
                "short. Delete that line, or end it with a line break if it is whole."
            )


def _lines(path: Path, encoding: str) -> list[str]:
    try:
        return path.read_text(encoding).removeprefix("\ufeff").split("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Line {line} is not {encoding} text. Save the file as UTF-8, or give its encoding, "
            "such as encoding='cp1252' or encoding='utf-16'."
        ) from None
    except LookupError:
        raise InputError(f"`encoding` is {encoding!r}, which is not a text encoding.") from None
