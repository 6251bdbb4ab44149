"""Stability margins: the result, its table, and checking it against requirements."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...errors import MarginError
from ...model.trim import Equilibrium
from ...runtime import checks
from ...runtime.arrays import Array, Scalar
from .channel import Channel
from .linear_loop import LinearLoop

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REQUIREMENTS = ("gain_db", "phase_deg", "delay", "disk", "fast_mode_radius")


@dataclass(frozen=True)
class Case:
    """One closed loop at one equilibrium. At a kink it has a linearisation for each side.

    `objection` is a reason to withhold "stable" that the eigenvalues do not show.
    """

    loops: tuple[LinearLoop, ...]
    equilibrium: Equilibrium | None = None
    offset: np.ndarray | None = None
    fast_mode_radius: float = 0.0
    params: Mapping[str, Array] | None = None
    saturated: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    objection: str | None = None
    hidden_radius: float = 0.0
    """The size of a pole of the policy that acts only nonlinearly."""
    ripple: np.ndarray | None = None

    @property
    def stable(self) -> bool:
        return self.objection is None and all(loop.stable for loop in self.loops)

    @property
    def spectral_radius(self) -> float:
        radius = max((loop.spectral_radius for loop in self.loops), default=math.inf)
        return max(radius, self.hidden_radius)

    @property
    def disk(self) -> float:
        return min(loop.disk for loop in self.loops) if self.stable else 0.0

    def least(self, of: Callable[[Channel], float], unstable: float = 0.0) -> float:
        return min(of(c) for loop in self.loops for c in loop.inputs) if self.stable else unstable


def _decibels(factor: float) -> float:
    return abs(20 * math.log10(factor)) if factor else math.inf


def gain_db(channel: Channel) -> float:
    return min(map(_decibels, channel.gain))


MEASURES: dict[str, Callable[[Case], float]] = {
    "gain_db": lambda case: case.least(gain_db),
    "phase_deg": lambda case: case.least(lambda c: c.phase_deg),
    "delay": lambda case: case.least(lambda c: c.delay),
    "disk": lambda case: case.disk,
}


class Shortfall(NamedTuple):
    name: str
    message: str
    params: Mapping[str, Array] | None = None


def checked(requirements: Mapping[str, Scalar | None]) -> dict[str, float]:
    """The requirements that are set, as numbers."""
    checks.known(requirements, REQUIREMENTS, "require")
    return {k: checks.number(v, k, zero=True) for k, v in requirements.items() if v is not None}


class Margins:
    """The stability of a closed loop, and how much it tolerates. With `vary`, the worst of each.

    Attributes:
        stable: every pole of the linearised loop is inside the stability boundary, beyond doubt.
        spectral_radius: the largest pole; in continuous time, the growth over one second.
        gain: (low, high), the factors that any one input tolerates.
        phase_deg, delay: the least phase shift, and added delay in seconds, that destabilise.
        disk: the balanced disk margin, for all inputs varying at once.
        inputs, outputs: a `Channel` for each signal, with every crossing.
        equilibrium, offset: the loop's equilibrium, and that state less the goal.
        worst_case: the parameters and reference of the case that the two lines above describe.
        ripple: how far quantisers, dead zones and backlash can keep each state off it, or None.
        notes: whatever else qualifies the verdict.

    `bool(margins)` is whether `require()` would pass.
    """

    def __init__(self, cases: list[Case]) -> None:
        self.cases = tuple(cases)
        self.stable = all(case.stable for case in cases)
        if len(cases) == 1:
            self._worst = cases[0]
        elif self.stable:
            self._worst = min(cases, key=lambda case: case.disk)
        else:
            self._worst = max(cases, key=lambda case: (not case.stable, case.spectral_radius))
        self.spectral_radius = max(case.spectral_radius for case in cases)
        low = -min(case.least(lambda c: -c.gain[0], -1.0) for case in cases)
        self.gain = (low + 0.0, min(case.least(lambda c: c.gain[1], 1.0) for case in cases))
        self.gain_db, self.phase_deg, self.delay, self.disk = (
            min(map(measure, cases)) for measure in MEASURES.values()
        )
        self.fast_mode_radius = max(case.fast_mode_radius for case in cases)
        self.equilibrium, self.offset = self._worst.equilibrium, self._worst.offset
        self.worst_case = self._worst.params
        ripples = [case.ripple for case in cases if case.ripple is not None]
        self.ripple = np.max(ripples, 0) if ripples else None
        self.saturated = tuple(dict.fromkeys(name for case in cases for name in case.saturated))
        reported = [self._worst, *[case for case in cases if case.saturated][:1]]
        lines = (line for case in reported for line in (case.objection, *case.notes) if line)
        self.notes = tuple(dict.fromkeys(lines))

    def __bool__(self) -> bool:
        return not self.shortfalls()

    @property
    def loop(self) -> LinearLoop | None:
        """The linearisation with the least margin."""
        loops = self._worst.loops
        return min(loops, key=lambda k: (k.stable and k.disk, -k.spectral_radius), default=None)

    @property
    def poles(self) -> np.ndarray:
        return np.zeros(0, complex) if self.loop is None else self.loop.poles

    @property
    def inputs(self) -> tuple[Channel, ...]:
        return () if self.loop is None else self.loop.inputs

    @property
    def outputs(self) -> tuple[Channel, ...]:
        """Computed when first asked for, as a plant may have hundreds."""
        return () if self.loop is None else self.loop.outputs

    def shortfalls(self, **requirements: float | None) -> list[Shortfall]:
        """What `require` would object to."""
        wanted, found = checked(requirements), []
        if not self.stable:
            reason = self._worst.objection or f"its spectral radius is {self.spectral_radius:.6g}"
            message = f"The loop is unstable{_where(self._worst)}: {reason}"
            found.append(Shortfall("stable", message, self.worst_case))
        if self.saturated:
            message = f"The loop rests with {', '.join(self.saturated)} on a limit, so it is open"
            found.append(Shortfall("saturated", message + " there and has no margins"))
        for name, measure in MEASURES.items():
            if getattr(self, name) < wanted.get(name, 0):
                case = min(self.cases, key=measure)
                extra = f" (gain {self.gain[0]:.3g} to {self.gain[1]:.3g})" * (name == "gain_db")
                value = f"{getattr(self, name):.4g}{extra}{_where(case)}"
                message = f"{name} is {value}, below the required {wanted[name]:g}"
                found.append(Shortfall(name, message, case.params))
        if self.fast_mode_radius > (allowed := wanted.get("fast_mode_radius", math.inf)):
            message = f"{self.fast_mode_radius:.4g}, above the allowed {allowed:g}"
            found.append(Shortfall("fast_mode_radius", f"fast_mode_radius is {message}"))
        return found

    def require(
        self,
        *,
        gain_db: float | None = None,
        phase_deg: float | None = None,
        delay: float | None = None,
        disk: float | None = None,
        fast_mode_radius: float | None = None,
    ) -> "Margins":
        """Raise `MarginError` unless the loop is stable with these margins. Returns itself.

        `gain_db` must hold upwards and downwards. `fast_mode_radius` is the most that is allowed.
        """
        given = (gain_db, phase_deg, delay, disk, fast_mode_radius)
        if found := self.shortfalls(**dict(zip(REQUIREMENTS, given, strict=True))):
            lines = "".join(f"\n- {shortfall.message}." for shortfall in found)
            raise MarginError(
                f"The loop falls short. Train with require={{...}}, or retune it.{lines}"
            )
        return self

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain numbers, with infinity as the text "inf", ready for JSON."""
        names = "stable", "spectral_radius", "gain", *REQUIREMENTS, "offset", "ripple", "worst_case"
        summary = {name: getattr(self, name) for name in names} | {
            "equilibrium": self.equilibrium and {k: getattr(self.equilibrium, k) for k in "xuy"},
            "inputs": [vars(channel) for channel in self.inputs],
            "outputs": [vars(channel) for channel in self._few_outputs()],
            "notes": self.notes,
        }
        return plain(summary)

    def plot(self, path: str | os.PathLike | None = None, *, input: int | str = 0) -> "Figure":
        """A figure of one input's Bode and Nyquist plots with the margins marked, and the poles."""
        from ...report.margins import plot_margins

        return plot_margins(self, input, path)

    def _few_outputs(self) -> tuple[Channel, ...]:
        names = self.loop and self.loop.output_names
        return self.outputs if names and len(names) <= 12 else ()

    def table(self) -> list[tuple[str, ...]]:
        """The margins as rows of text under a heading; none for an unstable loop."""
        if not self.stable:
            return []
        rows = [("", "gain", "phase (deg)", "delay (s)", "disk"), _row("all inputs", self)]
        rows += [_row(f"input {c.name}", c) for c in self.inputs if len(self.inputs) > 1]
        return rows + [_row(f"output {c.name}", c) for c in self._few_outputs()]

    def __repr__(self) -> str:
        verdict = "stable" if self.stable else "UNSTABLE"
        lines = [f"Margins: {verdict}, spectral radius {self.spectral_radius:.6g}"]
        if len(self.cases) > 1:
            lines.append(f"The worst of {len(self.cases)} sampled cases is{_where(self._worst)}.")
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if self.fast_mode_radius:
            lines.append(f"Fast-mode radius: {self.fast_mode_radius:.4g}")
        return "\n".join([*lines, *(f"Note: {note}." for note in self.notes)])


def _row(label: str, of: Channel | Margins) -> tuple[str, ...]:
    gain = f"{of.gain[0]:.3g} to {of.gain[1]:.3g}"
    return label, gain, f"{of.phase_deg:.3g}", f"{of.delay:.3g}", f"{of.disk:.3g}"


def _where(case: Case) -> str:
    if not case.params:
        return ""
    with np.printoptions(precision=4):
        shown = {k: f"{v:.4g}" if np.ndim(v) == 0 else str(v) for k, v in case.params.items()}
    return " at " + ", ".join(f"{name} = {value}" for name, value in shown.items())


def plain(value: Any) -> Any:
    """Nested results as what strict JSON can hold."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
