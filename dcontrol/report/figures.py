"""What all plots share."""

import io
import os
from collections.abc import Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from ..errors import InputError
from ..io.atomic import write_atomically

BLUE, ORANGE, GREEN, GREY = "#1f63a8", "#d9641e", "#2c8a5a", "#8a8a8a"


def new_figure(width: float, height: float) -> Figure:
    """A figure that needs no display and leaves pyplot's state alone."""
    return Figure(figsize=(width, height), layout="constrained")


def literal(text: str) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


def align_labels(panels: Iterable[Axes]) -> None:
    """Put the labels of stacked panels in one column. `align_ylabels` doubles the time to draw."""
    for axes in panels:
        left = axes.transAxes + ScaledTranslation(-0.7, 0, axes.figure.dpi_scale_trans)
        axes.yaxis.set_label_coords(0, 0.5, left)


def finished(figure: Figure, path: str | os.PathLike | None) -> Figure:
    for axes in figure.axes:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        path, data = Path(path), io.BytesIO()
        try:
            path = path if path.suffix else path.with_suffix(".png")
            figure.savefig(data, format=path.suffix[1:], dpi=110)
            write_atomically(path, data.getvalue())
        except (OSError, ValueError) as error:
            raise InputError(f"The plot cannot be saved to {path}: {error}") from error
    return figure
