"""The samples of a region of attraction, and the ellipsoid in which all of them converged."""

import os
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from ..analysis.attraction.sampled import Region
from ..errors import InputError
from ..runtime import checks
from .figures import BLUE, ORANGE, finished, literal, new_figure


def plot_region(
    region: Region, states: Sequence[str] | None, path: str | os.PathLike | None
) -> Figure:
    if not len(region.points):
        raise InputError("The region of attraction is empty: the loop is not stable.")
    checks.known(states or (), region.states, "states")
    shown = [region.states.index(name) for name in states or region.states[:2]][:2]
    figure = new_figure(6.5, 5.5)
    axes = figure.subplots()
    points = region.points[:, shown]
    if len(shown) == 1:
        points = np.hstack([points, region.converged[:, None]])
    for group, colour, label in (
        (region.converged, BLUE, "converged"),
        (~region.converged, ORANGE, "did not"),
    ):
        axes.scatter(*points[group].T, s=5, color=colour, alpha=0.5, linewidths=0, label=label)
    root = np.linalg.cholesky(np.linalg.inv(region.P)[np.ix_(shown, shown)])
    if len(shown) == 2:
        turn = np.linspace(0, 2 * np.pi, 200)
        edge = region.centre[shown, None] + root @ np.array([np.cos(turn), np.sin(turn)])
        axes.plot(*edge, color="black", label="all samples inside converged")
        axes.set_ylabel(literal(region.states[shown[1]]))
    else:
        axes.axvspan(*(region.centre[0] + root[0, 0] * np.array([-1, 1])), color=BLUE, alpha=0.1)
    projected = ", projected" * (len(region.states) > 2)
    axes.set_xlabel(literal(region.states[shown[0]]))
    axes.set_title(f"Region of attraction (sampled{projected})")
    figure.legend(loc="outside lower center", ncols=3, markerscale=3)
    return finished(figure, path)
