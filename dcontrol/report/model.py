"""A fitted model's free run beside the measured outputs."""

import os

import numpy as np
from matplotlib.figure import Figure

from ..identification.model import Model
from ..model.log import Log
from ..model.signals import wrap
from .figures import BLUE, ORANGE, align_labels, finished, literal, new_figure

_MOST_OUTPUTS = 8


def plot_model(model: Model, log: Log | None, path: str | os.PathLike | None) -> Figure:
    plant = model.plant
    measured, run = model.held_out if log is None else (log.y, model.simulate(log))
    measured, run = (wrap(np.asarray(y), plant.signals.output_angles) for y in (measured, run))
    t, names = np.arange(len(measured)) * plant.dt, plant.outputs[:_MOST_OUTPUTS]
    figure = new_figure(7.5, 0.9 + 1.9 * len(names))
    axes = figure.subplots(len(names), 1, sharex=True, squeeze=False)[:, 0]
    for i, (panel, name) in enumerate(zip(axes, names, strict=True)):
        seen = np.isfinite(measured[:, i])
        panel.plot(t[seen], measured[seen, i], ".", color=BLUE, markersize=2, label="measured")
        panel.set_ylim(*panel.get_ylim())  # A run that diverges must not flatten the data.
        panel.plot(t, run[:, i], color=ORANGE, linewidth=1.4, label="model, running free")
        panel.set_ylabel(literal(name))
    axes[0].set_title(f"The {model.kind} model" + " on the held-out samples" * (log is None))
    axes[0].legend(frameon=False, markerscale=4)
    axes[-1].set_xlabel("time (s)")
    align_labels(axes)
    return finished(figure, path)
