"""Where the table is in a text file: its delimiter, its header, its units and its first row."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ...errors import InputError
from . import cells
from .table import matches

# A spreadsheet's error values start with # too, and are data.
COMMENT = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A)|%|//|```)+")
_DELIMITERS = ("\t", ";", "|", ",", " ")
_SAMPLE = 100
_PREAMBLE = 1000


@dataclass(frozen=True)
class Layout:
    """How to read a table.

    Attributes:
        delimiter: a space stands for any run of white space.
        start: the index of the first line of data.
        header: the index of the line of names, if there is one.
        filled: how many cells a row must have. Columns past these are mostly empty.
    """

    delimiter: str
    decimal: str
    start: int
    header: int | None
    names: list[str]
    units: list[str]
    filled: int


def split(line: str, delimiter: str) -> list[str]:
    """A line's cells, stripped."""
    if delimiter == " ":
        line = line.replace("\t", " ").strip()
    if '"' not in line and delimiter != " ":
        return [cell.strip() for cell in line.split(delimiter)]
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def find_layout(
    lines: list[str],
    used: Sequence[int],
    wanted: Sequence[str],
    delimiter: str | None,
    header: int | None,
) -> Layout:
    """The layout, judged from rows all through the file.

    Args:
        used: the indices of the lines that are neither blank nor comments.
        wanted: the names that the user asks for, which tell the header from a title.
        header: the header's line number, 0 for none, or None to find it.
    """
    count = max(8, min(_SAMPLE, 200_000 // (1 + len(lines[used[-1]]))))
    late = used[len(used) // 2 :] if len(used) < 4 * count else used[len(used) // 8 :]
    sample = [lines[i] for i in late[:: max(1, len(late) // count)]]
    delimiter = delimiter or max(_DELIMITERS, key=lambda mark: _explained(sample, mark))
    rows = [row for line in sample if any(map(cells.is_value, row := split(line, delimiter)))]
    if not rows:
        raise InputError(
            f"It has no rows of numbers: line {used[-1] + 1} is {lines[used[-1]][:60]!r}."
        )
    width = max(Counter(map(len, rows)).items(), key=lambda pair: pair[::-1])[0]
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    numeric = [
        i
        for i, column in enumerate(columns)
        if sum(map(cells.is_value, column)) > sum(map(cells.is_word, column))
    ]
    busy = [i for i, column in enumerate(columns) if 2 * sum(map(bool, column)) > len(column)]
    filled = 1 + max(busy, default=0)

    def tally(index: int) -> tuple[int, int]:
        row = split(lines[index], delimiter)
        own = [row[i] for i in numeric if i < len(row)]
        return sum(map(cells.is_value, own)), sum(map(cells.is_word, own))

    def is_data(index: int) -> bool:
        values, words = tally(index)
        return not words and 2 * values > len(set(numeric) & set(busy))

    later = [i for i in used[: _PREAMBLE + (header or 0)] if i >= (header or 0)]
    start = next(filter(is_data, later), None)
    if start is None:
        raise InputError(
            f"No row of numbers starts a table: line {used[0] + 1} is {lines[used[0]][:60]!r}. "
            "Give `delimiter` if the columns are separated in an unusual way."
        )
    if header is not None:
        top = header - 1 if header else None
    elif _counts_columns(lines[start : start + 2], delimiter):
        top, start = start, start + 1
    else:
        top = _header(lines[:start], delimiter, filled, width, wanted)

    names = [] if top is None else _labels(lines[top], delimiter, width)
    units = [""] * max(width, len(names))
    for i in (i for i in later if (-1 if top is None else top) < i < start):
        row = split(lines[i], delimiter)
        values, words = tally(i)
        if top is None:
            if values and len(row) >= filled and (values >= words or i == start - 1):
                if words and header is None:
                    raise InputError(
                        f"Line {i + 1}, {lines[i][:60]!r}, mixes words and numbers, so it may be "
                        f"a header or data. Give header={i + 1}, or header=0 if there is none."
                    )
                start = i
        elif words and values <= row.count("1"):  # 1 is the unit of a ratio
            for column, unit in enumerate(_labels(lines[i], delimiter, width)[: len(units)]):
                units[column] = f"{units[column]} {unit}".strip()
        elif any(row):
            start = i
        if start == i:
            break
    comma = any(cells.shows_decimal_comma(cell) for row in rows for cell in row)
    while names and not names[-1]:
        names.pop()
    return Layout(delimiter, "," if comma else ".", start, top, names, units, filled)


def _explained(sample: list[str], delimiter: str) -> int:
    """How many characters this delimiter turns into values."""
    rows = (split(line, delimiter) for line in sample)
    return sum(len(cell) for row in rows if row[1:] for cell in row if cells.is_value(cell))


def _labels(line: str, delimiter: str, width: int) -> list[str]:
    """The cells of a header. Between spaces, a name may itself have a space, or a unit after it."""
    if mark := COMMENT.match(line):
        line = line[mark.end() :]
    plain = split(line, delimiter)
    if len(plain) == width:
        return plain
    if delimiter == " ":
        patterns = (r"\s{2,}|\t", r"\s+(?![\s(\[])", r"[,;]")
        others = [[cell.strip() for cell in re.split(gap, line.strip())] for gap in patterns]
    else:
        others = [split(line, " ")] if mark and len(plain) == 1 else []
    return next((row for row in others if len(row) == width), plain)


def _header(
    above: list[str], delimiter: str, filled: int, width: int, wanted: Sequence[str]
) -> int | None:
    """The line above the data that names the columns, if one does."""
    ranks = {}
    for i, line in enumerate(above):
        row = _labels(line, delimiter, width)
        asked = sum(bool(matches(name, row)) for name in wanted)
        words = len(set(filter(cells.is_word, row)))
        fits = len(row) >= filled and not any(row[width:])
        plain = not COMMENT.match(line)
        if asked or (words > 1 and not any(map(cells.is_value, row)) and (fits or plain)):
            ranks[i] = (asked, fits, plain, words >= filled - 1, sum(map(bool, row)))
    best = max(ranks.values(), default=None)
    if best is None or not (best[0] or best[1] or max(ranks) == len(above) - 1):
        return None
    # Units may look as good as the names above them. A title stands further off.
    top = max(i for i in ranks if ranks[i] == best)
    return top - 1 if ranks.get(top - 1) == best else top


def _counts_columns(pair: list[str], delimiter: str) -> bool:
    """Whether these are the labels 0, 1, 2 that pandas gives unnamed columns, and then floats."""
    first, second = split(pair[0], delimiter), split(pair[-1], delimiter)
    indexed = not first[0]
    counts = first[indexed:] == [str(i) for i in range(len(first) - indexed)]
    return counts and all("." in cell for cell in second[indexed:])
