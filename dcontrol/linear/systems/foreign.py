"""Read python-control's systems by their attributes, without importing it."""

from typing import Any, Protocol

from ...errors import InputError
from ...runtime import checks
from .connections import Realization
from .transfer_matrix import realize

Names = tuple[str, ...] | None


class ForeignSystem(Protocol):
    """python-control's systems, whose other attributes depend on their kind."""

    def isctime(self) -> bool: ...


def is_system(value: object) -> bool:
    return hasattr(value, "isctime")


def read(
    system: Any, name: str, unspecified: float | None = None
) -> tuple[Realization, float | None, dict[str, Names]]:
    """Its matrices, `dt` and names. An open time base (None or True) becomes `unspecified`."""
    if not is_system(system):
        raise InputError(
            f"`{name}` must be a dc.StateSpace, a dc.tf or a python-control system, "
            f"not a {type(system).__name__}."
        )
    dt = unspecified if system.dt is None or system.dt is True else system.dt or None
    if hasattr(system, "den"):
        num, den = (
            [[checks.real(entry, name) for entry in row] for row in rows]
            for rows in (system.num, system.den)
        )
        form = realize(num, den, dt is not None)
    elif hasattr(system, "A"):
        A, B, C, D = (checks.real(getattr(system, part), name) for part in "ABCD")
        form = Realization(A, B.reshape(len(A), D.shape[1]), C.reshape(len(D), len(A)), D)
    else:
        raise InputError(f"`{name}` must be linear, with a state-space form.")
    if system.dt is True and dt is None and (len(form.A) or form.improper):
        raise InputError(f"`{name}` is sampled but has no sample time. Give it a `dt` in seconds.")
    outputs, inputs = form.D.shape
    names = {
        "states": _labels(system.state_labels, len(form.A)),
        "inputs": _labels(system.input_labels, inputs),
        "outputs": _labels(system.output_labels, outputs),
    }
    return form, dt, names


def _labels(labels: list[str] | None, count: int) -> Names:
    """None where some are missing: python-control keeps only one of several that are alike."""
    return tuple(labels) if labels and len(labels) == count else None
