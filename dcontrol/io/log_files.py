"""Read the record of an experiment from a file."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..model.log import Log
from ..runtime import checks
from .tables import clock, grid
from .tables.arrays import Arrays
from .tables.table import Column, Table
from .tables.text import Text

_NOT_TEXT = (".xlsx", ".xls", ".ods", ".npy", ".parquet", ".h5", ".pkl", ".zip", ".gz")


def read_log(
    path: str | os.PathLike[str],
    *,
    inputs: Column | Sequence[Column],
    outputs: Column | Sequence[Column],
    time: Column | None = None,
    dt: float | None = None,
    cost: Column | None = None,
    time_unit: str | None = None,
    day_first: bool | None = None,
    max_gap: float | None = None,
    missing: str | float | Sequence[str | float] = (),
    decimal: str | None = None,
    delimiter: str | None = None,
    header: int | None = None,
    encoding: str = "utf-8",
) -> Log:
    """A `Log` from a text table, an .npz file or a .mat file.

    Rows with time stamps are put on a uniform grid: outputs are interpolated, inputs and costs
    are held, and gaps and empty cells become NaN. What cannot be read with certainty raises an
    `InputError` that names the line and, where one helps, the keyword to give.

    Args:
        inputs, outputs, time, cost: columns, by name or by index from 0.
        dt: seconds between rows; with `time`, the step to resample to.
        time_unit: "ns", "us", "ms", "s", "min", "h" or "d". By default it is what the column's
            name or the row of units says, else seconds.
        day_first: whether 01/02/2024 is in February.
        max_gap: the longest step, in seconds, that is not a gap. By default it is one and a half
            times the usual step.
        missing: more marks of a missing value, such as "ERR" or -999.
        decimal: "." or ",".
        delimiter: the character between cells; " " for any white space.
        header: the number, from 1, of the line that names the columns; 0 if none does.
        encoding: the text's encoding.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"`path` must be a file's path, not {path!r}. dc.Log takes arrays.")
    if time is None and dt is None:
        raise InputError("Give `time`, the column of time stamps, or `dt`, the seconds per row.")
    dt = None if dt is None else checks.number(dt, "dt")
    max_gap = None if max_gap is None else checks.number(max_gap, "max_gap")
    header = None if header is None else checks.count(header, "header", least=0)
    checks.known([time_unit or "s"], list(clock.UNITS), "time_unit")
    if decimal not in (None, ".", ","):
        raise InputError(f"`decimal` must be '.' or ',', not {decimal!r}.")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1):
        raise InputError(f"`delimiter` must be one character, not {delimiter!r}.")
    asked = {"inputs": inputs, "outputs": outputs, "cost": cost, "time": time}
    marks = [str(mark).strip() for mark in _listed(missing)]
    file = Path(path).expanduser()
    try:
        if file.suffix.lower() in _NOT_TEXT:
            raise InputError("That kind of file cannot be read. Save it as .csv, .npz or .mat.")
        if file.suffix.lower() in (".npz", ".mat"):
            table: Table = Arrays(file)
        else:
            names = [c for given in asked.values() for c in _listed(given) if isinstance(c, str)]
            table = Text(
                file,
                names,
                encoding=encoding,
                missing=marks,
                delimiter=delimiter,
                decimal=decimal,
                header=header,
            )
        u, y, c, t = _columns(table, asked)
        values, stamps = table.read(u + c + y, t[0] if t else None)
        _mask(values, marks, table, u + c + y)
        held, sampled = np.split(values, [len(u + c)], 1)
        if stamps is not None:
            times = clock.seconds(stamps, table, t[0], time_unit, day_first)
            rows = grid.in_order(times, values, table.place)
            held, sampled, dt = grid.resample(
                times[rows], held[rows], sampled[rows], dt, max_gap, lambda i: table.place(rows[i])
            )
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    assert dt is not None
    return Log(
        held[:, : len(u)],
        sampled,
        dt=dt,
        cost=held[:, -1] if c else None,
        inputs=_names(table, u, "u"),
        outputs=_names(table, y, "y"),
    )


def _listed(given: str | float | Sequence[str | float] | None) -> list[str | float | None]:
    return np.asarray(given, object).ravel().tolist()


def _columns(table: Table, asked: dict[str, Column | Sequence[Column] | None]) -> list[list[int]]:
    """The columns for each argument. No column may serve twice, but an output may be the cost."""
    found, taken = [], {}
    for argument, given in asked.items():
        lone = argument in ("cost", "time")
        columns = [] if lone and given is None else table.pick(given, argument)
        if lone and len(columns) > 1:
            raise InputError(f"`{argument}` must be one column, but {given!r} is {len(columns)}.")
        for column in columns if argument != "cost" else []:
            if column in taken:
                raise InputError(
                    f"The {table.title(column)} is in `{taken[column]}`, and again in `{argument}`."
                )
            taken[column] = argument
        found.append(columns)
    return found


def _mask(values: np.ndarray, marks: list[str], table: Table, columns: list[int]) -> None:
    """Set the numbers that mark a missing value to NaN, and check what is left."""
    for mark in marks:
        with contextlib.suppress(ValueError):
            values[values == float(mark)] = np.nan
    for row, i in np.argwhere(np.isinf(values))[:1]:
        raise InputError(
            f"{table.place(row)}, {table.title(columns[i])}: the value is infinite. "
            f"Correct it, or give missing='{values[row, i]}' to mask it."
        )
    for i in np.flatnonzero(np.isnan(values).all(0))[:1]:
        raise InputError(f"The {table.title(columns[i])} has no values.")


def _names(table: Table, columns: list[int], prefix: str) -> list[str]:
    """The file's own names. Where two are the same, each gains its column's index."""
    names = [table.names[column] or f"{prefix}{i}" for i, column in enumerate(columns)]
    counts = Counter(names)
    return [
        f"{name} #{column}" if counts[name] > 1 else name
        for name, column in zip(names, columns, strict=True)
    ]
