"""Bode and Nyquist plots with the margins marked, and the map of the closed-loop poles."""

import os

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from ..analysis.margins.channel import Channel
from ..analysis.margins.linear_loop import LinearLoop
from ..analysis.margins.result import Margins
from ..errors import InputError
from ..linear.response.frequency import with_midpoints
from .figures import BLUE, GREEN, GREY, ORANGE, finished, literal, new_figure


def _curve(loop: LinearLoop, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies that span the poles and the crossings, and the open loop at them."""
    opened, channel = loop.opened(index), loop.inputs[index]
    crossings = np.array([c.frequency for c in (*channel.gain_crossings, *channel.phase_crossings)])
    crossings = crossings if loop.dt is None else np.tan(crossings * loop.dt / 2)
    marks = np.concatenate([(opened.G or opened.base).corner_frequencies, crossings])
    marks = marks[(marks > 1e-12) & (marks < (1e12 if loop.dt is None else 1e3))]
    marks = marks if len(marks) else np.ones(1)
    top = min(10 * marks.max(), loop.valid_to) if loop.dt is None else 300
    finer = with_midpoints(
        with_midpoints(marks)
    )  # The phase of a long delay turns once between two marks.
    v = np.unique([*np.geomspace(min(marks.min(), top) / 20, top, 1500), *finer[finer < top]])
    with np.errstate(all="ignore"):
        return opened.base.frequency(v), opened.with_error(v)[0]


def _bode(gain: Axes, phase: Axes, w: np.ndarray, L: np.ndarray, channel: Channel) -> None:
    degrees = np.degrees(np.unwrap(np.angle(L)))
    degrees -= 360 * np.round((degrees[np.argmin(np.abs(1 + L))] + 180) / 360)
    gain.semilogx(w, 20 * np.log10(np.abs(L) + 1e-15), color=BLUE)
    gain.axhline(0, color=GREY, linewidth=0.8)
    phase.semilogx(w, degrees, color=BLUE)
    for factor, frequency in channel.gain_crossings:
        if factor in channel.gain:
            at, level = np.clip(frequency, w[0], w[-1]), -20 * np.log10(factor)
            gain.plot([at, at], [0, level], color=ORANGE, marker="_", linewidth=2)
            _label(gain, f"gain x{factor:.3g}", at, level / 2, w)
    for lag, frequency, _ in channel.phase_crossings:
        level = np.interp(frequency, w, degrees)
        phase.plot([frequency] * 2, [level - lag, level], color=GREEN, marker="_", linewidth=2)
        phase.axhline(level - lag, color=GREY, linewidth=0.8)
        if abs(lag) == channel.phase_deg:
            _label(phase, f"{abs(lag):.3g}\N{DEGREE SIGN}", frequency, level - lag / 2, w)
    gain.set(ylabel="gain (dB)", title="Open loop")
    phase.set(ylabel="phase (deg)", xlabel="frequency (rad/s)")


def _label(axes: Axes, text: str, x: float, y: float, w: np.ndarray) -> None:
    shift, side = (-5, "right") if x > w[-1] / 5 else (5, "left")
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    axes.annotate(text, (x, y), (shift, 0), "data", "offset points", ha=side, va="center", bbox=box)


def _nyquist(axes: Axes, L: np.ndarray, channel: Channel) -> None:
    axes.plot(np.real(L), np.imag(L), color=BLUE)
    axes.plot(np.real(L), -np.imag(L), color=BLUE, linestyle="--", linewidth=0.8)
    axes.add_patch(Circle((0, 0), 1, fill=False, color=GREY, linestyle=":"))
    if 0 < channel.disk < 2:
        low, high = (2 - channel.disk) / (2 + channel.disk), (2 + channel.disk) / (2 - channel.disk)
        label = f"disk margin {channel.disk:.3g}"
        axes.add_patch(
            Circle((-(low + high) / 2, 0), (high - low) / 2, color=ORANGE, alpha=0.2, label=label)
        )
        axes.legend(loc="upper right")
    limits = [-1 / c.factor for c in channel.gain_crossings if c.factor in channel.gain]
    unit = np.array([-np.exp(1j * np.radians(c.phase_deg)) for c in channel.phase_crossings])
    axes.plot(limits, np.zeros(len(limits)), "o", color=ORANGE)
    axes.plot(np.real(unit), np.imag(unit), "o", color=GREEN)
    axes.plot(-1, 0, "k+", markersize=10)
    axes.set(xlim=(-3.5, 1.5), ylim=(-2.5, 2.5), aspect="equal", title="Nyquist")
    axes.set(xlabel="real", ylabel="imaginary")


def _pole_map(axes: Axes, loop: LinearLoop) -> None:
    poles = loop.poles[np.abs(loop.poles) < loop.valid_to]
    if loop.dt is None:
        axes.axvline(0, color=GREY)
        outside = np.real(poles) >= 0
    else:
        axes.add_patch(Circle((0, 0), 1, fill=False, color=GREY))
        axes.set_aspect("equal")
        outside = np.abs(poles) >= 1
    axes.scatter(np.real(poles), np.imag(poles), marker="x", c=np.where(outside, ORANGE, BLUE))
    axes.set(title="Closed-loop poles", xlabel="real", ylabel="imaginary")


def plot_margins(margins: Margins, which: int | str, path: str | os.PathLike | None) -> Figure:
    loop = margins.linear
    if loop is None or loop.closed is None:
        raise InputError(
            "This loop has no linearisation to plot: it has no equilibrium or solution."
        )
    names = loop.input_names
    if which not in (*names, *range(len(names))):
        raise InputError(f"`input` must be one of {names} or its index, not {which!r}.")
    index = names.index(which) if isinstance(which, str) else which
    figure = new_figure(14, 4.8)
    axes = figure.subplot_mosaic(
        [["gain", "nyquist", "poles"], ["phase", "nyquist", "poles"]], width_ratios=(4, 3, 3)
    )
    axes["gain"].sharex(axes["phase"])
    w, L = _curve(loop, index)
    _bode(axes["gain"], axes["phase"], w, L, loop.inputs[index])
    _nyquist(axes["nyquist"], L, loop.inputs[index])
    _pole_map(axes["poles"], loop)
    verdict = "Stable" if margins.stable else "UNSTABLE"
    figure.suptitle(f"{verdict}. The loop is opened at {literal(names[index])}.")
    return finished(figure, path)
