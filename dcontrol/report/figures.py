"""What all plots share."""

import io
import os
from pathlib import Path

from matplotlib.figure import Figure

from ..errors import InputError
from ..io.atomic import write_atomically

BLUE, ORANGE, GREEN, GREY = "#1f63a8", "#d9641e", "#2c8a5a", "#8a8a8a"


def new_figure(width: float, height: float) -> Figure:
    """A figure that needs no display and leaves pyplot's state alone."""
    return Figure(figsize=(width, height), layout="constrained")


def literal(text: str) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return text.replace("$", r"\$")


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
