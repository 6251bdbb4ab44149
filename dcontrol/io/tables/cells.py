"""What one cell of a text table holds: a number, a time stamp, nothing, or a word."""

import math
import re
import unicodedata

MISSING = ("", "NaN", "nan", "NAN", "-nan", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None")
_NOTHING = {mark.casefold() for mark in MISSING}
_SWITCH = {"true": 1.0, "false": 0.0}
_NUMBER = re.compile(
    r"[-+\u2212]?([.,]?\d[\d.,'\u00a0\u202f]*(?<!,)([eEdD][-+]?\d+)?|[iI]nf(inity)?)"
)
_DATE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[- ][A-Za-z]{3,9}[- ]\d+|[A-Za-z]{3,9} \d\d?,? \d{4}"
_CLOCK = r"(\d+):(\d\d)(?::(\d\d))?([.,]\d+)? ?([AaPp][Mm])? ?(Z|UTC|[-+]\d\d:?\d\d)?"
STAMP = re.compile(rf"({_DATE})?(?:,? +|T)?(?:{_CLOCK})?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other} ']\d{{3}})+([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def is_value(cell: str) -> bool:
    """Whether the cell has the form of a number or a time stamp."""
    return bool(cell and (_NUMBER.fullmatch(cell) or STAMP.fullmatch(cell)))


def is_missing(cell: str) -> bool:
    return cell.casefold() in _NOTHING


def is_word(cell: str) -> bool:
    return not is_missing(cell) and not is_value(cell)


def shows_decimal_comma(cell: str) -> bool:
    """Whether the cell is a number whose comma cannot be a thousands separator."""
    last = "," in cell and cell.rfind(",") > cell.rfind(".")
    return last and bool(_NUMBER.fullmatch(cell)) and not _GROUPED["."].fullmatch(cell)


def number(cell: str, decimal: str, stated: bool) -> float:
    """The cell's number, or a ValueError that says what is wrong with it.

    Args:
        decimal: the file's decimal mark.
        stated: whether the user gave that mark. If not, 1,234 is never taken for 1234.
    """
    text = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
    if is_missing(text):
        return math.nan
    if text.casefold() in _SWITCH:
        return _SWITCH[text.casefold()]
    if _EITHER.fullmatch(text):
        if decimal not in text and not stated:
            raise ValueError(
                "has either a decimal mark or a thousands separator. "
                "Give the file's decimal mark as decimal=',' or decimal='.'"
            )
    elif not stated:
        decimal = "," if shows_decimal_comma(text) or _GROUPED[","].fullmatch(text) else "."
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-+\d{decimal}]", "", text)
    try:
        if not _NUMBER.fullmatch(text) or (decimal == "," and "." in text):
            raise ValueError
        return float(re.sub("[dD]", "e", text.replace(decimal, ".")))
    except ValueError:
        raise ValueError(
            f"is not a number. Correct it, or give missing={cell.strip()!r} if it marks a "
            "missing value"
        ) from None
