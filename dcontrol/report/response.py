"""The states and inputs of simulated episodes, against time."""

import os

import numpy as np
from matplotlib.figure import Figure, FigureBase

from ..model.signals import wrap
from ..simulation.simulate import Trajectory
from .figures import BLUE, GREY, ORANGE, align_labels, finished, literal, new_figure

_MOST_STATES = 8
_MOST_INPUTS = 4
_MOST_EPISODES = 30


def panels(trajectory: Trajectory) -> int:
    signals = trajectory.signals
    return min(len(signals.states), _MOST_STATES) + min(len(signals.inputs), _MOST_INPUTS)


def draw_response(
    figure: FigureBase, trajectory: Trajectory, goals: np.ndarray | None = None
) -> None:
    """One panel for each signal. `goals` has a state for each episode."""
    signals, t = trajectory.signals, np.asarray(trajectory.t)
    x, u = (
        np.reshape(a, (-1, *np.shape(a)[-2:]))[:_MOST_EPISODES]
        for a in (trajectory.x, trajectory.u)
    )
    if goals is not None:  # Shift each angle by whole turns, so that it ends nearest its goal.
        end = np.nan_to_num(x[:, -1] - goals)
        x = x + (wrap(end, signals.state_angles) - end)[:, None]
    axes = figure.subplots(panels(trajectory), 1, sharex=True, squeeze=False)[:, 0]
    style = {"linewidth": 1.2, "alpha": 1 if len(x) == 1 else 0.6}
    states = signals.states[:_MOST_STATES]
    for i, name in enumerate(states):
        axes[i].plot(t, x[:, :, i].T, color=BLUE, **style)
        axes[i].set_ylabel(literal(name))
        for goal in () if goals is None else np.unique(goals[:, i].round(9)):
            axes[i].axhline(goal, color=GREY, linewidth=0.7, linestyle=":")
    for i, panel in enumerate(axes[len(states) :]):
        panel.step(t, np.vstack([u[:, :, i].T, u[:, -1, i]]), where="post", color=ORANGE, **style)
        panel.set_ylabel(literal(signals.inputs[i]))
    axes[-1].set_xlabel("time (s)")
    hidden = len(signals.states) + len(signals.inputs) - len(axes)
    axes[0].set_title("Response" + f" ({hidden} more signals not shown)" * bool(hidden))
    align_labels(axes)


def plot_response(trajectory: Trajectory, path: str | os.PathLike | None) -> Figure:
    figure = new_figure(7, 0.8 + 1.3 * panels(trajectory))
    draw_response(figure, trajectory)
    return finished(figure, path)
