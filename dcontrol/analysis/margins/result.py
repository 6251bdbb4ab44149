"""Stability margins: the result, its table, and checking it against requirements."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.core
import numpy as np

from ...linear.systems.statespace import StateSpace
from ...model.requirements import OF_MARGINS, Verdict, checked, enforce, missing, verdict
from .case_result import FIGURES, Case, decibels
from .channel import Channel
from .linear_loop import LinearLoop
from .tested import Tested, Tester

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Margins:
    """The stability of a closed loop, and how much it tolerates. With `vary`, the worst of each.

    Attributes:
        stable: every pole of the linearised loop is inside the stability boundary, beyond doubt.
        spectral_radius: the largest pole; in continuous time, the growth over one second.
        gain: (low, high), the factors that any one input tolerates. `gain_db` is the nearer.
        delay: the added delay in seconds that any one input tolerates.
        local, tested: the margins of the linearised loop, and the `gain` and `delay` that the
            nonlinear one survived, or None. The two lines above give the lesser.
        phase_deg: the least phase shift that destabilises the linearised loop.
        sensitivity, complementary: the peaks Ms and Mt, at the worst input.
        disk: the balanced disk margin, for all inputs varying at once.
        inputs, outputs: a `Channel` for each signal, with every crossing.
        equilibrium, offset: the loop's equilibrium, and that state less the goal.
        worst_case: the parameters and reference of the case that the two lines above describe.
        ripple: how far quantisers, dead zones and backlash can keep each state off it, or None.
        notes: whatever else qualifies the verdict.

    `bool(margins)` is whether `require()` would pass.
    """

    def __init__(
        self, cases: Sequence[Case], tester: Callable[[], Tester | None] | None = None
    ) -> None:
        self.cases, self._tester = tuple(cases), tester
        self.stable = all(case.stable for case in cases)
        if len(cases) == 1:
            self._worst = cases[0]
        elif self.stable:
            self._worst = min(cases, key=lambda case: case.disk)
        else:
            self._worst = max(cases, key=lambda case: (not case.stable, case.spectral_radius))
        self.spectral_radius = max(case.spectral_radius for case in cases)
        self.phase_deg, self.disk = (min(map(FIGURES[n], cases)) for n in ("phase_deg", "disk"))
        self.fast_mode_radius = max(case.fast_mode_radius for case in cases)
        self.equilibrium, self.offset = self._worst.equilibrium, self._worst.offset
        self.worst_case = self._worst.params
        ripples = [case.ripple for case in cases if case.ripple is not None]
        self.ripple = np.max(ripples, 0) if ripples else None
        self.saturated = tuple(dict.fromkeys(name for case in cases for name in case.saturated))
        reported = [self._worst, *[case for case in cases if case.saturated][:1]]
        lines = (line for case in reported for line in (case.objection, *case.notes) if line)
        self._notes = tuple(dict.fromkeys(lines))

    def __bool__(self) -> bool:
        return not self.shortfalls()

    @functools.cached_property
    def local(self) -> "Margins":
        return Margins(self.cases) if self._tester else self

    @functools.cached_property
    def tested(self) -> Tested | None:
        """Worked out when first asked for, by simulation."""
        if self._tester is None or self.saturated:
            return None
        if not self.stable:
            return Tested((1.0, 1.0), 0.0)
        with jax.core.eval_context(), jax.enable_x64(True):
            tester = self._tester()
            return tester and tester.margins()

    @property
    def gain(self) -> tuple[float, float]:
        low = -min(case.least(lambda c: -c.gain[0], -1.0) for case in self.cases)
        high = min(case.least(lambda c: c.gain[1], 1.0) for case in self.cases)
        return self.tested.gain if self.tested else (low + 0.0, high)

    @property
    def gain_db(self) -> float:
        return min(map(decibels, self.gain))

    @property
    def delay(self) -> float:
        return self.tested.delay if self.tested else min(map(FIGURES["delay"], self.cases))

    @functools.cached_property
    def sensitivity(self) -> float:
        return max(map(FIGURES["sensitivity"], self.cases))

    @functools.cached_property
    def complementary(self) -> float:
        return max(map(FIGURES["complementary"], self.cases))

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self._notes, *filter(None, [self.tested and self.tested.note]))

    @property
    def linear(self) -> LinearLoop | None:
        """The linearisation with the least margin."""
        loops = self._worst.loops
        return min(loops, key=lambda k: (k.stable and k.disk, -k.spectral_radius), default=None)

    @property
    def loop(self) -> StateSpace | None:
        """That loop opened at the inputs, for negative feedback; None with no equilibrium."""
        return self.linear and self.linear.at_inputs()

    @property
    def poles(self) -> np.ndarray:
        return np.zeros(0, complex) if self.linear is None else self.linear.poles

    @property
    def inputs(self) -> tuple[Channel, ...]:
        return () if self.linear is None else self.linear.inputs

    @property
    def outputs(self) -> tuple[Channel, ...]:
        """Computed when first asked for, as a plant may have hundreds."""
        return () if self.linear is None else self.linear.outputs

    def verdicts(self, **requirements: float | None) -> list[Verdict]:
        """One on stability, and one for each requirement."""
        wanted, message = checked(requirements, OF_MARGINS), ""
        if not self.stable:
            reason = self._worst.objection or f"its spectral radius is {self.spectral_radius:.6g}"
            message = f"The loop is unstable{_where(self._worst)}: {reason}"
        answer = "yes" if self.stable else "no"
        found = [Verdict("stable", "yes", answer, self.stable, message, self.worst_case)]
        if names := ", ".join(self.saturated):
            message = (
                f"The loop rests with {names} on a limit, so it is open there and has no margins"
            )
            found.append(Verdict("saturated", "none", names, False, message))
        return found + [self._verdict(name, value) for name, value in wanted.items()]

    def _verdict(self, name: str, wanted: float) -> Verdict:
        figure, local = getattr(self, name), getattr(self.local, name)
        detail = f" (gain {self.gain[0]:.3g} to {self.gain[1]:.3g})" if name == "gain_db" else ""
        if figure != local:
            return verdict(name, figure, wanted, f"{detail} as tested, and {local:.4g} linearised")
        case = max(self.cases, key=lambda case: missing(name, FIGURES[name](case), wanted))
        return verdict(name, figure, wanted, detail + _where(case))._replace(params=case.params)

    def shortfalls(self, **requirements: float | None) -> list[Verdict]:
        """What `require` would object to."""
        return [each for each in self.verdicts(**requirements) if not each.holds]

    def require(
        self,
        *,
        gain_db: float | None = None,
        phase_deg: float | None = None,
        delay: float | None = None,
        disk: float | None = None,
        sensitivity: float | None = None,
        complementary: float | None = None,
        fast_mode_radius: float | None = None,
    ) -> "Margins":
        """Raise `MarginError` unless the loop is stable with these margins. Returns itself.

        `gain_db` must hold upwards and downwards. The last three are the most that is allowed.
        """
        given = (gain_db, phase_deg, delay, disk, sensitivity, complementary, fast_mode_radius)
        enforce(self.verdicts(**dict(zip(OF_MARGINS, given, strict=True))))
        return self

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain numbers, with infinity as the text "inf", ready for JSON."""
        names = "stable", "spectral_radius", "gain", *OF_MARGINS, "offset", "ripple", "worst_case"
        summary = {name: getattr(self, name) for name in names} | {
            "equilibrium": self.equilibrium and {k: getattr(self.equilibrium, k) for k in "xuy"},
            "local": {name: getattr(self.local, name) for name in ("gain", "gain_db", "delay")},
            "tested": self.tested and {"gain": self.tested.gain, "delay": self.tested.delay},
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
        names = self.linear and self.linear.output_names
        return self.outputs if names and len(names) <= 12 else ()

    def table(self) -> list[tuple[str, ...]]:
        """The margins as rows of text under a heading; none for an unstable loop."""
        if not self.stable:
            return []
        rows = [("", "gain", "phase (deg)", "delay (s)", "disk"), _row("all inputs", self)]
        if (self.gain, self.delay) != (self.local.gain, self.local.delay):
            rows.append(_row("linearised", self.local))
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
        if self.stable:
            how = "hold in the nonlinear loop too" if self.tested else "are of the linearised loop"
            peaks = f"Ms {self.sensitivity:.3g}, Mt {self.complementary:.3g}"
            lines.append(f"{peaks}. The gain and the delay of all inputs {how}.")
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
