"""Linear systems to and from python-control."""

from typing import Any

from ..errors import InputError
from ..linear.statespace import StateSpace, as_statespace


def from_control(system: Any) -> StateSpace:
    """A python-control system as a `StateSpace`. Calls that take one also do this themselves."""
    return as_statespace(system, "system")


def to_control(system: StateSpace) -> Any:
    """The python-control form. It has no delays, so a sampled system's becomes states."""
    try:
        import control
    except ImportError as error:
        raise InputError(
            "`to_control` needs python-control: install the extra `control`."
        ) from error
    plain = as_statespace(system, "system").absorb_delay()
    names = {"states": plain.states, "inputs": plain.inputs, "outputs": plain.outputs}
    names = {kind: list(labels) for kind, labels in names.items() if labels}
    return control.ss(plain.A, plain.B, plain.C, plain.D, plain.dt or 0, **names)
