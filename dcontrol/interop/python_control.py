"""Linear systems to and from python-control."""

from typing import TYPE_CHECKING

import numpy as np

from ..linear.systems.statespace import StateSpace, as_statespace, as_system, is_timeless
from .extras import require

if TYPE_CHECKING:
    import control


def from_control(system: object) -> StateSpace:
    """A python-control system as a `StateSpace`. Calls that take one also do this themselves."""
    return as_system(system, "system")


def to_control(system: StateSpace) -> "control.StateSpace":
    """The python-control form. It has no delays, so a sampled system's becomes states.

    python-control allows no dot in a name, and no name twice: see `_labels`.
    """
    make = require("control", "to_control").ss
    plain = as_statespace(system, "system").absorb_delay()
    names = {"states": plain.states, "inputs": plain.inputs, "outputs": plain.outputs}
    names = {kind: _labels(labels) for kind, labels in names.items() if labels}
    dt = None if is_timeless(plain) else plain.dt or 0
    matrices = (np.asarray(M) for M in (plain.A, plain.B, plain.C, plain.D))
    return make(*matrices, dt, remove_useless_states=False, **names)


def _labels(names: tuple[str, ...]) -> list[str]:
    """The names with "_" for each dot, and with more at the end of any that is then taken."""
    labels = []
    for name in names:
        label = name.replace(".", "_")
        while label in labels or (label != name and label in names):
            label += "_"
        labels.append(label)
    return labels
