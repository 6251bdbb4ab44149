"""What can be required of a loop, and the verdict on one requirement."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..errors import InputError, MarginError
from ..runtime import checks
from ..runtime.arrays import Array, Scalar

T = TypeVar("T")

OF_MARGINS = ("gain_db", "phase_deg", "delay", "disk", "sensitivity", "complementary")
OF_MARGINS += ("fast_mode_radius",)
OF_RESPONSE = ("settled", "settling_time", "overshoot", "offset")

AT_LEAST = frozenset({"gain_db", "phase_deg", "delay", "disk", "settled"})
"""The other figures may be at most what is required."""


class Verdict(NamedTuple):
    """A row of a sign-off table. `message` says what is wrong, and `params` where."""

    name: str
    required: str
    found: str
    holds: bool
    message: str = ""
    params: Mapping[str, Array] | None = None


def checked(given: Mapping[str, Scalar | None], names: Sequence[str]) -> dict[str, float]:
    """The requirements that are set, as numbers."""
    if not isinstance(given, Mapping):
        raise InputError(f"`require` must be a dict such as {{'gain_db': 6}}, not {given!r}.")
    checks.known(given, names, "require")
    found = {k: checks.number(v, k, zero=True) for k, v in given.items() if v is not None}
    if found.get("settled", 0) > 1:
        raise InputError(f"`settled` is a share between 0 and 1, not {found['settled']:g}.")
    if found.get("sensitivity", 1) < 1:
        raise InputError("`sensitivity` is a peak of at least 1, such as 1.6. It is not in dB.")
    return found


def only(names: Sequence[str], required: Mapping[str, T]) -> dict[str, T]:
    return {name: value for name, value in required.items() if name in names}


def missing(name: str, found: float, wanted: float) -> float:
    """The share of a requirement that is lacking: at most 1, and not above 0 if it holds."""
    lesser, greater = (found, wanted) if name in AT_LEAST else (wanted, found)
    if lesser == greater or math.isnan(found):
        return float(lesser != greater)
    return 1 - lesser / greater if greater else -math.inf


def tightened(name: str, wanted: float, factor: float) -> float:
    """A requirement that is stricter by this factor."""
    if name in ("sensitivity", "complementary") and wanted >= 1:
        return 1 + (wanted - 1) / factor
    if name == "settled":
        return 1 - (1 - wanted) / factor
    return wanted * factor if name in AT_LEAST else wanted / factor


def verdict(name: str, found: float, wanted: float, detail: str = "") -> Verdict:
    sign, side = (">=", "below the required") if name in AT_LEAST else ("<=", "above the allowed")
    message = f"{name} is {found:.4g}{detail}, {side} {wanted:g}"
    holds = missing(name, found, wanted) <= 0
    return Verdict(name, f"{sign} {wanted:g}", f"{found:.4g}", holds, "" if holds else message)


def enforce(verdicts: Iterable[Verdict]) -> None:
    if lines := "".join(f"\n- {each.message}." for each in verdicts if not each.holds):
        raise MarginError(f"The loop falls short. Train with require={{...}}, or retune it.{lines}")
