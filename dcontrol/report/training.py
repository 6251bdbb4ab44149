"""The curves of a training run, beside its policy's response."""

import os

import numpy as np
from matplotlib.figure import Figure, FigureBase

from ..training.run import Run
from .figures import BLUE, align_labels, finished, new_figure
from .response import draw_response, panels


def draw_history(figure: FigureBase, history: dict[str, np.ndarray]) -> None:
    curves = {"mean cost": history["cost"], "settled (%)": 100 * history["settled"]}
    if np.isfinite(history["prediction_error"]).any():
        curves["cost prediction error\n(1 = guessing no change)"] = history["prediction_error"]
    axes = figure.subplots(len(curves), 1, sharex=True)
    for panel, (label, values) in zip(axes, curves.items(), strict=True):
        panel.plot(history["step"], values, color=BLUE, marker=".")
        panel.set_ylabel(label)
        seen = values[np.isfinite(values)]
        if "settled" in label:
            panel.set_ylim(-3, 103)
        elif len(seen) and 0 < 20 * seen.min() < seen.max():
            panel.set_yscale("log")
    axes[0].set_title("Training" + ": no step improved on the start" * (len(history["step"]) == 1))
    axes[-1].set_xlabel("gradient steps")
    align_labels(axes)


def plot_training(run: Run, path: str | os.PathLike | None) -> Figure:
    figure = new_figure(11, max(5.5, 0.8 + 1.1 * panels(run.response)))
    cells = figure.add_gridspec(1, 2, width_ratios=(2, 3))
    left, right = map(figure.add_subfigure, (cells[0], cells[1]))
    draw_history(left, run.history)
    draw_response(right, run.response, run.response_goals)
    return finished(figure, path)
