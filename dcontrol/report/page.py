"""One self-contained HTML page for a run."""

import base64
import io
import os
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from ..io.atomic import write_atomically
from ..model.requirements import OF_MARGINS
from ..training.run import Run
from .figures import BLUE, GREY, finished, new_figure
from .margins import plot_margins
from .response import draw_response, panels
from .training import draw_history

_MOST_LOOPS = 4


def _embedded(figure: Figure) -> str:
    data = io.BytesIO()
    finished(figure, None).savefig(data, format="png", dpi=90)
    return base64.b64encode(data.getvalue()).decode()


def _fit(true: np.ndarray, predicted: np.ndarray) -> Figure:
    figure = new_figure(6, 4.5)
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
    axes.plot(*((a[:, 1:] - true[:, :1]).ravel() for a in (true, predicted)), ".", color=BLUE)
    axes.set(xlabel="true change in the stage cost", ylabel="predicted change")
    return figure


def _sections(run: Run) -> list[tuple[str, str, list[Figure]]]:
    response, history = new_figure(10, 0.8 + 1.2 * panels(run.response)), new_figure(10, 5.5)
    draw_response(response, run.response, run.response_goals)
    draw_history(history, run.history)
    sections = [("Responses", "Some fresh episodes. The dotted lines are their goals.", [response])]
    if run.margins is not None and run.margins.linear is not None:
        inputs = range(min(len(run.margins.inputs), _MOST_LOOPS))
        loops = [plot_margins(run.margins, i, None) for i in inputs]
        sections.append(("Bode and Nyquist", "Opened at one input, with the others closed.", loops))
    caption = (
        f"The line that led to this policy. In all, {run.diverged} training episodes diverged."
    )
    sections.append(("Training", caption, [history]))
    if run.fit is not None:
        caption = "Its predictions up to 7 steps ahead, on a training batch with noisy inputs."
        sections.append(("The latent model", caption, [_fit(*run.fit)]))
    return sections


_LABELS = {
    "stable": "Stable",
    "gain_db": "Gain margin (dB)",
    "phase_deg": "Phase margin (deg)",
    "delay": "Delay margin (s)",
    "disk": "Disk margin",
    "sensitivity": "Peak sensitivity Ms",
    "complementary": "Peak complementary sensitivity Mt",
    "settled": "Share of episodes that settle",
    "settling_time": "Settling time (s)",
    "overshoot": "Overshoot (share of the step)",
    "offset": "Final offset",
}


def _sign_off(run: Run) -> list[tuple[str, str, str, bool | None]]:
    """Each figure, what was required of it, what was found, and whether that holds."""
    figures = run.evaluation.figures()
    if run.margins is not None:
        figures |= {name: getattr(run.margins, name) for name in OF_MARGINS if name in _LABELS}
    rows: dict[str, tuple[str, str, bool | None]]
    rows = {name: ("", f"{value:.4g}", None) for name, value in figures.items()}
    rows |= {
        each.name: (f"{each.required} (default)", each.found, each.holds) for each in run.floor
    }
    rows |= {each.name: (each.required, each.found, each.holds) for each in run.verdicts}
    return [(_LABELS.get(name, name), *rows[name]) for name in _LABELS | rows if name in rows]


def write_page(run: Run, path: str | os.PathLike) -> None:
    if run.margins is None:
        verdict = "Stability not judged: the task has no equilibrium"
    elif not run.margins.stable:
        verdict = "Unstable at the goal"
    else:
        verdict = "Stable, but below the default floor" if run.notes else "Stable at the goal"
        verdict = "Stable, but not acceptable" if run.problems else verdict
    loader = jinja2.PackageLoader("dcontrol.report")
    page = jinja2.Environment(loader=loader, autoescape=True).get_template("run.html.jinja")
    text = page.render(
        run=run,
        verdict=verdict + " (interrupted)" * run.interrupted,
        problems=run.problems + run.notes,
        sign_off=_sign_off(run),
        notes=() if run.margins is None else run.margins.notes,
        table=[] if run.margins is None else run.margins.table(),
        sections=[(*words, list(map(_embedded, figures))) for *words, figures in _sections(run)],
    )
    write_atomically(Path(path), text.encode())
