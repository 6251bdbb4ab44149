"""Time stamps as seconds: numbers in some unit, times of day, and dates."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ...errors import InputError
from . import cells
from .table import BRACKETS, Table

_DAY = 86400.0
UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": _DAY}
_SECOND = "(s|secs?|seconds?|sek|sekunden?)"
_SPELLINGS = {
    "ns": f"nanos|(n|nano){_SECOND}",
    "us": f"micros|(u|\u03bc|micro){_SECOND}",
    "ms": f"millis|(m|milli){_SECOND}",
    "s": _SECOND,
    "min": "mins?|minute[sn]?",
    "h": "h|hrs?|hours?|std|stunden?",
    "d": "d|days?",
}


def seconds(
    stamps: np.ndarray, table: Table, column: int, unit: str | None, day_first: bool | None
) -> np.ndarray:
    """Each row's time in seconds, from any origin. NaN where the stamp is missing."""

    def refuse(row: int | np.integer, reason: str) -> InputError:
        where = f"{table.place(int(row))}, {table.title(column)}"
        return InputError(f"{where}: {str(stamps[row])!r} {reason}.")

    if stamps.dtype.kind in "Mm":
        return _elapsed(stamps)
    if stamps.dtype.kind in "OU":
        return _written(stamps, unit, day_first, refuse)
    if np.isinf(stamps).any():
        raise refuse(np.argmax(np.isinf(stamps)), "is not a time")
    first = np.argmax(~np.isnan(stamps))
    name = table.names[column]
    unit = unit or _unit(name, table.units[column], lambda reason: refuse(first, reason))
    if unit is None and (other := _lookalike(stamps[~np.isnan(stamps)].astype(float), name)):
        raise refuse(first, f"may be {other}. Give `time_unit`, one of {', '.join(UNITS)}")
    # Whole nanoseconds since 1970 need all 64 bits until the origin is taken off.
    stamps = stamps.astype(float if stamps.dtype.kind == "f" else np.int64)
    return (stamps - stamps[first]) * UNITS[unit or "s"]


def _unit(name: str, below: str, refuse: Callable[[str], InputError]) -> str | None:
    """The unit that a column's name, or the row below it, gives."""
    label = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", f"{name} {below}").casefold()
    words = re.findall(r"[^\W\d_]+", re.sub(r"\b(milli|micro|nano)[- ]sec", r"\1sec", label))
    found = {
        unit
        for unit, pattern in _SPELLINGS.items()
        for word in words
        if re.fullmatch(pattern if unit in "sd" else f"(t|time)?({pattern})", word)
    }
    stated = " ".join([*BRACKETS.findall(name), below]).strip(" -")
    scaled = re.search(r"\d", stated) and not re.search(r"since|\d{4}-", stated)
    if len(found) > 1 or scaled or (not found and (stated or {"m", "ticks"} & set(words))):
        raise refuse(
            f"is in a unit that is not clear from {f'{name} {below}'.strip()!r}. "
            f"Give `time_unit`, one of {', '.join(UNITS)}, or `dt` in place of `time`"
        )
    return found.pop() if found else None


def _lookalike(stamps: np.ndarray, name: str) -> str | None:
    """What else than seconds these bare numbers look like."""
    if len(stamps) < 2:
        return None
    if stamps[0] > 1e11:
        return "milliseconds, microseconds or nanoseconds since 1970"
    step = abs(np.median(np.diff(stamps)))

    def whole(value: float) -> bool:
        return abs(value - round(value)) < 1e-3 * min(value, 10)

    daily = step < 5e-4 or (step < 0.05 and whole(step * _DAY) and not whole(step * 1e3))
    if 3e4 < stamps[0] < 7e4 and (daily or "date" in name.casefold()):
        return "a spreadsheet's date, which counts days"
    return None


def _elapsed(moments: np.ndarray) -> np.ndarray:
    return (moments - moments[np.argmax(~np.isnat(moments))]) / np.timedelta64(1, "s")


def _written(
    stamps: np.ndarray,
    unit: str | None,
    day_first: bool | None,
    refuse: Callable[[int | np.integer, str], InputError],
) -> np.ndarray:
    import pandas as pd

    text = [stamp.strip() for stamp in stamps.tolist()]
    given = np.array([not cells.is_missing(stamp) for stamp in text])
    first = int(np.argmax(given))
    if re.match(r"\d{4}-\d\d-\d\d", text[first]):
        moments: Any = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
        if not (moments.isna() & given).any():
            return _elapsed(moments.tz_localize(None).to_numpy())

    dates, clock = [], np.full(len(text), np.nan)
    for row in np.flatnonzero(given).tolist():
        try:
            date, clock[row] = _date_and_clock(text[row], unit)
            if dates and bool(date) != bool(dates[0]):
                raise ValueError("has another form than the stamps above it")
        except ValueError as error:
            raise refuse(row, str(error)) from None
        dates.append(date)
    rows = np.flatnonzero(given)
    if not dates or not dates[0]:
        past_midnight = np.abs(np.diff(clock[rows], prepend=clock[first]) + _DAY - 1800) < 1800
        clock[rows] += _DAY * np.cumsum(past_midnight)
        return clock

    codes, distinct = pd.factorize(np.array(dates, object))
    orders = (True, False) if day_first is None else (day_first,)
    readings = [np.array([_day(date, order) for date in distinct]) for order in orders]
    valid = [days - days[0] for days in readings if not np.isnan(days).any()]
    if not valid:
        wrong = max(np.argmax(np.isnan(days)) for days in readings)
        raise refuse(rows[np.argmax(codes == wrong)], "is not a date in the order of the others")
    if (differs := valid[0] != valid[-1]).any():
        raise refuse(
            rows[np.argmax(differs[codes])],
            "may have the day or the month first. Give day_first=True or day_first=False",
        )
    clock[rows] += _DAY * valid[0][codes]
    return clock


def _date_and_clock(stamp: str, unit: str | None) -> tuple[str | None, float]:
    """A stamp's date as written, and the seconds since that day began."""
    parts = cells.STAMP.fullmatch(stamp)
    if parts is None:
        raise ValueError("is not a time stamp such as 2024-01-31 14:05:00.25 or 14:05:00")
    date, hour, minute, second, fraction, half, zone = parts.groups()
    if hour is None:
        return date, 0.0
    if second is None and not (date or half):
        if fraction or unit == "min":
            hour, minute, second = "0", hour, minute
        elif unit != "h":
            raise ValueError(
                "may be hours and minutes, or minutes and seconds. "
                "Give time_unit='h' or time_unit='min'"
            )
    hours = int(hour) % 12 + 12 * (half[0] in "Pp") if half else int(hour)
    clock = 3600 * hours + 60 * int(minute) + int(second or 0)
    if zone and zone[0] in "+-":
        clock -= int(f"{zone[0]}1") * (3600 * int(zone[1:3]) + 60 * int(zone[-2:]))
    return date, clock + (float(f".{fraction[1:]}") if fraction else 0.0)


def _day(date: str, day_first: bool) -> float:
    """A date as a count of days, or NaN if it is none in that order."""
    import pandas as pd

    fields = re.split(r"[-/.]", date)
    try:
        if re.search("[A-Za-z]", date):
            moment: Any = pd.Timestamp(date)
            return moment.toordinal()
        if len(fields[0]) < 4:
            fields = [fields[2], fields[day_first], fields[not day_first]]
        year, month, day = map(int, fields)
        moment = pd.Timestamp(year + 2000 * (year < 100), month, day)
        return moment.toordinal()
    except ValueError:
        return np.nan
