"""Other LQG designs for the same model, which give up cost for margins."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .local_design import LocalDesign, lqr


class Detuning(NamedTuple):
    """Each is in decades, and zero leaves the design as it is.

    Attributes:
        effort: more weight on the inputs; below zero, on the states.
        damping: weight on all states alike, which damps the modes that the cost ignores.
        integral: more weight on the integrals.
        recovery: more noise at the inputs for the filter, as in loop transfer recovery.
        doubt: more noise on all states for the filter.
    """

    effort: float = 0.0
    damping: float = 0.0
    integral: float = 0.0
    recovery: float = 0.0
    doubt: float = 0.0


def detuned(design: LocalDesign, by: Detuning) -> LocalDesign:
    """The design with those weights, unless its `ok` is false. Its `process` is detuned, if set."""
    model, size = design.model, len(design.model.A)
    extra = design.extra * 10.0 ** np.where(np.arange(len(design.A)) < size, 0, by.integral)
    stronger, weaker = (10.0 ** max(sign * by.effort, 0) for sign in (-1, 1))
    extra = stronger * extra + (stronger - 1) * np.diag(design.Q)
    extra[:size] += 1e-3 * (10.0 ** max(by.damping, 0) - 1)
    found = lqr(model, weaker * design.R, extra, design.integrated)
    changes = {name: getattr(found, name) for name in ("R", "extra", "K", "P", "ok")}
    if design.process is not None:
        at_inputs, on_states = model.B @ model.B.T, design.pace**2 * np.eye(size)
        level = np.trace(design.process - model.process) / np.trace(at_inputs + on_states)
        added = 10.0**by.recovery * at_inputs + 10.0**by.doubt * on_states
        changes["process"] = (
            min(1, 10.0 ** max(by.recovery, by.doubt)) * model.process + level * added
        )
    return replace(design, **changes)
