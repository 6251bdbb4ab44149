"""What was recorded in one experiment on a plant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import InputError
from ..runtime import checks
from ..runtime.arrays import ArrayLike
from .signals import names


@dataclass(frozen=True, eq=False, init=False)
class Log:
    """Row k holds the output `y[k]`, the input `u[k]` applied after it, and that stage's cost.

    NaN marks a value that is missing. `log[a:b]` is the log of those rows.

    Args:
        u, y: a row for each sample. A vector serves as one signal.
        dt: seconds between samples.
        inputs, outputs: the signals' names.
    """

    u: np.ndarray
    y: np.ndarray
    dt: float
    cost: np.ndarray | None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def __init__(
        self,
        u: ArrayLike,
        y: ArrayLike,
        *,
        dt: float,
        cost: ArrayLike | None = None,
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        u, y = _table(u, "u"), _table(y, "y")
        cost = None if cost is None else _table(cost, "cost")
        for name, other in (("u", u), ("cost", cost)):
            if other is not None and len(other) != len(y):
                raise InputError(
                    f"The lengths do not match: `y` has {len(y)} rows and `{name}` has "
                    f"{len(other)}. Each needs one row for each sample, with time first."
                )
        if cost is not None and cost.shape[1] != 1:
            raise InputError(f"`cost` must have one number for each sample, not {cost.shape[1]}.")
        cost, dt = None if cost is None else cost[:, 0], checks.number(dt, "dt")
        inputs, outputs = _names(inputs, u, "inputs", "u"), _names(outputs, y, "outputs", "y")
        vars(self).update(u=u, y=y, dt=dt, cost=cost, inputs=inputs, outputs=outputs)

    @property
    def t(self) -> np.ndarray:
        """Seconds since the first sample."""
        return np.arange(len(self)) * self.dt

    def with_inputs(self, u: ArrayLike) -> "Log":
        return replace(self, u=u)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice) -> "Log":
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise InputError("A log takes a run of rows, such as log[100:200].")
        cost = None if self.cost is None else self.cost[rows]
        return replace(self, u=self.u[rows], y=self.y[rows], cost=cost)

    def __repr__(self) -> str:
        outputs = self.outputs if len(self.outputs) <= 12 else len(self.outputs)
        return (
            f"Log({len(self)} samples, dt={self.dt:g}, inputs={self.inputs}, outputs={outputs}, "
            f"{np.isnan(self.y).mean():.1%} of outputs missing)"
        )


def _table(values: ArrayLike, name: str) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    table = np.asarray(checks.real(values, name, finite=False))
    if not table.ndim or not table.size:
        raise InputError(f"`{name}` must have a row for each sample, but has shape {table.shape}.")
    table = table.reshape(len(table), -1)
    if np.isinf(table).any():
        row = np.argmax(np.isinf(table).any(1))
        raise InputError(f"`{name}` is infinite in row {row}. Use NaN for a missing value.")
    table.flags.writeable = False
    return table


def _names(
    given: Sequence[str] | None, table: np.ndarray, argument: str, prefix: str
) -> tuple[str, ...]:
    found = names(table.shape[1] if given is None else given, argument, prefix)
    if len(found) != table.shape[1]:
        raise InputError(
            f"`{argument}` has {len(found)} names, but `{prefix}` has {table.shape[1]} columns."
        )
    return found


def as_logs(logs: Log | Sequence[Log]) -> list[Log]:
    """One log or several, checked to be of the same plant and to have inputs that move."""
    found = list(logs) if isinstance(logs, Sequence) else [logs]
    if not found or not all(isinstance(log, Log) for log in found):
        raise InputError("`logs` must be a dc.Log or a list of them. dc.read_log reads a file.")
    first = found[0]
    for i, log in enumerate(found):
        check_same_signals(log, first.dt, first.inputs, first.outputs, f"Log {i}", "log 0")
    u = np.concatenate([log.u for log in found])
    for name, column in zip(first.inputs, u.T, strict=True):
        known = column[~np.isnan(column)]
        if not len(known) or np.ptp(known) <= 1e-12 * np.abs(known).max():
            raise InputError(
                f"The input {name!r} is constant throughout, so the logs do not excite the plant "
                "and its effect cannot be learned. Record with that input varying, or leave it out."
            )
    return found


def check_same_signals(
    log: Log, dt: float, inputs: Sequence[str], outputs: Sequence[str], this: str, other: str
) -> None:
    """Raise unless the log has this sample time and these signals. Unnamed signals go by order."""
    if not math.isclose(log.dt, dt, rel_tol=5e-3):
        raise InputError(
            f"{this} has dt = {log.dt:g} s, but {other} has dt = {dt:g} s. "
            "dc.read_log resamples a file that has time stamps to the `dt` that you give it."
        )
    for own, wanted in ((log.inputs, tuple(inputs)), (log.outputs, tuple(outputs))):
        moved = any(name in wanted and wanted.index(name) != i for i, name in enumerate(own))
        if len(own) != len(wanted) or moved:
            raise InputError(
                f"{this} has the signals {own}, but {other} has {wanted}. "
                "They must be the same, in the same order."
            )


def held_inputs(u: np.ndarray) -> np.ndarray:
    """The inputs, with each missing one at its last known value; at the start, its first."""
    known = ~np.isnan(u)
    if not known.any(0).all():
        raise InputError("An input is missing from the whole log.")
    last = np.maximum.accumulate(np.where(known, np.arange(len(u))[:, None], -1))
    return np.take_along_axis(u, np.where(last < 0, known.argmax(0), last), 0)
